"""Ranks with unequal work, no work or NaN neither hang nor change the result."""

import math
from contextlib import closing
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from algos import DPO, GRPO
from rollout.logprobs.group_splitting import split_over_ranks
from rollout.logprobs.logprob_path import LogProbPath
from sharding.backends.registry import make_sharder
from sharding.distributed.ranks import Ranks
from sharding.options import SharderOptions
from tests import tiny
from tests.sharding.layouts import SHARDERS, deepspeed_json

EVERY = [*SHARDERS, "zero1"]
GRADIENT = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "weight_decay": 0, "max_steps": 1}


@dataclass(kw_only=True)
class Given(GRPO):
    """One group in each step, with these lengths and that step's advantages."""

    lengths: tuple = ()
    by_step: tuple = ()

    def collect(self, step):
        [group] = tiny.random_groups([(6, self.lengths)])
        for completion, advantage in zip(group.completions, self.by_step[step.number - 1], strict=True):
            completion.advantage = advantage
        return [group]


@pytest.mark.parametrize("budget", [999, 14])
@pytest.mark.parametrize("sharding", SHARDERS)
def test_eight_lengths_in_any_split(same_as_alone, sharding, budget):
    advantages = tuple((index - 3) / 4 for index in range(8))
    algorithm = Given(lengths=tuple(range(1, 9)), by_step=(advantages,) * 2, beta=0.1, loss_type="grpo")
    settings = {"sharding": sharding, "max_tokens_per_microbatch": budget, "within": 1e-6}
    same_as_alone(algorithm, **GRADIENT, **settings)
    found = same_as_alone(algorithm, **GRADIENT | {"max_steps": 2, "learning_rate": 0.01}, **settings)
    assert found.metrics[1]["kl"] > 1e-3


@pytest.mark.parametrize(
    ("lengths", "shares", "within"),
    # A lone sample's gradient reaches 3.7, where float32 is itself 4e-6 from float64.
    [((2, 2, 2, 12, 3), [3, 1], 1e-6), ((9,), [0, 1], 4e-6)],
    ids=["3 and 1", "0 and 1"],
)
@pytest.mark.parametrize("sharding", EVERY)
def test_unequal_numbers_of_live_samples(same_as_alone, sharding, lengths, shares, within):
    algorithm = Given(lengths=lengths, by_step=((1, -1, 0.5, -0.5, 0)[: len(lengths)],))
    live = tiny.random_groups([(6, lengths[:4])])
    assert [sum(len(group.completions) for group in share_of(live, rank, 2)) for rank in (0, 1)] == shares
    same_as_alone(algorithm, sharding=sharding, max_tokens_per_microbatch=1, within=within, **GRADIENT)


@pytest.mark.parametrize("sharding", EVERY)
def test_four_live_samples_and_none(alone, on_ranks, two_ranks, sharding):
    """The loop would even them out, so they are dealt by force."""

    def all_to_the_first(work):
        def dealt():
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(Ranks, "share", lambda self, items, *_: [] if self.rank else list(items))
                return work()

        return two_ranks(dealt)

    algorithm = Given(lengths=(3, 4, 5, 6), by_step=((1, -1, 0.5, -0.5),))
    settings = GRADIENT | {"max_tokens_per_microbatch": 1}
    on_ranks(algorithm, all_to_the_first, sharding=sharding, **settings).assert_same(alone(algorithm, **settings), 1e-6)


@pytest.mark.parametrize("sharding", EVERY)
def test_adamw_goes_through_a_step_with_every_sample_skipped_and_one_with_nan(same_as_alone, sharding):
    algorithm = Given(lengths=(4, 5), by_step=((1, -1), (0, 0), (1, math.nan), (-1, 0.5)))
    found = same_as_alone(algorithm, sharding=sharding, max_steps=4)
    assert [row.get("grad_norm") for row in found.metrics[1:3]] == [0, None]


def test_an_all_zero_reward_with_three_generations_under_zero3(same_as_alone):
    def nothing(completions):
        return [0.0] * len(completions)

    found = same_as_alone(GRPO(num_generations=3), sharding="zero3", reward_funcs=[nothing])
    assert [row["grad_norm"] for row in found.metrics] == [0, 0, 0]


@pytest.mark.parametrize("sharding", ["fsdp2", "zero3"])
def test_fewer_rows_than_ranks(same_as_alone, sharding):
    same_as_alone(DPO(), sharding=sharding, dataset=tiny.PAIRS[:1], eval_dataset=tiny.PAIRS[1:2])


@pytest.mark.parametrize("guard", [True, False])
def test_a_param_in_flight(two_ranks, model_dir, tmp_path, guard):
    """A pass that ends before the head, as a probe may, leaves ZeRO-3 fetching it, which trips the next gather."""
    options = SharderOptions(sharding="zero3", deepspeed=deepspeed_json(tmp_path, 3))

    def work():
        with Ranks() as ranks, closing(make_sharder(options, ranks)) as sharder, torch.no_grad():
            sharder.load_policy(str(model_dir))
            policy, ids = sharder.policy, torch.tensor([[5, 6, 7]])
            if not guard:
                policy.placement.release = lambda: None
            for _ in range(3):  # it learns the order from whole passes
                policy.run(lambda lm: lm(ids, use_cache=False))
            with policy.lm.model.layers[-1].register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
                policy.run(lambda lm: lm(ids, use_cache=False))
            return policy.run_apart(lambda lm: lm(ids).logits).tolist()

    if guard:
        expected = tiny.make_model()(torch.tensor([[5, 6, 7]])).logits
        torch.testing.assert_close(torch.tensor(two_ranks(work)[1]), expected)
    else:
        with pytest.raises(Exception, match="Cannot partition a param in flight"):
            two_ranks(work)


def share_of(groups, rank, size, whole_groups=False):
    ranks = SimpleNamespace(rank=rank, size=size)
    ranks.share = lambda *arguments: Ranks.share(ranks, *arguments)
    return split_over_ranks(LogProbPath("packed", None), groups, ranks, whole_groups)


@given(
    st.lists(st.tuples(st.integers(1, 60), st.lists(st.integers(1, 60), min_size=1, max_size=8)), max_size=12),
    st.integers(1, 9),
    st.booleans(),
)
def test_ranks_get_each_completion_once_and_balanced_tokens(shapes, size, whole_groups):
    groups, cost = tiny.random_groups(shapes), LogProbPath("packed", None).cost
    shares = [share_of(groups, rank, size, whole_groups) for rank in range(size)]
    assert [c for share in shares for g in share for c in g.completions] == [c for g in groups for c in g.completions]
    # Beside a sequence too many, a rank can have two prompts that it shares with its neighbours.
    slack = max((cost([g]) if whole_groups else g.length + 2 * len(g.prompt_ids) for g in groups), default=0)
    assert all(abs(cost(share) - cost(groups) / size) <= slack for share in shares)
