"""Every online algorithm on hand-made episodes, against plain torch that sees only the sampled tokens."""

import copy
import math
import random
from functools import cache

import pytest
import torch

from algos import GRPO, PPO, RLOO, Distill, ReMax
from algos.trainer.step_context import StepContext
from rollout import Completion, Episode, Group
from tests import plain, tiny
from tests.algos.test_ppo import classifier, values_of
from tests.sharding.layouts import SPLIT, Outcome, job

RATE = 0.02
# For each group, each episode's mask and reward. The last of each is the greedy one. Those with None have failed.
EPISODES = [
    [("1100011", 1.0), ("000", None), ("0011010001", 0.0), ("1", 0.25), ("101", 0.5)],
    [("0", None), ("00000", None), ("0", None), ("00", None), ("11", 1.0)],
    [("0111", 2.0), ("11100100", -1.0), ("0", None), ("10101", 0.5), ("0", None)],
]
ALL_FAILED = [EPISODES[1]] * 3


@cache
def sampler(scale=1.0):
    model = tiny.make_model()
    model.lm_head.weight.data *= scale
    return model


def hand_made(shapes=EPISODES, scale=1.0):
    stream = random.Random(0)
    groups = []
    for shape in shapes:
        group = Group([stream.randrange(3, tiny.VOCABULARY) for _ in range(6)])
        for pattern, reward in shape:
            ids = [stream.randrange(3, tiny.VOCABULARY) for _ in pattern]
            mask = [digit == "1" for digit in pattern]
            logps = (plain.logps(sampler(scale), group.prompt_ids, ids) * torch.tensor(mask)).tolist()
            episode = Episode(ending="timeout" if reward is None else "done", sampled_tokens=sum(mask))
            scores = {"spread_reward": reward}
            group.completions.append(
                Completion(ids, mask, reward=reward, scores=scores, sampling_logps=logps, episode=episode)
            )
        group.greedy = group.completions.pop()
        groups.append(group)
    return groups


@pytest.fixture
def train_on(run, monkeypatch):
    """SGD steps on one batch of `groups`, with a reference that differs from the policy."""

    def train_on(algorithm, groups, **settings):
        monkeypatch.setattr(StepContext, "sample", lambda *_, **__: copy.deepcopy(groups))
        defaults = {"max_steps": algorithm.num_iterations, "learning_rate": RATE, "max_tokens_per_microbatch": 20}
        if algorithm.needs_reference:
            defaults["ref_model"] = tiny.make_model(seed=1)
        return run(algorithm, **defaults | {"dataset": tiny.QUESTIONS, "max_completion_length": 12} | settings)

    return train_on


def live(group):
    return [episode for episode in group.completions if episode.reward is not None]


PAIRS = [(group, episode) for group in hand_made() for episode in live(group)]


def sampled_logps(model):
    return [plain.logps(model, group.prompt_ids, episode.ids)[episode.mask] for group, episode in PAIRS]


def by_group(function, values=None):
    """`function` of each group's rewards, or of other `values` for its episodes."""
    values = torch.tensor([episode.reward for _, episode in PAIRS]) if values is None else values
    return torch.cat([function(part) for part in values.split(3)])


def assert_same_training(found, loss_of, steps, other_parameters=()):
    model = tiny.make_model()
    start = plain.weights(model)
    optimizer = torch.optim.SGD([*model.parameters(), *other_parameters], lr=RATE)
    for row in found.metrics[:steps]:
        optimizer.zero_grad()
        loss = loss_of(model)
        loss.backward()
        optimizer.step()
        assert row["loss"] == pytest.approx(loss.item(), rel=1e-3, abs=1e-5)
    assert plain.relative_error(found.weights - start, plain.weights(model) - start) < 2e-4


with torch.no_grad():
    OLD = sampled_logps(tiny.make_model())
    REFERENCE = sampled_logps(tiny.make_model(seed=1))


