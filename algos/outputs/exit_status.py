"""How a command ends after an error: a short message, how to resume, and the exit status."""

from __future__ import annotations

import os
import shlex
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from algos.outputs.checkpoints.manifest import CONFIG
from sharding import RunError, UserError, escape_python_output, launched_ranks, printable, report_error


@contextmanager
def short_errors() -> Iterator[None]:
    """End without a traceback: with status 2 for a fault in the user's input, or 1 if the run could not go on."""
    escape_python_output()
    try:
        yield
    except (UserError, FloatingPointError, RunError) as error:
        status = report_error(error)
        _print_resume_command(error)
        sys.exit(status)
    except KeyboardInterrupt as error:
        _print_resume_command(error)
        sys.exit(128 + getattr(error, "number", signal.SIGINT))


def _print_resume_command(error: BaseException) -> None:
    folder = getattr(error, "resume_from", None)  # the Trainer sets it once it has saved a checkpoint
    if folder is None or os.environ.get("RANK", "0") != "0":
        return
    world_size = launched_ranks()
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", world_size))
    launcher = [sys.executable] if world_size == 1 else ["torchrun", "--nproc-per-node", str(local_ranks)]
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    program = ["-m", spec.name] if spec else [sys.argv[0]]
    command = [*launcher, *program, f"--config={folder / CONFIG}", "--resume_from_checkpoint"]
    nodes = "" if local_ranks >= world_size else ", with your flags for several nodes"
    print(printable(f"To resume{nodes}:\n  {shlex.join(command)}"), file=sys.stderr, flush=True)
