"""What an algorithm's `collect` and `evaluate` are handed."""

from __future__ import annotations

from collections.abc import Sequence

from algos.base.batch import Batch
from rollout import Group, Sampling


class Step:
    """One training step or one evaluation: its rows, and the means to sample and score.

    It is the whole step, whatever the number of ranks. An algorithm never sees only a share of it. The loop's
    implementation is in `algos/trainer/step_context.py`.

    Attributes:
        number: The optimizer step, from 1. It is 0 in every evaluation, so that each draws the same random numbers.
        rows: The step's rows, as `Algorithm.encode` made them. In an evaluation they are all the held-out rows.
        metrics: Values that the algorithm puts here are logged with the step.
        reward_metrics: What the rewards have logged in this step, and their failures.
        reward_weights: The weight that each of a completion's `scores` has in its `reward`, by the reward's name.
        sampled_finite: False once a sample has met NaN or inf logits. The update is then skipped.
        asked: The `(sampling, count, greedy)` of each call of `sample` so far.
    """

    number: int
    rows: list[Group]
    metrics: dict[str, float]
    reward_metrics: dict[str, float]
    reward_weights: dict[str, float]
    sampled_finite: bool
    asked: list[tuple[Sampling, int, bool]]

    def more_rows(self, count: int) -> list[Group]:
        """Take the next `count` rows of the data. Later steps go on after them."""
        raise NotImplementedError

    def sample(self, rows: list[Group], sampling: Sampling, count: int, greedy: bool = False) -> list[Group]:
        """Sample from the policy and score the samples. Returns a copy of each row, with its completions.

        Args:
            rows: The prompts.
            sampling: The temperature and the other settings.
            count: Samples for each prompt.
            greedy: Also decode greedily, and put that scored completion in `group.greedy`.
        """
        raise NotImplementedError

    def forward(self, groups: Sequence[Group]) -> Batch:
        """Run the models over `groups` without gradients. Returns one Batch of all of them, in order, on the host.

        It is the same in every rank. The reference's log-probs are kept, so the update does not compute them again.
        Every rank gets all the tokens of `groups` for this, and memory for a few numbers for each.
        """
        raise NotImplementedError

    def measure(self, groups: list[Group]) -> dict[str, float]:
        """The algorithm's loss and its metrics on `groups`, for an evaluation."""
        raise NotImplementedError

    def describe(self, groups: list[Group]) -> dict[str, float]:
        """The rewards and lengths of the sampled `groups`, as metrics."""
        raise NotImplementedError
