"""Check the GPU path on one card: its tests, its speed beside TRL, and a profile of its slowest phase.

The data folder holds gsm8k_train.jsonl and gsm8k_pairs.jsonl. docs/gpu-check.md has the method.
"""

from __future__ import annotations

import argparse
import os
import shlex
import signal
import sys
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path

from benchmarks.gpu.card import Card, measure_card
from benchmarks.gpu.plan import PARTS, Piece, allowance, plan
from benchmarks.gpu.results import DONE, FAILED, NOT_RUN, Results
from benchmarks.gpu.rows import Data
from benchmarks.gpu.runner import Runner
from benchmarks.gpu.summary import summarize
from benchmarks.gpu.workloads import TRAINERS, WORKLOADS
from benchmarks.speed.process import ROOT, Failed, OutOfTime, alone
from benchmarks.speed.workloads import Row

MINUTES = 9.5  # which leaves time to end the last process and to delete the models
REHEARSAL_MINUTES = 30  # only a hang takes this long, even on a busy machine


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("make gpu-check ARGS=", description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data"), help="the data folder")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument(
        "--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="the first is profiled"
    )
    parser.add_argument("--trainers", nargs="+", choices=TRAINERS, default=TRAINERS)
    parser.add_argument("--steps", type=int, help="timed steps after the warm-up; by default 2, and 1 of TRL's GRPO")
    parser.add_argument("--minutes", type=float, help=f"the deadline, by default {MINUTES}")
    parser.add_argument("--output", type=Path, help="the results' folder, by default in benchmarks/gpu/results")
    parser.add_argument("--rehearse", action="store_true", help="at a tiny size on the CPU, with made-up rows")
    args = parser.parse_args(arguments)
    if args.steps is not None and args.steps < 1:
        parser.error("--steps must be at least 1")
    if args.minutes is None:
        args.minutes = REHEARSAL_MINUTES if args.rehearse else MINUTES
    if not 0 < args.minutes < float("inf"):
        parser.error("--minutes must be a number above 0")
    args.device = "cpu" if args.rehearse else "cuda"
    args.pieces = plan(args.parts, args.workloads, args.trainers)
    if not args.pieces:
        parser.error("gpu-dpo does not sample, so it has no trl-continuous. Use --trainers trl")
    return args


def command_for(piece: Piece, args: argparse.Namespace) -> str:
    """The command that runs the piece alone, and adds it to these results."""
    flags = piece.flags
    if args.rehearse:
        flags.append("--rehearse")
    if args.steps:
        flags += ["--steps", str(args.steps)]
    if args.output:
        flags += ["--output", str(args.output)]
    return f"make gpu-check DATA={shlex.quote(str(args.data))} ARGS={shlex.quote(shlex.join(flags))}"


def find_card(device: str, timeout: float) -> Card:
    try:
        card = alone(measure_card, device, timeout=timeout)
    except Failed as error:
        sys.exit(f"The device could not be measured with {sys.executable}. {error}")
    if card is None:
        sys.exit("torch finds no CUDA device. To try the check on a CPU: make gpu-check ARGS=--rehearse")
    return card


def attempt(runner: Runner, piece: Piece, seconds: float) -> Row:
    """What became of the piece."""
    print(f"{piece.name} ...", flush=True)
    with runner.log.open("a") as log:
        log.write(f"\n===== {piece.name} =====\n")
    started = time.monotonic()
    try:
        outcome = {"status": DONE} | runner.run(piece, seconds)
    except OutOfTime as error:
        outcome = {"status": NOT_RUN, "reason": str(error)}
    except Failed as error:
        outcome = {"status": FAILED, "reason": str(error)}
    taken = time.monotonic() - started
    print(f"  {outcome['status']}, {taken:.0f} s. {outcome.get('reason', '')}".rstrip(), flush=True)
    return outcome | {"seconds": taken, "ended": datetime.now(UTC).isoformat(timespec="seconds")}


def run_pieces(runner: Runner, results: Results, args: argparse.Namespace, deadline: float) -> None:
    commands = {piece: {"command": command_for(piece, args)} for piece in args.pieces}
    for piece in args.pieces:  # so that a run that is killed leaves no older figures in their place
        results.record(piece.name, {"status": NOT_RUN, "reason": "The check was stopped."} | commands[piece])
    for index, piece in enumerate(args.pieces):
        later = args.pieces[index + 1 :]
        seconds = allowance(piece, later, deadline - time.monotonic(), 60 * args.minutes)
        results.record(piece.name, attempt(runner, piece, seconds) | commands[piece])


def succeeded(results: Results, pieces: list[Piece], rehearse: bool) -> bool:
    """On a GPU, TRL is expected to outlast the deadline. Anything else has to be done."""
    for piece in pieces:
        excused = piece.is_peer and results.status(piece.name) == NOT_RUN and not rehearse
        if results.status(piece.name) != DONE and not excused:
            return False
    return True


def main() -> None:
    args = parse()
    started = time.monotonic()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the child is ended, and the models deleted
    os.environ["HF_HUB_OFFLINE"] = "1"
    # The package may not be installed, and some tests start processes in other folders.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))

    card = find_card(args.device, 60 * args.minutes)
    needs_data = any(piece.workload for piece in args.pieces)
    data = Data.read(args.data) if needs_data and not args.rehearse else Data.synthetic()
    workloads = {name: WORKLOADS[name].tiny() if args.rehearse else WORKLOADS[name] for name in args.workloads}
    output = (args.output or ROOT / "benchmarks/gpu/results" / args.device).absolute()
    output.mkdir(parents=True, exist_ok=True)
    (output / "summary.txt").unlink(missing_ok=True)  # a run that is stopped writes none
    results = Results(output, card)

    with tempfile.TemporaryDirectory(prefix="gpu-check-") as scratch:
        runner = Runner(
            card=card,
            device=args.device,
            workloads=workloads,
            data=data,
            timed_steps=args.steps,
            scratch=Path(scratch),
            output=output,
            log=output / "log.txt",
        )
        run_pieces(runner, results, args, deadline=started + 60 * args.minutes)

    summary = summarize(results, judged=not args.rehearse)
    (output / "summary.txt").write_text(summary)
    print(f"\n{summary}\nIt took {time.monotonic() - started:.0f} s. The results are in {output}.")
    if not succeeded(results, args.pieces, args.rehearse):
        sys.exit(1)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit("The check was stopped. The pieces that were done are saved.")
