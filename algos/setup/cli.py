"""Running an algorithm as a command."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from algos.base.algorithm import Algorithm
from algos.config.command_line import parse
from algos.config.resolution import check_settings
from algos.outputs.exit_status import short_errors
from algos.setup.api import run


def run_command(algorithm: type[Algorithm], arguments: Sequence[str] | None) -> None:
    """Train with `algorithm` as `arguments` say, or else the command line. Errors end it without a traceback."""
    with short_errors():
        values = parse(algorithm, sys.argv[1:] if arguments is None else arguments)
        run(*check_settings(algorithm, values))
