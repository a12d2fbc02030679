"""What has gone wrong with a run, in plain words and with the setting to change."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from rollout import Group
from sharding import RunError
from sharding.errors import first_line

log = logging.getLogger("policy_zoo")

PATIENCE = 10  # batches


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


def count_flat_batches(before: int, batches: int, groups: Sequence[Group], metrics: dict[str, float]) -> int:
    """The batches in a row, up to this one, in which every group's rewards were equal. The run has `batches`."""
    flat = metrics.get("frac_reward_zero_std") == 1 and not any(c.advantage for g in groups for c in g.completions)
    count = before + 1 if flat else 0
    if count == max(2, min(PATIENCE, batches)) or (count and count % (10 * PATIENCE) == 0):
        cause = _cause(groups, metrics)
        log.warning("Nothing is being learned: for %d batches, every group's rewards were equal. %s", count, cause)
    return count


def _cause(groups: Sequence[Group], metrics: dict[str, float]) -> str:
    if "reward" not in metrics:
        return "No reward function gave a score. Try them with --check."
    if all(len({tuple(c.ids) for c in (*g.completions, g.greedy) if c}) == 1 for g in groups):
        return "A prompt's samples are all the same. Raise --temperature, or loosen --top_k and --top_p."
    if (cut := metrics["completions/clipped_ratio"]) > 0.5:
        return f"{cut:.0%} of the samples were cut off, perhaps before their answer. Raise --max_completion_length."
    return (
        f"The mean reward is {metrics['reward']:.3g}: the task is too hard or too easy, or the reward does not find "
        "the answer. Try it with --check, and read completions.jsonl."
    )
