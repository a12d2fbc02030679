"""Writing report.html: one self-contained file, with no script and no link to anything that it would load."""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, Template

from algos.outputs.atomic_writes import replace_own_file
from algos.report.charts import draw_charts
from algos.report.comparisons import held_out_title
from algos.report.findings import FindingDetector
from algos.report.log_reader import REPORT_MARK, Line, RunLog
from algos.report.sample_reader import first_samples, held_out_samples, last_samples
from algos.report.summary import Summary, note_on_the_loss
from algos.report.transcripts import shared_prompt, shown_prompt, transcript_of
from algos.report.waits import Waits

_SamplePair = tuple[list[Line], list[Line]]  # one prompt's samples, early and late in the run


def write_report(path: Path, records: Sequence[RunLog], planned: int | None = None) -> None:
    """Write the report of one run, or of several side by side.

    Args:
        path: The file to write. One that is already there is replaced only if it is an earlier report.
        records: The runs.
        planned: The total number of steps, if the run is still going on.
    """
    runs = dict(zip(_run_names(records), records, strict=True))
    settings = _settings_table(records)
    page = _template().render(
        runs=[_describe_run(name, record, planned) for name, record in runs.items()],
        charts=list(draw_charts(runs)),
        settings=settings,
        differences={name: row for name, row in settings.items() if len(set(row)) > 1},
        planned=planned,
    )
    replace_own_file(path, page, REPORT_MARK)


@cache
def _template() -> Template:
    environment = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.globals.update(shared_prompt=shared_prompt, shown_prompt=shown_prompt, transcript_of=transcript_of)
    return environment.from_string(Path(__file__).with_name("html_report.html").read_text(encoding="utf-8"))


def _run_names(records: Sequence[RunLog]) -> list[str]:
    """The name of each run's folder. If two are the same, all are numbered."""
    names = [record.folder.absolute().name for record in records]
    if len(set(names)) == len(names):
        return names
    return [f"{number} {name}" for number, name in enumerate(names, 1)]


def _settings_table(records: Sequence[RunLog]) -> dict[str, list[str]]:
    """For each setting that any run has, its value in each run as JSON."""
    names = dict.fromkeys(name for record in records for name in record.config)
    table = {}
    for name in names:
        table[name] = [json.dumps(record.config.get(name), ensure_ascii=False, default=str) for record in records]
    return table


def _describe_run(name: str, record: RunLog, planned: int | None) -> dict[str, Any]:
    """What the template shows of one run, apart from its curves."""
    steps = max(1, planned or len(record.steps)) if record.trains else 0
    detector = FindingDetector(record.config, steps, record.rows)
    summary = Summary.of(record)
    return {
        "name": name,
        "config": record.config,
        "step": record.steps[-1]["step"] if record.steps else 0,
        "trains": record.trains,
        "set_names": list(record.held_out_sets),
        "comparisons": summary.comparisons,
        "measurements": summary.measurements,
        "note_on_the_loss": note_on_the_loss(record),
        "findings": [*summary.findings, *detector.found.values()],
        "waits": Waits.of(record),
        "samples": _held_out_samples(record) or _training_samples(record),
    }


def _held_out_samples(record: RunLog) -> dict[str, list[_SamplePair]]:
    """Under a heading for each held-out set, its first prompts' samples in the two evaluations that are compared."""
    sections = {}
    for set_name in record.held_out_sets:
        compared = record.compared_evaluations(set_name)
        before, *after = (held_out_samples(record.folder, set_name, line["step"]) for line in compared)
        # A resume may have changed the set, so the prompts are matched and not their places.
        late = {_held_out_row(rows[0]): rows for of_evaluation in after for rows in of_evaluation}
        pairs = [(rows, late.get(_held_out_row(rows[0]), [])) for rows in before]
        if any(later for _, later in pairs):
            sections[f"Before and after, on {held_out_title(set_name)}"] = pairs
    return sections


def _held_out_row(sample: Line) -> str:
    # An episode's `prompt_ids` have a part of its first observation, which may be random.
    return json.dumps([sample["row"], sample["prompt" if "episode" in sample else "prompt_ids"]])


def _training_samples(record: RunLog) -> dict[str, list[_SamplePair]]:
    pairs = []
    for early in first_samples(record.folder):
        pairs.append((early, last_samples(record.folder, early[0]) if record.trains else []))
    heading = "Before and after, on the first training rows" if record.trains else "The first prompts"
    return {heading: pairs} if pairs else {}
