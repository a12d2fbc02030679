"""A metric before and after training, and whether its change is more than noise."""

from __future__ import annotations

import math
from dataclasses import dataclass

from algos.base.reward_statistics import ClusteredMean

# Student's t for a two-sided 95% interval, from so many degrees of freedom on.
_T_95 = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78, 5: 2.57, 6: 2.45, 7: 2.36, 9: 2.26, 12: 2.18, 19: 2.09, 30: 2.04, 60: 2.0}
_DECIMALS = 12  # anything beyond them is left over from rounding


@dataclass(frozen=True)
class Estimate:
    """A `value`, with its `stderr` if that is known."""

    value: float
    stderr: float | None = None

    def __str__(self) -> str:
        return f"{self.value:.4g}{self.error_text}"

    @property
    def error_text(self) -> str:
        """What follows the value."""
        return "" if self.stderr is None else f" ± {round(self.stderr, _DECIMALS):.2g}"


@dataclass(frozen=True, kw_only=True)
class Change:
    """How one metric moved over a run.

    Attributes:
        name: The metric's title.
        before: Its value at the start.
        after: Its value at the end.
        stderr: The standard error of their difference, if it is known.
        clusters: The number of independent prompts or batches behind that, on the side that has fewer.
        is_reward: Whether it is a reward function's score, or the weighted sum of those.
        function: That function's name.
        weight: Its weight in the sum, times the share of the samples that it scored.
    """

    name: str
    before: Estimate
    after: Estimate
    stderr: float | None = None
    clusters: int = max(_T_95) + 1
    is_reward: bool = False
    function: str | None = None
    weight: float = 1.0

    @classmethod
    def of_clusters(cls, name: str, before: ClusteredMean, after: ClusteredMean) -> Change:
        """The change between two means, paired wherever they have a cluster in common."""
        return cls(
            name=name,
            before=Estimate(before.mean, before.stderr),
            after=Estimate(after.mean, after.stderr),
            stderr=after.stderr_of_change(before),
            clusters=min(len(before.clusters), len(after.clusters)),
        )

    @property
    def difference(self) -> float:
        """After minus before."""
        is_same = math.isclose(self.after.value, self.before.value, rel_tol=10**-_DECIMALS)
        return 0.0 if is_same else self.after.value - self.before.value

    @property
    def difference_text(self) -> str:
        """The difference with its sign and any standard error."""
        value = f"{self.difference:+.3g}" if self.difference else "0"
        return value + Estimate(self.difference, self.stderr).error_text

    @property
    def is_noise(self) -> bool:
        """Whether it moved, but its 95% confidence interval includes 0."""
        if self.stderr is None or not self.difference:
            return False
        t = _T_95[max(degrees for degrees in _T_95 if degrees < self.clusters)]
        return abs(self.difference) <= t * self.stderr

    @property
    def verdict(self) -> str:
        """What a reward did, in a word or two. Other metrics have none."""
        if not self.is_reward:
            return ""
        if not self.difference:
            return "no change"
        if self.stderr is None:
            return "error unknown"
        if self.is_noise:
            return "within noise"
        return "rose" if self.difference > 0 else "fell"

    @property
    def is_for_the_better(self) -> bool:
        """Whether it moved in the direction that training aims at, which for a negative weight is down."""
        return self.difference * (self.weight or 1) > 0


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The main metrics of one set of rows, before and after.

    Attributes:
        rows: Which rows they are, worded to follow "on".
        basis: Which steps the two sides come from, in words.
        step: The last of those steps.
        changes: Each reward function's, then their sum's, and then the other metrics'.
        notes: Sentences on how to read them.
        differences: What else than the policy differs between the two sides, in words.
    """

    rows: str
    basis: str
    step: int
    changes: list[Change]
    notes: list[str]
    differences: list[str]

    @property
    def title(self) -> str:
        """Its heading."""
        return f"On {self.rows}, {self.basis}"

    @property
    def table(self) -> list[list[str]]:
        """The header's cells, and each change's."""
        lines = [["", "Before", "After", "Change", ""]]
        for change in self.changes:
            lines.append([change.name, str(change.before), str(change.after), change.difference_text, change.verdict])
        has_verdicts = any(change.verdict for change in self.changes)
        return lines if has_verdicts else [line[:-1] for line in lines]

    def __str__(self) -> str:
        table = self.table
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["   ".join(map(str.ljust, line, widths)).rstrip() for line in table]
        return "\n  ".join([f"{self.title}:", *lines, *self.notes])
