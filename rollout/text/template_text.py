"""Small helpers for finding things in the text that a chat template has rendered."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from itertools import compress, count
from operator import ne
from typing import Any

_MATCHES_NOTHING = "(?!)"
_UNFINISHED_TAG = re.compile(r"<[^<>\s]*\Z")


def common_prefix_length(first: Sequence[Any], *others: Sequence[Any]) -> int:
    """The length of the longest prefix that `first` and all of `others` share."""
    length = len(first)
    for other in others:
        mismatches = compress(count(), map(ne, first, other))  # their indices, found without a Python loop
        length = min(length, next(mismatches, len(other)))
    return length


def shared_markup(first: str, second: str) -> str:
    """The prefix that two texts share, without a tag in the middle of which they part."""
    return _UNFINISHED_TAG.sub("", first[: common_prefix_length(first, second)])


def after(text: str, word: str) -> str:
    """What follows the first `word` in `text`. It is empty if there is none."""
    return text.partition(word)[2]


def between(text: str, first: str, second: str) -> str:
    """What lies between the words `first` and `second` in `text`. It is empty if either is missing."""
    inside, found, _ = after(text, first).partition(second)
    return inside if found else ""


def any_of(strings: Iterable[str]) -> re.Pattern[str]:
    """A pattern that matches the longest of `strings` at a position, as a tokenizer matches its added tokens."""
    longest_first = sorted(set(strings), key=lambda string: (-len(string), string))
    return re.compile("|".join(map(re.escape, longest_first)) or _MATCHES_NOTHING)


def with_any_spacing(markup: str) -> re.Pattern[str]:
    """A pattern that matches `markup` with any whitespace, or none, between its tags and words."""
    parts = re.findall(r"<[^<>]+>|[^\s<]+|<", markup)
    return re.compile(r"\s*".join(map(re.escape, parts)) or _MATCHES_NOTHING)
