"""The rewards of `trl.rewards`, with TRL's names and scores. Each takes completions as text or as messages.

TRL builds three of them with a `get_` function. That function's arguments are parameters of the reward here, so
`--reward_kwargs` sets them. Of an episode, those that read tokens read only the `sampled_ids`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any, NamedTuple

from rewards.builtin.equivalence import math_verify_time_limit
from rewards.builtin.format_and_length import TokenIds, text_of
from rewards.builtin.golds import gold_of
from sharding import UserError

LogExtra = Callable[[str, list[Any]], None]


class Verdict(NamedTuple):
    """A `score`, or None if the gold cannot be read, and how math-verify has read the `gold` and the `answer`."""

    score: float | None
    gold: str
    answer: str


_STILL_REASONING = Verdict(0.0, "[incomplete reasoning]", "[incomplete reasoning]")


def accuracy_reward(
    completions: Sequence[Any], log_extra: LogExtra | None = None, **columns: Any
) -> list[float | None]:
    r"""Score 1 if math-verify finds the gold in a completion's `\boxed{}` or stated answer, and 0 if not.

    The gold is the row's `solution`, or else its `answer`. If math-verify cannot read it, there is no score.
    """
    golds = solutions(columns)
    verdicts = [judge(text_of(completion), gold) for completion, gold in zip(completions, golds, strict=True)]
    return _logged_scores(verdicts, golds, log_extra)


def reasoning_accuracy_reward(
    completions: Sequence[Any],
    reasoning_delimiters: Sequence[str] | None = None,
    log_extra: LogExtra | None = None,
    **columns: Any,
) -> list[float | None]:
    """`accuracy_reward` of the text after the reasoning. A completion with none of `reasoning_delimiters` scores 0."""
    if reasoning_delimiters is None:
        reasoning_delimiters = ["</think>"]
    elif isinstance(reasoning_delimiters, str):
        reasoning_delimiters = [reasoning_delimiters]
    golds = solutions(columns)
    verdicts = []
    for text, gold in zip(map(text_of, completions), golds, strict=True):
        delimiter = next((candidate for candidate in reasoning_delimiters if candidate in text), None)
        verdicts.append(judge(text.rpartition(delimiter)[2], gold) if delimiter else _STILL_REASONING)
    return _logged_scores(verdicts, golds, log_extra)


def think_format_reward(completions: Sequence[Any], **_: Any) -> list[float]:
    """Score 1 for a completion that starts with its only `<think>`, and closes it. No answer has to follow."""
    texts = map(text_of, completions)
    return [float(text.rfind("<think>") == 0 and "</think>" in text) for text in texts]


def soft_overlong_punishment_reward(
    completion_ids: TokenIds,
    max_completion_len: int = 1280,
    soft_punish_cache: int = 256,
    sampled_ids: TokenIds = (),
    **_: Any,
) -> list[float]:
    """0, and then down to -1 over the last `soft_punish_cache` tokens. The defaults are those of TRL's CLI."""
    excesses = [len(ids) - (max_completion_len - soft_punish_cache) for ids in sampled_ids or completion_ids]
    return [max(-1.0, -excess / max(1, soft_punish_cache)) if excess > 0 else 0.0 for excess in excesses]


def repetition_penalty_reward(
    completion_ids: TokenIds, ngram_size: int = 3, max_penalty: float = -1.0, sampled_ids: TokenIds = (), **_: Any
) -> list[float]:
    """`max_penalty` times the share of a completion's n-grams of tokens that repeat an earlier one."""
    return [repetition_score(ids, ngram_size, max_penalty) for ids in sampled_ids or completion_ids]


def cosine_scaled_reward(
    completions: Sequence[Any],
    completion_ids: TokenIds,
    max_completion_length: int | None = None,
    max_len: int | None = None,
    min_value_wrong: float = -1.0,
    max_value_wrong: float = -0.5,
    min_value_correct: float = 0.5,
    max_value_correct: float = 1.0,
    sampled_ids: TokenIds = (),
    **columns: Any,
) -> list[float | None]:
    """`accuracy_reward`, scaled so that a right answer gains from being short, and a wrong one from being long.

    The scale ends at `max_len` tokens, by default `max_completion_length`.
    """
    longest = max_len or max_completion_length
    if not longest:
        raise UserError("The reward cosine_scaled_reward needs `max_len`. Give it in --reward_kwargs.")
    return cosine_scores(
        [judge(text_of(text), gold).score for text, gold in zip(completions, solutions(columns), strict=True)],
        [min(1.0, len(ids) / longest) for ids in sampled_ids or completion_ids],
        right=(max_value_correct, min_value_correct),
        wrong=(min_value_wrong, max_value_wrong),
    )


