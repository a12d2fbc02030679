"""What the other ranks send in the four places where that differs from what the measured rank sends."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from typing import Any
from unittest.mock import patch

from algos.outputs import jsonl_logs
from benchmarks.bookkeeping.transport import Transport
from benchmarks.bookkeeping.workload import Workload
from rewards import RewardInput, Scorer, TrainingProgress
from rollout import Completion, Group, completions_of, make_microbatches, share_samples
from rollout.logprobs import microbatches
from rollout.logprobs.group_splitting import split_over_ranks
from rollout.token_exchange import _content_of, fetch_tokens

_finish_scoring = Scorer.finish
_add_completions = jsonl_logs.JsonlLogs.add_completions


class OtherRanks:
    """Wraps the trainer's functions, which run unchanged, so that `transport` has the right answers meanwhile."""

    def __init__(self, workload: Workload, transport: Transport) -> None:
        self._workload = workload
        self._transport = transport

    @contextmanager
    def installed(self) -> Iterator[None]:
        with (
            patch("algos.trainer.collector.share_samples", self._share_samples),
            patch.object(Scorer, "finish", lambda *arguments: self._finish_scoring(*arguments)),
            patch("algos.trainer.learner.make_microbatches", self._make_microbatches),
            patch.object(jsonl_logs.JsonlLogs, "add_completions", lambda *arguments: self._add_completions(*arguments)),
        ):
            yield

    def _share_samples(self, own: Any, ranks: Any, with_tokens: bool) -> Any:
        workload = self._workload

        def share_in(rank: int) -> None:
            rows = workload.rows_of(rank)
            its_own = {row: [workload.sample(row, index) for index in range(workload.samples)] for row in rows}
            share_samples(its_own, ranks, with_tokens)

        with self._transport.answering_as(share_in):
            return share_samples(own, ranks, with_tokens)

    def _finish_scoring(self, scorer: Scorer, job: Any, max_failures: int) -> Any:
        workload = self._workload

        def score_in(rank: int) -> None:
            its_job = scorer.begin(TrainingProgress(), ahead=False)
            for row in workload.rows_of(rank):
                texts = [workload.text(row, index) for index in range(workload.samples)]
                its_job.add(row, RewardInput("", {}, texts, [[] for _ in texts]))
            its_job.seal()
            _finish_scoring(scorer, its_job, max_failures)

        with self._transport.answering_as(score_in):
            return _finish_scoring(scorer, job, max_failures)

    def _make_microbatches(self, groups: Sequence[Group], sharder: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        """No sample is skipped, so a sample's place among those of `groups` tells its row."""
        ranks = sharder.ranks
        samples = completions_of(groups)
        places = {sample: place for place, sample in enumerate(samples)}

        def asked_by(rank: int, own: Any) -> list[int]:
            with patch.object(ranks, "rank", rank):
                trained = completions_of(split_over_ranks(path, groups, ranks, whole_groups=False))
            return [places[sample] for sample in trained if sample.sampled_in != rank]

        def fetch(all_samples: Sequence[Completion], wanted: Sequence[Completion], ranks: Any) -> None:
            def supplied_by(rank: int, own: Any) -> Any:
                found = [places[sample] for sample in wanted if sample.sampled_in == rank]
                return {place: _content_of(self._sample_at(place)) for place in found} or None

            with self._transport.answering(asked_by, supplied_by):
                fetch_tokens(all_samples, wanted, ranks)

        with patch.object(microbatches, "fetch_tokens", fetch):
            return make_microbatches(groups, sharder, path, *args, **kwargs)

    def _add_completions(self, logs: jsonl_logs.JsonlLogs, step: int, groups: Sequence[Group]) -> None:
        samples = completions_of(groups)
        parts = jsonl_logs._in_parts([self._workload.prompt_tokens + sample.length for sample in samples])
        remaining = {rank: iter(parts) for rank in range(self._workload.ranks)}

        @lru_cache(1)
        def line_of(row: int) -> bytes:
            """The line of a row's first sample stands for the others, which have the same length."""
            whole = self._workload.sample(row, 0)
            content = {name: getattr(whole, name) for name in ("ids", "mask", "sampling_logps", "text")}
            sample = replace(groups[row].completions[0], **content)
            return jsonl_logs.encode_row(jsonl_logs.completion_row(step, groups[row], sample))

        def lines_of(rank: int, own: Any) -> dict[int, bytes] | None:
            if self._transport.ranks.rank > 0:
                return None
            its_places = [place for place in next(remaining[rank]) if samples[place].sampled_in == rank]
            # Each line is an object of its own, as pickle would send a repeated one only once.
            return {place: bytes(bytearray(line_of(place // self._workload.samples))) for place in its_places}

        with self._transport.answering(exchanged=lines_of):
            _add_completions(logs, step, groups)

    def _sample_at(self, place: int) -> Completion:
        return self._workload.sample(*divmod(place, self._workload.samples))
