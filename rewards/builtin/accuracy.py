"""Rewards that compare a completion with the row's gold answer."""

from __future__ import annotations

import math
import re
import threading
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Any

from rewards.builtin.answer_extraction import after_thinking, closing_formula, final_answer, marked_answer
from rewards.builtin.format_and_length import text_of
from rewards.builtin.number_parsing import final_term, parse_number
from sharding import UserError

_GOLD_COLUMNS = ("answer", "solution")  # in order of preference

# Kinds of gold that are compared as text.
_DATE_OR_TIME = r"\d{4}-\d\d-\d\d|\d\d?:\d\d(?::\d\d)?"  # math-verify would read a subtraction or a ratio
_CHOICE = re.compile(r"\(?[A-J]\)?")  # `B` or `(B)`
_WORDS = re.compile(r"[^\W\d_]{2,}(?:[ '-][^\W\d_]+)*")  # letters only: `paris`, `new york`
_NUMBER_AND_WORD = re.compile(r"[\d.,]+ [a-z]+")  # `5 million`

_LATEX_STYLE = re.compile(r"\\(?:text\w*|math\w+)\{([^{}]*)\}")  # `\textbf{...}`, `\mathrm{...}` and the like
_SENTENCE = re.compile(r"[^\\]*[a-z]{2,} [^\\]*")  # has a word with a space after it, and no LaTeX command
_DOLLAR_OR_WORD = re.compile(r"\$|(?<![\\a-z])[a-z]{2,} ", re.IGNORECASE)  # a LaTeX command's name is not a word
_MAX_BARE_EXPRESSION = 200  # characters, from which a text is taken for prose

# The last digits in `52_8` (a base) or `15\mbox{ cm}^2` (a unit's power), both of which math-verify drops.
_BASE_OR_POWER = re.compile(r"(?:\d_|\\(?:mbox|text)\{[^{}]*\}\^)\{?(\d+)\}?$")
_MATH_VERIFY_SECONDS = 5
_RELATIVE_TOLERANCE = 1e-5


def accuracy(completions: Sequence[Any], answer: Sequence[Any] | None = None, **columns: Any) -> list[float | None]:
    r"""Score 1 for each completion whose final answer equals its gold, 0 for the others, and None without a gold.

    Only the text after any `</think>` counts. The final answer is in the last `\boxed{}` or `<answer>` tag, or else
    after the last `####`, or else the last one in the text. Plain numbers are compared exactly; dates, times, choices
    and words as text; and everything else by math-verify.

    Args:
        completions: Each is a string or a list of chat messages.
        answer: The gold for each completion: an answer, or a solution that marks its answer in one of those ways.
        **columns: The other columns. `solution` gives the gold where `answer` does not. Both names match in any case.
    """
    pairs = zip(completions, _golds(answer, columns), strict=True)
    return [None if gold is None else float(_is_correct(text_of(completion), str(gold))) for completion, gold in pairs]


def exact_match(completions: Sequence[Any], answer: Sequence[Any] | None = None, **columns: Any) -> list[float | None]:
    """Score 1 for each completion that is exactly its gold's text, 0 for the others, and None without a gold.

    Only the text after any `</think>` counts, and whitespace around either text is ignored.

    Args:
        completions: Each is a string or a list of chat messages.
        answer: The gold for each completion.
        **columns: The other columns. `solution` gives the gold where `answer` does not. Both names match in any case.
    """
    pairs = zip(completions, _golds(answer, columns), strict=True)
    return [None if gold is None else float(_is_exact(text_of(completion), str(gold))) for completion, gold in pairs]


def gold_of(columns: Mapping[str, Any]) -> Any:
    """The gold in a row's `columns`: its `answer`, or else its `solution`. None if both are missing or blank.

    The names match in any case, and a column with exactly that name comes first.
    """
    by_name = {name.strip().lower(): value for name, value in columns.items()}
    by_name.update(columns)
    for name in _GOLD_COLUMNS:
        value = by_name.get(name)
        if not _is_blank(value):
            return value
    return None


def _is_blank(value: Any) -> bool:
    is_nan = isinstance(value, float) and math.isnan(value)
    return value is None or is_nan or not str(value).strip()


def _golds(answer: Sequence[Any] | None, columns: dict[str, Any]) -> list[Any]:
    """The gold for each completion, from keyword arguments that each have a value for each completion."""
    if answer is not None:
        columns = columns | {"answer": answer}
    gold_columns = {name: values for name, values in columns.items() if name.strip().lower() in _GOLD_COLUMNS}
    if not gold_columns:
        raise UserError("The reward needs a column `answer` or `solution`. Name yours with --answer_column.")
    rows = zip(*gold_columns.values(), strict=True)
    return [gold_of(dict(zip(gold_columns, row, strict=True))) for row in rows]


def _is_exact(completion: str, gold: str) -> bool:
    return after_thinking(completion).strip() == gold.strip()


def _is_correct(completion: str, solution: str) -> bool:
    """Find the answer in both texts, and compare them in the way that suits the kind of gold."""
    text = after_thinking(completion)
    if "<think>" in text:  # it was still thinking when it ended
        return False
    gold = final_answer(solution).strip()
    marked = marked_answer(text)
    if marked is None and "####" not in text:
        marked = closing_formula(text)

    gold_number = parse_number(gold)
    if gold_number is not None:
        return _matches_number(text, marked, gold, gold_number)

    final = final_answer(text) if marked is None else marked
    gold_words = _without_markup(gold).casefold()
    final_words = _without_markup(final).casefold()
    if final_words == gold_words:
        return True
    if re.fullmatch(_DATE_OR_TIME, gold):
        return _matches_date_or_time(final, gold)
    if _CHOICE.fullmatch(gold):
        return _matches_choice(final, gold)
    if _WORDS.fullmatch(gold_words) or _NUMBER_AND_WORD.fullmatch(gold_words):
        return _matches_words(final_words, gold_words)
    return _matches_expression(text, final, gold, is_marked=marked is not None)


