"""What a reward is given: a row's completions, the progress of the run, and both as TRL's keyword arguments."""

from __future__ import annotations

import copy
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, Literal

from numpy.typing import NDArray

from rewards.message_text import Messages, content_of

InputFormat = Literal["auto", "text", "messages"]

# In the config of a reward model that was trained here: its `--prompt_format`, so that it is given text in that form.
TRAINED_PROMPT_FORMAT = "policy_zoo_prompt_format"
# What a function gets only in a run with episodes.
EPISODE_KEYWORDS = ("environments", "sampled_ids")


@dataclass(frozen=True)
class EpisodeInput:
    """The conversation of one multi-turn completion.

    Attributes:
        prompt: The messages that its first turn answers. A function gets them in place of the row's prompt.
        messages: The assistant's turns, and the observations between them. They are the function's completion.
        rewards: What its environment gave it, by the names in the Scorer's `environment_rewards`.
        environment: The live instance, which a function gets in `environments`. Only the row's `rank` has it.
        mask: For each of its token ids, whether the policy sampled it, as a list or an array. By default all were.
    """

    prompt: Messages
    messages: Messages
    rewards: dict[str, float]
    environment: Any = None
    mask: Sequence[bool] | NDArray[Any] | None = None


@dataclass(frozen=True)
class RewardInput:
    """One row of the data set with its completions, ready to be scored.

    Attributes:
        prompt: The row's prompt, as text or as a list of chat messages.
        columns: The row's columns by name, such as `answer`. A reward function gets each as a keyword argument.
        texts: The text of each completion.
        ids: The token ids of each completion, as a list or an array, in the order of `texts`.
        where: The row's location for error messages, such as `rows.csv, line 2`.
        episodes: If the completions are multi-turn, the conversation of each, in the order of `texts`.
        rank: The rank that has to score this row, as it has the episodes' environments. With None, any may.
            Only `Scorer.score` reads it: a `ScoringJob` scores a row in the rank that adds it.
    """

    prompt: str | list[dict[str, Any]]
    columns: dict[str, Any]
    texts: list[str]
    ids: Sequence[Sequence[int] | NDArray[Any]]
    where: str = "a row"
    episodes: list[EpisodeInput] | None = None
    rank: int | None = None

    @property
    def has_environments(self) -> bool:
        """Whether any of its episodes has a live environment in this process."""
        return any(episode.environment is not None for episode in self.episodes or [])

    def environment_scores(self, name: str) -> list[float | None]:
        """For each completion, what the environment reward `name` gave it, or None."""
        if self.episodes is None:
            return [None] * len(self.texts)
        return [episode.rewards.get(name) for episode in self.episodes]


@dataclass(frozen=True)
class TrainingProgress:
    """How far the run has come. A reward function gets it as `trainer_state`, with the field names that TRL has.

    Attributes:
        global_step: The number of optimizer steps that are done.
        max_steps: The number of optimizer steps in the full run.
        epoch: The number of passes over the training rows that are done, with a fraction for the current one.
    """

    global_step: int = 0
    max_steps: int = 1
    epoch: float = 0.0


def trl_keywords(
    batch: Sequence[RewardInput],
    columns: Collection[str],
    progress: TrainingProgress,
    input_format: InputFormat = "auto",
    with_ids: bool = True,
) -> dict[str, Any]:
    """The keyword arguments with which TRL would call a reward function on `batch`.

    Each one but `trainer_state` is a list with an entry for each completion. Every entry is a copy of its own, so
    the function may change one without changing another. Only `environments` has the objects themselves.

    Args:
        batch: The rows to score.
        columns: Columns to pass even if no row in `batch` has them. A row that lacks a column gives None.
        progress: What to pass as `trainer_state`.
        input_format: The form of `prompts` and `completions`. With `auto`, it is that of each row's prompt, and
            an episode is messages.
        with_ids: Whether to pass token ids, which are costly to turn into lists.
    """
    row_of_completion = [row for row in batch for _ in row.texts]
    names = set(columns).union(*(row.columns for row in batch)) - {"prompt"}

    keywords: dict[str, Any] = {}
    for name in sorted(names):
        keywords[name] = [copy.deepcopy(row.columns.get(name)) for row in row_of_completion]
    pairs = [pair for row in batch for pair in _prompts_and_completions(row, input_format)]
    keywords["prompts"] = [copy.deepcopy(prompt) for prompt, _ in pairs]
    keywords["completions"] = [completion for _, completion in pairs]
    if with_ids:
        keywords["completion_ids"] = [_as_list(ids) for row in batch for ids in row.ids]
    keywords["trainer_state"] = progress

    episodes: list[EpisodeInput | None] = []
    for row in batch:
        episodes += row.episodes if row.episodes else [None for _ in row.texts]
    if with_ids and any(episodes):
        keywords["sampled_ids"] = list(map(_sampled_ids, keywords["completion_ids"], episodes))
    if any(row.has_environments for row in batch):
        keywords["environments"] = [episode.environment if episode else None for episode in episodes]
    return keywords


def input_format_advice(error: BaseException, completions: Sequence[Any]) -> str:
    """A line to add to a reward's traceback, if `error` may come from expecting `completions` in the other form."""
    if not isinstance(error, TypeError | AttributeError | IndexError):
        return ""
    if any(isinstance(completion, str) for completion in completions) and re.search(r"\bstr(ing)?\b", str(error)):
        given, other = "text", "messages"
    elif any(isinstance(completion, list) for completion in completions) and re.search(r"'list'|\"list\"", str(error)):
        given, other = "messages", "text"
    else:
        return ""
    return f"\nIt got prompts and completions as {given}. If it expects {other}, give --reward_input_format {other}."


def _prompts_and_completions(row: RewardInput, input_format: InputFormat) -> list[tuple[Any, Any]]:
    """A pair for each completion. It is plain text after a plain-text prompt, and messages after a chat."""
    if row.episodes and input_format == "text":
        prompts = [_prompt_as("text", episode.prompt) for episode in row.episodes]
        return list(zip(prompts, row.texts, strict=True))
    if row.episodes:
        return [(episode.prompt, copy.deepcopy(episode.messages)) for episode in row.episodes]
    prompt = _prompt_as(input_format, row.prompt)
    if isinstance(prompt, str):
        return [(prompt, text) for text in row.texts]
    return [(prompt, [{"role": "assistant", "content": text}]) for text in row.texts]


def _prompt_as(input_format: InputFormat, prompt: str | Messages) -> str | Messages:
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}] if input_format == "messages" else prompt
    return "\n\n".join(map(content_of, prompt)) if input_format == "text" else prompt


def _sampled_ids(ids: list[int], episode: EpisodeInput | None) -> list[int]:
    if episode is None or episode.mask is None:
        return list(ids)
    return list(compress(ids, _as_list(episode.mask)))


def _as_list(values: Any) -> list[Any]:
    """A new list of Python's own numbers, which `list(array)` would not give."""
    return values.tolist() if hasattr(values, "tolist") else list(values)
