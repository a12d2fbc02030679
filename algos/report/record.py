"""What a run has written down."""

from __future__ import annotations

import json
import math
import mmap
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import yaml

from algos.checkpoints.best import best_of
from algos.checkpoints.checkpoint import CONFIG
from algos.files.logs import COMPLETIONS, FINAL_COMPLETIONS, METRICS, read_rows
from sharding import UserError

Line = dict[str, Any]  # of a log
REPORT, REPORT_MARK = "report.html", '<meta name="generator" content="policy-zoo">'
SHOWN_PROMPTS, SHOWN_SAMPLES = 4, 2


def values(rows: list[Line], name: str) -> list[float]:
    """The metric's finite values."""
    return [x for row in rows if isinstance(x := row.get(name), int | float) and math.isfinite(x)]


@dataclass(frozen=True)
class Record:
    folder: Path
    config: dict[str, Any]
    steps: list[Line]
    evaluations: list[Line]

    @classmethod
    def open(cls, folder: Path) -> Record:
        try:
            config = yaml.safe_load((folder / CONFIG).read_bytes())
            rows = [row for row, _ in read_rows(folder / METRICS)]
        except (OSError, yaml.YAMLError) as error:
            raise UserError(f"Cannot read the run in {folder}: {error}. Give a run's --output_dir.") from error
        if not isinstance(config, dict) or "algorithm" not in config:
            raise UserError(f"{folder / CONFIG} was not written by a run. Give a run's --output_dir.")
        return cls(folder, config, *([row for row in rows if name in row] for name in ("step_time", "eval_runtime")))

    @property
    def best(self) -> Line | None:
        """The evaluation of the final model, if that is the best one and not the last."""
        if not self.config.get("load_best_model_at_end"):
            return None
        return best_of(self.evaluations, self.config["metric_for_best_model"], self.config.get("greater_is_better"))


def first_samples(folder: Path) -> list[list[Line]]:
    """Some samples for each of the run's first prompts."""
    groups: dict[str, list[Line]] = {}
    for row, _ in islice(read_rows(folder / COMPLETIONS), 2000):
        if (key := json.dumps(row.get("prompt"))) not in groups and len(groups) == SHOWN_PROMPTS:
            break
        groups.setdefault(key, []).append(row)
    return [[row for row in rows if row["step"] == rows[0]["step"]][:SHOWN_SAMPLES] for rows in groups.values()]


def last_samples(folder: Path, first: Line) -> list[Line]:
    """The newest samples for the same prompt, if any are newer."""
    mark = f'"prompt": {json.dumps(first.get("prompt"))}, "completion": '.encode()
    found = [row for name in (FINAL_COMPLETIONS, COMPLETIONS) for row in _last_rows(folder / name, mark)]
    newest = max((row["step"] for row in found), default=0)
    is_newer = [row for row in found if row["step"] == newest and (newest > first["step"] or "reward" not in row)]
    return is_newer[:SHOWN_SAMPLES]


def _last_rows(path: Path, mark: bytes) -> list[Line]:
    """Searched as bytes, from the end, as the file can hold gigabytes."""
    rows: list[Line] = []
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
            end = text.rfind(b"\n") + 1
            while len(rows) < SHOWN_SAMPLES and (place := text.rfind(mark, 0, end)) >= 0:
                end = text.rfind(b"\n", 0, place) + 1
                try:
                    rows.append(json.loads(text[end : text.find(b"\n", place)]))
                except ValueError:  # a crash cut it short
                    continue
    return rows[::-1]
