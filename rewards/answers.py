"""The `accuracy` reward: is the final number the right one?"""

from __future__ import annotations

import re
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from sharding import UserError

_DECIMAL = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
# A number with whatever is glued to it, so that `2^{9}`, `\sqrt{2}` and `12:00` are not read as 9, 2 and 0.
# The hyphen in `9-5` is no sign.
_TERM = re.compile(rf"(?:(?<![\w)])-)?(?:(?:sqrt|√) ?[{{(]?)?{_DECIMAL}(?:(?:[/:]|\^[{{(]?-?|[eE][-+]?){_DECIMAL})*")
_NUMBER = re.compile(rf"(-?{_DECIMAL}(?:[eE][-+]?\d{{1,3}})?)(?:/({_DECIMAL}))?")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_BEFORE_FRACTION = re.compile(r"(?<=\d)(?=\\[dt]?frac)")
_MIXED_FRACTION = re.compile(r"(?<![\d.,/^])(\d{1,9}) (\d{1,3})/(\d{1,3})(?!\d)")
_STYLED_NUMBER = re.compile(r"\\(?:text|textbf|mathbf|mathrm)\{([^{}\d]*\d[^{}]*)\}")
_UNITS = re.compile(r"\\text\{[^{}\d]*\}|\\?%|\^\{?\\circ\}?| [a-z]{2,}|\.$")  # one letter could be a variable
_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}")
_MARKED = re.compile(r"(?<!#)####(?!#)\s*(?!\d+\. +\S)(-?\.?\d.*)")  # but not a heading such as `#### 1. Add`


def _improper(match: re.Match[str]) -> str:
    whole, numerator, denominator = map(int, match.groups())
    return f"{whole * denominator + numerator}/{denominator}" if numerator < denominator else match[0]


def _clean(text: str) -> str:
    """Without decoration, and with each fraction written as a/b."""
    text = re.sub("[\N{MINUS SIGN}\N{EN DASH}]", "-", text).replace("{,}", ",")
    text = _STYLED_NUMBER.sub(r"\1", re.sub(r"\\?\$|\\[!,]|\*\*", "", text))
    return _MIXED_FRACTION.sub(_improper, _LATEX_FRACTION.sub(r"\1/\2", _BEFORE_FRACTION.sub(" ", text)))


def _value(text: str) -> Fraction | None:
    """The value of a text that is one number and nothing else."""
    if not (match := _NUMBER.fullmatch(_UNITS.sub("", text).strip())):
        return None
    try:
        return Fraction(match[1].replace(",", "")) / Fraction((match[2] or "1").replace(",", ""))
    except (ZeroDivisionError, ValueError):  # ValueError: thousands of digits
        return None


def _marked_answer(text: str) -> str | None:
    if boxes := _BOXED.findall(text):
        return boxes[-1].rpartition("=")[2]
    if marks := _MARKED.findall(text):
        return _TERM.findall(marks[-1])[0]
    return None


def _given(completion: Any) -> Fraction | None:
    text = _clean(completion if isinstance(completion, str) else completion[-1]["content"])
    answer = _marked_answer(text)
    return _value(["", *_TERM.findall(text)][-1] if answer is None else answer)


def _gold(answer: Any) -> Fraction:
    text = _clean(str(answer))
    if (value := _value(_marked_answer(text) or text)) is None:
        raise UserError(
            f"accuracy compares numbers, but the answer {str(answer)[-80:]!r} is not one. "
            "For other answers, give your own function: --reward_funcs file.py:function."
        )
    return value


def accuracy(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> list[float]:
    r"""1 where a completion's final number equals the row's `answer`, else 0.

    The final number is the one in the last `\boxed{}`, or else the one after the last `####`, or else the last one.
    An `answer` is a number, or a solution that marks its number in one of those two ways.
    """
    return [float(_given(completion) == _gold(gold)) for completion, gold in zip(completions, answer, strict=True)]
