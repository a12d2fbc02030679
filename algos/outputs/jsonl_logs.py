"""metrics.jsonl and the logs of samples. Their rows are in the order of their steps."""

from __future__ import annotations

import json
import logging
import math
import os
import re
import shutil
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from algos.outputs.atomic_writes import writing
from rewards import gold_of
from rollout import Completion, Group

if TYPE_CHECKING:  # a report is drawn without torch
    from sharding import Ranks

log = logging.getLogger("policy_zoo")

METRICS = "metrics.jsonl"
COMPLETIONS = "completions.jsonl"
FINAL_COMPLETIONS = "final_completions.jsonl"
EVAL_COMPLETIONS = "eval_completions.jsonl"
EVAL_SCORES = "eval_scores.jsonl"
LOG_NAMES = (METRICS, COMPLETIONS, FINAL_COMPLETIONS, EVAL_COMPLETIONS, EVAL_SCORES)
# A run that only evaluates writes these too.
RESULTS = "results.json"
PROGRESS = "evaluation_state.json"
_EVALUATION_LOGS = (EVAL_COMPLETIONS, EVAL_SCORES)
_EVALUATION_LINE = re.compile(rb'\{"step": \d+, "set": ')  # how each of their lines starts
_MAX_NAMED_RANGES = 20
_TOKENS_IN_A_PART = 2**20  # of the samples that rank 0 holds at a time while it writes them, which is about 12 MB
_ID_COLUMNS = ("id", "uid", "uuid", "unique_id", "task_id")


def read_rows(path: Path) -> Iterator[tuple[dict[str, Any], int]]:
    """A log's rows, each with the byte offset of its end. A line that a crash has cut short is left out."""
    return ((row, end) for row, _, end in read_lines(path))


