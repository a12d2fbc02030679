"""Compile each Triton kernel for an H100, on a machine without one: python -m tests.gpu.compile_kernels

The interpreter accepts code that the compiler refuses. This prints each kernel's name and its bytes of shared memory.
"""

from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from rollout.attention_hook import AttentionScaling
from rollout.engines.torch import flash_decoding
from rollout.engines.torch.kv_cache import CacheCapacity, DecodeBatch
from rollout.logprobs.fused_scores import fused_score_tokens
from sharding.kernels.rms_norm import rms_norm
from sharding.kernels.rotary import rotate
from sharding.kernels.swiglu import swiglu

H100 = SimpleNamespace(
    get_current_device=lambda: 0,
    get_current_stream=lambda device: 0,
    get_current_target=lambda: GPUTarget("cuda", arch=90, warp_size=32),
)
launch = JITFunction.run


def compile_only(kernel, *args, warmup, **options):
    compiled = launch(kernel, *args, warmup=True, **options)
    print(f"{kernel.fn.__module__}.{kernel.fn.__name__}", compiled.metadata.shared)


def leaf(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16, requires_grad=True)


def main():
    driver.set_active(H100)
    JITFunction.run = compile_only
    angles = leaf(1, 3, 128).detach()
    outputs = [
        swiglu(leaf(3, 6144), leaf(3, 6144)),
        rms_norm(leaf(3, 2048), leaf(2048), 1e-6),
        *rotate(leaf(1, 16, 3, 128), leaf(1, 8, 3, 128), angles, angles),
        fused_score_tokens(leaf(2, 151_936).clone(), torch.tensor([1, 2]), 1, True),
    ]
    sum(output.sum() for output in outputs).backward()
    batch = DecodeBatch(CacheCapacity(6, 3, 3, 200, 140), 6, "cpu")
    for softcap in (None, 50.0):
        cache = leaf(9, 8, 128)
        flash_decoding.attend(batch, leaf(6, 8, 2, 128), cache, cache, AttentionScaling(0.1, softcap))


if __name__ == "__main__":
    main()
