"""A Rollout on all ranks: who samples what, when it gets new weights, and sampling ahead."""

from __future__ import annotations

import copy
import logging
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

from rollout.base import Request, Rollout, Sampling, Setup
from rollout.groups import Completion

log = logging.getLogger("policy_zoo")


@dataclass(frozen=True)
class Ahead:
    """A batch that is sampled before it is asked for."""

    requests: list[Request]
    sampling: Sampling
    results: Future[list[list[Completion]]]  # empty in all ranks but the first

    @classmethod
    def done(cls, requests: list[Request], sampling: Sampling, results: list[list[Completion]]) -> Ahead:
        ahead = cls(requests, sampling, Future())
        ahead.results.set_result(results)
        return ahead


class Sampler:
    """Every rank makes the same calls with the same arguments, and gets the same results."""

    def __init__(self, kind: type[Rollout], setup: Setup) -> None:
        self.kind = kind
        self.setup = setup
        self.ranks = setup.sharder.ranks
        self.behind = True  # the Rollout lacks the policy's present weights. Whoever changes them sets this
        self.ahead: Ahead | None = None
        self._background = ThreadPoolExecutor(1)

    @cached_property
    def rollout(self) -> Rollout:
        """Made on first use, so that an algorithm that never samples starts none."""
        return self.kind(self.setup)

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        """From the present weights, unless `start` was given just these requests."""
        if self.ahead and (self.ahead.requests, self.ahead.sampling) == (list(requests), sampling):
            results = copy.deepcopy(self.ranks.on_first(self.ahead.results.result))  # a checkpoint may still need them
            self.ahead = None
            for completion in chain.from_iterable(results):
                completion.sampled_ahead = True
            return results
        self._catch_up()
        if self.kind.remote:
            return self.ranks.on_first(lambda: self.rollout.generate(requests, sampling))
        share = self.ranks.share(requests, [request.cost for request in requests])
        return list(chain.from_iterable(self.ranks.gather(self.rollout.generate(share, sampling))))

    def start(self, requests: Sequence[Request], sampling: Sampling) -> None:
        """Sample these in the background, from the present weights, for a later `generate`."""
        if self.ahead:
            log.warning("The algorithm did not ask for the batch that --max_staleness had sampled ahead.")
        self._catch_up()
        work = (lambda: self.rollout.generate(requests, sampling)) if self.ranks.rank == 0 else list
        self.ahead = Ahead(list(requests), sampling, self._background.submit(work))

    def rest(self) -> None:
        """There is nothing to sample until after an update."""
        if "rollout" in vars(self) and self.rollout.sleep():
            self.behind = True

    def close(self) -> None:
        self._background.shutdown(wait=False)
        if "rollout" in vars(self):
            self.rollout.close()

    def _catch_up(self) -> None:
        if self.behind:
            if self.ahead:  # its samples must all come from one set of weights
                self.ranks.on_first(self.ahead.results.result)
            with self.ranks.clock.phase("sync"):
                self.rollout.sync()
            self.behind = False
