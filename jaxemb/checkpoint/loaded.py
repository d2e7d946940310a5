"""Names for models that are in memory, so that a config can hold one as it holds any other.

The name has a hash of the whole model. So a resumed run can tell whether it was given the
same one, and two models never share a name.
"""

import weakref
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator

from jaxemb.errors import ModelError

if TYPE_CHECKING:
    from jaxemb.checkpoint.stored import StoredModel

_PREFIX = "loaded:"
_NAMES: "weakref.WeakKeyDictionary[StoredModel, str]" = weakref.WeakKeyDictionary()


def name_of(value: Any) -> Any:
    """A loaded model's name, good until it is dropped or given other parameters.

    Any other value is left as it is.
    """
    if isinstance(value, str) and value.startswith(_PREFIX):
        from jaxemb.checkpoint import migrations  # which imports JAX

        return migrations.current_name(value, dict(_NAMES))
    stored = getattr(value, "stored", None)
    if stored is None:
        return value
    if stored not in _NAMES:
        _NAMES[stored] = f"{_PREFIX}{stored.fingerprint_with_heads()[:20]}"
    return _NAMES[stored]


ModelName = Annotated[str, BeforeValidator(name_of)]
"""The type of a config's key that takes a model."""


def find(name: object) -> "StoredModel | None":
    """The model that a "loaded:" name stands for, or None for any other name."""
    if not isinstance(name, str) or not name.startswith(_PREFIX):
        return None
    for stored, known in list(_NAMES.items()):
        if known == name:
            return stored
    raise ModelError(
        f"'{name}' stands for a model that was given from Python, and is no longer loaded."
        " Give that model again."
    )
