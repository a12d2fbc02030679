"""The results as text, against the targets for an H100."""

from __future__ import annotations

from dataclasses import dataclass

from benchmarks.gpu.card import Card
from benchmarks.gpu.plan import Piece
from benchmarks.gpu.results import DONE, NOT_RUN, Results
from benchmarks.gpu.workloads import OURS, WORKLOADS
from benchmarks.speed.workloads import Peer, Row


@dataclass(frozen=True)
class Target:
    """A bound on one of policy-zoo's figures, for each workload that has one."""

    figure: str
    label: str
    form: str  # formats a value
    bounds: dict[str, float]
    at_least: bool

    def judge(self, workload: str, value: float) -> str:
        bound = self.bounds[workload]
        met = value >= bound if self.at_least else value <= bound
        side = "at least" if self.at_least else "at most"
        return f"{'met' if met else 'MISSED'} ({side} {self.form.format(bound)})"


_SAMPLING = [name for name, workload in WORKLOADS.items() if workload.algorithm == "grpo"]
TARGETS = (
    Target("speedup", "speed over TRL's best", "{:.2f}x", {"gpu-grpo": 3, "gpu-grpo-long": 5, "gpu-dpo": 1.5}, True),
    Target("matmul_share", "update's share of the matmul rate", "{:.1%}", dict.fromkeys(WORKLOADS, 0.4), True),
    Target("decode_over_bound", "decode step over its memory bound", "{:.2f}x", dict.fromkeys(_SAMPLING, 2.5), False),
    Target("peak_gb", "peak memory", "{:.1f} GB", {"gpu-lora": 40}, False),
)
_NOTE = "The update is the policy's forward and backward passes on unique tokens, without reference and optimizer."


def summarize(results: Results, judged: bool) -> str:
    """`judged` is false for a rehearsal, to which the targets do not apply."""
    sections = [_card(results.card)]
    if not judged:
        sections.append(["This is a rehearsal at a tiny size. Its figures say nothing about a GPU."])
    tests = results.figures("tests")
    if tests:
        sections.append([f"tests: {tests['passed']} passed, {tests['skipped']} skipped"])
    sections.append(_offloading(results.figures("offloading")))
    workloads = [_workload(results, name, judged) for name in WORKLOADS]
    if any(workloads):
        sections += [*workloads, [_NOTE]]
    profile = results.figures("profile")
    if profile:
        sections.append([f"profile: {profile['phase']} is slowest in {profile['workload']}. See {profile['table']}."])
    sections.append(_unfinished(results))
    return "\n\n".join("\n".join(lines) for lines in sections if lines) + "\n"


def _card(card: Card) -> list[str]:
    return [
        f"{card.name}: {card.matmul_flops / 1e12:.4g} TFLOP/s, {card.bandwidth / 1e12:.3g} TB/s",
        ", ".join(f"{library} {version}" for library, version in card.versions.items() if version),
    ]


def _offloading(figures: Row) -> list[str]:
    if not figures:
        return []
    lines = [f"offloading: {figures['model']}, one sequence of {figures['tokens']:,} tokens, gradient checkpointing"]
    for name in ("off", "on"):
        run = figures[name]
        lines.append(f"  {name}: {run['seconds']:.2f} s forward and backward, peak {run['peak_gb']:.1f} GB")
    return lines


def _workload(results: Results, name: str, judged: bool) -> list[str]:
    pieces = {trainer: Piece("workloads", name, trainer).name for trainer in WORKLOADS[name].trainers}
    runs = {trainer: results.figures(piece) for trainer, piece in pieces.items() if results.status(piece) == DONE}
    if not runs:
        return []
    lines = [name, *(_run(trainer, figures) for trainer, figures in runs.items())]
    if OURS not in runs:
        return lines

    ours = dict(runs.pop(OURS))
    if runs:
        ours["speedup"] = min(figures["step_seconds"] for figures in runs.values()) / ours["step_seconds"]
    missing = [trainer for trainer, piece in pieces.items() if results.status(piece) != DONE]
    for target in TARGETS:
        has_target = judged and name in target.bounds
        if target.figure not in ours:
            if has_target:
                lines.append(f"    {target.label}: not measured")
            continue
        value = ours[target.figure]
        line = f"    {target.label}: {target.form.format(value)}"
        if has_target:
            line += f", {target.judge(name, value)}"
        if target.figure == "speedup" and missing:
            line += f", but without {' and '.join(missing)}, which could lower it"
        lines.append(line)
    return lines


def _run(trainer: str, figures: Row) -> str:
    facts = [f"{figures['step_seconds']:.2f} s a step", f"peak {figures['peak_gb']:.1f} GB"]
    if "mean_length" in figures:
        facts.append(f"samples of {figures['mean_length']:.0f} tokens")
    if "peer" in figures:
        details = str(Peer(**figures["peer"]))
    else:
        phases = figures["phase_seconds"].items()
        details = ", ".join(f"{phase} {seconds:.2f}" for phase, seconds in phases if seconds >= 0.005)
    return f"  {trainer}: {', '.join(facts)} ({details})"


def _unfinished(results: Results) -> list[str]:
    lines = []
    for name, piece in results.pieces.items():
        if piece["status"] != DONE:
            outcome = f"not run. {piece['reason']}" if piece["status"] == NOT_RUN else "FAILED. See log.txt."
            lines += [f"{name}: {outcome}", f"    {piece['command']}"]
    return lines
