"""The fast paths give the plain forward pass's numbers."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from algos import GRPO
from rollout import Completion, Group
from rollout.engines.torch import cpu_decode_linear
from rollout.engines.torch import decode_attention as decode_kernels
from rollout.engines.torch.torch_rollout import TorchRollout
from rollout.interface import Request, Sampling
from rollout.logprobs import chunked_head, packed_attention
from rollout.logprobs.logprob_path import LogProbPath
from rollout.logprobs.packed import PackedBatch, by_segment
from rollout.logprobs.path_selection import PACKED_MODEL_TYPES, choose_logprob_path
from tests import plain, tiny

START = list(range(200, 220))


def with_a_common_start(shapes=((13, (9, 1, 4)), (2, (12, 7)), (0, (3,)), (0, (1,)))):
    """The last two prompts are nothing but that start."""
    return [Group(START + group.prompt_ids, group.completions) for group in tiny.random_groups(shapes)]


def assert_parity(kind, kernel=None, use_cpu=True, shapes=None, **options):
    groups = with_a_common_start(*[shapes] * bool(shapes))
    model, truth = tiny.make_model(kind, **options), tiny.make_model(kind, attention="eager", **options)
    expected = plain.group_logps(truth, groups)
    signs = torch.randn(len(expected), generator=torch.Generator().manual_seed(0))
    policy = tiny.prepared(model, use_cpu, bf16=False)
    with choose_logprob_path(policy, 64) as chosen:
        path = LogProbPath("packed", chosen.head, kernel or chosen.kernel)
        found = path(policy, groups).logps.cpu()
        gradient = plain.gradient(model, found @ signs).cpu()
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert plain.relative_error(gradient, plain.gradient(truth, expected @ signs)) < 1e-4
    return path.kernel


@pytest.mark.parametrize("kind", sorted(PACKED_MODEL_TYPES))
def test_a_start_that_prompts_share_changes_no_log_prob_and_no_gradient(kind):
    assert assert_parity(kind) is packed_attention.merged


def test_the_plain_kernel_gives_the_same():
    assert assert_parity("llama", by_segment) is by_segment


def test_that_start_is_computed_once():
    groups = with_a_common_start(((3, (4, 2)), (5, (6,))))
    assert len(PackedBatch(groups, "cpu").ids) == len(START) + 3 + 5 + 3 + 1 + 5
    assert PackedBatch.cost(groups) == len(START) + 3 + 5 + 4 + 2 + 6


@given(st.lists(st.tuples(st.integers(0, 4), st.lists(st.integers(1, 4), max_size=3)), min_size=1, max_size=4))
def test_the_merged_kernels_blocks_let_each_token_see_its_own_text_once(shapes):
    groups = with_a_common_start(shapes)
    row = PackedBatch(groups, "cpu")
    sees = torch.zeros(len(row.ids), len(row.ids), dtype=torch.long)
    for queries, keys, causal in packed_attention._attention_blocks(row):
        block = torch.ones_like(sees[queries, keys])
        sees[queries, keys] += block.tril() if causal else block
    texts = [g.prompt_ids + c.ids[:n] for g in groups for c in g.completions for n in range(len(c.ids))]
    assert [row.ids.repeat_interleave(sees[place]).tolist() for place in row.logit_indices] == texts


def wrong_gradient(row, query, *others):
    return by_segment(row, 2 * query - query.detach(), *others)


def missing(*_):
    raise NotImplementedError("no such operator")


@pytest.mark.parametrize(("kernel", "reason"), [(wrong_gradient, "gradient was off"), (missing, "no such operator")])
def test_a_kernel_that_fails_its_check_is_not_used_and_the_log_says_why(kernel, reason, monkeypatch, caplog):
    caplog.set_level("INFO")
    monkeypatch.setattr(packed_attention, "merged", kernel)
    assert assert_parity("llama") is by_segment
    assert reason in caplog.text


def test_fast_kernels_can_be_switched_off():
    policy = tiny.prepared(tiny.make_model())
    with choose_logprob_path(policy, 64, fast_kernels=False) as path:
        rollout = TorchRollout(tiny.setup_of(policy, fast_kernels=False))
    assert (path.kernel, rollout.decoding.kernel, rollout.decoding.swap_linear_layers) == (
        by_segment,
        decode_kernels.padded,
        False,
    )


@pytest.mark.parametrize("kind", ["llama", "qwen3"])
def test_a_layer_keeps_far_fewer_activations_on_a_cpu(kind):
    def kept(**options):
        policy = tiny.prepared(tiny.make_model(kind, intermediate_size=96, vocab_size=30), **options)
        with choose_logprob_path(policy, 64) as path, torch.profiler.profile(profile_memory=True) as profile:
            scores = path(policy, [Group([5] * 20, [Completion([6] * 40) for _ in range(4)])])
        assert scores.logps.requires_grad
        return sum(event.self_cpu_memory_usage for event in profile.events())

    assert 0 < kept() < 0.65 * kept(fast_kernels=False)


def test_the_padding_tokens_embedding_gets_no_gradient_from_being_read():
    model, truth = tiny.make_model(), tiny.make_model()
    groups = tiny.random_groups()
    groups[0].prompt_ids[:2] = [tiny.PAD] * 2
    policy = tiny.prepared(model)
    with choose_logprob_path(policy, 64) as path:
        found = plain.gradient(model, path(policy, groups).logps.sum())
    assert plain.relative_error(found, plain.gradient(truth, plain.group_logps(truth, groups).sum())) < 1e-4


def test_a_run_leaves_the_callers_model_as_it_was_built(run):
    assert not any("forward" in vars(module) for module in run(GRPO()).model.modules())


def sample(model, use_cpu=True, sampling=None, end_tokens=tiny.END_TOKENS[:9], bf16=False, first_seed=1, **options):
    policy = tiny.prepared(model, use_cpu, bf16=bf16)
    seeds = [first_seed, None, first_seed + 1, first_seed + 2]
    limits = (40, 3, 25, 33)  # the first prompt's samples can fill a context of 73 tokens
    requests = [Request(g.prompt_ids, seeds, n) for g, n in zip(with_a_common_start(), limits, strict=True)]
    requests.append(Request(START * 3 + START[:11], [first_seed + 3], 2))
    with choose_logprob_path(policy, 73):
        rollout = TorchRollout(tiny.setup_of(policy, end_tokens, **options))
        results = rollout.generate(requests, sampling or Sampling())
    return rollout, [(r.prompt_ids, c) for r, group in zip(requests, results, strict=True) for c in group]


def assert_same_samples(found, expected):
    assert [(c.ids, c.finished) for _, c in found] == [(c.ids, c.finished) for _, c in expected]
    for (_, ours), (_, theirs) in zip(found, expected, strict=True):
        assert ours.sampling_logps == pytest.approx(theirs.sampling_logps, abs=1e-4)


@pytest.mark.parametrize("kind", ["llama", "qwen2", "gpt_neox"])
def test_the_decoders_linear_layers_give_the_models_log_probs(kind, monkeypatch):
    monkeypatch.setattr(cpu_decode_linear, "MIN_ONEDNN_OUTPUTS", 40)  # so that both kinds of matmul are used
    monkeypatch.setattr(cpu_decode_linear, "onednn_is_faster", lambda: False)
    model = tiny.make_model(kind)
    rollout, samples = sample(model)
    assert rollout.decoding.swap_linear_layers
    assert not any("forward" in vars(module) for module in model.modules() if type(module) is torch.nn.Linear)
    for prompt, completion in samples:
        assert completion.sampling_logps == pytest.approx(plain.logps(model, prompt, completion.ids).tolist(), abs=1e-4)


def test_linear_layers_that_fail_their_check_are_not_used(monkeypatch):
    monkeypatch.setattr(
        cpu_decode_linear, "_swapped_linear", lambda layer, forward, onednn, x: 1.01 * x @ layer.weight.T
    )
    assert not sample(tiny.make_model())[0].decoding.swap_linear_layers


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.append((function.__name__, args))
        return function(*args, **kwargs or {})


def test_a_weight_is_cast_to_bf16_once_for_all_tokens():
    policy = tiny.prepared(tiny.make_model(), bf16=True)
    weight = policy.lm.model.layers[0].mlp.up_proj.weight
    with choose_logprob_path(policy, 64):
        rollout = TorchRollout(tiny.setup_of(policy, ()))
        with Calls() as calls:
            rollout.generate([Request(START, [1, 2], 10)], Sampling())
    assert sum(name.startswith("_to_copy") and args[0] is weight for name, args in calls.seen) == 1


def test_a_decode_kernel_that_fails_its_check_is_not_used(monkeypatch, caplog):
    caplog.set_level("INFO")
    monkeypatch.setattr(decode_kernels, "_merge", lambda own, *_: own)
    assert sample(tiny.make_model())[0].decoding.kernel is decode_kernels.padded
    assert "output was off" in caplog.text


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("tied", [False, True])
def test_the_heads_chunks_add_into_one_gradient(monkeypatch, bf16, tied):
    def gradient_and_head_sized_results(chunk_tokens):
        monkeypatch.setattr(chunked_head, "CHUNK_LOGITS", chunk_tokens * tiny.VOCABULARY)
        model = tiny.make_model(tie_word_embeddings=tied)
        policy, shape = tiny.prepared(model, bf16=bf16), model.lm_head.weight.shape
        made = []

        class NewMatrices(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                result = function(*args, **kwargs or {})
                is_new = not function.is_view and not function._schema.is_mutable
                if is_new and isinstance(result, torch.Tensor) and result.shape in (shape, shape[::-1]):
                    made.append(function)
                return result

        with choose_logprob_path(policy, 64) as path, NewMatrices():
            gradient = plain.gradient(model, path(policy, tiny.random_groups()).logps.sum())
        return gradient, len(made)

    whole, made_for_one = gradient_and_head_sized_results(100)
    chunked, made_for_twelve = gradient_and_head_sized_results(3)
    assert plain.relative_error(chunked, whole) < (0.02 if bf16 else 1e-5)
    assert made_for_twelve <= made_for_one
