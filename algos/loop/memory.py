"""What to do when memory runs out."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from sharding import RunError
from sharding.errors import first_line


@contextmanager
def memory_advice() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "DefaultCPUAllocator" not in str(error):
            raise
        advice = RunError(
            f"Out of memory: {first_line(error)[:200]}\n"
            "These leave the result as it is: a lower --max_tokens_per_microbatch or --max_sequences_in_flight, "
            "--gradient_checkpointing, --cpu_offload, more ranks with --sharding fsdp2, --gather_for_generation false, "
            "and --vllm_enable_sleep_mode. These change it: --use_peft, --load_in_4bit and shorter texts."
        )
        vars(advice).update(vars(error))  # where to resume from
        raise advice from error
