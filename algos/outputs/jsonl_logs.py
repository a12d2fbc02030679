"""metrics.jsonl and the logs of completions. Their rows are in the order of their steps."""

from __future__ import annotations

import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from algos.outputs.atomic_writes import writing
from rollout import Completion, Group

if TYPE_CHECKING:  # a report is drawn without torch
    from sharding import Ranks

METRICS = "metrics.jsonl"
COMPLETIONS = "completions.jsonl"
FINAL_COMPLETIONS = "final_completions.jsonl"
LOG_NAMES = (METRICS, COMPLETIONS, FINAL_COMPLETIONS)


def read_rows(path: Path) -> Iterator[tuple[dict[str, Any], int]]:
    """A log's rows, each with the byte offset of its end. A line that a crash has cut short is left out."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        for line in file:
            try:
                row = json.loads(line)
            except ValueError:
                continue
            if line.endswith(b"\n") and isinstance(row, dict) and isinstance(row.get("step"), int):
                yield row, file.tell()


class JsonlLogs:
    """The logs in `folder`. Every rank makes the calls, and rank 0 does the work."""

    def __init__(self, folder: Path, ranks: Ranks) -> None:
        self.folder = folder
        self._ranks = ranks

    @property
    def paths(self) -> list[Path]:
        """The logs that exist."""
        return [self.folder / name for name in LOG_NAMES if (self.folder / name).is_file()]

    def metrics(self) -> list[dict[str, Any]]:
        """The rows of metrics.jsonl."""
        return self._ranks.on_first(lambda: [row for row, _ in read_rows(self.folder / METRICS)])

    def rewind(self, source: Path, step: int) -> None:
        """Make them the logs in the folder `source`, cut after `step`. Only rank 0 calls this."""
        for name in LOG_NAMES:
            path = source / name
            if not path.is_file():
                continue
            if name == FINAL_COMPLETIONS and not any(read_rows(path)):
                continue  # a user's own file of that name
            end = _end_of_step(path, step)
            if source.resolve() != self.folder.resolve():
                shutil.copyfile(path, self.folder / name)
            os.truncate(self.folder / name, end)

    def add_metrics(self, row: dict[str, Any]) -> None:
        """Append a step's or an evaluation's row to metrics.jsonl."""
        self._append(METRICS, [row])

    def add_completions(self, step: int, groups: Sequence[Group]) -> None:
        """Append the sampled completions to completions.jsonl. Those that the data set gave are left out."""
        rows = [
            _completion_row(step, group, completion)
            for group in groups
            for completion in group.completions
            if completion.sampling_logps
        ]
        if rows:
            self._append(COMPLETIONS, rows)

    def add_final_completions(self, step: int, groups: Sequence[Group]) -> None:
        """Append the final model's samples, which have no rewards."""
        rows = [
            {"step": step, "prompt": group.prompt, "completion": completion.text}
            for group in groups
            for completion in group.completions
        ]
        self._append(FINAL_COMPLETIONS, rows)

    def _append(self, name: str, rows: Iterable[dict[str, Any]]) -> None:
        def write() -> None:
            with writing(self.folder), (self.folder / name).open("a", encoding="utf-8") as file:
                file.writelines(json.dumps(_without_nan(row), default=str) + "\n" for row in rows)

        self._ranks.on_first(write)


def _end_of_step(path: Path, step: int) -> int:
    end = 0
    for row, offset in read_rows(path):
        if row["step"] > step:
            break
        end = offset
    return end


def _completion_row(step: int, group: Group, completion: Completion) -> dict[str, Any]:
    row = {
        "step": step,
        "prompt": group.prompt,
        "completion": completion.text,  # the report searches the file for these two keys side by side
        "prompt_ids": group.prompt_ids,
        "completion_ids": completion.ids,
        "reward": completion.reward,
        "advantage": completion.advantage,
        "rewards": completion.scores,
    }
    if completion.extras:
        row["extras"] = _without_nan(completion.extras)
    return row


def _without_nan(row: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or inf, so they become null."""
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value for name, value in row.items()
    }
