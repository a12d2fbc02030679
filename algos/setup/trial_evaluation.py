"""Finding out, without any weights, which metrics an evaluation will give. `--check` holds a flag against them."""

from __future__ import annotations

import inspect
import logging
import random
from collections.abc import Sequence
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path

import torch

from algos.base.algorithm import Algorithm
from algos.base.batch import Batch
from algos.base.extra_models import frozen_models_of
from algos.base.step import Step
from algos.data.splits import DatasetSplits, by_set
from algos.outputs.checkpoints.best_model import evaluation_metric
from algos.outputs.held_out_sets import metric_prefix
from algos.setup.dry_run import rehearsed_episodes
from algos.trainer.episode_scoring import episode_reward_input
from algos.trainer.model_outputs import ModelOutputs, make_batch
from algos.trainer.sample_metrics import describe_samples
from rewards import RewardInput, Scorer
from rollout import Completion, EpisodeRunner, Group, LogProbPath, MicroBatch, Sampling, completions_of
from sharding import UserError, first_line

log = logging.getLogger("policy_zoo")

_PACKAGE = Path(__file__).parents[1]
_TYPO_SIMILARITY = 0.75
_TRIAL_ROWS = 16
_TRIAL_TEXT = "The answer is 1."


def require_evaluation_metric(
    name: str,
    algorithm: Algorithm,
    data: DatasetSplits,
    scorer: Scorer,
    has_router_loss: bool,
    episodes: EpisodeRunner | None = None,
) -> None:
    """Raise UserError unless the algorithm's `evaluate`, tried on a few held-out rows, gives the metric `name`.

    The user's own code may give a metric only for some samples. Then it warns, unless `name` looks like a typo.
    """
    names = {"runtime"}
    methods = (algorithm.evaluate, algorithm.collect, algorithm.loss)
    is_built_in = all(Path(inspect.getfile(method)).is_relative_to(_PACKAGE) for method in methods)
    try:
        for set_name, rows in by_set(data.held_out, data.set_sizes).items():
            step = _TrialStep(algorithm, replace(data, held_out=rows), scorer, has_router_loss, episodes)
            with torch.no_grad():
                of_set = [*algorithm.evaluate(step), *step.metrics, *step.reward_metrics, "rows", "runtime"]
            names |= {metric_prefix(set_name) + metric for metric in of_set}
    except Exception as error:
        if is_built_in or isinstance(error, UserError):
            raise
        log.warning("--metric_for_best_model is not checked, as made-up samples gave: %s", first_line(error))
        return

    wanted = name.removeprefix("eval_")
    if wanted in names:
        return
    listed = ", ".join(map(evaluation_metric, sorted(names)))
    may_come_later = scorer.logs_own_metrics or not is_built_in
    if not may_come_later or get_close_matches(wanted, names, cutoff=_TYPO_SIMILARITY):
        raise UserError(f"--metric_for_best_model must be one of: {listed}.")
    log.warning("A trial evaluation did not give --metric_for_best_model %s. It gave: %s.", name, listed)


class _TrialStep(Step):
    """A Step whose samples and log-probs are made up. Only the names of its metrics mean anything."""

    def __init__(
        self,
        algorithm: Algorithm,
        data: DatasetSplits,
        scorer: Scorer,
        has_router_loss: bool,
        episodes: EpisodeRunner | None,
    ) -> None:
        self.number = 0
        # From all over the data, which may be sorted by its label or its source.
        spread = random.Random(0).sample(range(len(data.held_out)), min(_TRIAL_ROWS, len(data.held_out)))
        self.rows = list(data.held_out.select(sorted(spread)))
        self.metrics = {}
        self.reward_metrics = {}
        self.reward_weights = dict(scorer.weights)
        self.sampled_finite = True
        self.asked = []
        self._algorithm = algorithm
        self._data = data
        self._scorer = scorer
        self._has_router_loss = has_router_loss
        self._episodes = episodes

    def more_rows(self, count: int) -> list[Group]:
        return self._data.held_out[:count]

    def sample(self, rows: list[Group], sampling: Sampling, count: int, greedy: bool = False) -> list[Group]:
        ids = self._data.encoder.tokenizer.encode(_TRIAL_TEXT, add_special_tokens=False)
        inputs = [RewardInput(row.prompt, row.columns, [_TRIAL_TEXT], [ids], row.where) for row in rows]
        episode = None
        if self._episodes and rows:
            played = rehearsed_episodes(self._episodes, rows, [[_TRIAL_TEXT]] * len(rows))
            inputs = [episode_reward_input(group, self._episodes) for group in played]
            episode = played[0].completions[0].episode
        tried = self._scorer.score(inputs)
        self.reward_metrics |= tried.metrics
        self.metrics |= {"unscored_rows": 0}
        for name in self._scorer.names:
            if rows and name not in tried.by_row[0][0].by_function:  # a reward model, which is not loaded
                self.reward_metrics |= {f"rewards/{name}/failures": 0, f"rewards/{name}/truncated_ratio": 0}
        scores: dict[str, float | None] = dict.fromkeys(self._scorer.names, 0.0)

        def made_up(reward: float) -> Completion:
            logps = [-1.0] * len(ids)
            return Completion(
                list(ids), text=_TRIAL_TEXT, reward=reward, scores=scores, sampling_logps=logps, episode=episode
            )

        return [
            replace(
                row,
                completions=[made_up(1 - index % 2) for index in range(count)],
                greedy=made_up(1) if greedy else None,
            )
            for row in rows
        ]

    def forward(self, groups: Sequence[Group]) -> Batch:
        return self._batch(groups, {})

    def measure(self, groups: list[Group]) -> dict[str, float]:
        statistics = self._algorithm.step_statistics(groups, self.forward)
        names = [*self._algorithm.loss(self._batch(groups, statistics)), *statistics]
        if not self._algorithm.scalar_head:
            names.append("entropy")
        if self._has_router_loss:
            names.append("aux_loss")
        return dict.fromkeys(names, 0.0)

    def describe(self, groups: list[Group]) -> dict[str, float]:
        return describe_samples(groups)

    def _batch(self, groups: Sequence[Group], statistics: dict[str, float]) -> Batch:
        algorithm = self._algorithm
        completions = completions_of(groups)
        made_up = torch.full([sum(len(completion.ids) for completion in completions)], -1.0)
        frozen = frozen_models_of(algorithm.extra_models)
        from_logits = {}
        if algorithm.needs_logits:
            logits = torch.zeros(1, len(self._data.encoder.tokenizer))
            frozen_logits = {model.name: logits for model in frozen if model.gives_logits}
            from_logits = dict.fromkeys(algorithm.reduce_logits(logits, **frozen_logits), made_up)
        outputs = ModelOutputs(
            logps=made_up,
            optional={"entropy": -made_up, "values": made_up},
            frozen_logps={model.name: made_up for model in frozen if not model.gives_logits},
            from_logits=from_logits,
        )
        microbatch = MicroBatch(list(groups), len(completions), LogProbPath("padded", None), torch.device("cpu"))
        return make_batch(algorithm, microbatch, outputs, algorithm.normalizers(groups), statistics)
