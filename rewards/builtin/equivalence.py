"""Whether two answers are the same. Formulas go to math-verify, with guards where it is too lenient."""

from __future__ import annotations

import math
import re
import threading
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any

from rewards.builtin.answer_parsing import VARIABLE, Answer, as_words
from rewards.builtin.unit_parsing import size_of

_MATH_VERIFY_SECONDS = 5
_RELATIVE_TOLERANCE = 1e-5
_FLOAT_PRECISION = Fraction(1, 10**14)
_BASE = re.compile(r"\d_\{?(\d+)")  # the 8 in `52_8`, which math-verify drops
_ARITHMETIC = re.compile(r"(?:[-+*/()., \d]|\\(?:times|cdot|div))+")
_NO_CONSTANT = re.compile(r"[,;=<>]|(?<![\\A-Za-z])(?!(?:e|i|pi|sin|cos|tan|log|ln)\b)[A-Za-z]")


def is_same(given: Answer, gold: Answer) -> bool:
    """Whether the `given` answer is the `gold`. Either may leave out the unit, but two units must be the same."""
    if given.unit and gold.unit and given.unit != gold.unit:
        return False
    if given.kind == gold.kind == "choice":
        labels_differ = given.label and gold.label and as_words(given.label) != as_words(gold.label)
        return given.value == gold.value and not labels_differ
    if not (given.is_math and gold.is_math):
        return given.kind == gold.kind and given.value == gold.value

    if VARIABLE.search(gold.left_side):  # `x = 5` takes 5 but not `y = 5`, and `x + y = 5` takes neither
        return _is_equivalent(given.equation, gold.equation)
    if given.number is not None and gold.number is not None:
        return _is_same_number(_as_written_in(gold.unit, given.number, given.unit), gold.number)
    if gold.kind == "number" and _ARITHMETIC.fullmatch(given.value):
        return False  # or else repeating the question `3 + 4` would answer it
    if "number" in (given.kind, gold.kind) and not (is_constant(given) and is_constant(gold)):
        return False  # math-verify would take `7 cm, 7 km` for 7
    return _is_equivalent(_formula(given), _formula(gold))


def restates(first: Answer, second: Answer) -> bool:
    """Whether two answers in one completion say the same, if only after rounding or in other units."""
    if first.kind == second.kind == "choice":
        return first.value == second.value
    if is_same(first, second) or is_same(second, first):
        return True
    if not (first.is_math and second.is_math):
        return False

    first_dimension, first_size = size_of(first.unit)
    second_dimension, second_size = size_of(second.unit)
    if first_dimension and second_dimension and first_dimension != second_dimension:
        return False
    if bool(first_dimension) != bool(second_dimension):
        first_size = second_size = 1
    difference = abs(_approximate(first) * first_size - _approximate(second) * second_size)
    if first_size == second_size and not re.search(r"[^-\d.,]", first.value + second.value):
        return difference == 0  # neither of two decimals is the exact form of the other
    return difference <= max(_rounding_error(first) * first_size, _rounding_error(second) * second_size)


def _as_written_in(gold_unit: str, number: Fraction, unit: str) -> Fraction:
    """The number as it would stand before the gold's unit. That differs only if one of the two is a percentage.

    `35%` could stand for 35 or for 0.35, and only one may score. From 1 up the percent sign is a unit like any other.
    Below 1 it means hundredths: `0.35%` is not 0.35, and `0.35` is 35%.
    """
    if abs(number) >= 1 or (unit == "%") == (gold_unit == "%"):
        return number
    return number / 100 if unit == "%" else number * 100


def _is_same_number(given: Fraction, gold: Fraction) -> bool:
    """Exactly equal, unless the gold has all the digits of a float, as 0.30000000000000004 has."""
    is_float = gold.denominator * _FLOAT_PRECISION >= 1
    return given == gold or (is_float and abs(given - gold) <= _FLOAT_PRECISION * abs(gold))


def is_constant(answer: Answer) -> bool:
    """Whether it has no variable, and is no list or relation."""
    return answer.number is not None or not _NO_CONSTANT.search(answer.value)


