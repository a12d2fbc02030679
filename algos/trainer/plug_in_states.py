"""The state of an algorithm, a reward or a callback that has `state_dict` and `load_state_dict`."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from algos.base.algorithm import Algorithm
from algos.base.callback import Callback
from algos.outputs.checkpoints.state_codec import STORABLE, decode_state, encode_state
from rewards import Scorer, has_state
from sharding import Ranks, UserError

log = logging.getLogger("policy_zoo")

States = dict[str, list[Any]]  # by a plug-in's name, the encoded state of each of its copies


@dataclass(frozen=True)
class _PlugIn:
    """This rank's copies of one plug-in. `read` gives a state for each, and `write` takes one for each."""

    copies: int
    read: Callable[[], list[Any]]
    write: Callable[[list[Any]], None]

    @classmethod
    def of(cls, owner: Any) -> _PlugIn:
        return cls(1, lambda: [owner.state_dict()], lambda states: owner.load_state_dict(states[0]))


class PlugInStates:
    """Reads and restores those states. Every rank calls each method at once.

    Every rank has a copy of the `algorithm`, and one or more of each reward of the `scorer`. Of the `callbacks`, only
    those of the first of the `ranks` are ever called.
    """

    def __init__(self, algorithm: Algorithm, scorer: Scorer, callbacks: Sequence[Callback], ranks: Ranks) -> None:
        self._ranks = ranks
        self._in_all_ranks = {"the algorithm": _PlugIn.of(algorithm)} if has_state(algorithm) else {}
        for name, copies in scorer.stateful_copies.items():
            plug_in = _PlugIn(copies, partial(scorer.states_of, name), partial(scorer.load_states, name))
            self._in_all_ranks[f"the reward {name}"] = plug_in

        self._callbacks: dict[str, _PlugIn] = {}
        uses: Counter[str] = Counter()
        for callback in filter(has_state, callbacks if ranks.rank == 0 else ()):
            name = f"the callback {type(callback).__name__}"
            uses[name] += 1
            self._callbacks[name if uses[name] == 1 else f"{name}_{uses[name]}"] = _PlugIn.of(callback)
        self._has_callbacks = ranks.any(bool(self._callbacks))

    def snapshot(self) -> States:
        """A copy of this rank's states. It is taken after every step, as an error may end the next one halfway."""
        states = self._read(self._in_all_ranks) if self._in_all_ranks else {}
        return states | self.snapshot_of_callbacks()

    def snapshot_of_callbacks(self) -> States:
        """The part of `snapshot` that calling the callbacks changes."""
        return self._read(self._callbacks) if self._has_callbacks else {}

    def restore(self, stored: States) -> None:
        """Give each copy its state, from those that are `stored` for all ranks."""
        fresh = self.snapshot()

        def write() -> None:
            for name, plug_in in (self._in_all_ranks | self._callbacks).items():
                if name in stored:
                    self._write(name, plug_in, stored[name])
                elif any(map(decode_state, fresh[name])):
                    log.warning("The checkpoint has no state of %s, which starts afresh.", name)
            if self._ranks.rank == 0:
                for name in sorted(stored.keys() - fresh.keys()):
                    log.warning("The checkpoint has the state of %s, which this run lacks. It is dropped.", name)

        self._ranks.together(write)

    def _read(self, plug_ins: Mapping[str, _PlugIn]) -> States:
        states: States = {}

        def read() -> None:  # it returns nothing, as `together` would send that to every rank
            for name, plug_in in plug_ins.items():
                states[name] = [_encoded(name, state) for state in plug_in.read()]

        self._ranks.together(read)
        return states

    def _write(self, name: str, plug_in: _PlugIn, stored: list[Any]) -> None:
        copies = plug_in.copies * (1 if name in self._callbacks else self._ranks.size)
        if copies != len(stored) and any(state != stored[0] for state in stored):
            log.warning(
                "%s had %d copies with different states, in ranks or workers, and now has %d. They get those in turn.",
                *(name[0].upper() + name[1:], len(stored), copies),
            )
        first = self._ranks.rank * plug_in.copies
        plug_in.write([decode_state(stored[index % len(stored)]) for index in range(first, first + plug_in.copies)])


def _encoded(name: str, state: Any) -> Any:
    try:
        return encode_state(state, "state_dict()")
    except TypeError as error:
        raise UserError(
            f"A checkpoint cannot hold the state of {name}: its {error}. Return only {STORABLE}."
        ) from error
