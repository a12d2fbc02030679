"""Runs that the release stopped part-way, and that would not get the same tokens today."""

import shutil
from pathlib import Path

import pytest

from tests.released.tools import HERE, read_lines, run_command, users_folder

RESUME = "--config run/config.yaml --resume_from_checkpoint"


@pytest.fixture(autouse=True)
def _in_users_folder(tmp_path):
    with users_folder(tmp_path):
        yield


def copy_run(name):
    shutil.copytree(HERE / "stored/other_tokens" / name, ".", dirs_exist_ok=True)


@pytest.mark.parametrize(
    ("name", "command", "cause"),
    [("pairs", "algos.dpo", "made other tokens or loss masks"), ("samples", "algos.grpo", "past the end of the turn")],
)
def test_the_run_resumes_with_a_warning_that_its_tokens_change(name, command, cause, caplog):
    copy_run(name)
    first_step = read_lines("run/metrics.jsonl")
    run_command(f"{command} {RESUME}")

    assert cause in caplog.text
    metrics = read_lines("run/metrics.jsonl")
    assert metrics[:1] == first_step
    assert [row["step"] for row in metrics] == [1, 2]


def test_changed_rows_are_still_refused(capsys):
    copy_run("pairs")
    rows = Path("odd.jsonl")
    rows.write_text(rows.read_text().replace('"rejected": "h"', '"rejected": "i"'))
    with pytest.raises(SystemExit, match="2"):
        run_command(f"algos.dpo {RESUME}")
    assert "the data set has changed" in capsys.readouterr().err
