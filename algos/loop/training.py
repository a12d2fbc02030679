"""The training loop."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from tqdm import tqdm

from algos.base.callback import Callback
from algos.checkpoints.keeper import Keeper
from algos.checkpoints.state import State, generator_states, restore_generators
from algos.files.disk import WriteError
from algos.loop.callbacks import Callbacks
from algos.loop.data import RowStream
from algos.loop.metrics import describe_samples
from algos.loop.schedule import Schedule
from algos.loop.signals import stop_requests
from algos.loop.step import Stack, Step
from algos.loop.terminal import summary
from algos.loop.throughput import Throughput, count_tokens
from algos.report.record import SHOWN_SAMPLES, first_samples
from rewards.attempts import Progress
from rollout import Group, Sampling
from rollout.probe import probe_groups
from sharding import RunError

log = logging.getLogger("policy_zoo")

MAX_BAD_STEPS = 3  # in a row, before the run stops


class Training:
    def __init__(self, stack: Stack, schedule: Schedule, keeper: Keeper, callbacks: Callbacks, state: State) -> None:
        self.stack, self.schedule, self.keeper, self.callbacks = stack, schedule, keeper, callbacks
        self.settings = schedule.settings
        self.outputs, self.logs = keeper.outputs, keeper.outputs.logs
        self.algorithm, self.sharder = stack.learner.algorithm, stack.learner.sharder
        self.ranks = self.sharder.ranks
        self.throughput = Throughput(self.sharder.policy)
        self.stream = RowStream(stack.data.train, self.settings.seed, self.settings.shuffle_dataset)
        # That of the last whole step. It is replaced as the weights change, so an error in a step leaves it true.
        self.state = state
        self._updating = False
        self._ends_early = False  # as a callback has asked

    def run(self) -> None:
        with stop_requests(self.sharder.policy, self.stack.scorer.stopping) as check:
            try:
                self._pick_up()
                quiet = self.settings.disable_tqdm or self.ranks.rank > 0
                with tqdm(total=self.schedule.steps, initial=self.state.step, unit="step", disable=quiet) as bar:
                    while self.state.step < self.schedule.steps and not self._ends_early:
                        check()
                        self._step(check)
                        bar.set_postfix_str(summary(self.state.metrics, self.algorithm.headline), refresh=False)
                        bar.update()
                        self._after()
                if not self._model_works():
                    raise self._diverged("The last update was too large")
            except BaseException as error:
                try:
                    if isinstance(error, RunError) and self.ranks.all_raised(error):
                        check()  # scoring is given up on a signal, which is then the cause
                    raise
                except BaseException as cause:
                    self._rescue(cause)
                    raise
            if self.settings.load_best_model_at_end:
                self.keeper.load_best()
                self.stack.sampler.behind = True
            self.outputs.save_final(self.sharder, self.stack.data.encoder.tokenizer)
        self.sharder.hand_back()
        if self.settings.write_report:
            self._sample_the_first_prompts()
        self.callbacks.call(Callback.on_end, self.outputs.folder)

    def _sample_the_first_prompts(self) -> None:
        """Once more, for the report to show beside their first samples."""
        if not (first := self.ranks.on_first(lambda: [rows[0] for rows in first_samples(self.outputs.folder)])):
            return
        rows = [Group(row["prompt_ids"], prompt=row["prompt"], position=index) for index, row in enumerate(first)]
        step = self.keeper.best[0] if self.keeper.best and self.settings.load_best_model_at_end else self.state.step
        try:
            groups = self.stack.complete(0, rows, self.algorithm.sampling, SHOWN_SAMPLES, greedy=False)
            self.logs.add_final_completions(step, groups)
        except Exception as error:
            if not self.ranks.all_raised(error):
                raise
            log.warning("The model is saved, but the report lacks its samples. %s", error)

    def _pick_up(self) -> None:
        """Go on from `state`, with whatever its step has not logged yet."""
        state, rows = self.state, self.logs.metrics()
        self.stream.position, self.stack.sampler.ahead = state.position, state.ahead
        if state.generators:
            restore_generators(state.generators, self.ranks.device)
        evaluations = [row for row in rows if "eval_runtime" in row]
        self.keeper.recall_best(evaluations)
        if state.step and not any(row["step"] == state.step and "step_time" in row for row in rows):
            self.logs.add_metrics(state.metrics)
        if not any(row["step"] == state.step for row in evaluations) and self._evaluate():
            self.callbacks.call(Callback.on_save, self.keeper.save(self.state))

    def _step(self, check: Callable[[], None]) -> None:
        clock = self.ranks.clock
        clock.start()
        state = self._collect()
        number, learner = state.step, self.stack.learner
        self.stack.sampler.rest()
        check()

        metrics = {"loss": math.nan, "grad_norm": math.nan}
        if state.sampled_finite:
            with torch.enable_grad(), clock.phase("forward_backward"):
                metrics = learner.run(state.groups)
            if not any(completion.sampled_ahead for group in state.groups for completion in group.completions):
                learner.gap.require_small(metrics)

        learning_rate, self._updating = self.schedule.learning_rate(number), True
        if state.sampled_finite:
            with clock.phase("optimizer"):
                metrics["grad_norm"] = self.sharder.step(learning_rate)
        if math.isfinite(metrics["grad_norm"]):
            state = replace(state, updates=state.updates + 1, last_update=number)
            self.stack.sampler.behind = True
        else:
            place = "logits" if not state.sampled_finite else "gradient" if math.isfinite(metrics["loss"]) else "loss"
            log.warning("Step %d: NaN or inf in the %s. The update was not applied.", number, place)
        if learner.reference:
            with clock.phase("reference"):
                learner.reference.after_step(number)

        row = {"step": number} | {name: x for name, x in (state.collected | metrics).items() if name != "step"}
        row |= {"learning_rate": learning_rate, "epoch": state.position / len(self.stream.rows)}
        times = clock.metrics()
        row |= {"num_tokens": state.tokens} | times
        row |= self.throughput.metrics(state.groups, learner.computed(state.groups), times)
        reused = [] if self.schedule.new_rows(number + 1) else state.groups
        self.state = replace(state, metrics=row, groups=reused, generators=generator_states(self.ranks.device))
        self._updating = False
        if self.schedule.logs_completions(number):
            self.logs.add_completions(number, state.groups)
        self.logs.add_metrics(row)

    def _collect(self) -> State:
        """The next step's state, with its groups."""
        state = replace(self.state, step=self.state.step + 1)
        if not (rows := self.schedule.new_rows(state.step)):
            return state
        step = Step(self.stack, state.step, self.stream, rows, self._progress())
        groups = self.algorithm.collect(step)
        if self.settings.max_staleness and step.asked:
            with self.ranks.clock.phase("sampling"):
                self._sample_ahead(state.step, groups, *step.asked[0])
        collected = step.reward_metrics | describe_samples(groups) | step.metrics
        return replace(
            state,
            position=self.stream.position,
            tokens=state.tokens + count_tokens(groups),
            collected=collected,
            sampled_finite=step.sampled_finite,
            groups=groups,
            ahead=self.stack.sampler.ahead,
        )

    def _progress(self) -> Progress:
        return Progress(self.state.step, self.schedule.steps, self.state.position / len(self.stream.rows))

    def _sample_ahead(self, number: int, groups: list[Group], sampling: Sampling, count: int, greedy: bool) -> None:
        """Start on the next batch, taking it that the algorithm will ask for it as it did for this one."""
        if (following := self.schedule.next_batch(number)) is None:
            return
        rows, stack = self.stream.peek(self.schedule.new_rows(following)), self.stack
        # Such a batch differs from the policy by design, so a short sample has to show that the sync worked.
        [probe] = stack.requests(0, groups[:1] or rows[:1], 4, greedy=False)
        [samples] = stack.sampler.generate([replace(probe, max_tokens=min(16, probe.max_tokens))], sampling)
        stack.learner.gap.require_small(stack.learner.measure_gap([Group(probe.prompt_ids, samples)]))
        stack.sampler.start(stack.requests(following, rows, count, greedy), sampling)

    def _after(self) -> None:
        number, last_update = self.state.step, self.state.last_update
        if number % self.settings.logging_steps == 0:
            shown = [*self.algorithm.headline, "grad_norm", "step_time", "perf/tokens_per_second"]
            log.info("Step %d: %s", number, summary(self.state.metrics, shown))
        self._ends_early = self.callbacks.call(Callback.on_step, self.state.metrics)
        if number - last_update >= min(MAX_BAD_STEPS, self.schedule.steps):
            raise self._diverged(f"Steps {last_update + 1} to {number} all gave NaN or inf")
        if self._evaluate() or self.schedule.saves(number):
            self.callbacks.call(Callback.on_save, self.keeper.save(self.state))

    @torch.no_grad()
    def _evaluate(self) -> bool:
        """If this step is due one. Says whether it is the best so far."""
        number, rows = self.state.step, self.stack.data.held_out
        if not rows or not self.schedule.evaluates(self.schedule.steps if self._ends_early else number):
            return False
        started = time.perf_counter()
        step = Step(self.stack, 0, RowStream(rows, self.settings.seed, shuffle=False), len(rows), self._progress())
        own = self.algorithm.evaluate(step)
        metrics = step.reward_metrics | own | step.metrics | {"runtime": time.perf_counter() - started}
        if not step.sampled_finite:
            log.warning("Step %d: NaN or inf in the logits ended some of the evaluation's samples.", number)
        row: dict[str, Any] = {"step": number, **{f"eval_{name}": value for name, value in metrics.items()}}
        self.logs.add_metrics(row)
        self.state = replace(self.state, generators=generator_states(self.ranks.device))
        log.info("Evaluation at step %d: %s", number, summary(metrics, self.algorithm.headline))
        self._ends_early |= self.callbacks.call(Callback.on_evaluate, row)
        return self.keeper.is_best(row)

    @torch.no_grad()
    def _model_works(self) -> bool:
        """A finite gradient does not ensure this, as an update can be large enough to overflow the next pass."""
        policy = self.sharder.policy
        return not self.ranks.any(not self.stack.learner.path(policy, probe_groups(policy.lm)).logps.isfinite().all())

    def _diverged(self, cause: str) -> BaseException:
        weights = "Its last good weights are kept"
        if not self._model_works():
            weights = "Its weights give NaN or inf too; --save_steps keeps older ones"
        remedy = "Lower --learning_rate, or check the rewards' size."
        return self.ranks.shared(FloatingPointError(f"{cause}, so the run has stopped. {weights}. {remedy}"))

    def _rescue(self, error: BaseException) -> None:
        """Save the last whole step, if there is one and the ranks can still do so together."""
        can_save = self.ranks.all_raised(error) and self.outputs.is_shared and not self._updating
        if not (self.state.step and can_save and getattr(error, "saves", True)):
            return
        if self.ranks.any(isinstance(error, WriteError)):
            return
        try:
            folder = self.keeper.save(self.state, prune=not isinstance(error, FloatingPointError))
        except RunError as failure:
            log.warning("The run is stopping, and could not be saved. %s", failure)
        else:
            log.warning("The run is stopping. Step %d is saved in %s.", self.state.step, folder)
            error.resume_from = self.outputs.folder  # type: ignore[attr-defined]
