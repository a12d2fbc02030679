"""One GPU against the CPU. With --rehearse-gpu these run on a CPU, with the stand-ins of `tests/gpu_stand_ins.py`.

Each asserts which kernel was taken, as a fallback would give the same numbers.
"""

import math
import os
import subprocess
import sys
import warnings
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from algos import DPO, GRPO, ReMax
from algos.trainer.learner import Learner
from rollout import Request, Sampling, flash_attention
from rollout.engines.torch import decode_attention as decode_kernels
from rollout.engines.torch import extend_attention
from rollout.engines.torch.torch_rollout import TorchRollout
from rollout.logprobs import chunked_head, packed_attention
from rollout.logprobs.path_selection import choose_logprob_path
from rollout.scripted_turns import ScriptedTurns
from sharding.models.forward_patch import is_patched
from tests import plain, tiny
from tests.algos.test_models import assert_starts_at_its_reference
from tests.rollout.test_batching import with_large_biases
from tests.rollout.test_kernels import assert_same_samples, missing, sample, with_a_common_start
from tests.rollout.test_turn_sampling import REQUESTS, assert_plain_logps, started

pytestmark = pytest.mark.gpu
REAL = torch.cuda.is_available()
SHAPE = {"head_dim": 32, "hidden_size": 64, "initializer_range": 0.1}
DECODE_KERNEL = decode_kernels.split_keys if REAL else decode_kernels.varlen  # a trace cannot record Triton
GAP = "sampling/sampling_logp_difference/mean"


def make_model(kind="llama", **overrides):
    return tiny.make_model(kind, **SHAPE | overrides)


@pytest.fixture
def flash_calls(monkeypatch):
    calls, forward = [], flash_attention.forward
    monkeypatch.setattr(flash_attention, "forward", lambda *args, **kwargs: calls.append(1) or forward(*args, **kwargs))
    return calls


@pytest.mark.parametrize("kind", ["llama", "qwen3", "mistral"])
def test_flash_attention_gives_the_plain_log_probs_and_gradients_in_bf16(kind, flash_calls, monkeypatch):
    for name in ("CHUNK_LOGITS", "GPU_CHUNK_LOGITS"):
        monkeypatch.setattr(chunked_head, name, 100 * tiny.VOCABULARY)
    monkeypatch.setattr(packed_attention, "MAX_KEYS_PER_CALL", 700)
    groups = with_a_common_start(((3, (20,) * 9), (150, (70, 1, 30))))
    model, truth = make_model(kind), make_model(kind, attention="eager")
    expected = plain.group_logps(truth, groups)
    signs = torch.randn(len(expected), generator=torch.Generator().manual_seed(0))
    policy = tiny.prepared(model, use_cpu=False, bf16=True)
    with choose_logprob_path(policy, 256) as path:
        flash_calls.clear()
        found = path(policy, groups).logps.cpu()
        gradient = plain.gradient(model, found @ signs).cpu()
        assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert (path.kernel, len(flash_calls)) == (packed_attention.varlen, 4)  # two for each layer
    assert path.score_kernel.__name__ == ("fused_score_tokens" if REAL else "score_tokens")
    assert is_patched(model.model.layers[0].self_attn) == REAL
    torch.testing.assert_close(found, expected, rtol=0, atol=0.08)
    assert plain.relative_error(gradient, plain.gradient(truth, expected @ signs)) < 0.06


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_cuda_graphs_give_the_eager_samples_in_float32(kind):
    """With these seeds, each draw is over 1e-5 from the CDF's nearest step, so rounding cannot pick the next token."""
    rollout, found = sample(make_model(kind), use_cpu=False, first_seed=33, max_sequences_in_flight=11)
    assert rollout.decoding.use_graphs
    assert_same_samples(found, sample(make_model(kind), first_seed=33, fast_kernels=False)[1])


@pytest.mark.parametrize("kind", ["llama", "qwen3", "mistral"])
def test_flash_decoding_in_cuda_graphs_samples_the_models_policy(kind, flash_calls):
    rollout, samples = sample(make_model(kind), use_cpu=False, bf16=True, max_sequences_in_flight=11)
    assert (rollout.decoding.kernel, rollout.decoding.use_graphs) == (DECODE_KERNEL, True)
    assert flash_calls
    truth = make_model(kind)
    for prompt, completion in samples:
        assert completion.sampling_logps == pytest.approx(plain.logps(truth, prompt, completion.ids).tolist(), abs=0.08)


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_episodes_go_on_from_their_cache_between_cuda_graphs(kind, monkeypatch):
    monkeypatch.setattr(packed_attention, "MAX_KEYS_PER_CALL", 60)
    queue = ScriptedTurns(REQUESTS)
    with started(make_model(kind), use_cpu=False, bf16=True) as rollout:
        rollout.generate_turns(queue, Sampling())
    decoding = rollout.turn_decoding
    assert (decoding.extend_kernel, decoding.kernel) == (extend_attention.varlen, DECODE_KERNEL)
    assert decoding.use_graphs
    assert_plain_logps(make_model(kind), queue, within=0.08)


