"""Control characters from data, file names and rewards reach the terminal as text."""

import subprocess
import sys
from pathlib import Path

import pytest

from algos import DPO, GRPO
from sharding import UserError
from tests import tiny

RAW = "\x1b]0;title\x07\r\x9b2J\u202eé"
SHOWN = r"\x1b]0;title\x07\r\x9b2J\u202eé"


def assert_shown_as_text(output):
    assert SHOWN in output
    assert not set(output) & set("\x1b\x07\r\x9b\u202e")


def test_a_column_name_in_an_error(model_dir, jsonl, capsys):
    with pytest.raises(SystemExit):
        DPO.main(["--model", str(model_dir), "--dataset", str(jsonl([{RAW: "a", "b": "c"}]))])
    assert_shown_as_text(capsys.readouterr().err)


def test_a_column_name_in_the_error_that_a_script_gets(run):
    with pytest.raises(UserError) as error:
        run(DPO(), dataset=[{RAW: "a", "b": "c"}])
    assert_shown_as_text(str(error.value))


def test_a_file_name_in_the_log_and_in_the_checks_output(model_dir, jsonl, capsys, caplog):
    data = jsonl([*tiny.PAIRS, {"prompt": "a", "chosen": "b", "rejected": "b"}], f"{RAW}.jsonl")
    DPO.main(["--model", str(model_dir), "--dataset", str(data), "--check"])
    assert_shown_as_text("\n".join(caplog.messages))
    assert_shown_as_text(capsys.readouterr().out)


def test_a_rewards_exception_and_its_warning_in_a_worker(run, caplog, capfd):
    def reward(completions):
        import warnings

        warnings.warn(RAW, stacklevel=1)
        raise ValueError(RAW)

    with pytest.raises(UserError) as error:
        run(GRPO(num_generations=2), reward_funcs=[reward], reward_workers=1, max_steps=10)
    assert_shown_as_text("\n".join([*caplog.messages, str(error.value)]))
    assert_shown_as_text(capfd.readouterr().err)


def test_a_commands_warning_and_uncaught_exception():
    program = f"""
import warnings
from algos import DPO

class Failing(DPO):
    def __post_init__(self):
        warnings.warn({RAW!r})
        raise RuntimeError({RAW!r}) from ValueError({RAW!r})

Failing.main([])
"""
    done = subprocess.run(
        [sys.executable, "-X", "utf8", "-c", program], cwd=Path(__file__).parents[2], capture_output=True
    )
    assert done.returncode == 1
    assert_shown_as_text(done.stderr.decode())
    assert done.stderr.decode().count(SHOWN) == 3
