"""The training loop."""

from __future__ import annotations

import logging
import math
import time
from dataclasses import replace
from typing import Any

import torch
from tqdm import tqdm

from algos.config.settings import Settings
from algos.loop.data import RowStream
from algos.loop.findings import NoSignal
from algos.loop.metrics import describe_samples
from algos.loop.outputs import Outputs
from algos.loop.schedule import Schedule
from algos.loop.step import Stack, Step
from algos.loop.terminal import summary
from rewards.attempts import Progress
from rollout import Group, Sampling
from rollout.probe import probe_groups

log = logging.getLogger("policy_zoo")

MAX_BAD_STEPS = 3  # in a row, before the run stops


class Training:
    def __init__(self, stack: Stack, settings: Settings, schedule: Schedule, outputs: Outputs) -> None:
        self.stack = stack
        self.settings = settings
        self.schedule = schedule
        self.outputs = outputs
        self.algorithm = stack.learner.algorithm
        self.sharder = stack.learner.sharder
        self.ranks = self.sharder.ranks
        self.tokenizer = stack.data.encoder.tokenizer
        self.stream = RowStream(stack.data.train, settings.seed, settings.shuffle_dataset)
        self.groups: list[Group] = []  # being trained on, for num_iterations steps
        self.collected: dict[str, float] = {}  # their metrics
        self.sampled_finite = True
        self.no_signal = NoSignal(schedule.steps // schedule.iterations)
        self.tokens = 0
        self.last_update = 0

    def run(self) -> None:
        try:
            self._evaluate(0)
            quiet = self.settings.disable_tqdm or self.ranks.rank > 0
            with tqdm(total=self.schedule.steps, unit="step", disable=quiet) as bar:
                for number in range(1, self.schedule.steps + 1):
                    metrics = self._step(number)
                    bar.set_postfix_str(summary(metrics, self.algorithm.headline), refresh=False)
                    bar.update()
                    self._after(number, metrics)
        except BaseException as error:
            if self.last_update and self.ranks.all_raised(error):
                log.warning("The run is stopping. The weights of its last update are in %s.", self._checkpoint())
            raise
        if not self._model_works():
            raise self._diverged("The last update was too large")
        self.outputs.save_final(self.sharder, self.tokenizer, self.settings.save_dtype)
        self.sharder.hand_back()
        log.info("The model is in %s.", self.outputs.folder)

    def _step(self, number: int) -> dict[str, Any]:
        started = time.perf_counter()
        if rows := self.schedule.new_rows(number):
            step = Step(self.stack, number, self.stream, rows, self._progress(number - 1))
            self.groups = self.algorithm.collect(step)
            self.collected = step.reward_metrics | describe_samples(self.groups) | step.metrics
            self.no_signal.note(self.groups, self.collected)
            self.sampled_finite = step.sampled_finite
            self.tokens += sum(len(g.prompt_ids) + len(c.ids) for g in self.groups for c in g.completions)
            if self.settings.max_staleness and step.asked:
                self._sample_ahead(number, *step.asked[0])
        self.stack.sampler.rest()

        learning_rate = self.schedule.learning_rate(number)
        metrics = {"loss": math.nan, "grad_norm": math.nan}
        if self.sampled_finite:
            with torch.enable_grad():
                metrics = self.stack.learner.run(self.groups)
            if not any(completion.sampled_ahead for group in self.groups for completion in group.completions):
                self.stack.learner.gap.require_small(metrics)
            metrics["grad_norm"] = self.sharder.step(learning_rate)
        if math.isfinite(metrics["grad_norm"]):
            self.last_update = number
            self.stack.sampler.behind = True
        else:
            place = "logits" if not self.sampled_finite else "gradient" if math.isfinite(metrics["loss"]) else "loss"
            log.warning("Step %d: NaN or inf in the %s. The update was not applied.", number, place)
        if reference := self.stack.learner.reference:
            reference.after_step(number)

        return {
            "step": number,
            **{name: x for name, x in self.collected.items() if name != "step" and name not in metrics},
            **metrics,
            "learning_rate": learning_rate,
            "epoch": self.stream.position / len(self.stream.rows),
            "num_tokens": self.tokens,
            "step_time": time.perf_counter() - started,
        }

    def _progress(self, done: int) -> Progress:
        return Progress(done, self.schedule.steps, self.stream.position / len(self.stream.rows))

    def _sample_ahead(self, number: int, sampling: Sampling, count: int, greedy: bool) -> None:
        """Start on the next batch, taking it that the algorithm will ask for it as it did for this one."""
        if (following := self.schedule.next_batch(number)) is None:
            return
        rows, stack = self.stream.peek(self.schedule.new_rows(following)), self.stack
        # Such a batch differs from the policy by design, so a short sample has to show that the sync worked.
        [probe] = stack.requests(0, self.groups[:1] or rows[:1], 4, greedy=False)
        [samples] = stack.sampler.generate([replace(probe, max_tokens=min(16, probe.max_tokens))], sampling)
        stack.learner.gap.require_small(stack.learner.measure_gap([Group(probe.prompt_ids, samples)]))
        stack.sampler.start(stack.requests(following, rows, count, greedy), sampling)

    def _after(self, number: int, metrics: dict[str, Any]) -> None:
        self.outputs.log_metrics(metrics)
        if self.schedule.logs_completions(number):
            self.outputs.log_completions(number, self.groups)
        if number % self.settings.logging_steps == 0:
            log.info("Step %d: %s", number, summary(metrics, [*self.algorithm.headline, "grad_norm", "step_time"]))
        if number - self.last_update >= min(MAX_BAD_STEPS, self.schedule.steps):
            raise self._diverged(f"Steps {self.last_update + 1} to {number} all gave NaN or inf")
        if self.schedule.saves(number):
            self.outputs.save_checkpoint(number, self.sharder, self.tokenizer)
        self._evaluate(number)

    @torch.no_grad()
    def _model_works(self) -> bool:
        """A finite gradient does not ensure this, as an update can be large enough to overflow the next pass."""
        policy = self.sharder.policy
        return not self.ranks.any(not self.stack.learner.path(policy, probe_groups(policy.lm)).logps.isfinite().all())

    def _diverged(self, cause: str) -> FloatingPointError:
        weights = f"Its last good weights are in {self._checkpoint()}"
        if not self._model_works():
            weights = f"Its weights, in {self._checkpoint()}, give NaN or inf too; --save_steps keeps older ones"
        return FloatingPointError(
            f"{cause}, so the run has stopped. {weights}. Lower --learning_rate, or check the rewards' size."
        )

    def _checkpoint(self) -> str:
        """The folder with the present weights."""
        folder = self.outputs.folder / f"checkpoint-{self.last_update}"
        if not self.ranks.on_first(folder.exists):
            self.outputs.save_checkpoint(self.last_update, self.sharder, self.tokenizer)
        return str(folder)

    @torch.no_grad()
    def _evaluate(self, number: int) -> None:
        if not (rows := self.stack.data.held_out) or not self.schedule.evaluates(number):
            return
        started = time.perf_counter()
        step = Step(
            self.stack, 0, RowStream(rows, self.settings.seed, shuffle=False), len(rows), self._progress(number)
        )
        own = self.algorithm.evaluate(step)
        metrics = step.reward_metrics | own | step.metrics | {"runtime": time.perf_counter() - started}
        if not step.sampled_finite:
            log.warning("Step %d: NaN or inf in the logits ended some of the evaluation's samples.", number)
        self.outputs.log_metrics({"step": number, **{f"eval_{name}": value for name, value in metrics.items()}})
        log.info("Evaluation at step %d: %s", number, summary(metrics, self.algorithm.headline))
