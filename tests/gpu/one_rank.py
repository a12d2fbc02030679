"""FSDP2, and ZeRO-3 if it is installed, over one rank: python -m tests.gpu.one_rank MODEL FOLDER"""

import logging
import sys
from importlib.util import find_spec
from logging.handlers import BufferingHandler

import pytest
import torch

from algos import GRPO, train
from sharding.conformance import check
from tests import gpu_stand_ins, tiny

CASES = [
    {},
    {"use_peft": True, "gradient_checkpointing": True, "activation_offloading": True},
    {"offload_frozen_models": True, "cpu_offload": True, "activation_offloading": True},
]


def main(model, folder):
    if not torch.cuda.is_available():
        gpu_stand_ins.install(pytest.MonkeyPatch())
    log = BufferingHandler(10_000)
    logging.getLogger("policy_zoo").addHandler(log)
    for sharding in ["fsdp2", "zero3"] if find_spec("deepspeed") else ["fsdp2"]:
        assert len(list(check(sharding))) == 3
        for index, case in enumerate(CASES):
            log.flush()
            rows = train(
                GRPO(beta=0.1, num_generations=4, max_completion_length=8),
                model=model,
                dataset=tiny.QUESTIONS,
                reward_funcs=[tiny.spread_reward],
                output_dir=f"{folder}/{sharding}{index}",
                sharding=sharding,
                rollout="torch",
                bf16=True,
                prompts_per_step=2,
                max_steps=2,
                learning_rate=0.01,
                write_report=False,
                disable_tqdm=True,
                **case,
            ).metrics
            messages = "\n".join(record.getMessage() for record in log.buffer)
            assert "in CUDA graphs" in messages, messages
            assert "the varlen kernel" in messages, messages
            assert rows[0]["kl"] < 1e-9 < rows[1]["kl"]
            assert rows[1]["sampling/sampling_logp_difference/mean"] < 0.05
        print(f"{sharding} passed over {torch.distributed.get_backend()}")


if __name__ == "__main__":
    main(*sys.argv[1:])
