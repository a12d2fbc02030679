"""The groups of each step: collecting batches, and dividing them among the steps that train on them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from algos.base.algorithm import Algorithm
from algos.data.row_stream import RowStream
from algos.outputs.checkpoints.sample_schema import require_storable_columns
from algos.outputs.checkpoints.trainer_state import TrainerState
from algos.trainer.collector import Collector
from algos.trainer.episode_metrics import describe_episodes
from algos.trainer.learner import Learner
from algos.trainer.lookahead import Lookahead
from algos.trainer.regrouping import narrowed_to, regroup
from algos.trainer.sample_metrics import describe_samples
from algos.trainer.step_schedule import Schedule
from algos.trainer.throughput import count_tokens
from algos.trainer.training_step import TrainingStep
from rewards import TrainingProgress
from rollout import Group, completions_of


@dataclass(frozen=True, kw_only=True)
class StepData:
    """What `BatchFeed` gives for a step.

    Attributes:
        state: The run's, after any collecting. Its `groups` are the batch that the next step goes on with.
        groups: What this step trains on.
        collected: The batches that this step has collected, by their numbers.
        is_finite: Whether the logits were finite while `groups` were sampled.
    """

    state: TrainerState
    groups: list[Group]
    collected: dict[int, list[Group]]
    is_finite: bool


@dataclass(kw_only=True)
class BatchFeed:
    """Calls the algorithm's `collect` as the schedule says. Every rank makes the same calls.

    Attributes:
        algorithm: It makes groups of rows.
        schedule: Which part of which batch a step takes.
        stream: The training rows.
        collector: What samples and scores.
        learner: What computes log-probs.
        lookahead: The batches that are sampled ahead.
    """

    algorithm: Algorithm
    schedule: Schedule
    stream: RowStream
    collector: Collector
    learner: Learner
    lookahead: Lookahead
    _has_refilled: bool = field(default=False, init=False)  # whether `collect` has ever sampled more than once

    def next_step(self, state: TrainerState, progress: TrainingProgress) -> StepData:
        """The data of the step after `state`. Rewards get `progress` as their `trainer_state`."""
        number = state.step + 1
        parts = self.schedule.parts(number)
        batches = {parts[0].batch: state.groups}
        contexts: dict[int, TrainingStep] = {}
        for part in parts:
            if part.is_first:
                step = TrainingStep(
                    number,
                    part,
                    self.stream,
                    self.collector,
                    self.learner,
                    self.lookahead,
                    progress,
                    self._has_refilled,
                )
                contexts[part.batch] = step
                batches[part.batch] = self.algorithm.collect(step)
                step.end()
                self._has_refilled |= len(step.asked) > 1
        collected = {batch: batches[batch] for batch in contexts}
        is_finite = parts[0].is_first or state.sampled_finite
        is_finite = is_finite and all(step.sampled_finite for step in contexts.values())

        last = parts[-1]
        kept = [] if last.is_last else batches[last.batch]
        if contexts:
            if self.algorithm.needs_columns:
                require_storable_columns(kept)
            state = self._after_collecting(state, list(contexts.values()), list(collected.values()))
        self.collector.rollout.sleep()

        groups = batches[last.batch]
        if self.schedule.regroups:
            groups = regroup(parts, batches, self.collector.seed, self.algorithm.whole_groups)
            if contexts and state.sampled_finite:
                self._score_waiting_samples(kept, groups)
        state = replace(state, step=number, groups=kept)
        return StepData(state=state, groups=groups, collected=collected, is_finite=is_finite)

    def _after_collecting(
        self, state: TrainerState, contexts: Sequence[TrainingStep], batches: Sequence[list[Group]]
    ) -> TrainerState:
        groups = [group for batch in batches for group in batch]
        logged = _combined([step.reward_metrics for step in contexts]) | describe_samples(groups)
        # A group whose episodes have failed is just the kind that an algorithm may have replaced.
        logged |= describe_episodes([group for step in contexts for group in step.sampled])
        return replace(
            state,
            rows_drawn=self.lookahead.rows_drawn,
            num_tokens=state.num_tokens + count_tokens(groups),
            group_metrics=logged | _combined([step.metrics for step in contexts]),
            sampled_finite=contexts[-1].sampled_finite,
        )

    def _score_waiting_samples(self, batch: list[Group], step_groups: list[Group]) -> None:
        """The weights that sampled are about to change, and the rest of `batch` needs their log-probs."""
        waiting = set(completions_of(batch)) - set(completions_of(step_groups))
        if waiting:
            self.learner.record_old_logps(narrowed_to(batch, waiting))


def _combined(of_batches: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """One step's metrics from those of its batches. Failures add up, and the others are means."""
    if len(of_batches) == 1:
        return dict(of_batches[0])
    values = defaultdict(list)
    for metrics in of_batches:
        for name, value in metrics.items():
            values[name].append(value)
    return {name: sum(found) if name.endswith("/failures") else fmean(found) for name, found in values.items()}
