"""`policy-zoo NAME ...`. tests/installed.py runs the script that pip installs."""

import json
import os
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import algos
from algos.__main__ import find_commands, main
from tests import tiny

ROOT = Path(algos.__file__).parents[1]
# A worker process imports it by its module's name. It stops the run once, in the second chunk.
JUDGE = """
import os, pathlib, signal

def length(completions, answer):
    if 4 in answer and not pathlib.Path("stopped").exists():
        pathlib.Path("stopped").touch()
        os.kill(int(pathlib.Path("pid").read_text()), signal.SIGTERM)
    return [len(text) for text in completions]
"""


@pytest.fixture
def script(tmp_path):
    """The file that pip would write, in a folder of its own."""
    module, function = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]["policy-zoo"].split(
        ":"
    )
    path = tmp_path / "bin/policy-zoo"
    path.parent.mkdir()
    path.write_text(f"#!{sys.executable}\nimport sys\nfrom {module} import {function}\nsys.exit({function}())\n")
    path.chmod(0o755)
    return path


def start(command, cwd, **variables):
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | variables
    return subprocess.Popen(
        command, cwd=cwd, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )


def test_it_lists_every_command_without_importing_torch(script, tmp_path):
    process = start([script], tmp_path, PYTHONPROFILEIMPORTTIME="1")
    listing, imports = process.communicate()
    assert process.returncode == 0
    assert "algos.base.algorithm" in imports
    assert "torch\n" not in imports.replace(".torch\n", "")
    lines = dict(line.split(maxsplit=1) for line in listing.splitlines() if line.startswith("  "))
    assert lines.keys() == {path.stem for path in ROOT.glob("algos/[!_]*.py") if "main()" in path.read_text()} | {
        "report"
    }
    assert lines["grpo"].startswith("Group Relative Policy Optimization")
    assert lines["demo"].startswith("Teach")


@pytest.mark.parametrize("name", [name.replace("_", "-") for name in find_commands()])
def test_help_names_the_command(name, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.setattr(sys, "argv", ["policy-zoo"])
    monkeypatch.setattr(sys, "path", sys.path.copy())
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    text = capsys.readouterr().out
    assert text.startswith(f"usage: policy-zoo {name.replace('-', '_')} ")
    assert ("--learning_rate" in text) == (name not in ("demo", "evaluate", "export", "report"))


@pytest.mark.parametrize(("given", "advice"), [("gpro", "Did you mean grpo?"), ("base", ""), ("--x", "one of: demo")])
def test_an_unknown_name_is_refused(given, advice, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([given])
    assert f"There is no command {given!r}." in (message := capsys.readouterr().err)
    assert advice in message


def test_it_finds_the_users_modules_and_its_hint_resumes(script, model_dir, jsonl, tmp_path):
    (tmp_path / "judge.py").write_text(JUDGE)
    (tmp_path / "rewards.py").write_text("def one(completions):\n    return [1] * len(completions)\n")
    flags = f"--model {model_dir} --dataset {jsonl(tiny.QUESTIONS)} --reward_funcs judge.length rewards.one"
    flags += " --max_completion_length 4 --eval_chunk_size 2 --use_cpu --write_report false --output_dir run"
    process = start([script, "evaluate", *flags.split()], tmp_path)
    (tmp_path / "pid").write_text(str(process.pid))
    _, errors = process.communicate()
    assert process.returncode == 143, errors

    resumed = start(shlex.split(errors.partition("To resume:")[2]), tmp_path)
    _, errors = resumed.communicate()
    assert resumed.returncode == 0, errors
    assert "Going on after" in errors
    assert "Warning: An evaluation trains nothing" not in errors
    results = json.loads((tmp_path / "run/results.json").read_text())
    assert (results["rows"], results["rewards/one/mean"]) == (6, 1)
