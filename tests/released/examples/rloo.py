"""RLOO (arXiv 2402.14740), added from outside the library.

python examples/rloo.py --model MODEL --dataset DATA --reward_funcs accuracy
"""

from dataclasses import dataclass
from statistics import mean

from algos import OnlineAlgorithm, flag


@dataclass(kw_only=True)
class RLOO(OnlineAlgorithm):
    """REINFORCE Leave-One-Out: a sample's baseline is the mean reward of the others for its prompt."""

    num_generations: int = flag(4, "Samples for each prompt", minimum=2)

    def advantages(self, group):
        rewards = group.rewards
        return [reward - mean(rewards[:i] + rewards[i + 1 :] or [reward]) for i, reward in enumerate(rewards)]

    def reduce(self, batch, values):
        # The whole completion is one action, so its tokens are summed and the completions averaged.
        return batch.sequence_mean(values * batch.lengths)


if __name__ == "__main__":
    RLOO.main()
