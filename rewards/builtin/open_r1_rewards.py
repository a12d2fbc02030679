"""The rewards that open-r1's recipes name. Their parameters are named as those recipes' keys."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from rewards.builtin.format_and_length import text_of
from rewards.builtin.trl_rewards import cosine_scores, judge, repetition_score, solutions

# The keys of open-r1's recipes that set a reward's parameter, and the reward that each is for.
OPEN_R1_PARAMETERS = {
    "cosine_min_value_wrong": "cosine",
    "cosine_max_value_wrong": "cosine",
    "cosine_min_value_correct": "cosine",
    "cosine_max_value_correct": "cosine",
    "cosine_max_len": "cosine",
    "repetition_n_grams": "repetition_penalty",
    "repetition_max_penalty": "repetition_penalty",
}

_TAGS = ("<think>\n", "\n</think>\n", "\n<answer>\n", "\n</answer>")
_AFTER_THINKING = "\n</think>\n<answer>\n"
_ANSWER_END = re.compile(r"\n</answer>$", re.MULTILINE)  # open-r1 lets further lines follow
_STEP_MARK = re.compile(r"\A\d+\.|\n[-*]|Step \d+:|(?:First|Second|Next|Finally),")
_STEPS_FOR_FULL_SCORE = 3


def format(completions: Sequence[Any], **_: Any) -> list[float]:
    """Score 1 for `<think>...</think>` and then `<answer>...</answer>`, with each tag on a line of its own."""
    scores = []
    for text in map(text_of, completions):
        answer = text.removeprefix(_TAGS[0]).partition(_AFTER_THINKING)[2]
        scores.append(float(text.startswith(_TAGS[0]) and bool(_ANSWER_END.search(answer))))
    return scores


def tag_count(completions: Sequence[Any], **_: Any) -> list[float]:
    """A quarter for each of the four tags of `format` that comes exactly once, with its line breaks."""
    texts = map(text_of, completions)
    return [sum(text.count(tag) == 1 for tag in _TAGS) / len(_TAGS) for text in texts]


def reasoning_steps(completions: Sequence[Any], **_: Any) -> list[float]:
    """A third for each mark of a step, such as `Step 2:`, `Next,` or a bullet, and at most 1."""
    counts = [len(_STEP_MARK.findall(text_of(completion))) for completion in completions]
    return [min(1.0, count / _STEPS_FOR_FULL_SCORE) for count in counts]


def repetition_penalty(
    completions: Sequence[Any], repetition_n_grams: int = 3, repetition_max_penalty: float = -1.0, **_: Any
) -> list[float]:
    """As TRL's `repetition_penalty_reward`, but over words in lower case."""
    texts = map(text_of, completions)
    return [repetition_score(text.lower().split(), repetition_n_grams, repetition_max_penalty) for text in texts]


def cosine(
    completions: Sequence[Any],
    cosine_min_value_wrong: float = 0.0,
    cosine_max_value_wrong: float = -0.5,
    cosine_min_value_correct: float = 0.5,
    cosine_max_value_correct: float = 1.0,
    cosine_max_len: int = 1000,
    **columns: Any,
) -> list[float | None]:
    """As TRL's `cosine_scaled_reward`, but lengths are in characters, and the wave goes on past `cosine_max_len`."""
    return cosine_scores(
        [judge(text_of(text), gold).score for text, gold in zip(completions, solutions(columns), strict=True)],
        [len(text_of(completion)) / cosine_max_len for completion in completions],
        right=(cosine_max_value_correct, cosine_min_value_correct),
        wrong=(cosine_min_value_wrong, cosine_max_value_wrong),
    )
