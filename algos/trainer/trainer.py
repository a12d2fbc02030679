"""The training loop: collect, update, log, evaluate and save, and stop safely on NaN, errors and signals."""

from __future__ import annotations

import logging
import math
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from tqdm import tqdm

from algos.base.algorithm import Algorithm
from algos.base.callback import Callback
from algos.outputs.atomic_writes import WriteError
from algos.outputs.checkpoints.checkpoint_manager import CheckpointManager
from algos.outputs.checkpoints.rng_state import get_rng_states, set_rng_states
from algos.outputs.checkpoints.trainer_state import TrainerState
from algos.outputs.run_directory import RunDirectory
from algos.outputs.terminal import format_metrics, log_evaluation
from algos.trainer.batch_feed import BatchFeed, StepData
from algos.trainer.callback_list import CallbackList
from algos.trainer.collector import Collector
from algos.trainer.divergence import PROBED_ROWS, DivergenceCheck
from algos.trainer.evaluator import Evaluator
from algos.trainer.final_samples import log_final_samples
from algos.trainer.intervals import Intervals
from algos.trainer.learner import Learner
from algos.trainer.overlap_metrics import overlap_metrics
from algos.trainer.plug_in_states import PlugInStates
from algos.trainer.step_schedule import Schedule
from algos.trainer.throughput import Throughput
from rewards import TrainingProgress
from rollout import Group, completions_of
from sharding import Ranks, RunError, Sharder

log = logging.getLogger("policy_zoo")

_SHOWN_METRICS = ("episodes/mean_turns", "grad_norm", "step_time", "perf/tokens_per_second")  # after the algorithm's


