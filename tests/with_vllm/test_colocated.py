"""An engine in each training process."""

import itertools
import os
import random
import signal
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from algos import GRPO, PPO, Distill, ReMax, RunError
from rollout import Request, Sampling, make_rollout
from rollout.conformance import check
from rollout.engines.vllm import engine_stepper
from rollout.engines.vllm.colocated_rollout import ColocatedVllmRollout
from rollout.options import RolloutOptions
from rollout.scripted_turns import ScriptedTurns
from sharding import Ranks, Sharder, UserError, make_sharder
from sharding.options import Lora, SharderOptions
from tests import tiny
from tests.agents.replay import EPISODE_SETTINGS, Chatter
from tests.sharding.layouts import deepspeed_json
from tests.with_vllm.conftest import NEARLY_A_BLOCK

MAX = "sampling/sampling_logp_difference/max"


def passed(model, options=None, sharding="auto", filters=False, **sharder_options):
    return lambda: len(list(check("vllm", str(model), options, sharding, SharderOptions(**sharder_options), filters)))


@pytest.mark.parametrize("lora", [None, Lora()], ids=["full", "lora"])
def test_vllm_conforms_in_one_process(model_dir, lora):
    assert passed(model_dir, lora=lora, filters=not lora)() == (2 if lora else 3)


@pytest.mark.parametrize("lora", [None, Lora()], ids=["full", "lora"])
@pytest.mark.parametrize("sharding", ["fsdp2", "zero3"])
def test_vllm_conforms_on_sharded_ranks(two_ranks, model_dir, tmp_path, sharding, lora):
    json = deepspeed_json(tmp_path, 3) if sharding == "zero3" else None
    assert two_ranks(passed(model_dir, sharding=sharding, lora=lora, deepspeed=json)) == [2, 2]


def test_vllm_conforms_with_tensor_parallelism(two_ranks, model_dir):
    assert two_ranks(passed(model_dir, RolloutOptions(vllm_tensor_parallel_size=2), filters=True)) == [3, 3]


def test_a_group_is_handed_over_while_another_is_sampled(model_dir, tokenizer, monkeypatch):
    monkeypatch.setattr("rollout.manager.end_tokens", lambda *_: frozenset())
    requests = [Request([5, 6], [1, 2], 20), Request([7], [3, None], 2)]
    handed_over = []
    with Ranks(use_cpu=True) as ranks, closing(make_sharder(SharderOptions(), ranks)) as sharder:
        sharder.load_policy(str(model_dir))
        with make_rollout(sharder, tokenizer, 64, options=RolloutOptions(rollout="vllm")) as rollout:

            def on_group(index, completions):
                handed_over.append((index, len(completions), rollout._rollout.llm.llm_engine.has_unfinished_requests()))

            rollout.run(lambda: rollout.sample_groups(requests, Sampling(), on_group))
    assert handed_over == [(1, 2, True), (0, 2, False)]


def test_vllm_ends_samples_at_stop_strings(assert_stops_as_torch_does):
    assert_stops_as_torch_does(rollout="vllm")


def test_an_update_on_episodes_is_a_plain_replay_of_the_log(assert_episodes_replay):
    assert_episodes_replay(rollout="vllm", generation_kwargs={"stop": ["e", "7"]}, max_sequences_in_flight=5)


def test_turns_start_while_another_runs_and_find_their_history_in_the_prefix_cache(serve_turns, monkeypatch):
    class OneLongTurn(ScriptedTurns):
        def take(self, wait=0.0):
            events = super().take(wait)
            if self._takes == 1:
                events[1] = self._taken[1] = replace(events[1], max_tokens=30)
                self._turns_left[1] = 1
            return events

    cached_tokens = []
    convert = engine_stepper._ids_and_logps

    def watched(output):
        cached_tokens.append(output.num_cached_tokens)
        return convert(output)

    monkeypatch.setattr(engine_stepper, "_ids_and_logps", watched)
    queue = OneLongTurn([NEARLY_A_BLOCK, replace(NEARLY_A_BLOCK, prompt_ids=[7])], delays=[0])
    serve_turns(queue, rollout="vllm")
    assert [turn.episode for turn, _ in queue.sampled] == [0, 0, 0, 1]
    assert cached_tokens == [0, 0, 128, 0]


