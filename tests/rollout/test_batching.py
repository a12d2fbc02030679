"""Continuous batching, counted in steps and in keys read. The GPU's kernel and graphs run on their stand-ins."""

import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rollout.engines.torch import cuda_graphs, decode_attention, sequence_sampler, token_sampling
from rollout.engines.torch.kv_cache import CacheCapacity
from rollout.engines.torch.torch_rollout import TorchRollout
from rollout.interface import Request, Sampling
from rollout.logprobs.path_selection import choose_logprob_path
from tests import gpu_stand_ins, plain, tiny
from tests.rollout.test_kernels import assert_same_samples, sample
from tests.waits import HostWaits

PROMPT = list(range(200, 240))


def generate(requests, end_tokens=(), model=None, bf16=False, sampling=None, before=lambda: None, **options):
    policy = tiny.prepared(model or tiny.make_model(), bf16=bf16)
    with choose_logprob_path(policy, 256):
        rollout = TorchRollout(tiny.setup_of(policy, end_tokens, **options))
        before()
        return rollout, rollout.generate(requests, sampling or Sampling())


@pytest.mark.parametrize("group_size", [1, 8])
@pytest.mark.parametrize("with_graphs", [False, True])
def test_long_tails_leave_no_row_idle(request, monkeypatch, group_size, with_graphs):
    if with_graphs:  # for their stride. Each step is run as it is, which is quicker than tracing it
        request.getfixturevalue("as_on_a_gpu")
        monkeypatch.setattr(cuda_graphs.CudaGraphRecorder, "record", lambda _, step: step)
    seeds = iter(range(96))
    requests = [Request([5 + n, 6, 7], [next(seeds) for _ in range(group_size)], 200) for n in range(96 // group_size)]
    rollout, results = generate(requests, range(100, 112), max_sequences_in_flight=8)
    lengths = [len(completion.ids) for group in results for completion in group]
    assert rollout.decoding.use_graphs == with_graphs
    assert max(lengths) > 3 * sum(lengths) / len(lengths)
    assert (sum(lengths) - len(lengths)) / 8 <= rollout.decode_steps <= 1.25 * sum(lengths) / 8 + max(lengths)


@pytest.mark.parametrize("limit", [4, 200])
def test_a_step_reads_the_live_tokens_and_each_prompt_once(as_on_a_gpu, limit):
    """The first request's one sample is over after two tokens. The other's eight share their prompt."""
    requests = [Request(PROMPT[:7], [0], 2), Request(PROMPT, [None] * 8, limit)]
    [[greedy]] = generate([Request(PROMPT, [None], 4)], bf16=True)[1]
    rollout, results = generate(requests, greedy.ids[-1:], bf16=True, before=gpu_stand_ins.keys_read.clear)
    assert rollout.decoding.kernel is decode_attention.varlen
    assert [[len(c.ids) for c in group] for group in results] == [[2], [4] * 8]
    last_layer_by_step = gpu_stand_ins.keys_read[1::2]
    assert last_layer_by_step[-2:] == [len(PROMPT) + 8 * 2, len(PROMPT) + 8 * 3]


def test_a_prompt_is_held_once():
    capacity = CacheCapacity.for_requests([Request(PROMPT, list(range(8)), 5)] * 2, rows=128)
    assert capacity.tokens == 2 * len(PROMPT) + (16 + 1) * 5


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2"])
@pytest.mark.parametrize("sampling", [Sampling(), Sampling(repetition_penalty=2.0, top_p=0.9)])
def test_recorded_steps_give_the_same_samples(request, kind, sampling):
    _, expected = sample(tiny.make_model(kind, max_position_embeddings=73), sampling=sampling)
    request.getfixturevalue("as_on_a_gpu")
    rollout, found = sample(
        tiny.make_model(kind, max_position_embeddings=73), sampling=sampling, max_sequences_in_flight=11
    )
    assert rollout.decoding.use_graphs
    assert len({len(completion.ids) for _, completion in expected}) > 4
    assert_same_samples(found, expected)


def test_a_step_that_cannot_be_recorded_runs_without_graphs(as_on_a_gpu, caplog):
    caplog.set_level("INFO")
    model = tiny.make_model()
    model.model.norm.register_forward_hook(lambda _, __, x: x if float(x.sum()) else None)
    rollout, _ = sample(model)
    assert not rollout.decoding.use_graphs
    assert "without CUDA graphs" in caplog.text


def test_the_host_waits_once_in_a_stride(as_on_a_gpu, monkeypatch):
    downloads, download = [], sequence_sampler.download
    waits = HostWaits()

    def counted(tensors):
        downloads.append(waits.count)
        return download(tensors)

    def watched(decoder_call):
        def call(*arguments):
            with waits:
                return decoder_call(*arguments)

        return call

    def watch():
        monkeypatch.setattr(sequence_sampler, "download", counted)
        monkeypatch.setattr(sequence_sampler, "next_tokens", watched(token_sampling.next_tokens))

    sampling = Sampling(top_k=50, top_p=0.9, min_p=0.01, repetition_penalty=1.2)
    rollout, _ = generate([Request(PROMPT, [1, None], 200)], sampling=sampling, before=watch)
    assert rollout.decode_steps == 199
    assert len(downloads) < 30
    assert waits.count == 0


def test_a_sample_that_went_nan_spoils_no_later_one_in_its_slot():
    def make(spoiled):
        model = tiny.make_model("mistral")
        model.get_input_embeddings().weight.data[3] = torch.nan if spoiled else 0
        return model

    requests = [Request([4, 5, 6, 7, 3], [1, 2], 6), Request([8], [3, 4], 2), Request([4, 9], [5, 6], 6)]
    found, expected = (generate(requests, model=make(x), max_sequences_in_flight=1)[1] for x in (True, False))
    assert all(len(c.ids) == 1 and c.sampling_logps[0] != c.sampling_logps[0] for c in found[0])
    assert [[c.ids for c in group] for group in found[1:]] == [[c.ids for c in group] for group in expected[1:]]


def with_large_biases(**overrides):
    """As Qwen2's first layers have. They sit in the slowest rotary dimensions, and shift all of a query's scores."""
    model = tiny.make_model("qwen2", initializer_range=0.1, head_dim=32, **overrides)
    for layer in model.model.layers:
        for projection in (layer.self_attn.q_proj, layer.self_attn.k_proj):
            projection.bias.data.view(-1, 32)[:, 15] = 40.0
    return model


@pytest.mark.parametrize("kernel", ["sliced", "padded", "varlen"])
@pytest.mark.parametrize("window", [5, 500])
def test_large_query_and_key_biases_leave_the_sampler_on_the_trainers_policy(request, kernel, window):
    if kernel == "varlen":
        request.getfixturevalue("as_on_a_gpu")
    policy = tiny.prepared(with_large_biases(sliding_window=window), bf16=True)
    [group] = tiny.random_groups([(30, ())])
    with choose_logprob_path(policy, 64) as path, torch.no_grad():
        rollout = TorchRollout(tiny.setup_of(policy, (), fast_kernels=kernel != "padded"))
        [group.completions] = rollout.generate([Request(group.prompt_ids, list(range(8)), 24)], Sampling())
        trainers = path(policy, [group]).logps
    assert rollout.decoding.kernel.__name__ == kernel
    samplers = torch.tensor([logp for completion in group.completions for logp in completion.sampling_logps])
    assert (samplers - trainers).abs().max() < 0.02


@given(st.integers(1, 400), st.integers(0, 1000))
def test_the_draw_finds_the_token_that_a_whole_running_sum_would(vocabulary, seed):
    generator = torch.Generator().manual_seed(seed)
    probs = torch.rand(6, vocabulary, generator=generator) ** 8
    probs[:, 1:] *= torch.rand(6, vocabulary - 1, generator=generator) < 0.3
    stream = random.Random(seed)
    draws = torch.tensor([0.0, *(stream.random() for _ in range(5))], dtype=torch.float64)
    running = probs.double().cumsum(-1)
    expected = (running <= draws[:, None] * running[:, -1:]).sum(-1)
    assert token_sampling._inverse_cdf(probs, draws).tolist() == expected.tolist()
    last = token_sampling._inverse_cdf(probs, torch.full((6,), 1 - 2**-53, dtype=torch.float64))
    assert (probs.gather(-1, last[:, None]) > 0).all()


def test_a_request_without_seeds_gets_no_samples():
    _, results = generate([Request([5], [], 3), Request([6], [1], 3)])
    assert [len(group) for group in results] == [0, 1]
    assert results[1][0].sampling_logps == pytest.approx(
        plain.logps(tiny.make_model(), [6], results[1][0].ids).tolist(), abs=1e-4
    )
