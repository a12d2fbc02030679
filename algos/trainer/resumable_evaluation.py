"""The loop of a run that only evaluates. It saves each chunk of samples, and goes on after those that are saved."""

from __future__ import annotations

import logging
import math
import time
from collections import Counter
from dataclasses import replace
from itertools import islice
from typing import Any, cast

import torch
from tqdm import tqdm

from algos.base.algorithm import Algorithm
from algos.base.callback import Callback
from algos.data.row_stream import RowStream
from algos.data.tokenized_dataset import TokenizedDataset
from algos.outputs.evaluation_directory import EvaluationDirectory
from algos.trainer.callback_list import CallbackList
from algos.trainer.collector import Collector
from algos.trainer.evaluator import evaluation_metrics
from algos.trainer.learner import Learner, in_chunks
from algos.trainer.step_context import EvaluationSizes, StepContext
from rewards import TrainingProgress
from rollout import Group, Sampling
from sharding import RunError, UserError

log = logging.getLogger("policy_zoo")

_NO_LOG_PROBS = "An algorithm that does not train has no log-probs. Its `evaluate` can use `sample` and `describe`."


class ResumableEvaluation(StepContext):
    """The `Step` of an evaluation during training, with the same seeds, whose samples go through `directory`.

    Args:
        rows: What to evaluate on.
        collector: What samples and scores.
        sizes: How the work is divided.
        directory: It has been started, and may hold the first rows' samples.
    """

    def __init__(
        self, rows: TokenizedDataset, collector: Collector, sizes: EvaluationSizes, directory: EvaluationDirectory
    ) -> None:
        stream = RowStream(rows, collector.seed, shuffle=False)
        super().__init__(0, stream, len(rows), collector, cast("Learner", None), TrainingProgress(), sizes)
        self._directory = directory
        self._saved_samples = directory.saved_samples()
        self._started = time.perf_counter()
        if directory.progress.counts:
            self._restore_counts(directory.progress.counts)

    def run(self, algorithm: Algorithm, callbacks: CallbackList, dropped_rows: int) -> None:
        """Call the `evaluate` of `algorithm`, and write its metrics with `dropped_rows`. Every rank calls this."""
        directory = self._directory
        metrics = self._evaluate(algorithm) | {
            "dropped_rows": dropped_rows,
            "runtime": time.perf_counter() - self._started,
        }
        row = {"step": 0} | {f"eval_{name}": value for name, value in metrics.items()}
        directory.logs.add_metrics(row)
        tries = getattr(algorithm.builtin_flags, "pass_at", None) or []
        main_names = ["reward", "reward_stderr", *(f"pass@{k}" for k in tries)]
        directory.write_results(dict.fromkeys(main_names) | metrics)  # these are null if they are not defined
        callbacks.call(Callback.on_evaluate, row)
        callbacks.call(Callback.on_end, directory.folder)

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
                self._directory.add_chunk(sampled, self._counts())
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
                saved_rows = self._directory.progress.counts.get("sampled_rows")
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
