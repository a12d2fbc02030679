"""Reading plain numbers in a text, as people and models write them."""

from __future__ import annotations

import re
from fractions import Fraction

# An unsigned decimal: `1,234.5`, `1234` or `.5`. The last must not follow a letter, a digit or a dot.
_DECIMAL = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"

# A term is a number with whatever is attached to it, so that `2^{9}`, `\sqrt{2}` and `12:00` are not read as 9, 2, 0.
_MINUS_SIGN = r"(?<![\w)])-"  # but not the hyphen in `9-5`
_ROOT = r"(?:sqrt|√) ?[{(]?"
_OPERATOR = r"[/:]|\^[{(]?-?|[eE][-+]?"  # of a fraction, a time or ratio, a power, or scientific notation
_TERM = re.compile(rf"(?:{_MINUS_SIGN})?(?:{_ROOT})?{_DECIMAL}(?:(?:{_OPERATOR}){_DECIMAL})*")
_EXPONENT = re.compile(r"\^[{(]?(-?\d+)")  # `^10`, `^{10` or `^(10`: a term ends before the closing bracket

# A number that has an exact value here: `-1.5`, `2e-3` or `3/4`. The groups are the numerator and the denominator.
_NUMBER = re.compile(rf"(-?{_DECIMAL}(?:[eE][-+]?\d{{1,3}})?)(?:/({_DECIMAL}))?")

# The rest of the line after GSM8K's `####`, if it starts with a number. A heading such as `#### 1. Add` does not count.
_NUMBER_AFTER_HASHES = re.compile(r"(?<!#)####(?!#)\s*(?!\d+\. +\S)(-?\.?\d.*)")

_DASH = re.compile("[\N{MINUS SIGN}\N{EN DASH}]")
_DECORATION = re.compile(r"\\?\$|[€£¥]|\\[!,]|\*\*")  # currency signs, LaTeX's thin spaces and Markdown's bold
_STYLED_NUMBER = re.compile(r"\\(?:text|textbf|mathbf|mathrm)\{([^{}\d]*\d[^{}]*)\}")  # `\text{18}`
_BETWEEN_DIGIT_AND_FRACTION = re.compile(r"(?<=\d)(?=\\[dt]?frac)")  # the empty string after the 3 in `3\frac{1}{2}`
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_MIXED_FRACTION = re.compile(r"(?<![\d.,/^])(\d{1,9}) (\d{1,3})/(\d{1,3})(?!\d)")  # `3 1/2`

# What may stand beside a number without changing its value.
_UNITS = re.compile(
    r"\\text\{[^{}\d]*\}"  # `\text{ cm}`
    r"|\\?%"
    r"|\^\{?\\circ\}?|°"  # degrees
    r"| [A-Za-z]{2,}"  # a word, but not one letter, which could be a variable
    r"|^\+|\.$"  # a plus sign, and a sentence's full stop
)
_MULTIPLIER = re.compile(r"\b(?:thousand|[bm]illion|trillion|pi)\b", re.IGNORECASE)  # words that are not units


def parse_number(text: str) -> Fraction | None:
    """The exact value of a `text` that is one number, perhaps with a unit. None for any other text."""
    if _MULTIPLIER.search(text):
        return None
    without_units = _UNITS.sub("", _normalize(text)).strip()
    match = _NUMBER.fullmatch(without_units)
    if not match:
        return None
    numerator = match[1].replace(",", "")
    denominator = (match[2] or "1").replace(",", "")
    try:
        return Fraction(numerator) / Fraction(denominator)
    except (ZeroDivisionError, ValueError):  # Python raises ValueError for a number with thousands of digits
        return None


def final_term(text: str) -> str:
    """The number that `text` gives as its answer, with any root, exponent or denominator. Empty if there is none.

    It is the first number after the last `####`, or else the last number in the text.
    """
    text = _normalize(text)
    marked_lines = _NUMBER_AFTER_HASHES.findall(text)
    if marked_lines:
        term = _TERM.findall(marked_lines[-1])[0]
    else:
        terms = _TERM.findall(text)
        term = terms[-1] if terms else ""
    return _EXPONENT.sub(r"^{\1}", term)


def _normalize(text: str) -> str:
    """The text without decoration around its numbers, and with each fraction written as a/b."""
    text = _DASH.sub("-", text)
    text = text.replace("{,}", ",")  # LaTeX's thousands separator
    text = _DECORATION.sub("", text)
    text = _STYLED_NUMBER.sub(r"\1", text)
    # In three steps: `3\frac{1}{2}` -> `3 \frac{1}{2}` -> `3 1/2` -> `7/2`.
    text = _BETWEEN_DIGIT_AND_FRACTION.sub(" ", text)
    text = _LATEX_FRACTION.sub(r"\1/\2", text)
    return _MIXED_FRACTION.sub(_improper_fraction, text)


def _improper_fraction(mixed: re.Match[str]) -> str:
    integer, numerator, denominator = map(int, mixed.groups())
    if numerator >= denominator:  # two numbers side by side, as in `3 5/2`
        return mixed[0]
    return f"{integer * denominator + numerator}/{denominator}"
