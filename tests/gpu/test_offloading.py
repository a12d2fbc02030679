"""Offloading and MLP tiling on one GPU. With --rehearse-gpu, the side stream is that of `tests/gpu_stand_ins.py`."""

import gc
from functools import partial

import pytest
import torch
from torch.profiler import profile

from sharding.activations import activation_limits, copy_stream
from sharding.models import fused_layers, model_patches
from sharding.options import Lora
from tests import plain, tiny

pytestmark = pytest.mark.gpu
REAL = torch.cuda.is_available()
TOKENS = 2048 if REAL else 96
SHAPE = {"head_dim": 32, "hidden_size": 128, "num_hidden_layers": 6, "initializer_range": 0.05}
checkpointing_or_not = pytest.mark.parametrize("checkpointing", [False, True], ids=["saved", "recomputed"])


def prepared(model=None, **options):
    return tiny.prepared(model or tiny.make_model(**SHAPE), use_cpu=False, **{"bf16": False} | options)


def loss_of(policy, seed=0):
    ids = torch.randint(3, tiny.VOCABULARY, (1, TOKENS - seed), generator=torch.Generator().manual_seed(seed))
    ids = ids.to(policy.device)
    return policy.run(lambda lm: lm.model(ids, use_cache=False).last_hidden_state.float().sin().mean())


def gradient_with_a_dormant_graph(policy):
    dormant = loss_of(policy)
    for seed in (1, 2):
        loss_of(policy, seed).backward()
    dormant.backward()
    return torch.cat([weight.grad.flatten() for weight in policy.module.parameters() if weight.grad is not None])


def peak_of(work):
    work()  # so that the gradients exist
    gc.collect()
    if not REAL:
        with profile(profile_memory=True) as profiler:
            work()
        return plain.peak_bytes(profiler)
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]  # allocated bytes depend on the cache's blocks
    torch.cuda.reset_peak_memory_stats()
    work()
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


def delay(monkeypatch, stream):
    """Keep the side or the compute stream busy before each transfer, so that a missing wait gives wrong numbers."""
    start = copy_stream.CopyStream.start

    def late_start(self, copies):
        with torch.cuda.stream(self._stream if stream == "side" else torch.cuda.current_stream()):
            torch.cuda._sleep(20_000_000)  # cycles
        return start(self, copies)

    monkeypatch.setattr(copy_stream.CopyStream, "start", late_start)


@checkpointing_or_not
@pytest.mark.parametrize("slow_stream", ["side", "compute"] if REAL else [None])
def test_offloading_changes_no_gradient(monkeypatch, checkpointing, slow_stream):
    expected = gradient_with_a_dormant_graph(prepared())
    host_page, pages = copy_stream.host_page, []

    def noted_page(like):
        page = host_page(like)
        pages.append(page.is_pinned() if REAL else True)
        return page

    monkeypatch.setattr(copy_stream, "host_page", noted_page)
    monkeypatch.setattr(copy_stream, "PAGE_BYTES", 64 * TOKENS)
    if slow_stream:
        delay(monkeypatch, slow_stream)
    found = gradient_with_a_dormant_graph(prepared(activation_offloading=True, gradient_checkpointing=checkpointing))
    assert set(pages) == {True}
    assert plain.relative_error(found, expected) < 1e-4


@checkpointing_or_not
def test_offloading_lowers_the_peak_by_all_but_two_layers(checkpointing):
    def peak(offloading, layers):
        model = tiny.make_model(**SHAPE | {"num_hidden_layers": layers})
        policy = prepared(model, activation_offloading=offloading, gradient_checkpointing=checkpointing)
        return peak_of(lambda: loss_of(policy).backward())

    shallow = peak(False, 2)
    further_layers = peak(False, 8) - shallow
    assert further_layers > 0.9 * 6 * TOKENS * SHAPE["hidden_size"] * 4  # their inputs, at the least
    assert peak(True, 8) - shallow < 0.25 * further_layers


@pytest.mark.parametrize("lora", [None, Lora(r=4, settings={"init_lora_weights": False})], ids=["full", "lora"])
def test_tiles_go_through_tritons_swiglu(monkeypatch, lora):
    from sharding.kernels import swiglu

    if not REAL:  # the GPU's fast path in the place of a CPU's
        fuse_layers = partial(fused_layers.fuse_layers, device=torch.device("cpu"), bf16=False)
        monkeypatch.setattr(model_patches, "patch_onednn_linear", fuse_layers)

    def gradient(**options):
        model = tiny.make_model(**SHAPE | {"num_hidden_layers": 1})
        policy = prepared(model, lora=lora, **options)
        return plain.gradient(policy.module, loss_of(policy))

    expected = gradient(fast_kernels=False)
    for name in ("MLP_TILE_VALUES", "GPU_MLP_TILE_VALUES"):
        monkeypatch.setattr(activation_limits, name, 0)
    monkeypatch.setattr(activation_limits, "MIN_MLP_TILE_TOKENS", TOKENS // 4)
    kernel, rows = swiglu.swiglu, []
    monkeypatch.setattr(swiglu, "swiglu", lambda gate, up: rows.append(gate.shape[-2]) or kernel(gate, up))
    found = gradient(gradient_checkpointing=True, activation_offloading=True)
    assert rows[-8:] == [TOKENS // 4] * 8  # each tile, and its one recomputation
    assert TOKENS not in rows
    assert plain.relative_error(found, expected) < 1e-4
