"""QLoRA's packed base against bitsandbytes' own layers, over one rank: python -m tests.gpu.sharded_qlora MODEL"""

import sys
from importlib.util import find_spec

import pytest
import torch

from sharding import Lora, Ranks, SharderOptions, make_sharder


def gradient_norms(model, ranks, **settings):
    options = SharderOptions(load_in_4bit=True, lora=Lora(), use_bnb_nested_quant=True, bf16=True, **settings)
    ids = torch.arange(3, 67, device=ranks.device).view(2, 32)
    with make_sharder(options, ranks) as sharder:
        sharder.load_policy(model)
        norms = []
        for _ in range(2):
            sharder.backward(sharder.policy.run(lambda lm: lm(ids, labels=ids, use_cache=False).loss))
            norms.append(sharder.step(1e-3))
        return norms


def main(model):
    able = {"fsdp2": torch.__version__ >= "2.12", "zero3": find_spec("deepspeed")}
    with Ranks() as ranks:
        expected = gradient_norms(model, ranks, sharding="none")
        for sharding in filter(able.get, able):
            for cpu_offload in (False, True):
                found = gradient_norms(model, ranks, sharding=sharding, cpu_offload=cpu_offload)
                assert found == pytest.approx(expected, rel=0.02)
            print(f"{sharding} passed")


if __name__ == "__main__":
    main(*sys.argv[1:])
