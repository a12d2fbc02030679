"""The one type that runs through training: a prompt with its completions."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

Text = str | list[dict[str, Any]]  # plain, or chat messages


@dataclass(eq=False)
class Completion:
    """The tokens after a prompt, sampled or given. Each per-token field is as long as `ids`."""

    ids: list[int]
    mask: list[bool] = field(default_factory=list)  # the tokens that count in the loss; by default all
    finished: bool = True  # it ends on an end token, and was not cut off
    text: str = ""
    reward: float | None = None
    scores: dict[str, float | None] = field(default_factory=dict)  # by reward function, before weighting
    extras: dict[str, Any] = field(default_factory=dict)  # what they logged about it
    advantage: float | None = None
    # All three are of the whole distribution at the sampling temperature, before top-k and its like.
    sampling_logps: list[float] = field(default_factory=list)  # by the Rollout
    old_logps: Tensor | None = None  # by the policy, at the first update on this completion
    ref_logps: Tensor | None = None
    untempered: bool = False  # the Rollout could give `sampling_logps` only at temperature 1
    sampled_ahead: bool = False  # by the weights of one batch earlier
    gap: Tensor | None = None  # the policy's log-probs at the first update, less the Rollout's

    def __post_init__(self) -> None:
        self.mask = self.mask or [True] * len(self.ids)


@dataclass(eq=False)
class Group:
    """One row's prompt and its completions."""

    prompt_ids: list[int]
    completions: list[Completion] = field(default_factory=list)
    prompt: Text = ""  # as the row gave it
    columns: dict[str, Any] = field(default_factory=dict)
    greedy: Completion | None = None  # scored like the others, and never trained on
    where: str = "a row"  # its file and line, for messages
    position: int = 0  # how many rows the run had drawn before this one

    @property
    def rewards(self) -> list[float]:
        """The rewards of the completions that have one."""
        return [completion.reward for completion in self.completions if completion.reward is not None]

    @property
    def length(self) -> int:
        """The length of its longest sequence."""
        return len(self.prompt_ids) + max((len(completion.ids) for completion in self.completions), default=0)
