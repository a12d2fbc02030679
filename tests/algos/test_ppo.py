"""PPO against plain torch, and its critic on every layout."""

import copy
import json
import math

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification

from algos import PPO, UserError
from tests import plain, tiny
from tests.sharding.layouts import SPLIT, Outcome, job

RATE, CRITIC_RATE = 0.05, 0.02


def classifier(kind="llama", labels=1):
    torch.manual_seed(3)
    return AutoModelForSequenceClassification.from_config(tiny.make_config(kind, num_labels=labels)).eval()


def values_of(critic, sample):
    prompt, completion = sample["prompt_ids"], sample["completion_ids"]
    hidden = critic.base_model(torch.tensor([prompt + completion])).last_hidden_state[0]
    return critic.score(hidden)[len(prompt) - 1 : -1, 0]


def plain_ppo(algorithm, policy, critic, samples, steps):
    """SGD steps on one batch, a sequence and a token at a time. The reference is another model."""
    reference = tiny.make_model(seed=1)
    old_logps, old_values, advantages = [], [], []
    with torch.no_grad():
        for sample in samples:
            sequence = (sample["prompt_ids"], sample["completion_ids"], algorithm.temperature)
            logps = plain.logps(policy, *sequence)
            values = values_of(critic, sample)
            rewards = -algorithm.beta * (logps - plain.logps(reference, *sequence))
            rewards[-1] += sample["reward"]
            errors = rewards + algorithm.gamma * torch.cat([values[1:], torch.zeros(1)]) - values
            decay = (algorithm.gamma * algorithm.lam) ** torch.arange(len(errors))
            advantages += [(errors[start:] * decay[: len(errors) - start]).sum() for start in range(len(errors))]
            old_logps.append(logps)
            old_values.append(values)
    old_logps, old_values, advantages = torch.cat(old_logps), torch.cat(old_values), torch.stack(advantages)
    returns = advantages + old_values
    advantages = (advantages - advantages.mean()) / advantages.std()

    groups = [{"params": policy.parameters(), "lr": RATE}, {"params": critic.parameters(), "lr": CRITIC_RATE}]
    optimizer = torch.optim.SGD(groups)
    losses = []
    for _ in range(steps):
        logps = [plain.logps(policy, s["prompt_ids"], s["completion_ids"], algorithm.temperature) for s in samples]
        ratio = (torch.cat(logps) - old_logps).exp()
        clipped_ratio = ratio.clamp(1 - algorithm.epsilon, 1 + algorithm.epsilon)
        policy_loss = -torch.min(ratio * advantages, clipped_ratio * advantages).mean()
        values = torch.cat([values_of(critic, sample) for sample in samples])
        clipped = old_values + (values - old_values).clamp(-algorithm.cliprange_value, algorithm.cliprange_value)
        value_loss = 0.5 * torch.max((values - returns) ** 2, (clipped - returns) ** 2).mean()
        optimizer.zero_grad()
        (policy_loss + algorithm.vf_coef * value_loss).backward()
        optimizer.step()
        losses.append((policy_loss.item(), value_loss.item()))
    return losses


def checkpoint_tensors(folder):
    return {name: x for file in folder.glob("*.safetensors") for name, x in load_file(file).items()}


@pytest.mark.parametrize(
    ("kind", "settings", "path"),
    [
        ("llama", {"gamma": 0.9, "lam": 0.8, "temperature": 0.7, "beta": 0.2}, "auto"),
        ("gpt2", {"vf_coef": 0.03, "epsilon": 0.05, "cliprange_value": 0.02}, "plain"),
    ],
)
def test_both_models_are_updated_as_in_plain_torch(run, kind, settings, path):
    critic = classifier(kind)
    untouched = plain.weights(critic)
    algorithm = PPO(
        num_generations=3, num_iterations=3, value_model=critic, critic_learning_rate=CRITIC_RATE, **settings
    )
    ours = run(
        algorithm,
        ref_model=tiny.make_model(seed=1),
        max_steps=3,
        learning_rate=RATE,
        max_tokens_per_microbatch=40,
        logprob_path=path,
    )
    assert torch.equal(plain.weights(critic), untouched)
    assert ours.metrics[-1]["clip_ratio/region_mean"] > 0
    assert ours.metrics[-1]["clip_ratio/value"] > 0

    policy = tiny.make_model()
    start = plain.weights(policy)
    losses = plain_ppo(algorithm, policy, copy.deepcopy(critic), ours.samples, steps=3)
    assert plain.relative_error(ours.weights - start, plain.weights(policy) - start) < 1e-4
    found = [(row["loss/policy"], row["loss/value"]) for row in ours.metrics]
    torch.testing.assert_close(torch.tensor(found), torch.tensor(losses), rtol=1e-4, atol=1e-5)


