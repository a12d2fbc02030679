"""What a Rollout sees of multi-turn episodes: turns to sample, which arrive as the environments reply."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from rollout.groups import Completion

if TYPE_CHECKING:
    from rollout.interface import Request

POLL_SECONDS = 0.05  # that an idle Rollout waits for an environment, before it looks for a stop signal again
SHORT_POLL_SECONDS = 0.005  # the same, if other ranks or a server's replies may be held up meanwhile


@dataclass(frozen=True)
class Turn:
    """One assistant turn to sample. It continues `requests[request].prompt_ids + history`.

    Attributes:
        episode: The episode's number. The episodes of all requests are numbered from 0, in the order of their seeds.
        request: The index of its request in `TurnQueue.requests`.
        history: All of the episode's tokens after the request's prompt. A first turn may have some too.
        seed: The turn's own random seed. None asks for the greedy turn.
        max_tokens: The most tokens in this turn, including its end token.
    """

    episode: int
    request: int
    history: list[int]
    seed: int | None
    max_tokens: int


@dataclass(frozen=True)
class EpisodeEnd:
    """The episode with the number `episode` has no more turns, so its KV cache can be freed."""

    episode: int


class TurnQueue(Protocol):
    """The episodes that `Rollout.generate_turns` serves. Only the thread that made that call may use it.

    An episode gives one `Turn` at a time, and after its last one an `EpisodeEnd`. The first `take` has the first
    event of every episode, which is an `EpisodeEnd` if it could not start.
    """

    @property
    def requests(self) -> Sequence[Request]:
        """The prompts, with one seed for each episode. `max_tokens` bounds any turn together with its history."""

    @property
    def is_done(self) -> bool:
        """Whether `take` has returned the end of every episode."""

    def take(self, wait: float = 0.0) -> list[Turn | EpisodeEnd]:
        """The events since the last call, by episode. If there are none, it waits at most `wait` seconds for one."""

    def submit(self, turn: Turn, completion: Completion) -> None:
        """Hand the `completion` that was sampled for `turn` to its environment, without waiting for the reply."""


def turns_among(events: Iterable[Turn | EpisodeEnd]) -> list[Turn]:
    """The events that are turns. An engine that manages its own cache has no use for the others."""
    return [event for event in events if isinstance(event, Turn)]


def context_of(turn: Turn, turns: TurnQueue) -> list[int]:
    """All the tokens that `turn` continues."""
    return turns.requests[turn.request].prompt_ids + turn.history
