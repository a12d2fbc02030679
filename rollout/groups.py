"""The data that flows through training: a prompt with its completions."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Literal, Self, cast

import numpy as np
from numpy.typing import NDArray

from rollout.token_storage import (
    FieldOnDemand,
    TokenArrays,
    TokenSummary,
    exact_floats,
    hash_ids,
    raise_in_another_rank,
    read_only,
)

if TYPE_CHECKING:
    from torch import Tensor

    from rollout.logprobs.microbatches import MicroBatch

Text = str | list[dict[str, Any]]  # plain text, or chat messages
Ending = Literal["done", "max_turns", "max_length", "timeout", "error"]


@dataclass(kw_only=True)
class Episode:
    """What happened in a multi-turn completion. All of its values are plain JSON.

    Attributes:
        prompt: The messages that the first turn answers: the row's prompt, with any first observation.
        messages: The conversation after them: the assistant's turns, and the observations between those.
        ending: Why it ended. It is `done` if the environment said so, or if the assistant called no more tools.
        error: For a `timeout` or an `error`, what went wrong.
        rewards: The sum of the environment's rewards, by the name of its class. It is empty if that gives none.
        turns: The number of assistant turns.
        sampled_tokens: The number of tokens in those turns.
        opening_tokens: How many of the completion's first `ids` belong to `prompt`. There are some only if the
            episodes of a group have different first observations, as the group's prompt is just what they share.
        tool_calls: The number of tool calls that were answered, with the malformed ones.
        tool_errors: How many of them were malformed, or raised.
        cut_observations: The number of observations that were cut to fit.
    """

    prompt: list[dict[str, Any]] = field(default_factory=list)
    messages: list[dict[str, Any]] = field(default_factory=list)
    ending: Ending = "done"
    error: str = ""
    rewards: dict[str, float] = field(default_factory=dict)
    turns: int = 0
    sampled_tokens: int = 0
    opening_tokens: int = 0
    tool_calls: int = 0
    tool_errors: int = 0
    cut_observations: int = 0

    @property
    def failed(self) -> bool:
        """Whether the environment hung or raised. Such an episode has no reward, and no token in its mask."""
        return self.ending in ("timeout", "error")


@dataclass(frozen=True)
class ChatContext:
    """What the chat template was given for a prompt, so that an episode can go on from it.

    Attributes:
        messages: The prompt's messages, with the system prompt and the history.
        tools: The JSON schemas of the tools that the prompt offers.
        variables: The row's own variables for the chat template.
    """

    messages: list[dict[str, Any]]
    tools: list[Any]
    variables: dict[str, Any]


@dataclass(eq=False)
class Completion:
    """The tokens that follow a prompt, either sampled or given by the data set.

    Its fields are filled in as it passes through sampling, the rewards and the update. Each per-token field has one
    entry for each of `ids`. Log-probs are those of the full distribution at the sampling temperature, before top-k,
    top-p, min-p and the repetition penalty. Completions are compared and hashed by identity.

    In a training step, a sample's per-token fields and its text are only in the ranks that sample it or train on it,
    unless the algorithm `reads_all_tokens`. Its other fields, and properties such as `length`, are in all ranks.

    Attributes:
        ids: The token ids, including the end token if there is one.
        mask: For each token, whether it counts in the loss. By default all do.
        finished: Whether it ends with an end token or a stop string. It is False if a length limit cut it off.
        text: A sampled completion's decoded text.
        reward: The weighted sum of `scores`, or None if it has no reward.
        scores: Each reward function's score before weighting, by the function's name.
        extras: Other values that the reward functions logged for it.
        advantage: Its advantage, which the algorithm sets.
        sampling_logps: Each token's log-prob according to the Rollout. It is empty if the completion was not sampled.
        old_logps: Each token's log-prob under the policy, at the first update on this completion.
        ref_logps: Each token's log-prob under the reference model.
        untempered: Whether `sampling_logps` are at temperature 1, because the Rollout could not give them at the
            sampling temperature.
        sampled_ahead: Whether it was sampled at an earlier step than the one that collected it.
        gap: For each token, the policy's log-prob at the first update minus the Rollout's. This is the log of the
            importance sampling ratio.
        token_advantages: An advantage for each token, which the loss gets in place of `advantage`.
        token_data: Other numbers for each token, by name, that the algorithm keeps for its loss.
        at_other_temperature: Whether an evaluation sampled it at another temperature than the trainer's log-probs
            have. Then it gets no `gap`.
        episode: What happened in it, if it has been sampled with an environment or tools. Their tokens are then in
            `ids` too, outside the `mask`, and with `sampling_logps` of 0.
        policy_version: For a training sample, the optimizer steps that were done when it was sampled.
        generation_weight: Where a step is not one whole generation, its tokens' weight in `Batch.generation_mean`.
    """

    ids: list[int]
    mask: list[bool] = field(default_factory=list)
    finished: bool = True
    text: str = ""
    reward: float | None = None
    scores: dict[str, float | None] = field(default_factory=dict)
    extras: dict[str, Any] = field(default_factory=dict)
    advantage: float | None = None
    sampling_logps: list[float] = field(default_factory=list)
    old_logps: Tensor | None = None
    ref_logps: Tensor | None = None
    untempered: bool = False
    sampled_ahead: bool = False
    gap: Tensor | None = None
    token_advantages: list[float] | None = None
    token_data: dict[str, list[float]] = field(default_factory=dict)
    at_other_temperature: bool = False
    episode: Episode | None = None
    policy_version: int | None = None
    generation_weight: float | None = None

    # These are not fields. `compact` sets them, and `token_exchange.py` sends them between ranks.
    _arrays = cast("TokenArrays | None", None)
    _summary = cast("TokenSummary | None", None)

    def __post_init__(self) -> None:
        if not self.mask:
            self.mask = [True] * len(self.ids)

    @property
    def failed(self) -> bool:
        """Whether it is an episode whose environment hung or raised."""
        return self.episode is not None and self.episode.failed

    @property
    def length(self) -> int:
        """The number of its tokens."""
        summary = self._summary_of("ids")
        return summary.length if summary else len(self.ids)

    @property
    def trained_tokens(self) -> int:
        """The number of tokens in its mask."""
        summary = self._summary_of("mask")
        return summary.trained_tokens if summary else sum(self.mask)

    @property
    def is_sampled(self) -> bool:
        """Whether a Rollout has sampled it. Otherwise the data set has given it."""
        summary = self._summary_of("sampling_logps")
        return summary.is_sampled if summary else bool(self.sampling_logps)

    @property
    def has_finite_logps(self) -> bool:
        """False if the Rollout met NaN or inf logits in it."""
        summary = self._summary_of("sampling_logps")
        return summary.has_finite_logps if summary else math.isfinite(sum(self.sampling_logps))

    @property
    def ids_hash(self) -> bytes:
        """A hash of `ids`, for telling whether two completions have the same."""
        summary = self._summary_of("ids")
        return summary.ids_hash if summary else hash_ids(self.ids_array)

    @property
    def sampled_in(self) -> int | None:
        """The rank that has sampled it, once `share_samples` has told the others of it."""
        return self._summary.sampled_in if self._summary else None

    @property
    def has_tokens(self) -> bool:
        """Whether its per-token fields, its text and its episode's messages can be read in this rank."""
        return self._summary is None or self._arrays is not None

    @property
    def ids_array(self) -> NDArray[np.int32]:
        """`ids` as a read-only array. Unlike `ids`, it makes no list."""
        return read_only(self._stored("ids") if self._summary_of("ids") else np.array(self.ids, np.int32))

    @property
    def mask_array(self) -> NDArray[np.bool_]:
        """`mask` as a read-only array."""
        return read_only(self._stored("mask") if self._summary_of("mask") else np.array(self.mask, np.bool_))

    @property
    def sampling_logps_array(self) -> NDArray[np.floating]:
        """`sampling_logps` as a read-only array. It is float32, unless that would round a value."""
        is_stored = self._summary_of("sampling_logps")
        return read_only(self._stored("sampling_logps") if is_stored else exact_floats(self.sampling_logps))

    def mask_out(self) -> None:
        """Leave all of its tokens out of the loss. This works in a rank that does not have them, too."""
        summary = self._summary_of("mask")
        if summary:
            self._summary = summary._replace(trained_tokens=0)
        else:
            self.mask = [False] * self.length

    def compact(self) -> None:
        """Replace the lists `ids`, `mask` and `sampling_logps` by arrays. Each is a list again once it is read."""
        if all(self._summary_of(name) for name in TokenArrays._fields):
            return
        self._arrays = TokenArrays(self.ids_array, self.mask_array, self.sampling_logps_array)
        self._summary = TokenSummary.of(self._arrays, earlier=self._summary)
        for name in TokenArrays._fields:
            vars(self).pop(name, None)

    def copy(self) -> Self:
        """A copy that can be changed without any effect on this one."""
        duplicate = copy.copy(self)
        for name, value in vars(self).items():
            if name in TokenArrays._fields:
                setattr(duplicate, name, copy.copy(value))
            elif name not in ("_arrays", "_summary"):  # which are never changed in place
                setattr(duplicate, name, copy.deepcopy(value))
        return duplicate

    def __repr__(self) -> str:
        if not self.has_tokens:
            return f"<Completion of {self.length} tokens, which are in rank {self.sampled_in}>"
        shown = copy.copy(self)  # so that this one keeps no lists
        values = ", ".join(f"{item.name}={getattr(shown, item.name)!r}" for item in fields(self) if item.repr)
        return f"{type(self).__qualname__}({values})"

    def _summary_of(self, name: str) -> TokenSummary | None:
        """The summary, unless the field `name` is a list, which may have been changed since."""
        return None if self._summary is None or name in vars(self) else self._summary

    def _stored(self, name: str) -> NDArray[Any]:
        if self._summary is None or self._arrays is None:
            raise_in_another_rank(self, name)
        array = getattr(self._arrays, name)
        is_masked_out = name == "mask" and not self._summary.trained_tokens
        return np.zeros_like(array) if is_masked_out else array


