"""Findings on what a run has gained: which reward it came from, and whether it is more than noise."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from algos.report.change import Change, Comparison
from algos.report.comparisons import TRAINING_ROWS
from algos.report.findings import Finding

_NEARLY_ALL = 0.9  # of the gain in the weighted sum


def reward_findings(comparisons: Sequence[Comparison], learns_from_rewards: bool) -> list[Finding]:
    """What has to be said beside the `comparisons`. Unless a run `learns_from_rewards`, they need not rise."""
    found: dict[str, Finding] = {}
    remedies = {}
    for comparison in comparisons:
        for title, evidence, remedy in _findings(comparison, learns_from_rewards):
            start = f"{found[title].text} On" if title in found else "on"  # several sets share one finding
            found[title] = Finding(comparison.step, title, f"{start} {comparison.rows}, {evidence}.")
            remedies[title] = remedy
    return [replace(finding, text=f"{finding.text} {remedies[title]}") for title, finding in found.items()]


def _findings(comparison: Comparison, learns_from_rewards: bool) -> Iterator[tuple[str, str, str]]:
    """The title, the evidence and the remedy of each."""
    if comparison.differences:
        yield (
            "Before and after were measured differently",
            _listed(comparison.differences),
            "That can move the figures by itself, so do not put their change down to the model alone.",
        )
    rewards = [change for change in comparison.changes if change.is_reward]
    if not rewards:
        return
    functions = [change for change in rewards if change.function]
    total = rewards[-1]

    gainers = _sources_of_the_gain(functions, total) if learns_from_rewards else []
    others = [change for change in functions if change not in gainers] if gainers else []
    if others:
        yield (
            "One reward makes all the gain" if len(gainers) == 1 else "Only some rewards make the gain",
            f"{_listed(map(_movement, gainers))}, while {_listed(map(_movement, others))}",
            "The weighted sum hides that, so judge the run by the reward that measures your task. If that one has not "
            "moved, read the samples, and try other --reward_weights or easier rows.",
        )
    elif learns_from_rewards and total.difference <= 0 and not total.is_noise:
        yield (
            "The reward has not risen",
            _movement(total),
            "Read the samples, and try another --learning_rate or more steps.",
        )

    noisy = [change for change in rewards if change.is_noise and change not in others]
    if noisy:
        moves = _listed(f"{_name(change)} changed by {change.difference_text}" for change in noisy)
        more_prompts = (
            "hold rows out with --eval_fraction" if comparison.rows == TRAINING_ROWS else "evaluate on more rows"
        )
        yield (
            "The change is within noise" if total.is_noise else "A reward's change is within noise",
            moves,
            f"Chance alone could give that. Train for longer, or {more_prompts}.",
        )


def _sources_of_the_gain(functions: list[Change], total: Change) -> list[Change]:
    """The functions that have improved, if the weighted sum has risen and they account for nearly all of that."""
    improved = [change for change in functions if change.is_for_the_better]
    candidates = [[change for change in improved if not change.is_noise]]
    if len(improved) == 1 or not total.is_noise:  # gains within noise may be all that there is, or add up to more
        candidates.append(improved)
    for gainers in candidates:
        gain = sum(change.weight * change.difference for change in gainers)
        if gain >= _NEARLY_ALL * total.difference > 0:
            return gainers
    return []


def _movement(change: Change) -> str:
    if not change.difference:
        return f"{_name(change)} stayed at {change.after.value:.3g}"
    span = f"from {change.before.value:.3g} to {change.after.value:.3g}"
    if change.is_noise:
        return f"{_name(change)} went {span} (within noise)"
    return f"{_name(change)} {'rose' if change.difference > 0 else 'fell'} {span}"


def _name(change: Change) -> str:
    return change.function or f"the {change.name[0].lower()}{change.name[1:]}"


def _listed(parts: Sequence[str] | Iterator[str]) -> str:
    *first, last = parts
    return f"{', '.join(first)} and {last}" if first else last
