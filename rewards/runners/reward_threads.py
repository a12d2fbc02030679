"""The threads in which rewards are called in the background, and how their calls are given up."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from sharding import RunError
from sharding.daemon_threads import in_background

T = TypeVar("T")

POLL_SECONDS = 0.1  # between checks of whether the run is stopping


def in_thread(work: Callable[..., T], *arguments: Any, gpu: int | None = None) -> Future[T]:
    """Call `work` in a new thread that uses this `gpu`. Unlike an executor's, it lets Python exit if a reward hangs."""

    def run() -> T:
        use_gpu(gpu)
        return work(*arguments)

    return in_background(run)


def current_gpu() -> int | None:
    """This thread's GPU, if CUDA is in use. A new thread starts on GPU 0, whatever its rank."""
    torch = sys.modules.get("torch")
    cuda = getattr(torch, "cuda", None)  # which it lacks while another thread is importing it
    return cuda.current_device() if cuda and cuda.is_initialized() else None


def use_gpu(gpu: int | None) -> None:
    """Switch this thread to the `gpu` that `current_gpu` gave in another."""
    if gpu is not None:
        sys.modules["torch"].cuda.set_device(gpu)


def raise_if_stopping(stopping: threading.Event) -> None:
    """Give scoring up with a `RunError`, if the event `stopping` is set."""
    if stopping.is_set():
        raise RunError("Scoring was given up, as the run is stopping.")


def raise_if_closed(is_closed: bool) -> None:
    """Give scoring up with a `RunError`, if the runner `is_closed`."""
    if is_closed:
        raise RunError("Scoring was given up, as the Scorer is closed.")