def cosine_scores(
    accuracies: Sequence[float | None], lengths: Sequence[float], right: tuple[float, float], wrong: tuple[float, float]
) -> list[float | None]:
    """Half a cosine wave over `lengths`. `right` and `wrong` each give the scores at the lengths 0 and 1."""
    scores: list[float | None] = []
    for accuracy, length in zip(accuracies, lengths, strict=True):
        if_short, if_long = right if accuracy else wrong
        shortness = (1 + math.cos(math.pi * length)) / 2
        scores.append(None if accuracy is None else if_long + shortness * (if_short - if_long))
    return scores


def repetition_score(items: Sequence[Hashable], size: int, max_penalty: float) -> float:
    """`max_penalty` times the share of the runs of `size` of the `items` that repeat an earlier run."""
    if max_penalty > 0 or size < 1:
        raise UserError(
            f"A repetition penalty needs n-grams of at least 1 and a penalty of at most 0, not {size} and "
            f"{max_penalty}. Check --reward_kwargs."
        )
    ngrams = [tuple(items[start : start + size]) for start in range(len(items) - size + 1)]
    repeats = len(ngrams) - len(set(ngrams))
    return max_penalty * repeats / len(ngrams) if repeats else 0.0


def solutions(columns: dict[str, Any]) -> list[str]:
    """Each completion's gold as text. Unlike `accuracy`, TRL's rewards prefer `solution` to `answer`.

    A blank gold gets no score, as in TRL. Only a row without a `solution` falls back on the next column.
    """
    names = solution_columns(columns)
    if not names:
        raise UserError("The reward needs a column `solution` or `answer`. Name yours with --answer_column.")
    golds = []
    for values in zip(*(columns[name] for name in names), strict=True):
        cells = [{name: value} for name, value in zip(names, values, strict=True) if value is not None]
        gold = gold_of(cells[0]) if cells else None
        golds.append("" if gold is None else str(gold))
    return golds


def solution_columns(columns: Collection[str]) -> list[str]:
    """Those of `columns` that may hold the gold, in TRL's order of preference."""
    preferred = ("solution", "answer", "reward_model")
    return [column for name in preferred for column in columns if column.strip().lower() == name]


def judge(text: str, gold: str) -> Verdict:
    """math-verify's verdict on the answer in `text`."""
    from math_verify import parse, verify

    parsed_gold = _parse_solution(gold)
    if not parsed_gold:
        return Verdict(None, "[unparseable]", "[skipped]")
    seconds = math_verify_time_limit()
    parsed = parse(text, [_marked_latex()], extraction_mode="first_match", parsing_timeout=seconds)
    is_right = verify(parsed_gold, parsed, timeout_seconds=seconds)
    return Verdict(float(is_right), str(parsed_gold), str(parsed) if parsed else "[unparseable]")


@lru_cache(maxsize=256)
def _parse_solution(gold: str) -> list[Any]:
    from math_verify import parse

    return parse(gold, parsing_timeout=math_verify_time_limit())


@cache
def _marked_latex() -> Any:
    """Settings under which math-verify takes only LaTeX that is boxed or announced, and repairs nothing but units."""
    from math_verify import LatexExtractionConfig

    config = LatexExtractionConfig(try_extract_without_anchor=False, boxed_match_priority=0)
    normalization_class = type(config.normalization_config)
    return replace(config, normalization_config=normalization_class(units=True))


def _logged_scores(verdicts: list[Verdict], golds: list[str], log_extra: LogExtra | None) -> list[float | None]:
    if log_extra:
        log_extra("solution", golds)
        log_extra("gold_parsed", [verdict.gold for verdict in verdicts])
        log_extra("answer_parsed", [verdict.answer for verdict in verdicts])
    return [verdict.score for verdict in verdicts]