def test_a_signal_ends_episodes(run, model_dir):
    steps = itertools.count()

    class Signalling(Chatter):
        def step(self, text):
            if next(steps) == 0:
                os.kill(os.getpid(), signal.SIGTERM)
            return super().step(text)

    with pytest.raises(KeyboardInterrupt, match="SIGTERM"):
        run(GRPO(), model=model_dir, rollout="vllm", environment=Signalling, **EPISODE_SETTINGS)


@pytest.mark.parametrize(
    ("kind", "overrides", "lora"),
    [
        ("qwen2", {"tie_word_embeddings": True, "use_sliding_window": False, "layer_types": None}, None),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": False}, None),
        ("llama", {"tie_word_embeddings": True}, Lora(target_modules=["lm_head", "q_proj"])),
    ],
)
def test_vllm_conforms_with_other_architectures(make_model_dir, kind, overrides, lora):
    assert passed(make_model_dir(kind, **overrides), lora=lora)() == 2


@pytest.mark.parametrize("removed", ["sync", "reset_prefix_cache"])
def test_the_check_fails_without(model_dir, monkeypatch, removed):
    sync, calls = ColocatedVllmRollout.sync, []
    if removed == "sync":
        monkeypatch.setattr(ColocatedVllmRollout, "sync", lambda self: calls or calls.append(sync(self)))
    else:
        monkeypatch.setattr("vllm.LLM.reset_prefix_cache", lambda _: True)
    with pytest.raises(AssertionError, match="are the weights stale"):
        passed(model_dir)()


@pytest.mark.parametrize(
    "algorithm",
    [GRPO(beta=0.1, temperature=0.6), GRPO(temperature=0.6, top_k=5, top_p=0.8), ReMax(repetition_penalty=1.5)],
    ids=["temperature", "top-k and top-p", "remax"],
)
def test_training_keeps_the_ratio_at_one(run, model_dir, algorithm):
    found = run(algorithm, model=model_dir, rollout="vllm", max_steps=3, learning_rate=0.05)
    for row in found.metrics:
        assert row[MAX] < 1e-3
        assert row["sampling/importance_sampling_ratio/min"] == pytest.approx(1, abs=1e-3)
    assert len({tuple(sample["completion_ids"]) for sample in found.samples}) > 50


def test_a_model_changed_in_memory_is_what_samples_and_the_process_is_left_as_it_was(run, model_dir, monkeypatch):
    model = AutoModelForCausalLM.from_pretrained(model_dir)
    model.lm_head.weight.data *= 2
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "7")
    before = random.Random(42).getstate(), torch.set_num_threads, "7"
    assert run(GRPO(), model=model, rollout="vllm").metrics[0][MAX] < 1e-3
    assert (random.getstate(), torch.set_num_threads, os.environ["LOCAL_WORLD_SIZE"]) == before


def test_an_engine_that_slept_gets_its_weights_again(run, model_dir, monkeypatch):
    """A CPU's engine goes through the states of sleep but keeps its weights, so they are wiped here."""
    start, naps = ColocatedVllmRollout.__init__, []

    def sleepy(self, setup):
        start(self, setup)
        sleep, self.sleeps = self.llm.sleep, True
        self.llm.sleep = lambda level: (naps.append(self.llm.collective_rpc("reset_weights")), sleep(level))

    class NanOnce(GRPO):  # so that it also wakes after a step that changed nothing
        def loss(self, batch):
            return {"loss": super().loss(batch)["loss"] * (torch.nan if len(naps) == 2 else 1)}

    monkeypatch.setattr(ColocatedVllmRollout, "__init__", sleepy)
    found = run(NanOnce(), model=model_dir, rollout="vllm", max_steps=3, learning_rate=0.05)
    assert [row["grad_norm"] is None for row in found.metrics] == [False, True, False]
    assert len(naps) == 3
    assert max(row[MAX] for row in found.metrics) < 1e-3