def test_the_critic_starts_from_the_policy_with_values_near_zero(run):
    ours = run(PPO(), learning_rate=0.0, save_steps=1)
    stored = checkpoint_tensors(ours.output_dir / "checkpoint-1")
    layer = next(name for name in stored if name.startswith("weights/") and "q_proj" in name)
    assert torch.equal(stored[f"critic/{layer}"], stored[layer])
    assert abs(ours.metrics[0]["critic/mean_value"]) < 0.05
    assert ours.metrics[0]["critic/grad_norm"] > 0


def test_a_sample_without_a_reward_trains_neither_model(run):
    def some_unscored(completions):
        return [None, 1.0, 0.0] * (len(completions) // 3)

    ours = run(PPO(num_generations=3, beta=0), reward_funcs=[some_unscored])
    assert [sample["advantage"] for sample in ours.samples[::3]] == [0, 0, 0]
    assert math.isfinite(ours.metrics[0]["grad_norm"])


@pytest.mark.parametrize("lora", [{}, {"lora_r": 4}], ids=["full", "lora"])
def test_every_layout_gives_one_result_and_resumes_exactly(two_ranks, model_dir, tmp_path, lora):
    algorithm = PPO(num_generations=2, num_iterations=2, critic_learning_rate=3e-3)
    settings = {"max_steps": 4, "save_steps": 1, "eval_dataset": tiny.QUESTIONS[:2], **lora}
    alone = Outcome(tmp_path / "alone", [job(algorithm, model_dir, tmp_path / "alone", **settings)()])
    for sharding in SPLIT:
        folder = tmp_path / sharding
        whole = Outcome(folder, two_ranks(job(algorithm, model_dir, folder, sharding=sharding, **settings)))
        torch.testing.assert_close(whole.weights, alone.weights, rtol=0, atol=2e-5)
        for found, row in zip(whole.metrics, alone.metrics, strict=True):
            assert found == pytest.approx(row, rel=1e-3, abs=1e-4)

        files = list((folder / "checkpoint-1").glob("*.safetensors"))
        shares = [sum(x.numel() for name, x in load_file(f).items() if name.startswith("critic/")) for f in files]
        assert len(shares) == 2
        assert max(shares) < 0.6 * sum(shares)

        again = tmp_path / f"{sharding}-resumed"  # between two updates on one batch
        resume = {"resume_from_checkpoint": str(folder / "checkpoint-1"), "sharding": sharding}
        resumed = Outcome(again, two_ranks(job(algorithm, model_dir, again, **resume, **settings)))
        torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)
        assert resumed.metrics[-2:] == whole.metrics[-2:]

    moved = tmp_path / "moved"
    resume = {"resume_from_checkpoint": str(tmp_path / "zero3" / "checkpoint-1")}
    moved_run = Outcome(moved, [job(algorithm, model_dir, moved, **resume, **settings)()])
    torch.testing.assert_close(moved_run.weights, alone.weights, rtol=0, atol=2e-5)
    assert json.loads((moved / "checkpoint-4/state.json").read_text())["critic_updates"] == 4


def test_a_policy_that_is_an_adapter_gives_its_critic_that_adapter(run, model_dir, tmp_path):
    base = tiny.make_model().from_pretrained(model_dir)
    get_peft_model(base, LoraConfig(r=2, init_lora_weights=False)).save_pretrained(tmp_path / "adapter")
    ours = run(PPO(), model=str(tmp_path / "adapter"), learning_rate=0.0, save_steps=1)
    stored = checkpoint_tensors(ours.output_dir / "checkpoint-1")
    name = next(name for name in stored if name.startswith("weights/") and "lora_B" in name)
    assert stored[name].any()
    assert torch.equal(stored[f"critic/{name}"], stored[name])


@pytest.mark.parametrize("check", [False, True])
@pytest.mark.parametrize(
    ("critic", "message"),
    [
        (lambda: classifier(labels=2), "has 2 outputs"),
        (lambda: tiny.make_model("mamba"), "no sequence classifier for MambaForCausalLM"),
        (lambda: tiny.make_model(vocab_size=300), "The critic has another vocabulary"),
    ],
)
def test_a_model_that_cannot_be_the_critic_is_refused(run, critic, message, check):
    with pytest.raises(UserError, match=message):
        run(PPO(value_model=critic()), check=check)


@pytest.mark.parametrize(
    "settings", [{"bf16": True}, {"gradient_checkpointing": True}, {"load_in_4bit": True}], ids=str
)
def test_the_critic_learns_under_each_way_to_save_memory(run, model_dir, settings):
    algorithm = PPO(num_iterations=3, cliprange_value=10, critic_learning_rate=0.05)
    ours = run(algorithm, model=str(model_dir), max_steps=3, learning_rate=0.0, **settings)
    assert ours.metrics[2]["loss/value"] < ours.metrics[0]["loss/value"]