FieldOnDemand.install(Completion, TokenArrays._fields, lambda completion, name: completion._stored(name).tolist())
FieldOnDemand.install(Completion, ["text"], raise_in_another_rank)
FieldOnDemand.install(Episode, ["prompt", "messages"], raise_in_another_rank)


@dataclass(eq=False)
class Group:
    """The prompt of one row of the data set, with its completions. Groups are compared and hashed by identity.

    Attributes:
        prompt_ids: The prompt's token ids, after any chat template.
        completions: The completions to train on: samples, or answers that the row gives.
        prompt: The prompt as the row gave it, either text or chat messages.
        columns: The row's columns, for the reward functions.
        greedy: The greedy completion, if the algorithm asked for one. It gets a reward, but is never trained on.
        where: The row's file and line, for error messages.
        position: How many rows the run had drawn before this one.
        prompt_hash: Rows that have the same are held out together. By default it is `hash(tuple(prompt_ids))`.
        chat: In a run with an environment or tools, what the chat template was given for the prompt.
    """

    prompt_ids: list[int]
    completions: list[Completion] = field(default_factory=list)
    prompt: Text = ""
    columns: dict[str, Any] = field(default_factory=dict)
    greedy: Completion | None = None
    where: str = "a row"
    position: int = 0
    prompt_hash: int | None = None
    chat: ChatContext | None = None

    @property
    def rewards(self) -> list[float]:
        """The rewards of the completions that have one."""
        return [completion.reward for completion in self.completions if completion.reward is not None]

    @property
    def length(self) -> int:
        """The number of tokens in the prompt and the longest completion together."""
        return len(self.prompt_ids) + max((completion.length for completion in self.completions), default=0)


def completions_of(groups: Sequence[Group | MicroBatch]) -> list[Completion]:
    """The completions of all `groups`, or of all micro-batches, in order."""
    return [completion for group in groups for completion in group.completions]
