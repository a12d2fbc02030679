"""Made-up episodes, with which the conformance check tries `Rollout.generate_turns`."""

from __future__ import annotations

import random
from collections.abc import Sequence

from rollout.groups import Completion
from rollout.interface import Request, sample_seed
from rollout.turns import EpisodeEnd, Turn

TURN_TOKENS = 6
EPISODE_TOKENS = 40  # enough for an opening, three turns and two observations


class ScriptedTurns:
    """A TurnQueue with the cases that an engine has to get right. It runs no environment, and never waits.

    Some episodes cannot start, and some have opening tokens. Some turns are cut short after they were sampled, as by a
    stop string. Replies come out of order, and may be empty.

    Args:
        requests: The prompts, each with `max_tokens` of at least `EPISODE_TOKENS`.
        delays: An episode's replies come after one of these numbers of further calls of `take`.

    Attributes:
        sampled: Each turn that has been submitted, with its completion.
    """

    def __init__(self, requests: Sequence[Request], delays: Sequence[int] = (0, 3, 1, 0, 8)) -> None:
        self.requests = requests
        self.sampled: list[tuple[Turn, Completion]] = []
        self._delays = delays
        self._takes = 0
        self._events: dict[int, tuple[int, Turn | EpisodeEnd]] = {}  # by episode, with the `take` at which each is due
        self._taken: dict[int, Turn] = {}  # by episode: the turns that the engine has yet to submit
        self._turns_left: dict[int, int] = {}

        episodes = [(index, seed) for index, request in enumerate(requests) for seed in request.seeds]
        for episode, (request, seed) in enumerate(episodes):
            self._turns_left[episode] = 1 if episode % 6 == 4 else 3
            opening = _random_tokens(episode, count=3) if episode % 4 == 1 else []
            first_turn = Turn(episode, request, opening, seed, TURN_TOKENS)
            self._events[episode] = (0, EpisodeEnd(episode) if episode % 7 == 6 else first_turn)

    @property
    def is_done(self) -> bool:
        """Whether `take` has returned the end of every episode."""
        return not self._events and not self._taken

    def take(self, wait: float = 0.0) -> list[Turn | EpisodeEnd]:
        """The events that are due, by episode."""
        due = sorted(episode for episode, (takes, _) in self._events.items() if takes <= self._takes)
        self._takes += 1
        events = [self._events.pop(episode)[1] for episode in due]
        self._taken |= {event.episode: event for event in events if isinstance(event, Turn)}
        return events

    def submit(self, turn: Turn, completion: Completion) -> None:
        """Record the turn, and prepare its episode's next event."""
        if self._taken.pop(turn.episode, None) != turn:
            raise AssertionError("A turn was submitted twice, or was not taken from the queue.")
        self.sampled.append((turn, completion))
        self._turns_left[turn.episode] -= 1
        event = self._next_turn(turn, completion) if self._turns_left[turn.episode] else EpisodeEnd(turn.episode)
        self._events[turn.episode] = (self._takes + self._delays[turn.episode % len(self._delays)], event)

    def _next_turn(self, turn: Turn, completion: Completion) -> Turn:
        turns_left = self._turns_left[turn.episode]
        kept_ids = completion.ids[:2] if turn.episode % 5 == 2 else completion.ids
        observation = _random_tokens(turn.episode + turns_left, count=(3 * turn.episode + turns_left) % 8)
        seed = None if turn.seed is None else sample_seed(turn.seed, 0, 0, turns_left)
        return Turn(turn.episode, turn.request, turn.history + kept_ids + observation, seed, TURN_TOKENS)


def _random_tokens(seed: int, count: int) -> list[int]:
    return random.Random(seed).choices(range(3, 100), k=count)
