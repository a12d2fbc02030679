"""Finding a row's gold, and the answers that it accepts, whatever its type."""

from __future__ import annotations

import ast
import datetime
import json
import math
import numbers
import re
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import Any

import numpy as np

from rewards.builtin.answer_extraction import after_thinking, final_answer, marked_answers
from rewards.builtin.answer_parsing import Answer, parse_answer
from rewards.builtin.markup import plain_text

GOLD_COLUMNS = ("answer", "solution", "reward_model")  # in order of preference. The last is verl's

# Where a dict keeps its gold: as in verl, in general, in SQuAD, and in TriviaQA. The first group with a value counts.
_GOLD_FIELDS = (("ground_truth",), ("answer",), ("answers",), ("solution",), ("text",), ("value", "aliases"))
_SCALARS = (str, numbers.Real, Decimal, datetime.date, datetime.time)
_MAX_GOLD_WORDS = 30  # a longer text is no answer that a model would give word for word
_HAS_MARK = re.compile(r"\\boxed|<answer>|####")


class UnusableGold(ValueError):
    """A gold that holds no answer to compare with. Its text follows a row's location."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"has a gold that cannot be judged: {problem}. Name the final answer with --answer_column.")


def gold_of(columns: Mapping[str, Any]) -> Any:
    """The gold in a row's `columns`: its `answer`, or else its `solution`, or else verl's `reward_model.ground_truth`.

    Of a list or a dict, it is the first accepted answer. None if there is no gold, or none that can be judged.
    The names match in any case, and a column with exactly that name comes first.
    """
    try:
        accepted = accepted_golds(columns)
    except UnusableGold:
        return None
    return accepted[0] if accepted else None


def gold_objection(columns: Mapping[str, Any], reward: str) -> str | None:
    """Why the built-in `reward` cannot score a row with these `columns`, or None if it can."""
    try:
        accepted = accepted_golds(columns)
        for gold in accepted:
            # Only a long text without marks can fail, and reading every solution would slow the data's loading.
            if reward == "accuracy" and isinstance(gold, str) and not _HAS_MARK.search(gold) and _is_long(gold):
                gold_answers(gold)
    except UnusableGold as error:
        return str(error)
    return None if accepted else f"has no `answer` or `solution` for {reward}; --answer_column names another column."


def accepted_golds(columns: Mapping[str, Any]) -> list[Any]:
    """The texts, numbers, truth values or dates that a row's gold accepts. Empty if the row has no gold."""
    by_name = {name.strip().lower(): value for name, value in columns.items()}
    by_name.update(columns)
    for name in GOLD_COLUMNS:
        gold = _from_cell(by_name.get(name))
        if name == "reward_model" and not isinstance(gold, Mapping):  # it may just name a model
            continue
        accepted = _scalars(gold)
        if accepted:
            return accepted
    return []


def gold_answers(gold: Any) -> list[Answer]:
    """The answers that score for one of the `accepted_golds`."""
    texts = [str(gold)]
    if isinstance(gold, bool):
        texts.append("yes" if gold else "no")
    elif isinstance(gold, float) and math.isinf(gold):
        texts.append(r"\infty" if gold > 0 else r"-\infty")
    elif isinstance(gold, float) and 1e-30 < abs(gold) < 2**24 and float(np.float32(gold)) == gold:
        texts.append(str(np.float32(gold)))  # a float32 column gives 0.1 as 0.10000000149011612
    elif isinstance(gold, datetime.datetime) and gold.time() == datetime.time.min:
        texts.append(str(gold.date()))
    elif isinstance(gold, datetime.time) and gold.second == 0:
        texts.append(f"{gold:%H:%M}")
    return [_read_gold(text) for text in texts]


def parse_literal(cell: str) -> Any:
    """The value that a table's `cell` holds as JSON, or as Python writes it, which pandas does. None if neither."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError):
            return parse(cell)
    return None


def _from_cell(gold: Any) -> Any:
    """verl's dict, if `gold` is that as the text of a CSV cell. Any other text is a gold as it is written."""
    if isinstance(gold, str) and gold.startswith("{") and "ground_truth" in gold:
        parsed = parse_literal(gold)
        if parsed is None:
            raise UnusableGold(f"{reprlib.repr(gold)} is no valid JSON")
        return parsed
    return gold


def _scalars(gold: Any) -> list[Any]:
    """The values inside `gold` that are not blank."""
    if isinstance(gold, np.floating):
        gold = float(str(gold))  # float() alone would add digits to a float32
    elif isinstance(gold, np.ndarray | np.generic):
        gold = gold.tolist()

    if isinstance(gold, Mapping):
        return _scalars_of_dict(gold)
    if isinstance(gold, list | tuple | set | frozenset):
        if any(isinstance(item, list | tuple | np.ndarray) for item in gold):
            raise UnusableGold(f"{reprlib.repr(gold)} is a list of lists, not of accepted answers")
        items = sorted(gold, key=str) if isinstance(gold, set | frozenset) else gold
        return [scalar for item in items for scalar in _scalars(item)]
    if gold is None or (isinstance(gold, float | Decimal) and math.isnan(gold)):
        return []
    if not isinstance(gold, _SCALARS):
        raise UnusableGold(f"{reprlib.repr(gold)} is of the type {type(gold).__name__}")
    return [gold] if str(gold).strip() else []


def _scalars_of_dict(gold: Mapping[Any, Any]) -> list[Any]:
    if gold.keys() == {"target"}:  # verl's question answering. Beside `numbers`, as in Countdown, it is no answer
        return _scalars(gold["target"])
    if gold.get("role") == "assistant":
        return _scalars(gold.get("content"))
    known = [fields for fields in _GOLD_FIELDS if fields[0] in gold]
    if gold and not known:
        names = ", ".join(fields[0] for fields in _GOLD_FIELDS)
        raise UnusableGold(f"its fields are {reprlib.repr(list(gold))}, and none is one of {names}")
    for fields in known:
        accepted = [scalar for field in fields for scalar in _scalars(gold.get(field))]
        if accepted:
            return accepted
    return []


@lru_cache(maxsize=256)
def _read_gold(gold: str) -> Answer:
    """The answer that a solution marks or ends with. A shorter gold is an answer as it stands."""
    text = plain_text(after_thinking(gold))
    marked = marked_answers(text)
    if marked:
        # A solution is trusted where a completion would be taken to hedge.
        return (final_answer(text) or max(marked, key=lambda candidate: (candidate.mark, candidate.start))).answer

    answer = parse_answer(text)
    is_sentence = len(re.findall(r"\b[a-z]{2,} ", text)) >= 2 and (text.endswith(".") or "\n" in text)
    last = final_answer(text) if is_sentence or _is_long(gold) else None
    if last and last.answer.is_math and not re.search(r"[.\n]\s*\w", text[last.end :]):
        return last.answer
    if _is_long(gold) and not _HAS_MARK.search(gold):
        raise UnusableGold(rf"{reprlib.repr(gold)} is a long text with no \boxed{{}}, <answer> or #### in it")
    return answer


def _is_long(text: str) -> bool:
    return len(re.findall(r"(?<![\\\w])[^\W\d_]{2,}", text)) > _MAX_GOLD_WORDS
