"""The algorithms against their formulas, written out in plain torch."""

import math
from dataclasses import dataclass

import pytest
import torch

from algos import DPO, GRPO, ReMax, losses
from algos.base.batch import Batch
from algos.trainer.learner import Learner
from examples.engine import SecondCopy
from rollout import Completion, Group, completions_of
from rollout.text.encoder import Encoder
from tests import plain, tiny


def start():
    return plain.weights(tiny.make_model())


def sample_logps(model, sample, temperature=1.0):
    return plain.logps(model, sample["prompt_ids"], sample["completion_ids"], temperature)


@pytest.mark.parametrize("loss_type", ["dapo", "grpo", "dr_grpo"])
@pytest.mark.parametrize("masked", [False, True])
def test_grpo_and_a10_masked_samples_leave_the_normalizer(run, loss_type, masked):
    found = run(GRPO(num_generations=4, loss_type=loss_type, mask_truncated_completions=masked, temperature=0.8))
    rewards = torch.tensor([sample["reward"] for sample in found.samples]).view(3, 4)
    advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).flatten()
    live = [i for i, s in enumerate(found.samples) if not masked or s["completion_ids"][-1] in tiny.END_TOKENS]
    assert 0 < len(live) < 12 or not masked

    def loss(model):
        terms = [-advantages[i] * sample_logps(model, found.samples[i], 0.8) for i in live]
        return {
            "dapo": torch.cat(terms).mean(),
            "grpo": torch.stack([term.mean() for term in terms]).mean(),
            "dr_grpo": torch.cat(terms).sum() / (len(live) * 8),
        }[loss_type]

    found.assert_update(loss)


@pytest.mark.parametrize(
    "settings", [{}, {"num_generations": 1}, {"gamma": 0.8}, {"loss_type": "grpo", "gamma": 0.9}], ids=str
)
def test_remax_updates_as_plain_torch_does(run, settings):
    algorithm = ReMax(**{"num_generations": 3} | settings)
    found = run(algorithm)
    assert len(found.samples) == 3 * algorithm.num_generations

    def loss(model):
        terms = []
        for sample in found.samples:
            prompt = torch.tensor([sample["prompt_ids"]])
            greedy = model.generate(prompt, do_sample=False, max_new_tokens=8)[0, prompt.shape[1] :].tolist()
            advantage = sample["reward"] - tiny.spread_reward([greedy])[0]
            discounts = algorithm.gamma ** torch.arange(len(sample["completion_ids"]), 0, -1)
            terms.append(-advantage * discounts * sample_logps(model, sample))
        return torch.stack([t.mean() for t in terms]).mean() if "loss_type" in settings else torch.cat(terms).mean()

    found.assert_update(loss)


@pytest.mark.parametrize("algorithm", [GRPO, ReMax])
def test_the_kl_term_and_its_unbiased_gradient(run, algorithm):
    settings = {"beta": 0.5, "num_generations": 2, "learning_rate": 0.1}
    first, both = (run(algorithm(), max_steps=steps, **settings) for steps in (1, 2))
    samples, reference = [sample for sample in both.samples if sample["step"] == 2], tiny.make_model()
    logps = torch.cat([sample_logps(first.model, sample) for sample in samples])
    gap = torch.cat([sample_logps(reference, sample) for sample in samples]).detach() - logps
    advantages = torch.tensor([s["advantage"] for s in samples for _ in s["completion_ids"]])
    kl = ((logps - logps.detach()).exp() * (gap.exp() - gap - 1)).mean()

    assert both.metrics[1]["kl"] == pytest.approx(kl.item(), rel=1e-4)
    both.assert_update(lambda _: 0.1 * (-(advantages * logps).mean() + 0.5 * kl), first.model)


