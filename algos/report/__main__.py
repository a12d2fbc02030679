"""Draw a run's report again, or several runs' in one."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from algos.outputs.exit_status import short_errors
from algos.report.log_reader import REPORT, RunLog
from sharding import UserError, printable


def main() -> None:
    """Write the report, and print its path."""
    program = sys.argv[0] if sys.argv[0].startswith("policy-zoo ") else "python -m algos.report"
    parser = argparse.ArgumentParser(program, description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run's output_dir")
    parser.add_argument("--output", type=Path, help="by default the run's report.html, or comparison.html for several")
    args = parser.parse_args()
    output = args.output or (args.runs[0] / REPORT if len(args.runs) == 1 else Path("comparison.html"))
    with short_errors():
        records = [RunLog.open(folder) for folder in args.runs]
        from algos.report.html_report import write_report

        try:
            write_report(output, records)
        except OSError as error:
            raise UserError(f"Cannot write {output}: {error.strerror}. Give another --output.") from error
    print(printable(str(output)))


if __name__ == "__main__":
    main()
