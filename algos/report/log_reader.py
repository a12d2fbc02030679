"""Reading back what a run has written to its output folder: its config and its metrics."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from algos.outputs.checkpoints.best_model import best_of
from algos.outputs.checkpoints.manifest import CONFIG
from algos.outputs.held_out_sets import split_by_set
from algos.outputs.jsonl_logs import METRICS, PROGRESS, read_rows
from sharding import UserError

Line = dict[str, Any]  # one line of metrics.jsonl or completions.jsonl

REPORT = "report.html"
REPORT_MARK = '<meta name="generator" content="policy-zoo">'  # tells our report from a file of the user's
_TELLING_STEPS = 10  # the first steps, whose metrics show what kind of run it is


def values(rows: list[Line], name: str) -> list[float]:
    """The values of the metric `name` in `rows`, without those that are missing or not finite."""
    logged = [row.get(name) for row in rows]
    return [value for value in logged if isinstance(value, int | float) and math.isfinite(value)]


def has_critic(step: Line) -> bool:
    """Whether the metrics `step` are of a run whose baseline is a learned value."""
    return "loss/value" in step or any(name.startswith("critic/") for name in step)


def learns_from_rewards(step: Line) -> bool:
    """Whether the metrics `step` are of reinforcement learning. Other runs may sample too, and only log the rewards."""
    if "frac_zero_advantage" in step or has_critic(step):
        return True
    would_show_advantages = "loss" in step and "frac_identical_samples" in step  # the oldest logs have neither share
    return "reward" in step and not would_show_advantages


def steps_per_batch(config: dict[str, Any]) -> int:
    """The consecutive steps that train on the same samples, and so log the same metrics of them."""
    prompts = config.get("prompts_per_step") or 1
    step_size = config.get("completions_per_step") or prompts * (config.get("num_generations") or 1)
    batch_size = config.get("generation_batch_size") or step_size
    return math.ceil(batch_size * (config.get("num_iterations") or 1) / step_size)


def pass_at_names(evaluation: Line) -> list[str]:
    """The `pass@K` metrics of an evaluation, by rising K and without their prefix."""
    tries = [int(match[1]) for name in evaluation if (match := re.fullmatch(r"eval_pass@(\d+)", name))]
    return [f"pass@{k}" for k in sorted(tries)]


@dataclass(frozen=True)
class RunLog:
    """A run's settings and metrics, as its output folder has them.

    Attributes:
        folder: The run's output folder.
        config: Its config.yaml.
        steps: The lines of metrics.jsonl that are training steps, in order.
        evaluations: The lines that are evaluations, in order.
        trains: False for a run that only evaluates. It has no steps, and one evaluation once it is complete.
    """

    folder: Path
    config: dict[str, Any]
    steps: list[Line]
    evaluations: list[Line]
    trains: bool = True

    @classmethod
    def open(cls, folder: Path) -> RunLog:
        """Read the run in `folder`, which may still be going on."""
        try:
            config = yaml.safe_load((folder / CONFIG).read_bytes())
            rows = [row for row, _ in read_rows(folder / METRICS)]
        except (OSError, yaml.YAMLError) as error:
            raise UserError(f"Cannot read the run in {folder}: {error}. Give a run's --output_dir.") from error
        if not isinstance(config, dict) or "algorithm" not in config:
            raise UserError(f"{folder / CONFIG} was not written by a run. Give a run's --output_dir.")
        steps = [row for row in rows if "step_time" in row]
        evaluations = [row for row in rows if "eval_runtime" in row]
        return cls(folder, config, steps, evaluations, trains=not (folder / PROGRESS).exists())

    @property
    def rows(self) -> list[Line]:
        """The steps and the evaluations, in the order in which they happened."""
        return sorted(self.steps + self.evaluations, key=lambda row: row["step"])

    @property
    def learns_from_rewards(self) -> bool:
        """Whether it is reinforcement learning, whose loss shows no progress."""
        return any(map(learns_from_rewards, self.steps[:_TELLING_STEPS]))

    @property
    def best(self) -> Line | None:
        """The best evaluation, if `--load_best_model_at_end` makes that the final model's. Otherwise None."""
        if not self.config.get("load_best_model_at_end"):
            return None
        return best_of(self.evaluations, self.config["metric_for_best_model"], self.config.get("greater_is_better"))

    @cached_property
    def held_out_sets(self) -> dict[str, list[Line]]:
        """Each set's evaluations, with its metrics named as a single set's are. A single set's name is empty."""
        sets: dict[str, list[Line]] = {}
        for evaluation in self.evaluations:
            for name, line in split_by_set(evaluation).items():
                sets.setdefault(name, []).append(line)
        return sets

    def compared_evaluations(self, set_name: str) -> list[Line]:
        """A set's first evaluation and that of the final model, or just one if they are the same."""
        first, *later = self.held_out_sets[set_name]
        best = self.best
        return [first, *[line for line in later if not best or line["step"] <= best["step"]][-1:]]
