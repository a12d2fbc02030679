"""Finding samples in a run's logs, which can hold gigabytes, without reading all of them."""

from __future__ import annotations

import json
import mmap
import re
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby, islice
from pathlib import Path
from typing import BinaryIO

from algos.outputs.jsonl_logs import COMPLETIONS, EVAL_COMPLETIONS, FINAL_COMPLETIONS, read_rows
from algos.report.log_reader import Line

SHOWN_PROMPTS = 4
SHOWN_SAMPLES = 2  # for each prompt, both early and late in the run
_MAX_SEARCHED_SAMPLES = 2000  # at the start of the log, for the first prompts
_STEP = re.compile(rb'\{"step": (\d+), ')  # how a line starts


def rows_of_step(path: Path, step: int, set_name: str | None = None) -> Iterator[Line]:
    """The rows of `step` in the log at `path`, or those of one held-out set. Its steps are in order, so it bisects."""
    if not path.is_file():
        return
    first_keys = {"step": step} if set_name is None else {"step": step, "set": set_name}
    start = json.dumps(first_keys).removesuffix("}").encode() + b", "
    with path.open("rb") as file:

        def next_step(offset: int) -> int:
            return next((number for number, _ in _lines_from(file, offset)), step)  # the end is never too early

        for number, line in _lines_from(file, bisect_left(range(path.stat().st_size), step, key=next_step)):
            if number > step:
                break
            if line.startswith(start):
                with suppress(ValueError):  # a crash cut the line short
                    yield json.loads(line)


def _lines_from(file: BinaryIO, offset: int) -> Iterator[tuple[int, bytes]]:
    """The step and the bytes of each line that starts at `offset` or later."""
    file.seek(max(0, offset - 1))
    if offset:
        file.readline()
    for line in file:
        match = _STEP.match(line)
        if match:
            yield int(match[1]), line


def held_out_samples(folder: Path, set_name: str, step: int) -> list[list[Line]]:
    """For each of the first `SHOWN_PROMPTS` rows of a held-out set, a few samples from the evaluation at `step`."""
    samples = rows_of_step(folder / EVAL_COMPLETIONS, step, set_name)
    by_row = islice(groupby(samples, key=lambda sample: sample["row"]), SHOWN_PROMPTS)
    return [list(islice(of_row, SHOWN_SAMPLES)) for _, of_row in by_row]


def first_samples(folder: Path) -> list[list[Line]]:
    """For each of the first `SHOWN_PROMPTS` prompts of the run in `folder`, a few samples from its earliest step."""
    by_prompt: dict[str, list[Line]] = {}
    for row, _ in islice(read_rows(folder / COMPLETIONS), _MAX_SEARCHED_SAMPLES):
        prompt = _prompt_fields(row)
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
    prompt_bytes = f'{_prompt_fields(first)}, "completion": '.encode()
    rows = _last_rows_with(prompt_bytes, folder / FINAL_COMPLETIONS)
    rows += _last_rows_with(prompt_bytes, folder / COMPLETIONS)
    newest_step = max((row["step"] for row in rows), default=0)
    newest = [row for row in rows if row["step"] == newest_step]
    if newest_step <= first["step"]:
        # Only the final model's samples, which have no reward, were drawn after that step's update.
        newest = [row for row in newest if "reward" not in row]
    return newest[:SHOWN_SAMPLES]


def _prompt_fields(sample: Line) -> str:
    """The part of a log's line that tells its prompt. Rows for an environment may differ only in other columns."""
    keys = ("id", "gold", "prompt") if "episode" in sample else ("prompt",)
    return json.dumps({key: sample.get(key) for key in keys})[1:-1]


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
