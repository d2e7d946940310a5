"""All that jaxemb takes from `jax._src`, for lack of public names.

Any release of JAX can move these, so setup.cfg bounds its version, and
tests/devices/test_private_jax.py says which name has gone.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from jax._src import distributed


def coordinator_store() -> Any:
    """The coordinator's store of keys and values, which every host can reach."""
    return distributed.global_state.client


def distributed_id() -> int:
    """This host's number with the coordinator, which is host 0.

    On a TPU it differs from `jax.process_index()`, which follows the layout of the chips.
    """
    return distributed.global_state.process_id


@contextlib.contextmanager
def older_kernel_format() -> Iterator[None]:
    """Write TPU kernels in the format that JAX uses for exports.

    Away from a TPU VM, JAX would use its newest format, which its own libtpu may not read yet.
    """
    from jax._src import tpu_custom_call

    settings = vars(tpu_custom_call)
    before = settings.get("ir_version_override")  # JAX 0.10 has no such hook
    settings["ir_version_override"] = lambda: tpu_custom_call._FWD_COMPAT_VERSION
    try:
        yield
    finally:
        settings["ir_version_override"] = before
