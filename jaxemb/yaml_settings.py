"""Settings as users write them, in YAML or as `key=value`, before any key's type is known."""

import contextlib
import math
import re
from typing import Any

import yaml

from jaxemb.errors import ConfigError, first_line

MAX_DEPTH = 20
_MAX_ALIASED_CHARACTERS = 100_000
_NULLS = ("", "~", "null", "Null", "NULL")
_TAG = "tag:yaml.org,2002:"


class Unquoted(str):
    """Text such as 007, 1.10 or true. Only its key's type tells whether it is meant as text."""

    __slots__ = ()

    def as_value(self) -> str | float | bool:
        for base in (10, 0):  # 010 is ten, and 0x10 is sixteen
            with contextlib.suppress(ValueError):
                return int(self, base)
        with contextlib.suppress(ValueError):
            if math.isfinite(float(self)):  # "inf" and "nan" stay words
                return float(self)
        return {"true": True, "false": False}.get(self.lower(), str(self))


class _Loader(yaml.SafeLoader):
    """YAML with no types but text, lists, mappings and null, that refuses a key given twice."""

    yaml_constructors = {  # noqa: RUF012  (PyYAML's own table)
        tag: yaml.SafeLoader.yaml_constructors[tag]
        for tag in (None, *(_TAG + name for name in ("str", "seq", "map", "null")))
    }

    def construct_unquoted(self, node: yaml.ScalarNode) -> Unquoted:
        return Unquoted(self.construct_scalar(node))

    def construct_document(self, node: yaml.Node) -> Any:
        # Each character may count twice, since a lone comma or dash also stands for a value.
        _check_expanded(node, allowance=2 * node.end_mark.index + _MAX_ALIASED_CHARACTERS)
        return super().construct_document(node)


for _name in ("int", "float", "bool", "timestamp", "value"):
    _Loader.add_constructor(_TAG + _name, _Loader.construct_unquoted)
# YAML 1.1 would take 1e-4 for a word.
_Loader.add_implicit_resolver(
    _TAG + "float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


def _check_expanded(node: yaml.Node, allowance: int, depth: int = 0) -> int:
    """Check a node as if its aliases were expanded. Returns what is left of `allowance`."""

    def refusal(problem: str, where: yaml.Node = node) -> yaml.YAMLError:
        return yaml.MarkedYAMLError(problem=problem, problem_mark=where.start_mark)

    if depth > MAX_DEPTH:
        raise refusal(f"it is more than {MAX_DEPTH} levels deep, or has an alias to itself")
    if allowance < 0:
        raise refusal(f"its aliases stand for more than {_MAX_ALIASED_CHARACTERS:,} characters")
    if isinstance(node, yaml.ScalarNode):
        return allowance - len(node.value) - 1
    children = node.value
    if isinstance(node, yaml.MappingNode):
        children = [child for key_and_value in node.value for child in key_and_value]
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise refusal("a key must be a name", key)
            if key.value in seen:
                raise refusal(f"'{key.value:.80}' is repeated", key)
            seen.add(key.value)
    for child in children:
        allowance = _check_expanded(child, allowance, depth + 1)
    return allowance - 1


def load_yaml(text: str, source: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = f"{source}{line}: not valid YAML: {error.problem!s:.200}."
        if "\xa0" in text:  # Web pages and word processors put these in, and no editor shows them.
            problem += " It has no-break spaces: replace them with plain ones."
        raise ConfigError(problem) from None
    except RecursionError:
        raise ConfigError(f"{source}: it is more than {MAX_DEPTH} levels deep.") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:  # such as the escape "\UFFFFFFFF"
        raise ConfigError(f"{source}: not valid YAML: {first_line(error)}.") from None


def load_argument(text: str) -> Any:
    """The value in `key=value`. Only a list or mapping is YAML, which would cut a path at " #"."""
    if text.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ConfigError):  # a glob such as [ab]*.txt
            return load_yaml(text, "")
    return None if text in _NULLS else Unquoted(text)
