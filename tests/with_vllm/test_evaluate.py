"""An evaluation, whose policy is frozen, samples with vLLM as it does with the built-in Rollout."""

import pytest

from algos import DPO, GRPO, Evaluate, train
from tests import plain, tiny


@pytest.fixture(scope="module")
def checkpoints(model_dir, tmp_path_factory):
    """Of a full model and of an adapter, each far enough from `model_dir` to decode differently."""
    folders = {}
    for kind in ("full", "lora"):
        folder = tmp_path_factory.mktemp(kind)
        settings = {"max_steps": 1, "save_steps": 1, "learning_rate": 0.02, "use_peft": kind == "lora"}
        train(DPO(), model=model_dir, dataset=tiny.PAIRS, output_dir=folder, write_report=False, **settings)
        folders[kind] = folder / "checkpoint-1"
    return folders


def greedy(model, folder, **flags):
    """A job that gives the greedy completions, which do not depend on an engine's random numbers."""

    def work():
        algorithm = Evaluate(temperature=0, max_completion_length=8)
        settings = {"dataset": tiny.QUESTIONS, "reward_funcs": [tiny.spread_reward], "write_report": False}
        train(algorithm, model=model, output_dir=folder, eval_chunk_size=4, **settings, **flags)
        return [row["completion_ids"] for row in plain.read_lines(folder / "completions.jsonl")]

    return work


@pytest.mark.parametrize("kind", ["full", "lora"])
def test_an_engine_in_the_process_gets_the_checkpoints_weights(checkpoints, model_dir, tmp_path, kind):
    expected = greedy(checkpoints[kind], tmp_path / "torch", rollout="torch")()
    assert expected != greedy(model_dir, tmp_path / "base", rollout="torch")()
    assert greedy(checkpoints[kind], tmp_path / "vllm", rollout="vllm")() == expected


def test_an_evaluation_during_training_has_its_own_temperature(model_dir, tmp_path):
    def first_samples(rollout, temperature):
        folder = tmp_path / f"{rollout}-{temperature}"
        algorithm = GRPO(
            num_generations=2, num_generations_eval=1, max_completion_length=4, eval_temperature=temperature
        )
        settings = {"dataset": tiny.QUESTIONS, "eval_dataset": tiny.QUESTIONS[:3], "reward_funcs": [tiny.spread_reward]}
        train(
            algorithm, model=model_dir, output_dir=folder, rollout=rollout, max_steps=1, write_report=False, **settings
        )
        return [row["completion_ids"] for row in plain.read_lines(folder / "eval_completions.jsonl")[:3]]

    assert first_samples("vllm", 0) == first_samples("vllm", 0.01) == first_samples("torch", 0)


def test_sharded_ranks_stream_a_frozen_adapter(two_ranks, checkpoints, tmp_path):
    expected = greedy(checkpoints["lora"], tmp_path / "torch", rollout="torch")()
    job = greedy(checkpoints["lora"], tmp_path / "vllm", rollout="vllm", sharding="fsdp2")
    assert two_ranks(job) == [expected] * 2


def test_a_server_gets_an_adapter_and_a_full_model(server, checkpoints, model_dir, tmp_path):
    for kind in ("lora", "full"):
        expected = greedy(checkpoints[kind], tmp_path / f"{kind}-torch", rollout="torch")()
        assert greedy(checkpoints[kind], tmp_path / kind, vllm_server_base_url=server.url)() == expected
