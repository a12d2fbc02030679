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
from algos.report.findings import FindingDetector
from algos.report.log_reader import REPORT_MARK, RunLog, first_samples, last_samples
from algos.report.summary import changes, measurements, note_on_the_loss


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
    samples = first_samples(record.folder)
    return {
        "name": name,
        "config": record.config,
        "step": record.steps[-1]["step"] if record.steps else 0,
        "trains": record.trains,
        "changes": changes(record),
        "measurements": measurements(record),
        "note_on_the_loss": note_on_the_loss(record),
        "findings": list(detector.found.values()),
        "samples": [(early, last_samples(record.folder, early[0]) if record.trains else []) for early in samples],
    }
