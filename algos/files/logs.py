"""The logs, whose rows are in the order of their steps."""

from __future__ import annotations

import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from algos.files.disk import writing
from rollout import Group

if TYPE_CHECKING:  # a report is drawn without torch
    from sharding.launch.ranks import Ranks

METRICS, COMPLETIONS, FINAL_COMPLETIONS = NAMES = ("metrics.jsonl", "completions.jsonl", "final_completions.jsonl")


def _finite(row: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN."""
    return {name: None if isinstance(x, float) and not math.isfinite(x) else x for name, x in row.items()}


def read_rows(path: Path) -> Iterator[tuple[dict[str, Any], int]]:
    """Each with the offset of its end. A line that a crash has cut short is left out."""
    if path.is_file():
        with path.open("rb") as file:
            for line in file:
                try:
                    row = json.loads(line)
                except ValueError:
                    continue
                if line.endswith(b"\n") and isinstance(row, dict) and isinstance(row.get("step"), int):
                    yield row, file.tell()


class Logs:
    """The first rank writes them, and every rank makes the calls."""

    def __init__(self, folder: Path, ranks: Ranks) -> None:
        self.folder, self._ranks = folder, ranks

    @property
    def paths(self) -> list[Path]:
        return [self.folder / name for name in NAMES if (self.folder / name).is_file()]

    def metrics(self) -> list[dict[str, Any]]:
        return self._ranks.on_first(lambda: [row for row, _ in read_rows(self.folder / METRICS)])

    def rewind(self, source: Path, step: int) -> None:
        """Make them the logs in the folder `source`, up to `step`. In the first rank."""
        for name in NAMES:
            if (source / name).is_file():
                if name == FINAL_COMPLETIONS and not any(read_rows(source / name)):
                    continue  # a user's own, from before runs wrote one
                end = 0
                for row, offset in read_rows(source / name):
                    if row["step"] > step:
                        break
                    end = offset
                if source.resolve() != self.folder.resolve():
                    shutil.copyfile(source / name, self.folder / name)
                os.truncate(self.folder / name, end)

    def add_metrics(self, row: dict[str, Any]) -> None:
        self._append(METRICS, [row])

    def add_completions(self, step: int, groups: Sequence[Group]) -> None:
        rows = [
            {
                "step": step,
                "prompt": group.prompt,
                "completion": sample.text,
                "prompt_ids": group.prompt_ids,
                "completion_ids": sample.ids,
                "reward": sample.reward,
                "advantage": sample.advantage,
                "rewards": sample.scores,
            }
            | ({"extras": _finite(sample.extras)} if sample.extras else {})
            for group in groups
            for sample in group.completions
            if sample.sampling_logps
        ]
        if rows:
            self._append(COMPLETIONS, rows)

    def add_final_completions(self, step: int, groups: Sequence[Group]) -> None:
        rows = [{"step": step, "prompt": g.prompt, "completion": c.text} for g in groups for c in g.completions]
        self._append(FINAL_COMPLETIONS, rows)

    def _append(self, name: str, rows: Iterable[dict[str, Any]]) -> None:
        def write() -> None:
            with writing(self.folder), (self.folder / name).open("a", encoding="utf-8") as file:
                file.writelines(json.dumps(_finite(row), default=str) + "\n" for row in rows)

        self._ranks.on_first(write)
