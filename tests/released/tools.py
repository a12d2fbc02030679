"""Running a command as a user does, and comparing what it leaves with what the release left."""

import json
import math
import os
import runpy
import shutil
import sys
import warnings
from contextlib import chdir, contextmanager
from pathlib import Path
from unittest import mock

import torch.distributed as dist

HERE = Path(__file__).parent
INPUTS = HERE.parent / "checkpoints/format_1"

# Room for another CPU's rounding. The absolute part is for values that are 0 but for rounding.
RELATIVE_TOLERANCE = 1e-4
ABSOLUTE_TOLERANCE = 1e-5


@contextmanager
def users_folder(folder):
    """Work in a folder that holds `model`, `rows.jsonl` and `pairs.jsonl`, so that every path can be relative."""
    shutil.copytree(INPUTS / "model", folder / "model")
    shutil.copy(INPUTS / "rows.jsonl", folder)
    shutil.copy(HERE / "pairs.jsonl", folder)
    had_process_group = dist.is_initialized()
    with chdir(folder), mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        try:
            yield
        finally:
            if dist.is_initialized() and not had_process_group:  # the example Sharder makes one, even for one rank
                dist.destroy_process_group()


def run_command(command):
    """Do `python -m COMMAND` in this process."""
    arguments = command.split()
    with mock.patch.object(sys, "argv", arguments), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*found in sys.modules")
        runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)


def read_json(path):
    return json.loads(Path(path).read_text())


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def differences(found, released, where=""):
    """Describe each place where two JSON values differ by more than rounding. A dict may have gained keys."""
    if isinstance(released, dict) and isinstance(found, dict):
        for key, value in released.items():
            if key in found:
                yield from differences(found[key], value, f"{where}[{key!r}]")
            else:
                yield f"{where}[{key!r}] is gone"
    elif isinstance(released, list) and isinstance(found, list) and len(found) == len(released):
        for index, value in enumerate(released):
            yield from differences(found[index], value, f"{where}[{index}]")
    elif not _is_same(found, released):
        yield f"{where} was {released!r} and is now {found!r}"


def _is_same(found, released):
    if isinstance(released, float) and isinstance(found, int | float):
        return math.isclose(found, released, rel_tol=RELATIVE_TOLERANCE, abs_tol=ABSOLUTE_TOLERANCE)
    return found == released


def assert_none(problems):
    problems = list(problems)
    assert not problems, "\n".join(problems)
