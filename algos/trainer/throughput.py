"""The `perf/` metrics: a step's tokens a second, its share of the devices' matmul rate, and peak memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from algos.trainer.sample_metrics import sampled_length
from rollout import Completion, Group, completions_of, unique_tokens
from sharding import PreparedModel, flop_per_token, matmul_rate, peak_memory


def count_tokens(groups: Sequence[Group]) -> int:
    """The tokens in `groups` as TRL counts them: a prompt once for each of its completions, and no observations."""
    return sum(len(group.prompt_ids) + _own_tokens(completion) for group in groups for completion in group.completions)


def _own_tokens(completion: Completion) -> int:
    rest_of_prompt = completion.episode.opening_tokens if completion.episode else 0
    return rest_of_prompt + sampled_length(completion)


class Throughput:
    """Counts the matmuls in the linear layers of `policy`: no attention, no recomputation, and a prompt once."""

    def __init__(self, policy: PreparedModel) -> None:
        self._ranks = policy.ranks
        self._dtype = torch.bfloat16 if policy.bf16 else torch.float32
        self._body_flop, self._head_flop = flop_per_token(policy)

    def metrics(
        self, groups: Sequence[Group], computed: Sequence[Group], times: Mapping[str, float]
    ) -> dict[str, float]:
        """Every rank calls this with the step's `groups`, those that were `computed` and not skipped, and `times`."""
        device = self._ranks.device
        of_ranks = self._ranks.gather((matmul_rate(device, self._dtype), peak_memory(device)))
        rates, peaks = zip(*of_ranks, strict=True)
        mfu = 0.0
        if computed and times["forward_backward_time"]:
            scored_tokens = sum(map(sampled_length, completions_of(computed)))
            flop = self._body_flop * unique_tokens(computed) + self._head_flop * scored_tokens
            mfu = flop / times["forward_backward_time"] / sum(rates)
        return {
            "perf/tokens_per_second": count_tokens(groups) / times["step_time"],
            "perf/mfu": mfu,
            "perf/peak_memory_gb": max(peaks) / 1e9,
        }