def clipped(ratio, advantage, epsilon=0.2):
    return -torch.min(ratio * advantage, ratio.clamp(1 - epsilon, 1 + epsilon) * advantage)


def token_losses(loss_type, logps, log_ratio, advantage):
    ratio = log_ratio.exp()
    if loss_type == "cispo":
        return -ratio.detach().clamp(max=1.1) * advantage * logps
    if loss_type == "sapo":
        temperature = 1.0 if advantage > 0 else 1.05
        return -4 / temperature * torch.sigmoid(temperature * (ratio - 1)) * advantage
    if loss_type == "vespo":
        weight = log_ratio.detach().sum().exp()
        power, decay = (2, 3) if advantage >= 0 else (3, 2)
        return -(weight**power) * (decay * (1 - weight)).exp() * advantage * logps
    return clipped(ratio, advantage)


@pytest.mark.parametrize(
    ("loss_type", "level"),
    [
        *((name, "token") for name in ("dapo", "grpo", "dr_grpo", "bnpo", "cispo", "sapo", "vespo")),
        *((name, "sequence") for name in ("grpo", "luspo")),
    ],
)
def test_grpo(train_on, loss_type, level):
    settings = {"epsilon_high": 1.1} if loss_type == "cispo" else {}
    algorithm = GRPO(loss_type=loss_type, importance_sampling_level=level, num_iterations=2, beta=0.01, **settings)
    advantages = by_group(lambda rewards: (rewards - rewards.mean()) / (rewards.std() + 1e-4))

    def loss_of(model):
        terms = []
        for logps, old, reference, advantage in zip(sampled_logps(model), OLD, REFERENCE, advantages, strict=True):
            log_ratio = logps - old if level == "token" else (logps - old).mean().expand_as(old)
            kl = (logps - old).exp() * ((reference - logps).exp() - (reference - logps) - 1)
            terms.append(token_losses(loss_type, logps, log_ratio, advantage) + 0.01 * kl)
        if loss_type in ("grpo", "sapo"):
            return torch.stack([term.mean() for term in terms]).mean()
        totals = {"dr_grpo": len(terms) * 12, "luspo": len(terms)}
        return torch.cat(terms).sum() / totals.get(loss_type, sum(map(len, terms)))

    assert_same_training(train_on(algorithm, hand_made()), loss_of, steps=2)


def test_entropy_is_ranked_and_averaged_over_sampled_tokens(train_on):
    algorithm = GRPO(top_entropy_quantile=0.5, entropy_coef=0.3, scale_rewards="batch")
    advantages = by_group(lambda rewards: rewards - rewards.mean()) / (by_group(lambda rewards: rewards).std() + 1e-4)
    logged = {}

    def loss_of(model):
        entropies = []
        for group, episode in PAIRS:
            logits = model(torch.tensor([group.prompt_ids + episode.ids])).logits[0, len(group.prompt_ids) - 1 : -1]
            entropies.append(torch.distributions.Categorical(logits=logits).entropy()[episode.mask])
        entropy = torch.cat(entropies)
        logged["entropy"] = entropy.mean().item()
        selected = entropy >= entropy.quantile(0.5)
        terms = [-a * (logps - old).exp() for a, logps, old in zip(advantages, sampled_logps(model), OLD, strict=True)]
        return (torch.cat(terms) * selected).mean() - 0.3 * entropy[selected].mean()

    found = train_on(algorithm, hand_made())
    assert_same_training(found, loss_of, steps=1)
    assert found.metrics[0]["entropy"] == pytest.approx(logged["entropy"], rel=1e-4)


def test_remax_discounts_by_sampled_tokens_and_needs_its_greedy_episode(train_on):
    def loss_of(model):
        terms = []
        for (group, episode), logps in zip(PAIRS, sampled_logps(model), strict=True):
            advantage = 0 if group.greedy.reward is None else episode.reward - group.greedy.reward
            terms.append(-advantage * 0.8 ** torch.arange(len(logps), 0, -1) * logps)
        return torch.cat(terms).mean()

    assert_same_training(train_on(ReMax(gamma=0.8), hand_made()), loss_of, steps=1)