def test_a_sync_that_loses_weights_stops_the_run(run, model_dir, monkeypatch, tmp_path):
    stream, calls = Sharder.stream, []

    def lossy(self):
        calls.append(1)
        return (pair for pair in stream(self) if len(calls) == 1 or "layers" not in pair[0])

    monkeypatch.setattr(Sharder, "stream", lossy)
    with pytest.raises(RunError, match="stale weights"):
        run(GRPO(), model=model_dir, rollout="vllm", max_steps=2, output_dir=tmp_path)
    assert (tmp_path / "checkpoint-1").exists()


def test_a_signal_ends_sampling_at_the_engines_next_step(run, model_dir, monkeypatch, tmp_path):
    sync, steps = ColocatedVllmRollout.sync, []

    def sync_and_watch(self):
        sync(self)
        step = self.llm.llm_engine.step

        def signalled_step():
            steps.append(os.kill(os.getpid(), signal.SIGTERM))
            return step()

        if (tmp_path / "metrics.jsonl").exists():  # the first step is done
            self.llm.llm_engine.step = signalled_step

    monkeypatch.setattr(ColocatedVllmRollout, "sync", sync_and_watch)
    with pytest.raises(KeyboardInterrupt, match="SIGTERM"):
        run(GRPO(), model=model_dir, rollout="vllm", max_steps=2, learning_rate=0.05, output_dir=tmp_path)
    assert len(steps) == 1
    assert (tmp_path / "checkpoint-1").exists()


def test_a_hundred_lora_syncs_in_bf16_leave_the_base_bit_identical(run, model_dir, monkeypatch):
    sync = ColocatedVllmRollout.sync

    def engine_weights(rollout):
        return rollout.llm.apply_model(lambda model: {k: x.clone() for k, x in model.named_parameters()})[0]

    def a_hundred_times(self):
        sync(self)
        parts, engine = self.setup.sharder.policy.parts(), engine_weights(self)
        before = {name: part.clone() for name, part in parts.items()}
        for index in range(101):
            for name in (name for name in parts if "lora_B" in name):
                parts[name].normal_(std=0.1 * (index < 100))
            sync(self)
            changed = [name for name, x in engine_weights(self).items() if not torch.equal(x, engine[name])]
            assert bool(changed) == (index < 100)
        torch.testing.assert_close(parts, before, rtol=0, atol=0)
        assert {x.dtype for x in engine.values()} == {torch.bfloat16}

    monkeypatch.setattr(ColocatedVllmRollout, "sync", a_hundred_times)
    found = run(GRPO(), model=model_dir, rollout="vllm", use_peft=True, bf16=True)
    assert 1e-4 < found.metrics[0]["sampling/sampling_logp_difference/mean"] < 0.05


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"vllm_tensor_parallel_size": 2}, "does not divide the 1 rank"),
        ({"temperature": 0.001}, "below 0.01"),
        ({"vllm_engine_kwargs": {"max_num_seq": 4}}, "Did you mean max_num_seqs"),
        ({"vllm_engine_kwargs": {"tensor_parallel_size": 2}}, "Use --vllm_tensor_parallel_size"),
        ({"vllm_engine_kwargs": {"dtype": "float7"}}, "vLLM cannot start.*\n.*--vllm_engine_kwargs"),
        ({"vllm_max_model_length": 10}, "no room after the longest prompt"),
        (
            {"vllm_max_model_length": 80, "max_prompt_length": 70, "environment": Chatter, **EPISODE_SETTINGS},
            "cannot hold an episode",
        ),
        ({"model": tiny.make_model("codegen", rotary_dim=4)}, "vLLM cannot start.*\n.*--rollout torch"),
    ],
)
def test_what_vllm_cannot_do_is_refused(run, model_dir, settings, message):
    with pytest.raises(UserError, match=message):
        run(GRPO(), rollout="vllm", **{"model": model_dir} | settings)


