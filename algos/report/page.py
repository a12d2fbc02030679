"""report.html: one file with no script, which loads nothing."""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, Template

from algos.files.disk import replace_own_file
from algos.report.charts import charts
from algos.report.findings import Watch
from algos.report.record import REPORT_MARK, Record, first_samples, last_samples
from algos.report.summary import about_the_loss, changes


@cache
def _template() -> Template:
    environment = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))


def write_report(path: Path, records: Sequence[Record], planned: int | None = None) -> None:
    """`planned` is the length of a run that is still going on."""
    names = [record.folder.absolute().name for record in records]
    if len(set(names)) < len(names):
        names = [f"{number} {name}" for number, name in enumerate(names, 1)]
    runs = dict(zip(names, records, strict=True))
    settings = {
        name: [json.dumps(record.config.get(name), ensure_ascii=False, default=str) for record in records]
        for name in dict.fromkeys(name for record in records for name in record.config)
    }
    page = _template().render(
        runs=[_describe(name, record, planned) for name, record in runs.items()],
        charts=list(charts(runs)),
        settings=settings,
        differences={name: row for name, row in settings.items() if len(set(row)) > 1},
        planned=planned,
    )
    replace_own_file(path, page, REPORT_MARK)


def _describe(name: str, record: Record, planned: int | None) -> dict[str, Any]:
    return {
        "name": name,
        "config": record.config,
        "step": record.steps[-1]["step"] if record.steps else 0,
        "changes": changes(record),
        "loss": about_the_loss(record),
        "findings": list(Watch(record.config, planned or len(record.steps), record.steps).found.values()),
        "samples": [(early, last_samples(record.folder, early[0])) for early in first_samples(record.folder)],
    }
