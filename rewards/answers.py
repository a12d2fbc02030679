"""Rewards that compare a completion with the row's gold answer."""

from __future__ import annotations

import re
import threading
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from rewards import numbers
from rewards.shape import text_of
from sharding import UserError

_BRACES = re.compile(r"\\boxed\s*\{|\\.|[{}]")
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*(\S.*)")
_DATE_OR_TIME = r"\d{4}-\d\d-\d\d|\d\d?:\d\d(?::\d\d)?"  # which would pass for a difference or a ratio
_BASE_OR_POWER = re.compile(r"(?:\d_|\\(?:mbox|text)\{[^{}]*\}\^)\{?(\d+)\}?$")  # which math-verify drops
_WORDS = re.compile(r"[^\W\d_]{2,}(?:[ '-][^\W\d_]+)*")


def gold_of(columns: Mapping[str, Any]) -> Any:
    """A row's `answer`, or else its `solution`, in any case. None if both are missing or blank."""
    folded = {name.strip().lower(): value for name, value in columns.items()} | dict(columns)
    values = (folded.get(name) for name in ("answer", "solution"))
    return next((x for x in values if x is not None and str(x).strip() and not (isinstance(x, float) and x != x)), None)


def _golds(answer: Sequence[Any] | None, columns: dict[str, Any]) -> list[Any]:
    given = columns | ({} if answer is None else {"answer": answer})
    if not (found := {name: x for name, x in given.items() if name.strip().lower() in ("answer", "solution")}):
        raise UserError("The reward needs a column `answer` or `solution`. Name yours with --answer_column.")
    return [gold_of(dict(zip(found, values, strict=True))) for values in zip(*found.values(), strict=True)]


def _marked(text: str) -> str | None:
    r"""What the last whole \boxed{} holds, or else the last <answer> tag."""
    opened: list[int | None] = []
    last = None
    for match in _BRACES.finditer(text):
        if match[0].endswith("{") and match[0] != r"\{":
            opened.append(match.end() if len(match[0]) > 1 else None)
        elif match[0] == "}" and opened and (start := opened.pop()) is not None:
            last = slice(start, match.start())
    return text[last] if last else next(reversed(_TAGGED.findall(text)), None)


def _final(text: str) -> str:
    marked = _marked(text)
    return next(reversed(_HASHES.findall(text)), text) if marked is None else marked


def _plain_case(text: str) -> str:
    return " ".join(re.sub(r"\\(?:text\w*|math\w+)\{([^{}]*)\}", r"\1", text).split()).strip("*$. ")


def _plain(text: str) -> str:
    return _plain_case(text).casefold()


def _seconds() -> int | None:
    """math-verify's time limit is a signal, which only the main thread gets."""
    return 5 if threading.current_thread() is threading.main_thread() else None


@lru_cache(maxsize=256)
def _parsed(text: str) -> list[Any]:
    from math_verify import parse

    return parse(text, parsing_timeout=_seconds())


def _same_maths(gold: str, given: str, is_final: bool) -> bool:
    from math_verify import verify

    if len({found for text in (gold, given) for found in _BASE_OR_POWER.findall(text)}) > 1:
        return False
    golds, answers = _parsed(rf"\boxed{{{gold.strip('$ ')}}}"), _parsed(rf"\boxed{{{given}}}" if is_final else given)
    if not verify(golds, answers, timeout_seconds=_seconds()):
        return False
    if not all(getattr(found[0], "is_number", False) and found[0].is_finite for found in (golds, answers)):
        return True
    try:  # it takes any two numbers near 0 for equal
        a, b = (found[0].evalf(30) for found in (golds, answers))
        return "%" in gold + given or bool(abs(a - b) <= 1e-5 * abs(a))
    except (TypeError, ArithmeticError):
        return True


def _is_right(text: str, answer: str) -> bool:
    text = text.rpartition("</think>")[2]
    if "<think>" in text:  # it never came to its answer
        return False
    gold, marked = _final(answer).strip(), _marked(text)
    formula = re.search(r"\$([^$]*\\(?:pi|sqrt)[^$]*)\$\D*$", text)  # whose last number is not its value
    if marked is None and formula and "####" not in text:
        marked = formula[1]
    if (number := numbers.value(gold)) is not None:
        given = numbers.final_term(text) if marked is None else marked.rpartition("=")[2]
        if (value := numbers.value(given)) is not None:
            return value == number
        if ":" in given or not given.strip():
            return False
        if re.fullmatch(r"[^\\]*[a-z]{2,} [^\\]*", given):  # a sentence in tags, which math-verify reads as a product
            return marked is not None and "\\boxed" not in text and _is_right(given, gold)
        return ("\\" in given or "^" in given) and _same_maths(gold, given, is_final=True)
    final = _final(text) if marked is None else marked
    if _plain(final) == _plain(gold):
        return True
    if re.fullmatch(_DATE_OR_TIME, gold):
        return [x.lstrip("0") for x in re.findall(rf"(?<!\d)(?:{_DATE_OR_TIME})", final)[-1:]] == [gold.lstrip("0")]
    if re.fullmatch(r"\(?[A-J]\)?", gold):  # a choice
        return bool(re.search(rf"(?:^|\b[Ii]s |: ?)[*(]*{gold.strip('()')}(?:[*)]*\.?\s*$|\))", _plain_case(final)))
    if _WORDS.fullmatch(_plain(gold)) or re.fullmatch(r"[\d.,]+ [a-z]+", _plain(gold)):
        return bool(re.search(rf"(?:\bis|:) [*\"']*{re.escape(_plain(gold))}[*\"']*$", _plain(final)))
    if marked is None and not re.search(r"[$\\]", final) and (term := numbers.final_term(text)) and "^" in term:
        return _same_maths(gold, term, is_final=True)
    is_bare = len(final) < 200 and not re.search(r"\$|(?<![\\a-z])[a-z]{2,} ", final, re.IGNORECASE)
    return bool(final.strip()) and _same_maths(gold, final, is_final=marked is not None or is_bare)


def accuracy(completions: Sequence[Any], answer: Sequence[Any] | None = None, **columns: Any) -> list[float | None]:
    r"""1 where a completion's final answer equals the row's `answer` or `solution`, else 0. None without a gold.

    Only the text after any `</think>` counts. The final answer is in the last `\boxed{}` or `<answer>` tag, or else
    after the last `####`, or else the last one in the text. A gold is an answer, or a solution that marks its answer in
    one of those ways. Plain numbers are compared exactly, dates, times, choices and words as text, and all else by
    math-verify.
    """
    pairs = zip(completions, _golds(answer, columns), strict=True)
    return [None if gold is None else float(_is_right(text_of(text), str(gold))) for text, gold in pairs]


def exact_match(completions: Sequence[Any], answer: Sequence[Any] | None = None, **columns: Any) -> list[float | None]:
    """1 where a completion, after any `</think>`, is the gold's very text but for the space around it."""
    pairs = zip(completions, _golds(answer, columns), strict=True)
    return [
        None if gold is None else float(text_of(text).rpartition("</think>")[2].strip() == str(gold).strip())
        for text, gold in pairs
    ]
