"""Dividing a batch's rows among the ranks, and gathering their results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rewards.inputs import RewardInput
from rewards.runners.results import RewardResults
from rewards.scoring_job import ScoringJob
from sharding import UserError

if TYPE_CHECKING:
    from rewards.runners.classifier_reward import ClassifierReward
    from sharding import Ranks


@dataclass(frozen=True)
class GatheredResults:
    """The results for all rows of a batch, in order.

    Attributes:
        sizes: The number of completions in each row.
        by_reward: Each reward's results for all those completions.
    """

    sizes: list[int]
    by_reward: dict[str, RewardResults]

    @property
    def has_outage(self) -> bool:
        """Whether a reward is down."""
        return any(results.outage for results in self.by_reward.values())

    @classmethod
    def concatenate(cls, parts: Sequence[GatheredResults]) -> GatheredResults:
        """The results for the rows of all `parts`."""
        sizes = [size for part in parts for size in part.sizes]
        names = parts[0].by_reward
        return cls(sizes, {name: RewardResults.concatenate([part.by_reward[name] for part in parts]) for name in names})


def own_row_indices(batch: Sequence[RewardInput], ranks: Ranks | None) -> list[int]:
    """The rows that name this rank, and its share of those that name none."""
    if ranks is None:
        return list(range(len(batch)))
    for row in batch:
        if row.rank is not None and not 0 <= row.rank < ranks.size:
            raise UserError(f"{row.where} is to be scored in rank {row.rank}. Give a rank below {ranks.size}, or None.")
    pinned = [index for index, row in enumerate(batch) if row.rank == ranks.rank]
    free = [index for index, row in enumerate(batch) if row.rank is None]
    return sorted(pinned + ranks.share(free, [len(batch[index].texts) for index in free]))


def gather_results(
    job: ScoringJob,
    names: Sequence[str],
    models: Mapping[str, ClassifierReward],
    environment_rewards: Mapping[str, str],
    ranks: Ranks | None,
) -> GatheredResults:
    """Complete this rank's `job`, and exchange the results, but no text or token, with the other `ranks`.

    Args:
        job: This rank's rows.
        names: All the rewards, in order.
        models: The reward models, by name.
        environment_rewards: For each environment reward's name, its key in the episodes.
        ranks: The run's processes, or None if this one scores alone.
    """
    job.seal()
    rows = job._rows_in_order()
    scored = {index: row for index, row in rows.items() if row.texts}
    sizes = [len(row.texts) for row in scored.values()]

    # A sharded model runs collectives, which the work given to `ranks.together` must not do.
    results = {}
    for name, model in models.items():
        results[name] = dict(zip(scored, model.score(list(scored.values())).split(sizes), strict=True))

    def own_rows() -> list[tuple[int, GatheredResults]]:
        results.update(job._complete())
        for name, key in environment_rewards.items():
            results[name] = {i: RewardResults.of_scores(row.environment_scores(key)) for i, row in scored.items()}
        return [(index, _of_row(results, names, index, len(row.texts))) for index, row in rows.items()]

    by_rank = ranks.together(own_rows) if ranks else [own_rows()]
    by_index = dict(row for of_rank in by_rank for row in of_rank)
    if len(by_index) < sum(map(len, by_rank)):
        error = UserError("Two ranks have added a row with the same index. Give each row's index in the whole batch.")
        raise ranks.shared(error) if ranks else error
    nothing = GatheredResults([], {name: RewardResults() for name in names})
    return GatheredResults.concatenate([nothing, *(by_index[index] for index in sorted(by_index))])


def _of_row(
    results: Mapping[str, Mapping[int, RewardResults]], names: Sequence[str], index: int, size: int
) -> GatheredResults:
    # A row has no results if it is empty, or if its turn never came because a reward is down.
    by_reward = {name: results[name].get(index) or RewardResults.of_scores([None] * size) for name in names}
    return GatheredResults([size], by_reward)
