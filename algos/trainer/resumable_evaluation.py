"""The loop of a run that only evaluates. It saves each chunk of samples, and goes on after those that are saved."""

from __future__ import annotations

import logging
import math
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any, cast

import torch
from tqdm import tqdm

from algos.base.algorithm import Algorithm
from algos.base.callback import Callback
from algos.data.row_stream import RowStream
from algos.data.splits import DatasetSplits, by_set
from algos.data.tokenized_dataset import TokenizedDataset
from algos.outputs.evaluation_directory import EvaluationDirectory
from algos.outputs.held_out_sets import metric_prefix
from algos.trainer.callback_list import CallbackList
from algos.trainer.collector import Collector
from algos.trainer.evaluator import evaluation_metrics
from algos.trainer.learner import Learner, in_chunks
from algos.trainer.step_context import EvaluationSizes, StepContext
from rewards import TrainingProgress
from rollout import Completion, Group, Sampling
from sharding import RunError, UserError

log = logging.getLogger("policy_zoo")

_NO_LOG_PROBS = "An algorithm that does not train has no log-probs. Its `evaluate` can use `sample` and `describe`."


def evaluate_sets(
    algorithm: Algorithm,
    data: DatasetSplits,
    collector: Collector,
    sizes: EvaluationSizes,
    directory: EvaluationDirectory,
    callbacks: CallbackList,
) -> None:
    """Call the `evaluate` of `algorithm` on each held-out set of `data`, and write the results. Every rank calls it."""
    dropped = [stats.rows_read - stats.rows_kept for stats in data.stats]
    dropped_by_set = dict(zip(data.set_sizes, dropped, strict=True)) if data.set_sizes else {"": sum(dropped)}
    tries = getattr(algorithm.builtin_flags, "pass_at", None) or []
    main_names = ["reward", "reward_stderr", *(f"pass@{k}" for k in tries)]
    saved_samples = directory.saved_samples()
    metrics: dict[str, float] = {}
    results: dict[str, float | None] = {}
    seconds = 0.0
    for set_name, rows in by_set(data.held_out, data.set_sizes).items():
        of_set = ResumableEvaluation(set_name, rows, collector, sizes, directory, saved_samples).run(algorithm)
        of_set["dropped_rows"] = dropped_by_set[set_name]
        seconds += of_set["runtime"]
        prefix = metric_prefix(set_name)
        metrics |= {prefix + name: value for name, value in of_set.items()}
        results |= dict.fromkeys(prefix + name for name in main_names) | metrics  # null if they are not defined

    row = {"step": 0} | {f"eval_{name}": value for name, value in (metrics | {"runtime": seconds}).items()}
    directory.logs.add_metrics(row)
    directory.write_results(results | {"runtime": seconds})
    callbacks.call(Callback.on_evaluate, row)
    callbacks.call(Callback.on_end, directory.folder)


class ResumableEvaluation(StepContext):
    """The `Step` of an evaluation during training, with the same seeds, whose samples go through `directory`.

    Args:
        set_name: The name of the held-out set, which is empty for a single one.
        rows: Its rows.
        collector: What samples and scores.
        sizes: How the work is divided.
        directory: It has been started.
        saved_samples: Those that `directory` held then, from this set's first on.
    """

    def __init__(
        self,
        set_name: str,
        rows: TokenizedDataset,
        collector: Collector,
        sizes: EvaluationSizes,
        directory: EvaluationDirectory,
        saved_samples: Iterator[Completion],
    ) -> None:
        stream = RowStream(rows, collector.seed, shuffle=False)
        super().__init__(0, stream, len(rows), collector, cast("Learner", None), TrainingProgress(), sizes)
        self._set_name = set_name
        self._directory = directory
        self._saved_samples = saved_samples
        self._started = time.perf_counter()
        counts = directory.progress.counts_by_set.get(set_name)
        if counts:
            self._restore_counts(counts)

    def run(self, algorithm: Algorithm) -> dict[str, float]:
        """The metrics that the `evaluate` of `algorithm` gives."""
        return self._evaluate(algorithm) | {"runtime": time.perf_counter() - self._started}

    def sample(self, rows: list[Group], sampling: Sampling, count: int, greedy: bool = False) -> list[Group]:
        groups = self._saved_groups(rows, count, greedy)
        if groups:
            log.info("Going on after %d of %d rows.", len(groups), len(rows))
        remaining = rows[len(groups) :]
        ranks = self._collector.ranks
        hide_bar = self._directory.options.disable_tqdm or ranks.rank > 0
        with tqdm(total=len(rows), initial=len(groups), unit="row", disable=hide_bar) as bar:
            for chunk in in_chunks(remaining, self._chunk_rows) if remaining else []:
                ranks.signals.check()
                sampled = super().sample(list(chunk), sampling, count, greedy)
                self._directory.add_chunk(self._set_name, sampled, self._counts())
                groups += sampled
                bar.update(len(chunk))
        return groups

    def forward(self, groups: Any) -> Any:
        raise UserError(_NO_LOG_PROBS)

    def measure(self, groups: list[Group]) -> dict[str, float]:
        raise UserError(_NO_LOG_PROBS)

    def _evaluate(self, algorithm: Algorithm) -> dict[str, float]:
        ranks = self._collector.ranks
        with ranks.signals.deferred(self._collector.scorer.stopping), torch.no_grad():
            try:
                try:
                    return evaluation_metrics(algorithm, self, bool(self._collector.scorer.names))
                except RunError as error:
                    if ranks.all_raised(error):
                        ranks.signals.check()  # scoring is given up on a signal, which is then the real cause
                    raise
            except BaseException as error:
                saved_rows = sum(counts["sampled_rows"] for counts in self._directory.progress.counts_by_set.values())
                if saved_rows:
                    log.warning("The evaluation is stopping. %d rows are saved.", saved_rows)
                    error.resume_from = self._directory.folder  # type: ignore[attr-defined]
                raise

    def _saved_groups(self, rows: list[Group], count: int, greedy: bool) -> list[Group]:
        """The first of `rows` with the samples that they got before the resume."""
        groups = []
        for row in rows:
            samples = list(islice(self._saved_samples, count + 1 if greedy else count))
            if not samples:
                break
            if not all(math.isfinite(sum(sample.sampling_logps)) for sample in samples):
                self.sampled_finite = False
            groups.append(replace(row, completions=samples[:count], greedy=samples[count] if greedy else None))
        return groups

    def _counts(self) -> dict[str, Any]:
        return {
            "sampled_rows": self.sampled_rows,
            "unscored_rows": self.unscored_rows,
            "reward_metrics": dict(self.reward_metrics),
            "scored": dict(self._scored),
            "seconds": time.perf_counter() - self._started,
        }

    def _restore_counts(self, counts: dict[str, Any]) -> None:
        self.sampled_rows = counts["sampled_rows"]
        self.unscored_rows = counts["unscored_rows"]
        self.reward_metrics = dict(counts["reward_metrics"])
        self._scored = Counter(counts["scored"])
        self._started -= counts["seconds"]