@dataclass(kw_only=True)
class Trainer:
    """Runs the steps, and saves the final model. Every rank runs it.

    Attributes:
        algorithm: It chooses each step's groups.
        sharder: It holds the policy and the optimizer.
        schedule: The run's length and learning rates.
        intervals: When it logs, evaluates and saves.
        feed: What gives each step its groups.
        collector: What samples and scores.
        learner: What computes the gradient.
        evaluator: What measures the policy on held-out rows.
        throughput: What gives the `perf/` metrics.
        checkpoints: What saves and prunes checkpoints.
        directory: The run's folder, with its logs.
        callbacks: The report, the trackers and the user's callbacks.
        plug_ins: What reads the states of the algorithm, the rewards and the callbacks.
        state: That of the last finished step. It is replaced only once a step is done, so it is true after an error.
        writes_report: Whether there is a report, which shows samples from the final model.
    """

    algorithm: Algorithm
    sharder: Sharder
    schedule: Schedule
    intervals: Intervals
    feed: BatchFeed
    collector: Collector
    learner: Learner
    evaluator: Evaluator
    throughput: Throughput
    checkpoints: CheckpointManager
    directory: RunDirectory
    callbacks: CallbackList
    plug_ins: PlugInStates
    state: TrainerState
    writes_report: bool
    _weights_are_ahead_of_state: bool = field(default=False, init=False)
    _stop_requested: bool = field(default=False, init=False)  # by a callback
    _last_groups: list[Group] = field(default_factory=list, init=False)

    @property
    def ranks(self) -> Ranks:
        """The run's processes."""
        return self.sharder.ranks

    def run(self) -> None:
        """Train from `state` to the end. After an error or a signal, save a checkpoint if that is possible."""
        with self.ranks.signals.deferred(self.collector.scorer.stopping):
            try:
                with self._checking_signals_in_forward():
                    self._train()
            except BaseException as error:
                self._save_after_error(error)
                raise
            final_step = self._save_final_model()
        self.sharder.hand_back()
        if self.writes_report:
            log_final_samples(self.collector, self.feed.stream, self.directory, self.algorithm.sampling, final_step)
        self.callbacks.call(Callback.on_end, self.directory.folder)

    def _checking_signals_in_forward(self) -> AbstractContextManager[object]:
        """A single rank can stop at any forward pass, also in a Rollout that does not look for signals itself."""
        if self.ranks.size > 1:
            return nullcontext()

        def check(*_: object) -> None:
            if threading.current_thread() is threading.main_thread():  # a checkpoint needs a background batch whole
                self.ranks.signals.check()

        return self.sharder.policy.lm.register_forward_pre_hook(check)

    def _train(self) -> None:
        signals = self.ranks.signals
        divergence = DivergenceCheck(self.learner, self.schedule.steps)
        hide_bar = self.directory.options.disable_tqdm or self.ranks.rank > 0
        try:
            self._restore()
            with tqdm(total=self.schedule.steps, initial=self.state.step, unit="step", disable=hide_bar) as bar:
                while self.state.step < self.schedule.steps and not self._stop_requested:
                    signals.check()
                    self._step()
                    bar.set_postfix_str(format_metrics(self.state.metrics, self.algorithm.headline), refresh=False)
                    bar.update()
                    self._after_step(divergence)
        except RunError as error:
            if self.ranks.all_raised(error):
                signals.check()  # scoring is given up on a signal, which is then the real cause
            raise
        # A run that resumes from its last step has no groups.
        groups = self._last_groups or self.feed.stream.peek(min(PROBED_ROWS, self.schedule.rows))
        divergence.before_final_model(self.state, groups)

    def _restore(self) -> None:
        """Go on from `state`, and log or evaluate whatever its step had not come to."""
        state = self.state
        self.feed.lookahead.restore(state.step, state.in_flight, max(state.rows_drawn, state.rows_reserved))
        self.state = replace(state, in_flight=[], rows_reserved=0)
        if state.rng_states:
            set_rng_states(state.rng_states, self.ranks.device)

        rows = self.directory.logs.metrics()
        evaluations = [row for row in rows if "eval_runtime" in row]
        self.checkpoints.recall_best(evaluations)
        is_logged = any(row["step"] == state.step and "step_time" in row for row in rows)
        if state.step and not is_logged:
            self.directory.logs.add_metrics(state.metrics)
        is_evaluated = any(row["step"] == state.step for row in evaluations)
        if not is_evaluated and self._evaluate_if_due():
            self._save_checkpoint()

    def _step(self) -> None:
        self._last_groups = []  # so that two steps' samples are not held at once
        self.ranks.clock.start()
        data = self.feed.next_step(self.state, self._progress())
        self.ranks.signals.check()

        metrics = self._compute_gradient(data)
        self._weights_are_ahead_of_state = True
        state = self._apply_gradient(data, metrics)

        row = self._metrics_row(state, data.groups, metrics)
        self.state = self._with_users_state(replace(state, metrics=row))
        self.feed.lookahead.commit()
        self._weights_are_ahead_of_state = False
        self._last_groups = data.groups

        options = self.directory.options
        for number, groups in data.collected.items():
            if options.log_completions and number % options.log_completions_steps == 0:
                self.directory.logs.add_completions(state.step, groups)
        self.directory.logs.add_metrics(row)

    def _with_users_state(self, state: TrainerState) -> TrainerState:
        """`state` with all that the user's code may have changed."""
        return replace(state, rng_states=get_rng_states(self.ranks.device), plug_ins=self.plug_ins.snapshot())

    def _call_callbacks(self, event: Callable[..., Any], argument: Any) -> None:
        """A callback may steer a reward or the algorithm, and a resume does not repeat the call, even if it fails."""
        try:
            self._stop_requested |= self.callbacks.call(event, argument)
        except BaseException as error:
            if self.ranks.all_raised(error):
                self.state = self._with_users_state(self.state)
            raise
        self.state = self._with_users_state(self.state)

    def _compute_gradient(self, data: StepData) -> dict[str, float]:
        if not data.is_finite:
            return {"loss": math.nan}
        with torch.enable_grad(), self.ranks.clock.phase("forward_backward"):
            metrics = self.learner.run(data.groups)
        if not any(completion.sampled_ahead for completion in completions_of(data.groups)):
            self.learner.correction.require_small_difference(metrics)
        return metrics

    def _apply_gradient(self, data: StepData, metrics: dict[str, float]) -> TrainerState:
        """Take the optimizer step, unless the gradient is not finite, and add `grad_norm` to `metrics`."""
        state = data.state
        metrics["grad_norm"] = math.nan
        if data.is_finite:
            with self.ranks.clock.phase("optimizer"):
                metrics["grad_norm"] = self.sharder.step(self.schedule.learning_rate(state.step))
                state = self._step_critic(state, metrics)

        if math.isfinite(metrics["grad_norm"]):
            state = replace(state, applied_updates=state.applied_updates + 1, last_applied_step=state.step)
            self.collector.rollout.weights_changed()
            metrics |= self.algorithm.review_update(dict(metrics)) or {}
        else:
            place = "gradient" if math.isfinite(metrics["loss"]) else "loss"
            if not data.is_finite:
                place = "logits"
            log.warning("Step %d: NaN or inf in the %s. The update was not applied.", state.step, place)

        if self.learner.reference:
            with self.ranks.clock.phase("reference"):
                self.learner.reference.after_step(state.step)
        return state

    def _step_critic(self, state: TrainerState, metrics: dict[str, float]) -> TrainerState:
        critic = self.learner.models.critic
        if critic is None:
            return state
        metrics["critic/grad_norm"] = critic.step(state.step)
        if math.isfinite(metrics["critic/grad_norm"]):
            return replace(state, critic_updates=state.critic_updates + 1)
        log.warning("Step %d: NaN or inf in the critic's gradient. Its update was not applied.", state.step)
        return state

    def _metrics_row(self, state: TrainerState, groups: list[Group], metrics: dict[str, float]) -> dict[str, float]:
        """The step's line in metrics.jsonl."""
        times = self.ranks.clock.metrics()
        row = {"step": state.step} | state.group_metrics | metrics
        row["step"] = state.step  # even if a reward or the loss has logged a metric of that name
        row["learning_rate"] = self.schedule.learning_rate(state.step)
        row["epoch"] = self.schedule.epochs_at(state.rows_drawn)
        row["num_tokens"] = state.num_tokens
        computed = self.learner.without_skipped(groups)
        if self.algorithm.max_completion_length:
            row |= overlap_metrics(state.step, groups, times, self.feed.lookahead.max_staleness, self.collector)
        return row | times | self.throughput.metrics(groups, computed, times)

    def _progress(self) -> TrainingProgress:
        return TrainingProgress(self.state.step, self.schedule.steps, self.schedule.epochs_at(self.state.rows_drawn))

    def _after_step(self, divergence: DivergenceCheck) -> None:
        step = self.state.step
        if step % self.intervals.logging_steps == 0:
            shown = [*self.algorithm.headline, *_SHOWN_METRICS]
            log.info("Step %d: %s", step, format_metrics(self.state.metrics, shown))
        self._call_callbacks(Callback.on_step, self.state.metrics)

        divergence.after_step(self.state, self._last_groups)
        is_best = self._evaluate_if_due()
        stops_early = self._stop_requested and step < self.schedule.steps and self.directory.is_shared
        if is_best or stops_early or self.intervals.saves_after(step):
            self._save_checkpoint()

    def _evaluate_if_due(self) -> bool:
        """Returns whether there was an evaluation, and it was the best so far."""
        step = self.state.step
        is_due = self.intervals.evaluates_after(self.schedule.steps if self._stop_requested else step)
        if not (is_due and self.evaluator.rows):
            return False
        metrics = self.evaluator.run(self._progress())
        row = {"step": step} | {f"eval_{name}": value for name, value in metrics.items()}
        self.directory.logs.add_metrics(row)
        log_evaluation(row, self.algorithm.headline)
        with torch.no_grad():
            self._call_callbacks(Callback.on_evaluate, row)
        return self.checkpoints.record_evaluation(row)

    def _save_checkpoint(self) -> None:
        self.callbacks.call(Callback.on_save, self.checkpoints.save(self._state_to_save()))

    def _state_to_save(self) -> TrainerState:
        """`state` with the batches that are in flight, which this waits for."""
        in_flight, position = self.feed.lookahead.save()
        return replace(self.state, in_flight=in_flight, rows_reserved=position if in_flight else 0)

    def _save_final_model(self) -> int:
        """Returns the step that the saved model is from."""
        step = self.state.step
        if self.checkpoints.options.load_best_model_at_end and self.checkpoints.best:
            step = self.checkpoints.best.step
            self.checkpoints.load_best()
            self.collector.rollout.weights_changed()
        self.directory.save_final_model(self.sharder, self.collector.encoder.tokenizer)
        return step

    def _save_after_error(self, error: BaseException) -> None:
        """Save the last finished step, if there is one and the ranks can still do so together."""
        if not self.state.step or not getattr(error, "saves", True):
            return
        if not self.ranks.all_raised(error) or not self.directory.is_shared or self._weights_are_ahead_of_state:
            return
        if self.ranks.any(isinstance(error, WriteError)):
            return
        try:
            # After a divergence, an older checkpoint may be the only good one.
            folder = self.checkpoints.save(self._state_to_save(), prune=not isinstance(error, FloatingPointError))
        except RunError as failure:
            log.warning("The run is stopping, and could not be saved. %s", failure)
        else:
            log.warning("The run is stopping. Step %d is saved in %s.", self.state.step, folder)
            error.resume_from = self.directory.folder  # type: ignore[attr-defined]