@pytest.mark.gpu
def test_sleep_on_a_gpu(model_dir):
    assert passed(model_dir, RolloutOptions(vllm_enable_sleep_mode=True))() == 2


def test_more_prompt_tokens_than_the_engine_takes_at_once(run, model_dir):
    rows = [{"prompt": f"{n} " * 35} for n in range(10, 110)]
    found = run(GRPO(num_generations=2), model=model_dir, dataset=rows, prompts_per_step=100, rollout="vllm")
    assert len(found.samples) == 200


def test_the_engine_takes_any_argument_and_gets_weights_in_its_own_dtype(run, model_dir, monkeypatch):
    stream_as, sync, sent, engines = Sharder.stream_as, ColocatedVllmRollout.sync, set(), []

    def watched_stream(self, dtype):
        for name, value in stream_as(self, dtype):
            sent.add((value.ndim, value.dtype))
            yield name, value

    def watched_sync(self):
        engines.append(self.llm.llm_engine.vllm_config)
        sync(self)

    monkeypatch.setattr(Sharder, "stream_as", watched_stream)
    monkeypatch.setattr(ColocatedVllmRollout, "sync", watched_sync)
    arguments = '{"dtype": "bfloat16", "max_num_seqs": 5, "enable_prefix_caching": false}'
    for _ in range(2):
        run(GRPO(num_generations=2), model=model_dir, rollout="vllm", vllm_engine_kwargs=arguments, ddp_timeout=77)
    first, second = engines
    assert (first.scheduler_config.max_num_seqs, first.cache_config.enable_prefix_caching) == (5, False)
    assert first.parallel_config.distributed_timeout_seconds == 77
    assert sent == {(2, torch.bfloat16), (1, torch.float32)}
    assert first.model_config.compute_hash() == second.model_config.compute_hash()  # in the compile cache's key


def test_a_shorter_context_ends_samples_early_and_says_so(run, model_dir, caplog):
    rows = [{"prompt": "What is 1?"}]
    found = run(GRPO(), model=model_dir, dataset=rows, rollout="vllm", vllm_max_model_length=16)
    assert max(len(s["prompt_ids"]) + len(s["completion_ids"]) for s in found.samples) == 16
    assert "context of 16 tokens ends some samples" in caplog.text


def test_torch_keeps_its_threads_and_vllm_its_warnings(run, model_dir, monkeypatch):
    from vllm import LLM

    start, set_num_threads = LLM.__init__, torch.set_num_threads

    def as_a_gpus_worker(self, **arguments):
        set_num_threads(1)
        start(self, **arguments)

    monkeypatch.setattr(LLM, "__init__", as_a_gpus_worker)
    monkeypatch.delenv("VLLM_LOGGING_LEVEL", raising=False)
    torch.set_num_threads(3)
    try:
        run(GRPO(num_generations=2), model=model_dir, rollout="vllm")
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(1)
    assert os.environ["VLLM_LOGGING_LEVEL"] == "WARNING"


def test_a_critic_and_a_teacher_train_beside_the_engine(run, model_dir, make_model_dir):
    settings = {"model": model_dir, "rollout": "vllm", "max_steps": 2, "learning_rate": 0.05, "dataset": tiny.QUESTIONS}
    teacher = str(make_model_dir(intermediate_size=64))
    for algorithm in (PPO(), Distill(teacher_model_name_or_path=teacher, max_completion_length=8)):
        last = run(algorithm, **settings).metrics[-1]
        assert last["grad_norm"] > 0
        assert last[MAX] < 1e-3  # so the engine has the policy's new weights, and no other model's
