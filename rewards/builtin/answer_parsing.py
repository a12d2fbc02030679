"""Reading one answer, of a completion or of a gold: a choice's letter, a number, a formula or words."""

from __future__ import annotations

import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

from rewards.builtin.number_parsing import parse_number
from rewards.builtin.unit_parsing import CURRENCIES, UNIT, is_measure, parse_unit

MAX_ANSWER_LENGTH = 1000  # characters. A longer answer is only compared as text

_OPTION = r"(?:(?i:option|choice|letter) )?"
# `B`, `(b)`, or a letter with its choice's text: `B. Lisbon`, `(B) Lisbon`, `B (Lisbon)`.
_CHOICE = re.compile(
    rf"{_OPTION}(?:[(\[]?(?P<alone>[A-Za-z])[)\]]?"
    r"|[(\[]?(?P<labelled>[A-Z](?=[)\].:]| - [A-Za-z]{2}| \([A-Za-z]{2})|[a-z](?=\)))[)\].:]* ?(?:- )?(?P<label>.+))"
)
_LETTER_LAST = re.compile(rf"((?:[A-Z][a-z]+ )+)\({_OPTION}([A-Z])\)")  # `Lisbon (B)`
INITIALS = r"(?:[A-Z]\. ?){2,}[A-Z][a-z]|[A-Z]\.[A-Z]\."  # `J. K. Rowling`, `U.S.A.`
_NO_CHOICE = re.compile(rf"{INITIALS}|\([a-z]\) ?[-+*/^(\\=]")  # nor is `(a)(b)` or `(x) + 1`
_DATE_OR_TIME = re.compile(r"\d{4}-\d\d-\d\d|\d+:\d+(?::\d\d)?")  # math-verify would read a subtraction or a ratio
_ORDINAL = re.compile(r"(?<=\d)(?:st|nd|rd|th)\b")
_PRICE_IN_SHORT = re.compile(rf"([{CURRENCIES}] ?[\d.,]+) ?([kKmMbB])\b")  # `$3M`
_SHORT_SCALES = {"k": "thousand", "m": "million", "b": "billion"}
_CURRENCY = re.compile(rf"[{CURRENCIES}] ?(?=-?\.?\d|\\)")
_ABOUT = re.compile(r"^(?:(?i:about|approximately|around|roughly|exactly) |\\approx ?|~ ?)")
_END_OF_VALUE = re.compile(r"[\d})\]]|\\pi\b")

_PROSE_WORD = re.compile(r"(?<![\\\w{])(?!(?:and|sin|cos|tan|log|exp)\b)[^\W\d_]{3,}")
VARIABLE = re.compile(r"(?<![\\A-Za-z\d])[A-Za-z]|(?<=\d)[A-Za-z](?![-+]?\d)")  # not in a command, or in `1e5`
_OPERATOR = re.compile(r"[\\^+=<>_*]")
# What makes `... = 5` one of several statements, or no equation.
_NO_SINGLE_EQUATION = re.compile(r"\b(?:or|and|not)\b|[;<>]|\\(?:ne|[lg]eq?|pm|mp)(?![a-z])|=.*,(?!\d{3})")


@dataclass(frozen=True)
class Answer:
    """An answer in the form in which it is compared.

    Attributes:
        kind: Which of the comparisons suits it. A date or a time counts as words.
        value: The letter in upper case, the words in lower case, or the number or formula as it is written.
        number: The exact value of a number, scale included.
        unit: The unit's name, or nothing.
        left_side: What precedes the last `=` of an equation, whose right side is `value`.
        label: The text after a choice's letter.
    """

    kind: Literal["choice", "number", "formula", "words"]
    value: str
    number: Fraction | None = None
    unit: str = ""
    left_side: str = ""
    label: str = ""

    @property
    def is_math(self) -> bool:
        """Whether it is a number or a formula."""
        return self.kind in ("number", "formula")

    @property
    def equation(self) -> str:
        """The value, with its left side if it has one."""
        return f"{self.left_side} = {self.value}" if self.left_side else self.value


def as_words(text: str) -> str:
    """The text in lower case, without quotes, final punctuation or a leading article."""
    words = " ".join(text.casefold().split()).strip("\"'.!, ")
    return re.sub(r"^(?:the|an?) (?!or\b|and\b)(?=[^\W\d_]{2})", "", words) or text.strip()