def read_lines(path: Path) -> Iterator[tuple[dict[str, Any], bytes, int]]:
    """Like `read_rows`, with the bytes of each row's line in the middle."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        for line in file:
            try:
                row = json.loads(line)
            except ValueError:
                continue
            if line.endswith(b"\n") and isinstance(row, dict) and isinstance(row.get("step"), int):
                yield row, line, file.tell()


class JsonlLogs:
    """The logs in `folder`. Every rank makes the calls, and rank 0 does the work.

    Attributes:
        checksums: In rank 0, for the two logs that grow with the run, the CRC-32 of each step's lines. A checkpoint
            stores them, so that a resume can name the steps that a log has lost. As in JSON, a step is a string.
    """

    def __init__(self, folder: Path, ranks: Ranks) -> None:
        self.folder = folder
        self.checksums: dict[str, dict[str, int]] = {METRICS: {}, COMPLETIONS: {}}
        self._ranks = ranks

    @property
    def paths(self) -> list[Path]:
        """The logs that exist."""
        return [self.folder / name for name in LOG_NAMES if (self.folder / name).is_file()]

    def metrics(self) -> list[dict[str, Any]]:
        """The rows of metrics.jsonl."""
        return self._ranks.on_first(lambda: [row for row, _ in read_rows(self.folder / METRICS)])

    def rewind(self, source: Path, step: int, written: Mapping[str, Mapping[str, int | None]]) -> None:
        """Make them the logs in the folder `source`, cut after `step`, and warn of damage. Only rank 0 calls this.

        Args:
            source: The folder of the run that is resumed.
            step: The step of its checkpoint.
            written: `checksums` as it was then. A step whose checksum is not known has None.
        """
        # An evaluation that has no line in metrics.jsonl is run again, so any samples that it has written must go.
        metrics_end, _, _ = _scan(source / METRICS, step, written.get(METRICS, {}))
        kept = [row for row, _, offset in read_lines(source / METRICS) if offset <= metrics_end]
        last_evaluated = max((row["step"] for row in kept if "eval_runtime" in row and row["step"] <= step), default=-1)
        for name in LOG_NAMES:
            path = source / name
            if _is_users_own(path):
                continue
            last_step = last_evaluated if name in _EVALUATION_LOGS else step
            end, checksums, lost_steps = _scan(path, last_step, written.get(name, {}))
            if name in self.checksums:
                self.checksums[name] = checksums
            if lost_steps:
                log.warning(
                    "%s is truncated or damaged: it has lost lines of %s. Training is not affected.",
                    path,
                    _describe_steps(lost_steps),
                )
            if not path.is_file():
                continue
            if source.resolve() != self.folder.resolve():
                shutil.copyfile(path, self.folder / name)
            os.truncate(self.folder / name, end)

    def add_metrics(self, row: dict[str, Any]) -> None:
        """Append a step's or an evaluation's row to metrics.jsonl."""
        self._append(METRICS, [row])

    def add_completions(self, step: int, groups: Sequence[Group]) -> None:
        """Append the sampled completions to completions.jsonl. Those that the data set gave are left out.

        Each rank encodes the lines of its own samples, and rank 0 gets them in order, a part at a time.
        """
        ranks = self._ranks
        samples = [(group, sample) for group in groups for sample in group.completions if sample.is_sampled]
        own_lines = {}

        def encode_own_samples() -> None:
            for index, (group, sample) in enumerate(samples):
                if (sample.sampled_in or 0) == ranks.rank:
                    own_lines[index] = encode_row(completion_row(step, group, sample))

        ranks.together(encode_own_samples)
        for indices in _in_parts([len(group.prompt_ids) + sample.length for group, sample in samples]):
            by_rank = ranks.gather_on_first({index: own_lines.pop(index) for index in indices if index in own_lines})
            lines = {index: line for of_rank in by_rank for index, line in of_rank.items()}
            self._append_lines(COMPLETIONS, [(step, lines[index]) for index in sorted(lines)])

    def add_eval_completions(self, step: int, set_name: str, groups: Sequence[Group]) -> None:
        """Append the samples for the held-out set `set_name`, which is empty for a set without a name."""
        rows = (
            {"step": step, "set": set_name, "row": group.position} | completion_row(step, group, completion)
            for group in groups
            for completion in samples_of(group)
        )
        self._append(EVAL_COMPLETIONS, rows)

    def add_eval_scores(self, row: dict[str, Any]) -> None:
        """Append what two evaluations of a held-out set are compared by: its rows, the settings and the scores."""
        self._append(EVAL_SCORES, [row])

    def add_final_completions(self, step: int, groups: Sequence[Group]) -> None:
        """Append the final model's samples, which no reward function has scored."""
        rows = [_final_row(step, group, completion) for group in groups for completion in group.completions]
        self._append(FINAL_COMPLETIONS, rows)

    def _append(self, name: str, rows: Iterable[dict[str, Any]]) -> None:
        self._append_lines(name, ((row["step"], encode_row(row)) for row in rows))

    def _append_lines(self, name: str, lines: Iterable[tuple[int, bytes]]) -> None:
        """Each of `lines` comes with its step."""

        def write() -> None:
            with writing(self.folder), (self.folder / name).open("ab") as file:
                for step, line in lines:
                    file.write(line)
                    _add_line(self.checksums.get(name, {}), step, line)

        self._ranks.on_first(write)


