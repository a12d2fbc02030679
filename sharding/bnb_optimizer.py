"""bitsandbytes' AdamW, whose state is in 8 bits, or paged between the GPU and the host. It needs unsharded weights."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from typing import Any

import torch
from bitsandbytes.optim import AdamW
from torch import Tensor, nn

# A checkpoint's section for each of bitsandbytes' tensors. In float32, the moments have the names of torch's AdamW.
_FLOAT32_SECTIONS = {"state1": "exp_avg", "state2": "exp_avg_sq"}
_8BIT_SECTIONS = {
    "state1": "exp_avg_8bit",
    "state2": "exp_avg_sq_8bit",
    "absmax1": "exp_avg_absmax",
    "absmax2": "exp_avg_sq_absmax",
}


class BitsAndBytesAdamW(AdamW):
    """AdamW as transformers' Trainer sets it up for `adamw_8bit`, `paged_adamw_8bit` and `paged_adamw_32bit`.

    Args:
        groups: The parameter groups.
        embeddings: The weights whose moments stay in float32, as their gradients span too many orders of magnitude.
        arguments: Those of `bitsandbytes.optim.AdamW`.
    """

    def __init__(self, groups: list[dict[str, Any]], embeddings: Collection[Tensor], **arguments: Any) -> None:
        super().__init__(groups, **arguments)
        self._embeddings = set(embeddings)

    def get_config(self, gindex: int, pindex: int, group: dict[str, Any]) -> dict[str, Any]:
        """One weight's settings. bitsandbytes' own overrides are global, and would outlive the run."""
        config = super().get_config(gindex, pindex, group)
        if group["params"][pindex] in self._embeddings:
            config["optim_bits"] = 32
        return config

    def stored_tensors(self) -> dict[str, dict[nn.Parameter, Tensor]]:
        """The state itself, not a copy, by its section in a checkpoint. Before the first step it is created here."""
        sections: dict[str, dict[nn.Parameter, Tensor]] = defaultdict(dict)
        for group_index, group in enumerate(self.param_groups):
            for index, weight in enumerate(group["params"]):
                state = self.state[weight]
                if not state:
                    self.init_state(group, weight, group_index, index)
                is_8bit = state["state1"].dtype == torch.uint8
                for key, section in (_8BIT_SECTIONS if is_8bit else _FLOAT32_SECTIONS).items():
                    sections[section][weight] = state[key]
        if self.is_paged:
            torch.cuda.synchronize()  # torch takes paged memory for the host's, and would not wait for its kernels
        return sections