def parse_answer(text: str) -> Answer:
    """Read all of `text`, which `plain_text` has cleaned, as one answer. No part of it is passed over."""
    text = " ".join(text.split()).strip('" ').rstrip("., ") or text
    if len(text) > MAX_ANSWER_LENGTH:
        return Answer("words", as_words(text))
    letter_last = _LETTER_LAST.fullmatch(text)
    if letter_last and letter_last[1] not in ("Option ", "Choice ", "Not "):
        return Answer("choice", letter_last[2], label=letter_last[1].strip())
    choice = _CHOICE.fullmatch(text)
    if choice and not _NO_CHOICE.match(text):
        letter = choice["alone"] or choice["labelled"]
        return Answer("choice", letter.upper(), label=(choice["label"] or "").strip("() "))

    math = _PRICE_IN_SHORT.sub(lambda price: f"{price[1]} {_SHORT_SCALES[price[2].lower()]}", text)
    math = _ORDINAL.sub("", _ABOUT.sub("", math))
    left_side, right_side = _sides(math)
    currency = _CURRENCY.search(right_side)
    value, scale, unit = _split_unit(_CURRENCY.sub("", right_side))
    if currency and not is_measure(unit):
        unit = currency[0].strip()

    if _DATE_OR_TIME.fullmatch(value):
        return Answer("words", value.removeprefix("0"), unit=unit)
    number = parse_number(value)
    if number is not None:
        return Answer("number", value, number * scale, unit, left_side)
    has_only_letters = re.fullmatch(r"[^\W\d_]{2,}", value) and not left_side
    if has_only_letters or (_PROSE_WORD.search(value) and not _OPERATOR.search(value)):
        return Answer("words", as_words(text))
    if scale != 1:
        value = rf"({value}) \cdot {scale}"
    return Answer("formula", value, unit=unit, left_side=left_side)


def _sides(text: str) -> tuple[str, str]:
    """The left and right side of one equation, or a chain of them. Any other text is all right side."""
    exact, is_rounded, rounded = text.partition(r"\approx")
    if is_rounded and not re.search(r"[=,]|\bor\b", rounded):
        is_worked_out = re.search(r"[\\/^]", exact.rpartition("=")[2])  # `\sqrt{2} \approx 1.41`, not `x \approx 5`
        text = exact if is_worked_out else f"{exact}={rounded}"

    # `x=3 x=5` is a list, whatever stands between the two.
    variable = re.match(r"([A-Za-z]) ?=", text)
    if variable:
        text = re.sub(rf"(?<=[\d}})])(?: ?[/|&] ?| ?\\\\ ?| )(?={variable[1]} ?=)", ", ", text)

    left_side, _, right_side = text.rpartition("=")
    if _NO_SINGLE_EQUATION.search(left_side) or (left_side and re.search(r", |\bor\b", right_side)):
        return "", text.strip()
    if re.fullmatch(r" ?[A-Za-z]", right_side) and parse_number(left_side) is not None:  # `10 = b`
        return right_side.strip(), left_side.strip()
    return left_side.strip(), right_side.strip()


def _split_unit(text: str) -> tuple[str, Fraction, str]:
    """The value at the start of `text`, and the scale and the unit that end it."""
    for end in _END_OF_VALUE.finditer(text):
        value = text[: end.end()]
        rest = text[end.end() :]
        parsed = parse_unit(rest) if UNIT.fullmatch(rest) else None
        if parsed is None:
            continue
        scale, unit = parsed
        if scale != 1 or not _is_product(value, rest, unit):
            return value, scale, unit
    return text, Fraction(1), ""


def _is_product(value: str, rest: str, unit: str) -> bool:
    r"""Whether the letters in `rest` are variables, as in `2xy`, `2 m g` and `\pi r^2 h`, rather than that unit."""
    if not is_measure(unit):
        return bool(re.fullmatch(r"(?:[a-z]{3}| ?[a-z]{2})(?:\^.*)?", rest))
    is_one_letter = re.fullmatch(r" [A-Za-z](?:\^.*)?", rest)
    return bool(re.fullmatch(r"(?: [a-z]){2,}", rest) or (is_one_letter and VARIABLE.search(value)))
