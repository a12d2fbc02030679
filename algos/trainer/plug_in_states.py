"""The state of an algorithm, a reward or a callback that has `state_dict` and `load_state_dict`."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from algos.base.algorithm import Algorithm
from algos.base.callback import Callback
from algos.outputs.checkpoints.state_codec import STORABLE, decode_state, encode_state
from rewards import Scorer, has_state
from sharding import Ranks

log = logging.getLogger("policy_zoo")

States = dict[str, list[Any]]  # by a plug-in's name, the encoded state of each of its copies

_EMPTY = encode_state({})
_NOT_STORED = {"not stored": None}  # in place of a state that has no encoding


@dataclass(frozen=True)
class _PlugIn:
    """A plug-in with so many `copies` in each of so many `ranks`. `read` and `write` are for this rank's states."""

    copies: int
    ranks: int
    read: Callable[[], list[Any]]
    write: Callable[[list[Any]], None]

    @classmethod
    def of(cls, owner: Any, ranks: int) -> _PlugIn:
        return cls(1, ranks, lambda: [owner.state_dict()], lambda states: owner.load_state_dict(states[0]))


class PlugInStates:
    """Reads and restores those states. Every rank calls each method at once.

    Every rank has a copy of the `algorithm`, and one or more of each reward of the `scorer`. Of the `callbacks`, only
    those of the first of the `ranks` are ever called.
    """

    def __init__(self, algorithm: Algorithm, scorer: Scorer, callbacks: Sequence[Callback], ranks: Ranks) -> None:
        self._ranks = ranks
        self._warned: set[str] = set()
        self._plug_ins = {"the algorithm": _PlugIn.of(algorithm, ranks.size)} if has_state(algorithm) else {}
        for name, copies in scorer.stateful_copies.items():
            read, write = partial(scorer.states_of, name), partial(scorer.load_states, name)
            self._plug_ins[f"the reward {name}"] = _PlugIn(copies, ranks.size, read, write)

        uses: Counter[str] = Counter()
        for callback in filter(has_state, callbacks if ranks.rank == 0 else ()):
            name = f"the callback {type(callback).__name__}"
            uses[name] += 1
            self._plug_ins[name if uses[name] == 1 else f"{name}_{uses[name]}"] = _PlugIn.of(callback, ranks=1)
        self._has_any = ranks.any(bool(self._plug_ins))

    def snapshot(self) -> States:
        """A copy of this rank's states. It is taken after every step, as an error may end the next one halfway."""
        states: States = {}

        def read() -> None:  # it returns nothing, as `together` would send that to every rank
            for name, plug_in in self._plug_ins.items():
                states[name] = [self._encoded(name, state) for state in plug_in.read()]

        if self._has_any:
            self._ranks.together(read)
        return states

    def restore(self, stored: States) -> None:
        """Give each copy its state, from those that are `stored` for all ranks."""
        fresh = self.snapshot()

        def write() -> None:
            for name, plug_in in self._plug_ins.items():
                if name in stored and _NOT_STORED not in stored[name]:
                    self._write(name, plug_in, stored[name])
                elif name in stored or not _is_empty(fresh[name]):
                    log.warning("The checkpoint has no state of %s, which starts afresh.", name)
            if self._ranks.rank == 0:
                for name in sorted(stored.keys() - fresh.keys()):
                    log.warning("The checkpoint has the state of %s, which this run lacks. It is dropped.", name)

        self._ranks.together(write)

    def _encoded(self, name: str, state: Any) -> Any:
        """The two methods may be there for another purpose, so a state that cannot be stored does not end the run."""
        try:
            return encode_state(state, "state_dict()")
        except (TypeError, RecursionError) as error:
            if name not in self._warned:
                self._warned.add(name)
                fault = error if isinstance(error, TypeError) else "state_dict() holds itself"
                log.warning(
                    "Checkpoints cannot hold the state of %s, as its %s. A resume starts it afresh. Return only %s.",
                    *(name, fault, STORABLE),
                )
            return _NOT_STORED

    def _write(self, name: str, plug_in: _PlugIn, stored: list[Any]) -> None:
        copies = plug_in.copies * plug_in.ranks
        if copies != len(stored) and any(state != stored[0] for state in stored):
            log.warning(
                "%s had %d copies with different states, in ranks or workers, and now has %d. They get those in turn.",
                *(name[0].upper() + name[1:], len(stored), copies),
            )
        first = self._ranks.rank * plug_in.copies
        plug_in.write([decode_state(stored[index % len(stored)]) for index in range(first, first + plug_in.copies)])


def _is_empty(states: list[Any]) -> bool:
    return all(state == _EMPTY for state in states)
