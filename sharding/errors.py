"""The errors that end a run. They live here because every package may import `sharding`."""

import os
import sys
import time

TURN_SECONDS = 5


class UserError(ValueError):
    """A fault in the settings, data or rewards. Its message names the cause and the remedy."""


class RunError(RuntimeError):
    """A run cannot go on, for a cause outside it such as a server that has gone. Its message says what to do."""


class RankError(RunError):
    """Another rank has failed. The message holds its traceback."""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def report(error: BaseException) -> int:
    """Print an error without a traceback of its own, once on each node, and return the exit status for it."""
    if os.environ.get("LOCAL_RANK", "0") != "0":
        time.sleep(TURN_SECONDS)  # if the node's first rank has it too, the launcher ends this one meanwhile
    print(f"Error: {error}", file=sys.stderr, flush=True)
    return 2 if isinstance(error, UserError) else 1
