"""Reading back what a run has written to its output folder: its config, its metrics and its samples."""

from __future__ import annotations

import json
import math
import mmap
import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import yaml

from algos.outputs.checkpoints.best_model import best_of
from algos.outputs.checkpoints.manifest import CONFIG
from algos.outputs.jsonl_logs import COMPLETIONS, FINAL_COMPLETIONS, METRICS, PROGRESS, read_rows
from sharding import UserError

Line = dict[str, Any]  # one line of metrics.jsonl or completions.jsonl

REPORT = "report.html"
REPORT_MARK = '<meta name="generator" content="policy-zoo">'  # tells our report from a file of the user's
SHOWN_PROMPTS = 4
SHOWN_SAMPLES = 2  # for each prompt, both early and late in the run
_TELLING_STEPS = 10  # the first steps, whose metrics show what kind of run it is
_MAX_SEARCHED_SAMPLES = 2000  # at the start of the log, for the first prompts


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


def first_samples(folder: Path) -> list[list[Line]]:
    """For each of the first `SHOWN_PROMPTS` prompts of the run in `folder`, a few samples from its earliest step."""
    by_prompt: dict[str, list[Line]] = {}
    for row, _ in islice(read_rows(folder / COMPLETIONS), _MAX_SEARCHED_SAMPLES):
        prompt = json.dumps(row.get("prompt"))
        if prompt not in by_prompt and len(by_prompt) == SHOWN_PROMPTS:
            break
        by_prompt.setdefault(prompt, []).append(row)

    samples = []
    for rows in by_prompt.values():
        earliest = [row for row in rows if row["step"] == rows[0]["step"]]
        samples.append(earliest[:SHOWN_SAMPLES])
    return samples


def last_samples(folder: Path, first: Line) -> list[Line]:
    """The newest samples of the run in `folder` for the same prompt as the sample `first`, if any are newer."""
    prompt_bytes = f'"prompt": {json.dumps(first.get("prompt"))}, "completion": '.encode()
    rows = _last_rows_with(prompt_bytes, folder / FINAL_COMPLETIONS)
    rows += _last_rows_with(prompt_bytes, folder / COMPLETIONS)
    newest_step = max((row["step"] for row in rows), default=0)
    newest = [row for row in rows if row["step"] == newest_step]
    if newest_step <= first["step"]:
        # Only the final model's samples, which have no reward, were drawn after that step's update.
        newest = [row for row in newest if "reward" not in row]
    return newest[:SHOWN_SAMPLES]


def _last_rows_with(needle: bytes, path: Path) -> list[Line]:
    """The last `SHOWN_SAMPLES` lines that contain `needle`. A log can hold gigabytes, so it is searched backwards."""
    if not path.is_file() or path.stat().st_size == 0:
        return []
    rows: list[Line] = []
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        search_end = content.rfind(b"\n") + 1  # a last line with no line break is unfinished
        while len(rows) < SHOWN_SAMPLES:
            position = content.rfind(needle, 0, search_end)
            if position < 0:
                break
            line_start = content.rfind(b"\n", 0, position) + 1
            line_end = content.find(b"\n", position)
            with suppress(ValueError):  # a crash cut the line short
                rows.append(json.loads(content[line_start:line_end]))
            search_end = line_start
    return rows[::-1]