def _formula(answer: Answer) -> str:
    """The answer for math-verify. A decimal stays one, so that it may equal a formula to six places."""
    if answer.number is None or re.fullmatch(r"-?\d*\.\d{5,}", answer.value):
        return answer.value
    return str(answer.number)


def _approximate(answer: Answer) -> float:
    """The answer's value, or NaN if it has none."""
    if not is_constant(answer) or _BASE.search(answer.value):
        return math.nan
    try:
        return float(_value(_parse(answer.value)) if answer.number is None else answer.number)
    except (TypeError, ArithmeticError):
        return math.nan


def _rounding_error(answer: Answer) -> float:
    """Half a unit of a decimal's last place. Any other answer is exact."""
    decimals = re.fullmatch(r"-?[\d,]*\.(\d+)", answer.value)
    return 0.5 * 10 ** -len(decimals[1]) if decimals else 1e-9 * abs(_approximate(answer))


def _is_equivalent(given: str, gold: str) -> bool:
    if given == gold:
        return True
    given_bases = set(_BASE.findall(given))
    gold_bases = set(_BASE.findall(gold))
    if len(given_bases | gold_bases) > 1 and given_bases != gold_bases:
        return False

    from math_verify import verify

    parsed_given = _parse(given)
    parsed_gold = _parse(gold)
    if given.startswith("(") and _is_set(parsed_gold) and not _is_set(parsed_given):
        # math-verify would let the pair `(3, 5)` equal the set `5, 3`.
        parsed_gold = _parse(f"({gold})")
        if gold.startswith(r"\{"):
            return False
    # math-verify takes any two numbers near 0 for equal, and is slow to find that two others differ.
    with suppress(TypeError, ArithmeticError):  # unless both are numbers
        gold_value = _value(parsed_gold)
        if abs(gold_value - _value(parsed_given)) > _RELATIVE_TOLERANCE * abs(gold_value):
            return False
    return bool(verify(parsed_gold, parsed_given, timeout_seconds=math_verify_time_limit()))


def _is_set(readings: list[Any]) -> bool:
    return bool(readings and getattr(readings[0], "is_FiniteSet", False) and len(readings[0]) > 1)


def _value(readings: list[Any]) -> Any:
    """The value of a parsed formula, to 30 digits. Raises TypeError if it is no finite number."""
    from math_verify.errors import TimeoutException
    from math_verify.utils import timeout

    def evaluate() -> Any:
        if not (readings and getattr(readings[0], "is_number", False) and readings[0].is_finite):
            raise TypeError("no finite number")
        return readings[0].evalf(30)

    try:
        return timeout(math_verify_time_limit())(evaluate)()
    except (TimeoutException, MemoryError, RecursionError, ValueError) as error:  # as for a tower of powers
        raise OverflowError from error


@lru_cache(maxsize=256)
def _parse(formula: str) -> list[Any]:
    """math-verify's readings of all of `formula`, the best first. Cached, as a row's completions share their gold."""
    from math_verify import parse

    boxed = r"\boxed{" + formula.replace("%", r"\%").replace("°", r"^\circ") + "}"
    return parse(boxed, [_whole_box()], extraction_mode="first_match", parsing_timeout=math_verify_time_limit())


@cache
def _whole_box() -> Any:
    """Settings under which math-verify reads a box or nothing, and drops no unit.

    By default, it searches a box that it cannot read for any part that it can.
    """
    from math_verify import LatexExtractionConfig

    config = LatexExtractionConfig(try_extract_without_anchor=False, boxed_match_priority=0)
    return replace(config, normalization_config=replace(config.normalization_config, units=False))


def announced_letter(sentence: str, letter: str) -> bool:
    """Whether math-verify's extraction of choices finds that `sentence` gives `letter` as its answer."""
    from math_verify import StringExtractionConfig, parse

    config = StringExtractionConfig(strings=(letter,), try_extract_without_anchor=False)
    return bool(parse(sentence, [config], parsing_timeout=math_verify_time_limit()))


def math_verify_time_limit() -> int | None:
    """math-verify enforces its limit with a signal, which only the main thread can receive."""
    return _MATH_VERIFY_SECONDS if threading.current_thread() is threading.main_thread() else None