def test_if_tritons_kernel_fails_a_gpu_samples_with_flash_attention(monkeypatch):
    monkeypatch.setattr(decode_kernels, "split_keys", missing)
    rollout, samples = sample(make_model(), use_cpu=False, bf16=True)
    assert (rollout.decoding.kernel, rollout.decoding.use_graphs) == (decode_kernels.varlen, True)
    truth = make_model()
    for prompt, completion in samples:
        assert completion.sampling_logps == pytest.approx(plain.logps(truth, prompt, completion.ids).tolist(), abs=0.08)


def test_large_query_and_key_biases_leave_the_sampler_on_the_trainers_policy():
    policy = tiny.prepared(with_large_biases(), use_cpu=False, bf16=True)
    [group] = tiny.random_groups([(30, ())])
    with choose_logprob_path(policy, 64) as path, torch.no_grad():
        rollout = TorchRollout(tiny.setup_of(policy, ()))
        [group.completions] = rollout.generate([Request(group.prompt_ids, list(range(8)), 24)], Sampling())
        trainers = path(policy, [group]).logps.cpu()
    assert (path.kernel, rollout.decoding.kernel) == (packed_attention.varlen, DECODE_KERNEL)
    samplers = torch.tensor([logp for completion in group.completions for logp in completion.sampling_logps])
    assert (samplers - trainers).abs().max() < 0.02


@pytest.mark.parametrize("algorithm", [GRPO(beta=0.1), ReMax(beta=0.1), DPO()], ids=type)
def test_a_gpu_gives_the_cpus_result_in_float32(run, algorithm):
    settings = {"bf16": False, "learning_rate": 0.02, "max_steps": 2}
    cpu = run(algorithm, use_cpu=True, fast_kernels=False, **settings)
    gpu = run(algorithm, use_cpu=False, **settings)
    assert gpu.model.device.type == ("cuda" if REAL else "cpu")
    torch.testing.assert_close(gpu.weights.cpu(), cpu.weights, rtol=0, atol=1e-5)


@pytest.mark.parametrize("settings", [{}, {"use_peft": True}, {"offload_frozen_models": True}], ids=str)
def test_bf16_starts_at_the_reference(run, settings):
    assert_starts_at_its_reference(run, make_model, use_cpu=False, bf16=True, **settings)


def test_experts_train_and_sample_in_bf16(run):
    rows = run(GRPO(beta=0.1), model=make_model("qwen3_moe"), use_cpu=False, bf16=True, learning_rate=0.01).metrics
    assert rows[0]["kl"] < 1e-6
    assert rows[0][GAP] < 0.05


@pytest.mark.skipif(not find_spec("bitsandbytes"), reason="no bitsandbytes")
def test_qlora_trains_and_samples_in_bf16(run, saved_model):
    model = saved_model(intermediate_size=64, **SHAPE)
    [row] = run(GRPO(beta=0.1), model=model, use_cpu=False, bf16=True, load_in_4bit=True).metrics
    assert row["kl"] < 1e-6
    assert row[GAP] < 0.05


@pytest.mark.skipif(not REAL, reason="tests/algos/test_update.py counts these on a CPU")
def test_no_micro_batch_waits_for_the_device(run, monkeypatch):
    learn, counts = Learner.run, []

    def watched(self, groups):
        with warnings.catch_warnings(record=True) as waits:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                return learn(self, groups)
            finally:
                torch.cuda.set_sync_debug_mode("default")
                counts.append(sum("called a synchronizing" in str(wait.message) for wait in waits))

    monkeypatch.setattr(Learner, "run", watched)
    run(
        GRPO(beta=0.1), model=make_model(), use_cpu=False, max_steps=2, max_tokens_per_microbatch=30, learning_rate=0.01
    )
    assert counts[-1] <= 1


def test_each_sharder_over_one_rank(saved_model, tmp_path):
    """In a process of its own, as a process group lasts."""
    model = saved_model(num_hidden_layers=3, **SHAPE)  # offloading leaves two on the device
    command = [sys.executable, "-m", "tests.gpu.one_rank", str(model), str(tmp_path)]
    loopback = os.environ | {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=loopback, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    assert f"fsdp2 passed over {'nccl' if REAL else 'gloo'}" in done.stdout


@pytest.mark.skipif(not REAL, reason="tests/algos/test_update.py compiles on a CPU")
def test_compiled_layers_train_as_eager_ones(run):
    """It comes last, as it is the slowest."""
    eager, compiled = (run(DPO(), model=make_model(), use_cpu=False, torch_compile=on) for on in (False, True))
    start = plain.weights(make_model())
    assert compiled.metrics[0]["loss"] == pytest.approx(math.log(2), abs=5e-3)
    assert plain.relative_error(compiled.weights.cpu() - start, eager.weights.cpu() - start) < 0.1