def test_rloo(train_on):
    penalties = torch.stack([(old - reference).sum() for old, reference in zip(OLD, REFERENCE, strict=True)])
    rewards = by_group(lambda rewards: rewards) - 0.05 * penalties
    advantages = by_group(lambda part: part - (part.sum() - part) / (len(part) - 1), rewards)
    advantages = advantages / (advantages.std() + 1e-4)

    def loss_of(model):
        log_ratios = [(logps - old).sum() for logps, old in zip(sampled_logps(model), OLD, strict=True)]
        return clipped(torch.stack(log_ratios).exp(), advantages).mean()

    found = train_on(RLOO(num_iterations=2, normalize_advantages=True), hand_made())
    assert_same_training(found, loss_of, steps=2)
    assert found.metrics[0]["kl"] == pytest.approx((penalties.sum() / sum(map(len, OLD))).item(), rel=1e-4)


def test_ppo_steps_over_observations_and_rewards_the_last_sampled_token(train_on):
    critic = classifier()
    algorithm = PPO(num_iterations=2, gamma=0.9, lam=0.8, beta=0.2, cliprange_value=1e9, value_model=classifier())

    def values():
        samples = [{"prompt_ids": group.prompt_ids, "completion_ids": episode.ids} for group, episode in PAIRS]
        return [values_of(critic, sample)[episode.mask] for sample, (_, episode) in zip(samples, PAIRS, strict=True)]

    advantages = []
    old_values = [value.detach() for value in values()]
    for (_, episode), old, reference, value in zip(PAIRS, OLD, REFERENCE, old_values, strict=True):
        rewards = -0.2 * (old - reference)
        rewards[-1] += episode.reward
        errors = rewards + 0.9 * torch.cat([value[1:], torch.zeros(1)]) - value
        decay = (0.9 * 0.8) ** torch.arange(len(errors))
        advantages += [(errors[start:] * decay[: len(errors) - start]).sum() for start in range(len(errors))]
    advantages = torch.stack(advantages)
    returns = advantages + torch.cat(old_values)
    whitened = (advantages - advantages.mean()) / advantages.std()

    def loss_of(model):
        ratio = (torch.cat(sampled_logps(model)) - torch.cat(OLD)).exp()
        return clipped(ratio, whitened).mean() + 0.1 * 0.5 * ((torch.cat(values()) - returns) ** 2).mean()

    assert_same_training(train_on(algorithm, hand_made()), loss_of, steps=2, other_parameters=critic.parameters())


def test_distillation(train_on):
    teacher = tiny.make_model(seed=1)

    def loss_of(model):
        divergences = []
        for group, episode in PAIRS:
            ids = torch.tensor([group.prompt_ids + episode.ids])
            span = slice(len(group.prompt_ids) - 1, -1)
            log_p = model(ids).logits[0, span].log_softmax(-1)
            log_q = teacher(ids).logits[0, span].log_softmax(-1).detach()
            divergences.append((log_p.exp() * (log_p - log_q)).sum(-1)[episode.mask])
        return torch.cat(divergences).mean()

    found = train_on(Distill(teacher_model_name_or_path=tiny.make_model(seed=1)), hand_made())
    assert_same_training(found, loss_of, steps=1)


