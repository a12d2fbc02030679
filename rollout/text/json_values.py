"""Nested values in a row: JSON inside a string, the limit on nesting, and the nulls with which Arrow pads objects."""

from __future__ import annotations

import ast
import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

MAX_ROW_DEPTH = 100


def parse_cell(text: str) -> Any:
    """The value that `text` holds as JSON or as a Python literal. Raises ValueError with what is wrong."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = parse(text.strip())
            if not is_too_deep(value):
                return value
    raise ValueError(f"it is not valid JSON, or is nested more deeply than the limit of {MAX_ROW_DEPTH} levels")


def parsed_if_json(value: Any) -> Any:
    """The list or dict that `value` spells out, as a CSV file's cell does. Any other value is returned as it is."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        with suppress(ValueError):
            return parse_cell(value)
    return value


def is_too_deep(value: Any) -> bool:
    """Whether the dicts and lists in `value` are nested more deeply than `MAX_ROW_DEPTH`."""
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_ROW_DEPTH):  # one level at a time, as recursion could overflow the stack
        children = {}  # by id, so that an object that is referred to many times is visited once
        for container in level:
            items = container.values() if isinstance(container, dict) else container
            for item in items:
                if isinstance(item, dict | list):
                    children[id(item)] = item
        if not children:
            return False
        level = list(children.values())
    return True


def without_null_fields(value: Any) -> Any:
    """A copy of `value` in which no dict has a None.

    Arrow gives every object in a column the fields of all the others, and fills those that it lacked with null.
    """
    if isinstance(value, dict):
        return {key: without_null_fields(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_null_fields(item) for item in value]
    return value


def strings_in(value: Any) -> Iterator[str]:
    """The texts in `value`, which is one, or dicts and lists of them."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        for item in value.values():
            yield from strings_in(item)
    elif isinstance(value, list):
        for item in value:
            yield from strings_in(item)
