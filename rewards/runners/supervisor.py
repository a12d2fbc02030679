"""The parent of a reward worker, which ends every process that the rewards have started once the run is over.

A trainer that is killed cannot do that itself, and neither can a worker that hangs or has crashed. The supervisor runs
none of the user's code, so it always can.
"""

from __future__ import annotations

import ctypes
import os
import select
import signal
import sys
from contextlib import suppress

import psutil

_POLL_SECONDS = 0.05
_PR_SET_PDEATHSIG = 1  # from <linux/prctl.h>
_PR_SET_CHILD_SUBREAPER = 36


def fork_worker(trainer: int, workers_descriptor: int) -> None:
    """Fork, and return in the child, which is the worker. This process supervises it, and exits with its status.

    Args:
        trainer: The id of the training process. The worker is ended when that has gone, or writes to our stdin.
        workers_descriptor: The worker's end of the pipe, which must close when the worker ends.
    """
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # a process that detaches itself then becomes our child, and not init's
    worker = os.fork()
    if worker == 0:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), sys.stdin.fileno())
        return

    os.close(workers_descriptor)
    for number in (signal.SIGINT, signal.SIGTERM):  # it is for the trainer to decide when the run stops
        signal.signal(number, lambda number, _: os.kill(trainer, number) if os.getppid() == trainer else None)
    try:
        status = _wait_for_end(worker, trainer)
    finally:
        _kill_descendants()
    os._exit(status if status >= 0 else 128 - status)  # a signal is reported as a shell does


def _wait_for_end(worker: int, trainer: int) -> int:
    """Wait until the worker ends or has to be ended. Returns its exit status, which is negative for a signal."""
    while os.getppid() == trainer:
        ended, wait_status = os.waitpid(-1, os.WNOHANG)  # any child, so that no adopted one stays a zombie
        if ended == worker:
            return os.waitstatus_to_exitcode(wait_status)
        if not ended and select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
            break
    return -signal.SIGKILL


def _kill_descendants() -> None:
    """Repeat until none is left, as one may start another before it is killed."""
    with suppress(ChildProcessError):
        while True:
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            os.wait()


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value)