def _in_parts(lengths: Sequence[int]) -> list[list[int]]:
    """The indices of samples with these `lengths`, in consecutive runs of about `_TOKENS_IN_A_PART`."""
    parts = [total // _TOKENS_IN_A_PART for total in accumulate(lengths)]
    return [list(indices) for _, indices in groupby(range(len(lengths)), key=parts.__getitem__)]


def _is_users_own(path: Path) -> bool:
    """Whether the file only shares its name with a log that earlier releases did not write."""
    if path.name in _EVALUATION_LOGS and path.is_file():
        with path.open("rb") as file:
            return not _EVALUATION_LINE.match(file.readline())
    return path.name == FINAL_COMPLETIONS and not any(read_rows(path))


def _add_line(checksums: dict[str, int], step: int, line: bytes) -> None:
    checksums[str(step)] = zlib.crc32(line, checksums.get(str(step), 0))


def _scan(path: Path, step: int, written: Mapping[str, int | None]) -> tuple[int, dict[str, int], list[int]]:
    """Read a log up to `step`. Returns where that step ends, each step's checksum, and the steps not as `written`."""
    end = 0
    checksums: dict[str, int] = {}
    unconfirmed = set(written)
    for row, line, offset in read_lines(path):
        # An evaluation after the checkpoint is run again, as the stored rewards and callbacks have not seen it.
        if not unconfirmed and (row["step"] > step or written.get(str(step)) is not None):
            break
        if row["step"] > step:
            continue  # its number may be what is damaged, with good lines after it
        end = offset
        key = str(row["step"])
        _add_line(checksums, row["step"], line)
        # This is checked after each line, as a step can get more lines after its checkpoint, such as an evaluation.
        if written.get(key) in (None, checksums[key]):
            unconfirmed.discard(key)
    return end, checksums, sorted(map(int, unconfirmed))


def _describe_steps(steps: list[int]) -> str:
    """Such as `steps 3 to 6, 9`."""
    ranges = []
    for _, pairs in groupby(enumerate(steps), key=lambda pair: pair[1] - pair[0]):
        first, *rest = (step for _, step in pairs)
        ranges.append(f"{first} to {rest[-1]}" if rest else str(first))
    if len(ranges) > _MAX_NAMED_RANGES:
        ranges = [*ranges[: _MAX_NAMED_RANGES - 1], "...", ranges[-1]]
    return f"{'step' if len(steps) == 1 else 'steps'} {', '.join(ranges)}"


def encode_row(row: dict[str, Any]) -> bytes:
    """`row` as a line of a log."""
    return (json.dumps(_without_nan(row), default=str) + "\n").encode()


def samples_of(group: Group) -> list[Completion]:
    """The completions of `group`, or the greedy one if that is all that it has."""
    return group.completions or ([group.greedy] if group.greedy else [])


def completion_row(step: int, group: Group, completion: Completion) -> dict[str, Any]:
    """The row in completions.jsonl of one `completion` of `group`, which was sampled in `step`."""
    row = {
        "step": step,
        "id": _row_id(group),
        "gold": gold_of(group.columns),
        "prompt": group.prompt,
        "completion": completion.text,  # the report searches the file for these two keys side by side
        "prompt_ids": group.prompt_ids,
        "completion_ids": completion.ids_array.tolist(),
        "reward": completion.reward,
        "advantage": completion.advantage,
        "rewards": completion.scores,
    }
    if completion.policy_version is not None:
        row["policy_version"] = completion.policy_version
    if completion.episode:
        row["completion_mask"] = completion.mask_array.astype(int).tolist()
        row["episode"] = vars(completion.episode) | {"rewards": _without_nan(completion.episode.rewards)}
        row["position"] = group.position
    if completion.extras:
        row["extras"] = _without_nan(completion.extras)
    return row


def _final_row(step: int, group: Group, completion: Completion) -> dict[str, Any]:
    """Only an episode has its row of the data. Another sample's columns are the `id` and the `gold` from the log."""
    if completion.episode:
        row = completion_row(step, group, completion)
        return {key: row[key] for key in ("step", "id", "gold", "prompt", "completion", "episode")}
    return {"step": step, **group.columns, "prompt": group.prompt, "completion": completion.text}


def _row_id(group: Group) -> Any:
    """The value in the row's id column, whose name matches in any case, or else its file and line."""
    columns = {str(name).strip().lower(): value for name, value in group.columns.items()} | group.columns
    given = (columns.get(name) for name in _ID_COLUMNS)
    return next((value for value in given if isinstance(value, str | int) and value != ""), group.where)


def _without_nan(row: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or inf, so they become null."""
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value for name, value in row.items()
    }