def _without_markup(text: str) -> str:
    """The text with single spaces, without LaTeX's font commands, and without `*`, `$` or a full stop around it."""
    words = _LATEX_STYLE.sub(r"\1", text).split()
    return " ".join(words).strip("*$. ")


def _matches_number(text: str, marked: str | None, gold: str, gold_number: Fraction) -> bool:
    """Compare with a gold that is a plain number. `marked` is the marked answer in `text`, if there is one."""
    given = final_term(text) if marked is None else marked.rpartition("=")[2]  # `x = 5` gives 5
    given_number = parse_number(given)
    if given_number is not None:
        return given_number == gold_number
    if ":" in given or not given.strip():  # a time or a ratio, or no answer at all
        return False
    if _SENTENCE.fullmatch(given):
        # math-verify would multiply its letters. A sentence in <answer> tags is searched like a completion.
        is_in_tags = marked is not None and "\\boxed" not in text
        return is_in_tags and _is_correct(given, gold)
    is_expression = "\\" in given or "^" in given  # such as `\sqrt{16}` or `2^{10}`
    return is_expression and _is_equivalent(gold, given, is_only_answer=True)


def _matches_date_or_time(final: str, gold: str) -> bool:
    """Whether the last date or time in `final` is the gold, where `01:00` equals `1:00`."""
    found = re.findall(rf"(?<!\d)(?:{_DATE_OR_TIME})", final)
    return bool(found) and found[-1].lstrip("0") == gold.lstrip("0")


def _matches_choice(final: str, gold: str) -> bool:
    """Whether `final` picks the gold's letter, as in `B`, `The answer is (B).` or `Answer: B) Paris`."""
    letter = gold.strip("()")
    before = r"(?:^|\b[Ii]s |: ?)[*(]*"  # the start, `is` or a colon, and then any bold or bracket
    after = r"(?:[*)]*\.?\s*$|\))"  # the end of the text, or a closing bracket
    return bool(re.search(before + letter + after, _without_markup(final)))


def _matches_words(final: str, gold: str) -> bool:
    """Whether `final` ends with `is GOLD` or `: GOLD`, where the gold may be in bold or in quotes."""
    bold_or_quotes = r"[*\"']*"
    return bool(re.search(rf"(?:\bis|:) {bold_or_quotes}{re.escape(gold)}{bold_or_quotes}$", final))


def _matches_expression(text: str, final: str, gold: str, is_marked: bool) -> bool:
    """Compare with a gold of any other kind, such as a formula, a tuple or an interval, by math-verify."""
    has_latex = "$" in final or "\\" in final
    if not is_marked and not has_latex:
        term = final_term(text)
        if "^" in term:  # a power in plain text, such as `1/2^98`
            return _is_equivalent(gold, term, is_only_answer=True)
    if not final.strip():
        return False
    is_bare_expression = len(final) < _MAX_BARE_EXPRESSION and not _DOLLAR_OR_WORD.search(final)
    return _is_equivalent(gold, final, is_only_answer=is_marked or is_bare_expression)


def _is_equivalent(gold: str, given: str, is_only_answer: bool) -> bool:
    """Whether math-verify finds the two equal, with guards for the cases in which it is too lenient.

    With `is_only_answer`, all of `given` is parsed as one expression. Without, math-verify searches it for an answer.
    """
    from math_verify import verify

    bases_or_powers = {*_BASE_OR_POWER.findall(gold), *_BASE_OR_POWER.findall(given)}
    if len(bases_or_powers) > 1:
        return False
    parsed_gold = _parse(_boxed(gold.strip("$ ")))
    parsed_given = _parse(_boxed(given) if is_only_answer else given)
    if not verify(parsed_gold, parsed_given, timeout_seconds=_time_limit()):
        return False
    if not (_is_finite_number(parsed_gold[0]) and _is_finite_number(parsed_given[0])):
        return True

    # math-verify takes any two numbers near 0 for equal, so check their relative difference too.
    try:
        gold_value = parsed_gold[0].evalf(30)
        given_value = parsed_given[0].evalf(30)
        if "%" in gold or "%" in given:  # math-verify lets `10%` equal 10, though their values differ
            return True
        return bool(abs(gold_value - given_value) <= _RELATIVE_TOLERANCE * abs(gold_value))
    except (TypeError, ArithmeticError):
        return True


def _boxed(expression: str) -> str:
    return r"\boxed{" + expression + "}"


def _is_finite_number(parsed: Any) -> bool:
    return bool(getattr(parsed, "is_number", False) and parsed.is_finite)


@lru_cache(maxsize=256)
def _parse(text: str) -> list[Any]:
    """math-verify's readings of the text, the best first. Cached, because a row's completions share their gold."""
    from math_verify import parse

    return parse(text, parsing_timeout=_time_limit())


def _time_limit() -> int | None:
    """math-verify enforces its limit with a signal, which only the main thread can receive."""
    return _MATH_VERIFY_SECONDS if threading.current_thread() is threading.main_thread() else None
