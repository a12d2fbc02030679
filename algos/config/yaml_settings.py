"""Reading the YAML file that `--config` names: within limits, and without the guesses of YAML 1.1.

PyYAML follows YAML 1.1, in which `010` is 8, `1:30` is 90, `no` is false and `1e-6` is text. The loader here gives
values the types of YAML 1.2.
"""

from __future__ import annotations

import os
import re
import reprlib
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import yaml
from yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from algos.base.algorithm import Algorithm
from algos.outputs.config_yaml import (
    NUMBER_PATTERNS,
    TAG,
    algorithm_keys,
    algorithm_of,
    has_written_header,
    is_yaml_1_1_config,
)
from sharding import UserError

MAX_BYTES = 1 << 20
MAX_VALUES = 100_000
MAX_DEPTH = 100  # of the lists and mappings in one setting

_ALGORITHM_KEYS = ["algorithm", "algorithm_id"]
_TOO_DEEP = f"a value is nested more deeply than the limit of {MAX_DEPTH} levels"

# The types of a value without quotes, by the first pattern that fits. Anything else is text.
_PATTERNS = {
    "null": re.compile(r"(~|null|Null|NULL|)$"),
    "bool": re.compile(r"(true|True|TRUE|false|False|FALSE)$"),
    "yes-or-no": re.compile(r"(yes|Yes|YES|no|No|NO|on|On|ON|off|Off|OFF)$"),
    "merge": re.compile(r"<<$"),
    **NUMBER_PATTERNS,
}
_CONVERTERS: dict[str, Callable[[str], Any]] = {
    "bool": lambda text: yaml.SafeLoader.bool_values[text.lower()],
    "yes-or-no": str,
    "merge": str,
    "int": lambda text: int(text, 0 if text.startswith(("0x", "0o")) else 10),
    "float": lambda text: float(text.lower().replace(".inf", "inf").replace(".nan", "nan")),
}


@dataclass(frozen=True)
class ConfigFile:
    """The settings in a file, by their keys.

    Attributes:
        values: With numbers and booleans, where the file has them without quotes.
        as_text: For flags that take text, so that `run_name: 007` stays as it was written.
    """

    values: dict[str, Any]
    as_text: dict[str, Any]


def read_config(path: str | os.PathLike[str], algorithm: type[Algorithm]) -> ConfigFile:
    """The settings in a YAML file. A file that names another algorithm is refused."""
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read --config {path}: {error.strerror}. Check the path.") from error
    if len(content) > MAX_BYTES:
        raise UserError(
            f"--config {path} is larger than the limit of {MAX_BYTES:,} bytes. It holds settings, not data."
        )

    try:
        config = _load(content)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        context = f" ({error.context} on line {error.context_mark.line + 1})" if error.context_mark else ""
        advice = "Look for no-break spaces, of which it has some" if "\xa0".encode() in content else "Fix it"
        raise UserError(f"Cannot read --config {path}{line}: {error.problem}{context}. {advice}.") from error
    except yaml.YAMLError as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"Cannot read --config {path}: {cause}. Save it as plain text in UTF-8.") from error

    if config is None:
        raise UserError(f"--config {path} must hold one `name: value` line for each setting.")
    expected = algorithm_keys(algorithm)
    named = {key: config.values.pop(key) for key in _ALGORITHM_KEYS if key in config.values}
    if not (has_written_header(content) and "algorithm" in named):  # a person need not say which class is meant
        named = expected | named
    if named != expected:
        other = algorithm_of(named)
        if named["algorithm"] == algorithm.__name__:
            other = f"another class called {other}"
        raise UserError(f"{path} is for {other}, not {algorithm_of(expected)}. Run that algorithm's command.")
    return config


def _load(content: bytes) -> ConfigFile | None:
    loader = _Yaml11ConfigLoader(content) if is_yaml_1_1_config(content) else _SettingsLoader(content)
    root = loader.get_single_node()
    if not isinstance(root, MappingNode) or root.tag != f"{TAG}map":
        return None
    loader.flatten_mapping(root)  # which puts what `<<` merges into `root.value`
    for _, node in root.value:
        _settle_unclear_booleans(node, is_in_mapping=False)
    values = loader.construct_document(root)

    as_text = {}
    for key, node in root.value:
        name = loader.construct_object(key)
        as_text[name] = _as_text(node, values.get(name))
    return ConfigFile(values, as_text)


def _as_text(node: Node, value: Any) -> Any:
    if isinstance(node, SequenceNode) and isinstance(value, list):
        return [_as_text(child, item) for child, item in zip(node.value, value, strict=False)]
    return node.value if isinstance(node, ScalarNode) and isinstance(value, int | float) else value


