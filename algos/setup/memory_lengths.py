"""Making a run's sequences shorter: the flags that do it, and the workload that they leave."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from algos.base.algorithm import Algorithm
from algos.data.splits import DatasetSplits
from algos.setup.memory_planner import Workload

_LENGTH_KWARGS = ("max_new_tokens", "max_tokens")  # in `generation_kwargs`, they win over --max_completion_length


@dataclass(frozen=True)
class LengthLimits:
    """The limits that `algorithm` can put on the lengths of `data`, whose `workload` is that without them."""

    algorithm: Algorithm
    data: DatasetSplits
    workload: Workload

    @cached_property
    def least_prompt_tokens(self) -> int:
        """With less room for a prompt, some source of the data would have no row left."""
        return max(min(stats.prompt_lengths) for stats in self.data.stats)

    def shortened(self, longest: int) -> Workload:
        """The workload with sequences of at most `longest` tokens, which is more than `least_prompt_tokens`."""
        work = self.workload
        if self.algorithm.max_completion_length:  # of prompts and completions, the longer ones are cut first
            room = max(longest - work.completion_tokens, longest // 2, self.least_prompt_tokens)
            prompt_tokens = min(work.prompt_tokens, room)
            completion_tokens = min(work.completion_tokens, longest - prompt_tokens)
        elif getattr(self.algorithm, "truncation_mode", None) == "keep_end":
            prompt_tokens = min(work.prompt_tokens, longest - 1)
            completion_tokens = min(work.completion_tokens, longest - 1)
        else:  # answers lose their end, and a row whose prompt leaves no room is dropped
            prompt_lengths, lengths = self._row_lengths
            is_kept = prompt_lengths < longest
            prompt_tokens = int(prompt_lengths[is_kept].max())
            completion_tokens = int((np.minimum(lengths, longest) - prompt_lengths)[is_kept].max())
        return replace(work, prompt_tokens=prompt_tokens, completion_tokens=completion_tokens, longest=longest)

    def flags(self, shortened: Workload) -> dict[str, Any] | None:
        """The values, by name, that give the workload `shortened`. None if the algorithm lacks the flag for it."""
        own_flags = {item.name for item in fields(self.algorithm)}
        if not self.algorithm.max_completion_length:
            return {"max_length": shortened.longest} if "max_length" in own_flags else None

        flags: dict[str, Any] = {}
        if shortened.prompt_tokens < self.workload.prompt_tokens:
            flags["max_prompt_length"] = shortened.prompt_tokens
        if shortened.completion_tokens == self.algorithm.max_completion_length:
            return flags
        if "max_completion_length" not in own_flags:
            return None
        flags["max_completion_length"] = shortened.completion_tokens
        kwargs = getattr(self.algorithm, "generation_kwargs", None) or {}
        lengths = {name: shortened.completion_tokens for name in _LENGTH_KWARGS if name in kwargs}
        if lengths:
            flags["generation_kwargs"] = kwargs | lengths
        return flags

    @cached_property
    def _row_lengths(self) -> tuple[np.ndarray, np.ndarray]:
        """The tokens of each row's prompt, and those with its longest answer."""
        prompt_lengths = np.concatenate([stats.prompt_lengths for stats in self.data.stats])
        lengths = np.concatenate([stats.lengths for stats in self.data.stats])
        return prompt_lengths, lengths
