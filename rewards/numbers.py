"""Plain numbers in a text, as people and models write them."""

from __future__ import annotations

import re
from fractions import Fraction

_DECIMAL = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
# A number with whatever is glued to it, so that `2^{9}`, `\sqrt{2}` and `12:00` are not read as 9, 2 and 0.
# The hyphen in `9-5` is no sign.
_TERM = re.compile(rf"(?:(?<![\w)])-)?(?:(?:sqrt|√) ?[{{(]?)?{_DECIMAL}(?:(?:[/:]|\^[{{(]?-?|[eE][-+]?){_DECIMAL})*")
_NUMBER = re.compile(rf"(-?{_DECIMAL}(?:[eE][-+]?\d{{1,3}})?)(?:/({_DECIMAL}))?")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_BEFORE_FRACTION = re.compile(r"(?<=\d)(?=\\[dt]?frac)")
_MIXED_FRACTION = re.compile(r"(?<![\d.,/^])(\d{1,9}) (\d{1,3})/(\d{1,3})(?!\d)")
_STYLED_NUMBER = re.compile(r"\\(?:text|textbf|mathbf|mathrm)\{([^{}\d]*\d[^{}]*)\}")
_UNITS = re.compile(r"\\text\{[^{}\d]*\}|\\?%|\^\{?\\circ\}?|°| [A-Za-z]{2,}|^\+|\.$")  # one letter could be a variable
_NO_UNITS = re.compile(r"\b(?:thousand|[bm]illion|trillion|pi)\b", re.IGNORECASE)
_MARKED = re.compile(r"(?<!#)####(?!#)\s*(?!\d+\. +\S)(-?\.?\d.*)")  # but not a heading such as `#### 1. Add`


def _improper(match: re.Match[str]) -> str:
    whole, numerator, denominator = map(int, match.groups())
    return f"{whole * denominator + numerator}/{denominator}" if numerator < denominator else match[0]


def _clean(text: str) -> str:
    """Without decoration, and with each fraction written as a/b."""
    text = re.sub("[\N{MINUS SIGN}\N{EN DASH}]", "-", text).replace("{,}", ",")
    text = _STYLED_NUMBER.sub(r"\1", re.sub(r"\\?\$|[€£¥]|\\[!,]|\*\*", "", text))
    return _MIXED_FRACTION.sub(_improper, _LATEX_FRACTION.sub(r"\1/\2", _BEFORE_FRACTION.sub(" ", text)))


def value(text: str) -> Fraction | None:
    """The value of a text that is one number and nothing else."""
    if _NO_UNITS.search(text) or not (match := _NUMBER.fullmatch(_UNITS.sub("", _clean(text)).strip())):
        return None
    try:
        return Fraction(match[1].replace(",", "")) / Fraction((match[2] or "1").replace(",", ""))
    except (ZeroDivisionError, ValueError):  # ValueError: thousands of digits
        return None


def final_term(text: str) -> str:
    """The first number after the last `####`, or else the last in the text, with whatever is glued to it."""
    text = _clean(text)
    marks = _MARKED.findall(text)
    term = _TERM.findall(marks[-1])[0] if marks else ["", *_TERM.findall(text)][-1]
    return re.sub(r"\^[{(]?(-?\d+)", r"^{\1}", term)