def test_dpo_updates_as_plain_torch_does(run, tokenizer):
    first, both = (run(DPO(beta=0.3), max_steps=steps, learning_rate=0.01) for steps in (1, 2))

    def h(row, side):
        prompt = tokenizer.encode(f"[user]{row['prompt']}</s>[assistant]")
        answer = tokenizer.encode(row[side] + "</s>", add_special_tokens=False)
        return (
            plain.logps(first.model, prompt, answer) - plain.logps(tiny.make_model(), prompt, answer).detach()
        ).sum()

    margins = torch.stack([h(row, "chosen") - h(row, "rejected") for row in tiny.PAIRS[3:]])
    loss = -torch.nn.functional.logsigmoid(0.3 * margins).mean()
    assert both.metrics[1]["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert both.metrics[1]["rewards/accuracies"] == pytest.approx((margins > 0).float().mean().item())
    both.assert_update(lambda _: 0.01 * loss, first.model)


@dataclass(kw_only=True)
class LengthsOneToEight(GRPO):
    def collect(self, step):
        [group] = tiny.random_groups([(5, range(1, 9))])
        for index, completion in enumerate(group.completions):
            completion.advantage = (index - 3) / 4
        return [group]


@pytest.mark.parametrize("loss_type", ["dapo", "grpo", "dr_grpo", "cispo"])
def test_any_split_into_microbatches_gives_the_same_gradient_and_kl(run, loss_type):
    algorithm = LengthsOneToEight(loss_type=loss_type, beta=0.1, epsilon_high=2)
    runs = [run(algorithm, max_steps=2, learning_rate=0.01, max_tokens_per_microbatch=n) for n in (999, 25, 14, 1)]
    for other in runs[1:]:
        torch.testing.assert_close(other.weights, runs[0].weights, rtol=0, atol=1e-6)
        assert other.metrics[1]["kl"] == pytest.approx(runs[0].metrics[1]["kl"], rel=1e-4)

    gradients = [start() - run(algorithm, max_tokens_per_microbatch=n).weights for n in (999, 25, 14, 1)]
    for other in gradients[1:]:
        torch.testing.assert_close(other, gradients[0], rtol=0, atol=1e-6)

    [group], once = algorithm.collect(None), run(algorithm, learning_rate=0.01).model
    gaps = [
        plain.logps(tiny.make_model(), group.prompt_ids, c.ids) - plain.logps(once, group.prompt_ids, c.ids)
        for c in group.completions
    ]
    kls = [(gap.exp() - gap - 1).detach() for gap in gaps]
    expected = {"grpo": sum(kl.mean() for kl in kls) / 8, "dr_grpo": torch.cat(kls).sum() / 64}
    assert runs[-1].metrics[1]["kl"] == pytest.approx(expected.get(loss_type, torch.cat(kls).mean()).item(), rel=1e-3)


@pytest.mark.parametrize("algorithm", [GRPO(beta=0.1), ReMax(beta=0.1), DPO(loss_type=["sigmoid", "sft"])], ids=type)
def test_memory_settings_and_the_path_never_change_the_result(run, algorithm):
    base, *others = (
        run(algorithm, max_steps=2, learning_rate=0.02, **settings)
        for settings in (
            {},
            {"max_tokens_per_microbatch": 1, "max_sequences_in_flight": 5},
            {"logprob_path": "plain"},
            {"gradient_checkpointing": True},
        )
    )
    for other in others:
        assert plain.relative_error(other.weights - start(), base.weights - start()) < 1e-4
        assert not algorithm.needs_rewards or other.samples == base.samples


@pytest.mark.parametrize("loss_type", ["dapo", "grpo", "dr_grpo"])
def test_with_every_sample_masked_the_gradient_is_zero(run, loss_type):
    model = tiny.make_model()
    model.generation_config.eos_token_id = tiny.EOS
    found = run(
        GRPO(beta=0.1, loss_type=loss_type, mask_truncated_completions=True), model=model, max_completion_length=1
    )
    row = found.metrics[0]
    assert (row["completions/clipped_ratio"], row["loss"], row["grad_norm"]) == (1, 0, 0)
    assert torch.equal(found.weights, start())


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    "algorithm",
    [GRPO(beta=0.1), GRPO(beta=0.1, importance_sampling_level="sequence"), ReMax(beta=0.1), DPO()],
    ids=type,
)
def test_a_huge_log_ratio_at_a_masked_position_leaves_the_gradient_finite(algorithm, sign):
    logps = torch.tensor([[-1.0, -200.0], [-1.0, -2.0]], requires_grad=True)
    other = torch.tensor([[-1.1, -200.0 + sign * 200], [-1.0, -2.1]])
    batch = Batch(
        logps=logps,
        old_logps=other,
        ref_logps=other,
        mask=torch.tensor([[True, False], [True, True]]),
        advantages=torch.tensor([[-1.0], [1.0]]),
        totals={"groups": 1, "sequences": 2, "tokens": 3, "chosen_tokens": 1},
    )
    algorithm.loss(batch)["loss"].backward()
    assert logps.grad.isfinite().all()
    assert (logps.grad != 0).tolist() == batch.mask.tolist()


@pytest.mark.parametrize("scale", ["group", "batch", "none"])
def test_equal_rewards_give_advantages_of_exactly_zero(run, scale):
    found = run(GRPO(num_generations=7, scale_rewards=scale), reward_funcs=[tiny.listed_reward(0.35)])
    assert [sample["advantage"] for sample in found.samples] == [0.0] * 21
    assert found.metrics[0]["frac_reward_zero_std"] == 1
    assert torch.equal(found.weights, start())


def test_remax_subtracts_the_greedy_reward(run):
    found = run(ReMax(num_generations=2), reward_funcs=[tiny.listed_reward(1, 0, 1)], prompts_per_step=1)
    assert [(sample["reward"], sample["advantage"]) for sample in found.samples] == [(1, 0), (0, -1)]
    assert found.metrics[0]["greedy_reward"] == 1


