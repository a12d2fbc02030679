"""The Triton kernels against plain torch. Without a GPU, --rehearse-gpu runs them in Triton's interpreter."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.nn import functional
from transformers.masking_utils import causal_mask_function
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from rollout.attention_hook import AttentionMaskSpec, AttentionScaling
from rollout.engines.torch import decode_attention
from rollout.engines.torch.kv_cache import CacheCapacity, CacheSlot, DecodeBatch
from sharding.models import fused_layers
from sharding.models.forward_patch import is_patched
from sharding.models.fused_lora import fuse_lora
from tests import plain, tiny

pytestmark = pytest.mark.gpu
REAL = torch.cuda.is_available()
DEVICE = torch.device("cuda" if REAL else "cpu")
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 1e-2}
in_each_dtype = pytest.mark.parametrize("dtype", list(TOLERANCES) if REAL else [torch.float32], ids=str)


def random(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE, dtype)


def assert_like_torch(kernel, plain_function, *inputs):
    """The output and every input's gradient, against float64."""

    def results(function, dtype):
        leaves = [x.to(dtype, copy=True).requires_grad_() for x in inputs]
        output = function(*leaves)
        grad_output = random(*output.shape, dtype=inputs[0].dtype).to(output.dtype).flip(-1)
        return output.detach(), *torch.autograd.grad(output, leaves, grad_output)

    for found, expected in zip(results(kernel, inputs[0].dtype), results(plain_function, torch.float64), strict=True):
        assert plain.relative_error(found.double(), expected) < TOLERANCES[inputs[0].dtype]


@in_each_dtype
@pytest.mark.parametrize("shape", [(1, 1, 48), (2, 3, 2500)], ids=str)
def test_swiglu(shape, dtype):
    from sharding.kernels.swiglu import swiglu

    gate = 4 * random(*shape, dtype=dtype)
    assert_like_torch(swiglu, lambda gate, up: functional.silu(gate) * up, gate, gate.flip(-1))


@in_each_dtype
@pytest.mark.parametrize("shape", [(1, 1, 24), (1, 37, 3, 128), (7, 3584)], ids=str)
def test_rms_norm(shape, dtype, monkeypatch):
    from sharding.kernels import rms_norm

    monkeypatch.setattr(rms_norm, "BACKWARD_PROGRAMS", 3)  # so that a program takes several tiles
    assert_like_torch(
        lambda x, weight: rms_norm.rms_norm(x, weight, 0.01),
        lambda x, weight: weight * x / (x.square().mean(-1, keepdim=True) + 0.01).sqrt(),
        random(*shape, dtype=dtype),
        random(shape[-1], dtype=dtype),
    )


@in_each_dtype
@pytest.mark.parametrize(("heads", "key_heads", "dim", "angle_rows"), [(4, 2, 8, 2), (18, 9, 80, 1)])
def test_rotary_embeddings(heads, key_heads, dim, angle_rows, dtype):
    from sharding.kernels.rotary import rotate

    cos, sin = random(2, angle_rows, 3, dim, dtype=dtype)
    assert_like_torch(
        lambda query, key: torch.cat(rotate(query, key, cos, sin), dim=1),
        lambda query, key: torch.cat(apply_rotary_pos_emb(query, key, cos, sin), dim=1),
        random(2, 3, heads, dim, dtype=dtype).transpose(1, 2),
        random(2, key_heads, 3, dim, dtype=dtype),
    )