def _settle_unclear_booleans(node: Node, is_in_mapping: bool) -> None:
    """No flag's type settles `no` in a mapping: `enable_thinking: no` means false, and `language: no` does not."""
    if isinstance(node, MappingNode):
        for _, child in node.value:
            _settle_unclear_booleans(child, is_in_mapping=True)
    elif isinstance(node, SequenceNode):
        for child in node.value:
            _settle_unclear_booleans(child, is_in_mapping)
    elif is_in_mapping and node.tag == f"{TAG}yes-or-no":
        node.tag = f"{TAG}bool"  # as in TRL's configs
        line = node.start_mark.line + 1
        warnings.warn(f"--config, line {line}: {node.value} is read as a boolean. For text, quote it.", stacklevel=2)


def _fault(mark: Any, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


class _Extent(NamedTuple):
    """What a node comes to with its aliases written out."""

    values: int
    characters: int
    depth: int


class _SettingsLoader(yaml.SafeLoader):
    """Checks each node as it is composed, so that nothing is built from a file that breaks a limit."""

    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        self._open_nodes = 0
        self._values = 0  # so far, in the whole file
        self._characters = 0
        self._extents: dict[Node, _Extent] = {}

    def resolve(self, kind: type[Node], value: Any, implicit: Any) -> str:
        """The tag of a node that has none in the file."""
        is_unquoted_scalar = kind is ScalarNode and implicit[0]
        return TAG + self._type_of(value) if is_unquoted_scalar else super().resolve(kind, value, implicit)

    def _type_of(self, text: str) -> str:
        return next((name for name, pattern in _PATTERNS.items() if pattern.match(text)), "str")

    def compose_node(self, parent: Node | None, index: Any) -> Node:
        event = self.peek_event()
        values_before = self._values
        characters_before = self._characters
        if self._open_nodes > MAX_DEPTH + 1:
            raise _fault(event.start_mark, _TOO_DEEP)
        self._open_nodes += 1
        node = super().compose_node(parent, index)
        self._open_nodes -= 1
        assert node is not None

        if isinstance(event, yaml.AliasEvent):
            if node not in self._extents:
                raise _fault(event.start_mark, f"*{event.anchor} is inside the value that it stands for")
            self._values += self._extents[node].values
            self._characters += self._extents[node].characters
        else:
            self._values += 1
            self._characters += len(node.value) if isinstance(node, ScalarNode) else 0
            depth = self._depth_of(node)
            self._extents[node] = _Extent(self._values - values_before, self._characters - characters_before, depth)

        if self._open_nodes + self._extents[node].depth > MAX_DEPTH + 1:
            raise _fault(event.start_mark, _TOO_DEEP)
        if self._values > MAX_VALUES or self._characters > MAX_BYTES:
            limits = f"{MAX_VALUES:,} values or {MAX_BYTES:,} characters"
            raise _fault(event.start_mark, f"with any aliases written out, the file passes the limit of {limits}")
        return node

    def _depth_of(self, node: Node) -> int:
        if isinstance(node, ScalarNode):
            return 0
        children = node.value if isinstance(node, SequenceNode) else chain.from_iterable(node.value)
        return 1 + max((self._extents[child].depth for child in children), default=0)

    def compose_mapping_node(self, anchor: Any) -> MappingNode:
        """Refuses a key that has two values. This is before `<<` is applied, whose keys may be overridden."""
        node = super().compose_mapping_node(anchor)
        seen: dict[Any, tuple[int, Node]] = {}
        for key_node, value_node in node.value:
            if isinstance(key_node, ScalarNode) and key_node.tag != f"{TAG}merge":
                key = self.construct_object(key_node)
                line, first = seen.setdefault(key, (key_node.start_mark.line + 1, value_node))
                if (first.tag, first.value) != (value_node.tag, value_node.value):
                    raise _fault(key_node.start_mark, f"{key!r} is given twice, first on line {line}")
        return node

    def construct_object(self, node: Node, deep: bool = False) -> Any:
        name = node.tag.removeprefix(TAG)
        if name not in (*_PATTERNS, "str", "seq", "map"):
            raise _fault(node.start_mark, f"the tag {name} is for no kind of setting")
        if not isinstance(node, ScalarNode) or name not in _CONVERTERS:
            return super().construct_object(node, deep)
        try:
            return _CONVERTERS[name](node.value)
        except (ValueError, KeyError):
            raise _fault(node.start_mark, f"{reprlib.repr(node.value)} cannot be read as {name}") from None


class _Yaml11ConfigLoader(_SettingsLoader):
    """For the config.yaml of a release that did not quote text such as `1e5`, as it is no number in YAML 1.1."""

    def _type_of(self, text: str) -> str:
        is_text = yaml.SafeLoader.resolve(self, ScalarNode, text, (True, False)) == f"{TAG}str"
        return "str" if is_text else super()._type_of(text)