def test_a_sample_without_a_reward_has_no_advantage(run):
    found = run(GRPO(num_generations=3), reward_funcs=[tiny.listed_reward(None, 1, 0)], prompts_per_step=1)
    assert [sample["advantage"] for sample in found.samples] == pytest.approx([0, 0.707, -0.707], abs=1e-3)
    assert ReMax().advantages(Group([1], [Completion([2], reward=1.0)], greedy=Completion([2]))) == [0]


@dataclass(kw_only=True)
class OwnLoss(GRPO):
    """It replaces the loss and promises nothing about it, so none of its samples may be skipped."""

    def loss(self, batch):
        return super().loss(batch)


@pytest.mark.parametrize("loss_type", ["dapo", "grpo"])
def test_zero_advantage_samples_are_skipped_with_no_change_to_adamw(run, loss_type):
    def trained(algorithm):
        model, tokens = tiny.make_model(), []
        steps = iter([[0, 1, 2] * 3, [1] * 9, [0, 1, 2] * 3])  # the second step has nothing to compute
        model.model.norm.register_forward_hook(lambda _, __, x: tokens.append(x.shape[1] * x.requires_grad))
        settings = {"optim": "adamw", "adam_epsilon": 1e-4, "weight_decay": 0.1, "learning_rate": 1e-3, "max_steps": 3}
        found = run(
            algorithm(num_generations=3, loss_type=loss_type),
            model=model,
            reward_funcs=[lambda: next(steps)],
            **settings,
        )
        return found, tokens

    (skipping, fewer), (full, every) = trained(GRPO), trained(OwnLoss)
    assert (sum(map(bool, fewer)), sum(map(bool, every))) == (2, 3)
    assert max(fewer) < max(every)
    assert plain.relative_error(skipping.weights - start(), full.weights - start()) < 1e-4