@in_each_dtype
@pytest.mark.parametrize(("vocabulary", "temperature"), [(50, 1), (9001, 0.7), (151_936, 1.5)])
def test_scores_of_logits(vocabulary, temperature, dtype):
    from rollout.logprobs.fused_scores import fused_score_tokens

    logits = 4 * random(3, vocabulary, dtype=dtype)
    logits[1, : vocabulary // 2] = -torch.inf
    logits[2] += torch.linspace(100, 150, vocabulary).to(logits)  # each block raises the largest logit
    targets = torch.tensor([0, vocabulary - 1, 7], device=DEVICE)

    def logps(logits, temperature=temperature):
        return -functional.cross_entropy(logits / temperature, targets, reduction="none")

    exact = logits.double()
    entropy = torch.special.entr((exact / temperature).softmax(-1)).sum(-1)
    expected = torch.stack([logps(exact), entropy, logps(exact, 1)], dim=1)
    found = fused_score_tokens(logits, targets, temperature, True)
    torch.testing.assert_close(found.double(), expected, rtol=1e-5, atol=1e-5)
    assert_like_torch(
        lambda logits: fused_score_tokens(logits.clone(), targets, temperature, True)[:, 0], logps, logits
    )


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_logit_that_is_not_finite_shows_in_its_tokens_log_prob(bad):
    from rollout.logprobs.fused_scores import fused_score_tokens

    logits = random(2, 50)
    logits[0, 9] = bad
    scores = fused_score_tokens(logits, torch.tensor([3, 3], device=DEVICE), 1, True)
    assert scores[:, 0].isfinite().tolist() == [False, True]


@in_each_dtype
@pytest.mark.parametrize(("queries_per_row", "dim", "softcap", "programs"), [(2, 128, None, 1024), (7, 24, 1.5, 20)])
def test_decode_attention(queries_per_row, dim, softcap, programs, dtype, monkeypatch):
    """With padding rows, an empty group, several tiles of queries, and NaN wherever the cache is unwritten."""
    monkeypatch.setattr("rollout.engines.torch.flash_decoding.WANTED_PROGRAMS", programs)
    capacity = CacheCapacity(rows=7, prompts=3, group_size=3, prompt_tokens=200, completion_tokens=140)
    slots = [CacheSlot(2, 200, 4, 0), CacheSlot(2, 200, 0, 139), CacheSlot(2, 200, 6, 64), CacheSlot(0, 1, 2, 63)]
    batch = DecodeBatch(capacity, 6, DEVICE)
    batch.set_slots(slots)
    query = random(6, 2, queries_per_row, dim, dtype=dtype)
    keys, values = random(2, capacity.tokens, 2, dim, dtype=dtype)
    contexts = []
    for slot in slots:
        prompt = capacity.prompt_start(slot.prompt_slot) + torch.arange(slot.prompt_length)
        contexts.append(torch.cat([prompt, capacity.row_start(slot.index) + torch.arange(slot.length + 1)]))
    is_unwritten = torch.ones(capacity.tokens, dtype=torch.bool)
    is_unwritten[torch.cat(contexts)] = False
    is_unwritten[capacity.row_start(capacity.rows)] = False  # the padding rows' token
    keys[is_unwritten] = values[is_unwritten] = torch.nan

    scaling = AttentionScaling(2 * dim**-0.5, softcap)
    found = decode_attention.split_keys(
        batch, query, keys, values, AttentionMaskSpec(None, causal_mask_function), scaling
    )
    assert found.isfinite().all()
    for row, context in enumerate(contexts):
        scores = scaling(torch.einsum("hrd,thd->hrt", query[row].double(), keys[context].double()))
        expected = torch.einsum("hrt,thd->hrd", scores.softmax(-1), values[context].double())
        assert plain.relative_error(found[row].double(), expected) < TOLERANCES[dtype]


def assert_same_logits_and_gradient(patched, untouched):
    ids = torch.arange(5, 11, device=DEVICE).view(2, 3)
    found, expected = (model(input_ids=ids).logits for model in (patched, untouched))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    gradients = plain.gradient(patched, found.sin().sum()), plain.gradient(untouched, expected.sin().sum())
    assert plain.relative_error(*gradients) < 1e-4


@pytest.mark.parametrize(
    ("kind", "fused"),
    [
        ("llama", {"RMSNorm", "MLP", "Attention"}),
        ("qwen3", {"RMSNorm", "MLP", "Attention"}),
        ("gemma2", {"Attention"}),  # its norm adds 1 to the weight, and its MLP has GELU
        ("cohere", {"MLP"}),  # its rotary pairs are interleaved
        ("glm4", {"RMSNorm"}),
        ("gpt2", set()),
    ],
)
def test_only_modules_with_llamas_code_are_fused(kind, fused):
    model = tiny.make_model(kind).to(DEVICE)
    untouched = copy.deepcopy(model)
    patches = fused_layers.fuse_layers(model, DEVICE, bf16=False)
    assert {type(patch.module).__name__.lower().removeprefix(kind) for patch in patches} == set(map(str.lower, fused))
    assert_same_logits_and_gradient(model, untouched)


@pytest.mark.parametrize("bf16", [False, True])
def test_layers_are_not_fused_if_a_kernel_is_wrong_and_the_log_says_so(bf16, monkeypatch, caplog):
    caplog.set_level("INFO")
    assert fused_layers.fuse_layers(tiny.make_model(), DEVICE, bf16)
    monkeypatch.setattr("sharding.kernels.swiglu.swiglu", torch.mul)
    monkeypatch.setattr(fused_layers, "_kernels_match_torch", fused_layers._kernels_match_torch.__wrapped__)
    assert fused_layers.fuse_layers(tiny.make_model(), DEVICE, bf16) == []
    assert "failed their check" in caplog.text


@pytest.mark.parametrize(
    ("options", "is_fused"), [({}, True), ({"use_rslora": True}, True), ({"use_dora": True}, False)]
)
def test_fused_lora_layers_compute_what_pefts_do(options, is_fused):
    config = LoraConfig(r=4, lora_alpha=6, target_modules="all-linear", init_lora_weights=False, **options)
    model = get_peft_model(tiny.make_model("qwen2"), config).to(DEVICE)
    untouched = copy.deepcopy(model)
    fuse_lora(model.get_base_model())
    assert is_patched(model.get_base_model().model.layers[0].self_attn.q_proj) == is_fused
    assert_same_logits_and_gradient(model, untouched)
    ids = torch.tensor([[5, 6]], device=DEVICE)
    with model.disable_adapter():
        torch.testing.assert_close(model(ids).logits, tiny.make_model("qwen2").to(DEVICE)(ids).logits)


@pytest.mark.skipif(REAL, reason="the other tests have compiled them")
def test_every_kernel_compiles_for_a_gpu():
    command = [sys.executable, "-m", "tests.gpu.compile_kernels"]
    compiling = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=compiling, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    shared_bytes = dict(line.split() for line in done.stdout.splitlines())
    assert len(shared_bytes) == 9
    assert max(map(int, shared_bytes.values())) <= 99 * 1024  # what the smallest GPU with bf16 has
