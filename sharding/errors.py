"""The errors that end a run. They live here because every package may import `sharding`."""

import os
import sys
import time

from sharding.terminal_text import printable

REPORT_DELAY_SECONDS = 5  # how long a node's other ranks wait for its local rank 0 to print an error first


class UserError(ValueError):
    """A fault in the settings, data or rewards. Its message names the cause and the remedy."""

    def __str__(self) -> str:
        return printable(super().__str__())  # it quotes the input, and a script that calls `train` may print it


class RunError(RuntimeError):
    """An outside cause stopped the run, such as a server that no longer answers. Its message says what to do."""


class RankError(RunError):
    """Another rank has failed. The message holds its traceback."""


def first_line(error: BaseException) -> str:
    """The first line of the message of `error`, or else its type's name, for quoting in a message of our own."""
    message = str(error).strip()
    return message.partition("\n")[0] or type(error).__name__


def report_error(error: BaseException) -> int:
    """Print `error` without a traceback, once on each node, and return the exit status: 2 for a UserError, else 1."""
    if os.environ.get("LOCAL_RANK", "0") != "0":
        # If local rank 0 has the error too, it exits, and the launcher ends this process before it prints.
        time.sleep(REPORT_DELAY_SECONDS)
    print(printable(f"Error: {error}"), file=sys.stderr, flush=True)
    return 2 if isinstance(error, UserError) else 1