@pytest.mark.parametrize("mode", ["token_truncate", "sequence_truncate"])
def test_only_sampled_tokens_are_importance_weighted(train_on, mode):
    sampled = sampled_logps(sampler(0.9))
    gaps = [(old - logps).detach() for old, logps in zip(OLD, sampled, strict=True)]
    advantages = by_group(lambda rewards: rewards - rewards.mean())
    settings = {
        "rollout": "examples.engine:SecondCopy",
        "max_sampling_logp_difference": 0,
        "vllm_importance_sampling_mode": mode,
        "vllm_importance_sampling_clip_max": 1.05,
    }
    found = train_on(GRPO(scale_rewards="none"), hand_made(scale=0.9), learning_rate=1.0, **settings)

    def loss_of(model):
        weights = [(gap if mode.startswith("token") else gap.sum()).exp().clamp(max=1.05) for gap in gaps]
        parts = zip(advantages, weights, sampled_logps(model), strict=True)
        return torch.cat([-advantage * weight * logps for advantage, weight, logps in parts]).mean()

    found.assert_update(loss_of)
    difference = found.metrics[0]["sampling/sampling_logp_difference/mean"]
    computed = [gap for gap, advantage in zip(gaps, advantages, strict=True) if advantage]  # the others are skipped
    assert difference == pytest.approx(torch.cat(computed).abs().mean().item(), rel=1e-3)


def test_failed_episodes_change_nothing(train_on):
    algorithm = GRPO(
        num_iterations=2,
        multi_objective_aggregation="normalize_then_sum",
        off_policy_mask_threshold=0.01,
        use_adaptive_entropy=True,
        entropy_target=10,
    )
    survivors = [Group(group.prompt_ids, live(group)) for group in hand_made() if live(group)]
    assert algorithm.normalizers(hand_made()) == {"groups": 2, "sequences": 6, "tokens": 19}
    assert torch.equal(train_on(algorithm, hand_made()).weights, train_on(algorithm, survivors).weights)


@pytest.mark.parametrize(
    "algorithm",
    [
        GRPO(beta=0.1, top_entropy_quantile=0.5, entropy_coef=0.1, scale_rewards="batch", loss_type="dr_grpo"),
        GRPO(dynamic_sampling=True, multi_objective_aggregation="normalize_then_sum"),
        ReMax(),
        RLOO(normalize_advantages=True),
        PPO(),
        Distill(teacher_model_name_or_path=tiny.make_model(seed=1)),
    ],
    ids=type,
)
def test_a_step_whose_episodes_all_failed_has_a_gradient_of_zero(train_on, algorithm):
    found = train_on(algorithm, hand_made(ALL_FAILED))
    [row] = found.metrics
    assert all(value is not None and math.isfinite(value) for value in row.values())
    assert row["loss"] == row["grad_norm"] == 0
    assert torch.equal(found.weights, plain.weights(tiny.make_model()))


def test_lengths_and_token_counts_leave_out_observations_and_failed_episodes(train_on):
    [row] = train_on(GRPO(), hand_made()).metrics
    assert row["completions/mean_length"] == pytest.approx(19 / 6)
    assert (row["completions/min_length"], row["completions/max_length"]) == (1, 4)
    assert row["num_tokens"] == 12 * 6 + 19
    assert row["frac_zero_advantage"] == pytest.approx(1 / 6)
    assert row["reward"] == row["rewards/spread_reward/mean"] == pytest.approx(2.75 / 6)


class HandMadePPO(PPO):
    """One rank gets only failed episodes."""

    def sample(self, step, rows):
        groups = hand_made([EPISODES[2], *ALL_FAILED])
        for group in groups:
            for episode in group.completions:
                episode.advantage = episode.reward
        return groups


def test_a_rank_with_only_failed_episodes_stays_in_step(two_ranks, model_dir, tmp_path):
    def ppo_in(name, **settings):
        return job(HandMadePPO(), model_dir, tmp_path / name, max_steps=1, **settings)

    alone = Outcome(tmp_path / "alone", [ppo_in("alone")()])
    for sharding in SPLIT:
        found = Outcome(tmp_path / sharding, two_ranks(ppo_in(sharding, sharding=sharding)))
        torch.testing.assert_close(found.weights, alone.weights, rtol=0, atol=2e-5)
        assert found.metrics[0] == pytest.approx(alone.metrics[0], rel=1e-3, abs=1e-4)
