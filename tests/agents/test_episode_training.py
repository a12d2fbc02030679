"""Runs with an environment: their updates against plain torch, on two ranks, and after a resume."""

import random
import re
from datetime import date
from decimal import Decimal

import pytest
import torch
import yaml
from safetensors.torch import load_file

from algos import GRPO, PPO, RLOO, Distill, Evaluate, ReMax, train
from tests import plain, tiny
from tests.agents.replay import EPISODE_SETTINGS, Chatter, FlakyChatter, grpo_loss
from tests.sharding.layouts import Outcome, job

ONE_SGD_STEP = {
    "max_steps": 1,
    "optim": "sgd",
    "learning_rate": 1.0,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
    "weight_decay": 0,
}


def episodes(environment=FlakyChatter, **overrides):
    return {"environment": environment, "reward_funcs": [], **EPISODE_SETTINGS, **overrides}


def test_the_update_is_a_plain_replay_of_the_log(run):
    result = run(GRPO(), **episodes(prompts_per_step=6))
    lines = result.samples
    assert {"done", "max_turns", "error"} <= {line["episode"]["ending"] for line in lines}
    result.assert_update(lambda model: grpo_loss(model, lines, 4))

    for line in lines:
        failed = line["episode"]["ending"] == "error"
        assert (line["reward"] is None) == failed
        assert sum(line["completion_mask"]) == (0 if failed else line["episode"]["sampled_tokens"])


def test_first_observations_may_differ_within_a_group(run, tokenizer):
    class Dice(Chatter):
        stream = random.Random(0)

        def reset(self):
            return super().reset(self.stream.randrange(1000))

    result = run(GRPO(), **episodes(Dice))
    for line in result.samples:
        opening = line["episode"]["opening_tokens"]
        assert opening > 0
        assert line["completion_mask"][: opening + 1] == [0] * opening + [1]
        expected = tokenizer.apply_chat_template(line["episode"]["prompt"], add_generation_prompt=True)["input_ids"]
        assert line["prompt_ids"] + line["completion_ids"][:opening] == expected
    result.assert_update(lambda model: grpo_loss(model, result.samples, 4))


def test_the_update_under_fsdp2_is_a_plain_replay_of_the_log(two_ranks, model_dir, tmp_path):
    held = two_ranks(job(GRPO(), model_dir, tmp_path / "run", sharding="fsdp2", **episodes(), **ONE_SGD_STEP))
    assert all(seen["policy"] < 0.6 for seen in held)
    outcome = Outcome(tmp_path / "run", held)
    model = tiny.make_model()
    trained = torch.cat([outcome.weights[name].flatten() for name, _ in model.named_parameters()])
    gradient = plain.gradient(model, grpo_loss(model, outcome.samples, 4))
    assert plain.relative_error(plain.weights(model) - trained, gradient) < 1e-4


@pytest.fixture(scope="module")
def in_one_process(model_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("one") / "run"
    return Outcome(folder, [job(GRPO(beta=0.1), model_dir, folder, **episodes(save_steps=1))()])


@pytest.mark.parametrize(
    "layout",
    [{"sharding": "ddp"}, {"sharding": "fsdp2", "gather_for_generation": False}, {"sharding": "zero3"}],
    ids=lambda layout: layout["sharding"],
)
def test_two_ranks_give_the_same_run(two_ranks, model_dir, tmp_path, in_one_process, layout):
    held = two_ranks(job(GRPO(beta=0.1), model_dir, tmp_path / "run", **episodes(), **layout))
    Outcome(tmp_path / "run", held).assert_same(in_one_process)


def test_a_rank_without_episodes_keeps_in_step(two_ranks, model_dir, tmp_path):
    settings = episodes(Chatter, prompts_per_step=1, max_steps=2)
    one = Outcome(tmp_path / "one", [job(GRPO(), model_dir, tmp_path / "one", **settings)()])
    held = two_ranks(job(GRPO(), model_dir, tmp_path / "two", sharding="fsdp2", **settings))
    Outcome(tmp_path / "two", held).assert_same(one)


def test_a_resume_from_the_written_config_is_exact_within_a_batch(model_dir, jsonl, tmp_path):
    settings = episodes(dataset=jsonl(tiny.QUESTIONS), save_steps=1, max_steps=4)
    job(GRPO(num_iterations=2), model_dir, tmp_path / "whole", **settings)()
    config = tmp_path / "whole/config.yaml"
    assert yaml.safe_load(config.read_text())["environment"] == "tests.agents.replay.FlakyChatter"

    checkpoint = tmp_path / "whole/checkpoint-1"
    train(GRPO(), config=config, output_dir=tmp_path / "resumed", resume_from_checkpoint=str(checkpoint))
    weights = [load_file(tmp_path / name / "model.safetensors") for name in ("whole", "resumed")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    whole, resumed = (Outcome(tmp_path / name, []).samples for name in ("whole", "resumed"))
    assert resumed[-20:] == whole[-20:]


@pytest.mark.parametrize("name", ["remax", "rloo", "ppo", "distill"])
def test_every_online_algorithm_trains_on_episodes(run, model_dir, name):
    algorithm = {
        "remax": ReMax,
        "rloo": RLOO,
        "ppo": PPO,
        "distill": lambda: Distill(teacher_model_name_or_path=tiny.make_model(seed=1)),
    }[name]()
    result = run(algorithm, dataset=tiny.QUESTIONS, **episodes(), learning_rate=0.01)
    assert result.metrics[0]["episodes/mean_turns"] > 1
    assert 0 < (result.weights - plain.weights(tiny.make_model())).norm() < float("inf")


def test_an_environment_needs_no_data_set(run):
    class Seeded(Chatter):
        def reset(self, seed):
            return super().reset(seed)

    result = run(GRPO(), **episodes(Seeded, dataset=None, eval_dataset="seeds:20000:20002"))
    prompts = [line["episode"]["prompt"] for line in result.samples]
    assert prompts == [[{"role": "user", "content": f"Start at {seed}."}] for seed in range(3) for _ in range(4)]
    assert result.metrics[-1]["eval_rows"] == 2


@pytest.mark.parametrize("kind", [int, date.fromordinal, bytes, Decimal])
def test_rows_that_differ_only_in_their_columns_can_be_held_out(run, kind):
    rows = [{"answer": 1, "task": kind(n)} for n in range(1, 9)]
    result = run(GRPO(), **episodes(Chatter, dataset=rows, eval_fraction=0.25))
    assert result.metrics[-1]["eval_rows"] == 2


def test_the_evaluate_command_plays_episodes(model_dir, tmp_path, caplog):
    settings = episodes(model=model_dir, dataset=tiny.QUESTIONS, output_dir=tmp_path / "run", use_cpu=True)
    [row] = train(Evaluate(), **settings).metrics
    assert row["eval_episodes/mean_turns"] > 1
    assert row["eval_rewards/FlakyChatter/mean"] == pytest.approx(row["eval_reward"])
    assert re.search(r"Turns in an episode: [\d.]+\n", caplog.text)