def test_dynamic_sampling_replaces_equal_groups_with_the_next_rows(run):
    def odd_rows_vary(answer, completions):
        return [index * (value // 2 % 2) for index, value in enumerate(answer)]

    found = run(
        GRPO(num_generations=2, dynamic_sampling=True), reward_funcs=[odd_rows_vary], prompts_per_step=2, max_steps=2
    )
    assert [s["prompt"] for s in found.samples[::2]] == [tiny.QUESTIONS[i]["prompt"] for i in (1, 3, 5, 1)]
    assert [(m["dynamic_sampling/replaced_groups"], m["frac_reward_zero_std"]) for m in found.metrics] == [(2, 0)] * 2


def test_dynamic_sampling_stops_at_its_bound(run):
    found = run(GRPO(dynamic_sampling=True, max_refill_rounds=2), reward_funcs=[tiny.listed_reward(1)])
    assert (found.metrics[0]["dynamic_sampling/replaced_groups"], found.metrics[0]["frac_reward_zero_std"]) == (6, 1)


@pytest.mark.parametrize("recompute", [False, True])
def test_the_routers_loss_is_added_only_when_asked_for(run, tokenizer, recompute):
    def make():
        return tiny.make_model("mixtral", output_router_logits=True, router_aux_loss_coef=1.0)

    off = run(DPO(), model=make())
    on = run(DPO(), model=make(), router_aux_loss_coef=0.5, gradient_checkpointing=recompute)
    assert off.metrics[0]["loss"] == pytest.approx(math.log(2))

    model, aux_losses = make(), []
    for row in tiny.PAIRS[:3]:
        prompt, answers = Encoder(tokenizer).answers(row["prompt"], [row["chosen"], row["rejected"]])
        aux_losses += [model(torch.tensor([prompt + answer])).aux_loss for answer in answers]
    assert (
        plain.relative_error(off.weights - on.weights, plain.gradient(model, 0.5 * torch.stack(aux_losses).mean()))
        < 1e-3
    )


def batch_of(groups, logps, **fields):
    completions = completions_of(groups)
    fields = {"old_logps": logps.detach(), "ref_logps": torch.full_like(logps, -1.0)} | fields
    return Batch(
        logps=logps,
        mask=torch.tensor([completion.mask for completion in completions]),
        advantages=torch.ones(len(completions), 1),
        totals=DPO().normalizers(groups),
        completions=completions,
        **fields,
    )


@pytest.mark.parametrize("seed", range(4))
def test_rounding_does_not_split_tokens_that_follow_the_same_text(seed):
    first = Group([1], [Completion([5, 6, 7]), Completion([8, 6, 7])])
    cut_off = Completion([5, 6, 8], [False] * 3)
    same_prompt = Group([1], [cut_off, Completion([5, 6, 9])])
    groups = [first, Group([2], [Completion([5, 6, 7])]), same_prompt]
    entropy = torch.tensor([[3.0, 1, 2], [3, 0, 0], [1, 4, 0], [3, 1, 2], [3, 1, 2]])
    entropy += 0.01 * torch.rand(5, 3, generator=torch.Generator().manual_seed(seed))  # as much as in bf16

    def selected(share):
        batch = batch_of(groups, torch.zeros(5, 3), optional={"entropy": entropy})
        losses.select_high_entropy_tokens(groups, batch, share)
        return losses.selected_tokens(batch, GRPO(top_entropy_quantile=share)).int().tolist()

    assert selected(0) == [[0, 0, 0], [0, 0, 0], [0, 1, 0], [0, 0, 0], [0, 0, 0]]
    assert selected(0.1) == [[1, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 0], [1, 0, 0]]  # it ends among the 3s
    assert selected(0.4) == [[1, 0, 1], [1, 0, 0], [0, 1, 0], [0, 0, 0], [1, 0, 1]]  # and among the 2s


def test_the_entropy_mask_of_a_step_with_no_tokens_is_empty(run):
    model = tiny.make_model()
    model.generation_config.eos_token_id = tiny.EOS
    algorithm = GRPO(top_entropy_quantile=0.2, entropy_coef=0.1, mask_truncated_completions=True)
    [row] = run(algorithm, model=model, max_completion_length=1).metrics
    assert (row["top_entropy/tokens"], row["loss"], row["grad_norm"]) == (0, 0, 0)


def test_vespo_takes_a_sequences_importance_weight_into_its_ratio_once(run, monkeypatch):
    sampler = tiny.make_model()
    sampler.lm_head.weight.data *= 0.9
    monkeypatch.setattr(SecondCopy, "sync", lambda self: self.model.load_state_dict(sampler.state_dict()))
    settings = {"vllm_importance_sampling_clip_max": 1.2, "max_sampling_logp_difference": 0}
    found = run(GRPO(loss_type="vespo"), rollout="examples.engine:SecondCopy", **settings)
    assert 0.1 < found.metrics[0]["sampling/frac_modified_importance_sampling_ratio"] < 0.9

    def loss(model):
        terms = []
        for sample in found.samples:
            logps = sample_logps(model, sample)
            w = (logps - sample_logps(sampler, sample)).sum().exp().item()
            power, decay = (2, 3) if sample["advantage"] >= 0 else (3, 2)
            phi = w**power * math.exp(decay * (1 - w)) if w <= 1.2 else 0
            terms.append(-phi * sample["advantage"] * logps)
        return torch.cat(terms).mean()

    found.assert_update(loss)


@pytest.mark.parametrize("name", losses.PREFERENCE_LOSSES)
@pytest.mark.parametrize("logps", [(0.0, -900.0), (-900.0, 0.0)], ids=["right", "wrong"])
@pytest.mark.filterwarnings("ignore:--label_smoothing")
def test_a_loss_on_pairs_stays_finite_when_the_policy_is_certain(name, logps):
    algorithm = DPO(loss_type=[name], label_smoothing=0.1)
    groups = [losses.with_prompt_in_answers(Group([1], [Completion([2, 3]), Completion([4, 5])]))]
    logps = torch.tensor(logps)[:, None].repeat(1, 2).requires_grad_()
    algorithm.step_statistics(groups, lambda _: batch_of(groups, logps.detach()))
    loss = algorithm.loss(batch_of(groups, logps))["loss"]
    loss.backward()
    assert loss.isfinite()
    assert logps.grad.isfinite().all()


def test_orpo_adds_up_with_losses_that_leave_out_the_prompt(run):
    def update(*names, **settings):
        return start() - run(DPO(loss_type=list(names), **settings), learning_rate=0.1).weights

    together = update("orpo", "sigmoid_norm", "sft", precompute_ref_log_probs=True)
    assert plain.relative_error(together, update("orpo") + update("sigmoid_norm", "sft")) < 1e-4


@pytest.mark.parametrize("algorithm", [GRPO(), GRPO(loss_type="vespo"), DPO(), DPO(loss_type=["simpo"])], ids=type)
def test_a_loss_that_needs_no_look_at_the_whole_step_gets_no_extra_pass(run, monkeypatch, algorithm):
    monkeypatch.setattr(Learner, "forward", lambda *_, **__: pytest.fail("an extra pass"))
    assert run(algorithm).metrics[0]["grad_norm"] > 0
    assert not algorithm.needs_logits
    assert not algorithm.needs_entropy_gradient


def test_a_subclass_can_add_a_loss_type_that_only_averages_in_its_own_way(run):
    @dataclass(kw_only=True)
    class Halved(GRPO):
        loss_type: str = "halved"

        def reduce(self, batch, values):
            return super().reduce(batch, values) / 2

    assert plain.relative_error(2 * (start() - run(Halved()).weights), start() - run(GRPO()).weights) < 1e-4
