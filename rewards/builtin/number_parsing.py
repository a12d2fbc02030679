"""Reading a plain number exactly, as people and models write it."""

from __future__ import annotations

import re
from fractions import Fraction

# An unsigned decimal: `1,234.5`, `1 234`, `1234` or `.5`.
_DECIMAL = r"(?:(?:[1-9]\d{0,2}(?:(?:,\d{3})+|(?: \d{3})+)|\d+)(?:\.\d+)?|\.\d+)"
_NUMBER = re.compile(
    r"(?P<sign>[-+]?)"
    r"(?:(?P<whole>\d{1,9}) (?=\d{1,3}/\d{1,3}$))?"  # the 3 in `3 1/2`
    rf"(?P<numerator>{_DECIMAL}(?:[eE][-+]?\d{{1,3}})?)"
    rf"(?: ?/ ?(?P<denominator>{_DECIMAL}))?"
)
_LATEX_FRACTION = re.compile(r" ?\\frac ?(?:\{(-?\d+)\}|(\d)) ?(?:\{(\d+)\}|(\d))")
_BRACKETED = re.compile(r"[(\[{]+ ?([^(\[{}\])]+?) ?[)\]}]+")


def parse_number(text: str) -> Fraction | None:
    r"""The value of a `text` that is just one number, such as `-1,200.5`, `2e-3`, `3 1/2` or `\frac{1}{2}`, or None."""
    text = _LATEX_FRACTION.sub(r" \1\2/\3\4", text).strip()
    text = re.sub(r"^- ", "-", text)
    bracketed = _BRACKETED.fullmatch(text)
    match = _NUMBER.fullmatch(bracketed[1] if bracketed else text)
    if not match:
        return None
    try:
        value = _exact(match["numerator"]) / _exact(match["denominator"] or "1")
    except (ZeroDivisionError, ValueError):  # Python raises ValueError for a number with thousands of digits
        return None
    if match["whole"]:
        if value >= 1:  # two numbers side by side, as in `3 5/2`
            return None
        value += int(match["whole"])
    return -value if match["sign"] == "-" else value


def _exact(decimal: str) -> Fraction:
    return Fraction(decimal.replace(",", "").replace(" ", ""))
