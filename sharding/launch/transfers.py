"""Copies between the host and the device. A plain copy in either direction waits for all the work that is queued."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def upload(values: Any, device: torch.device | str, dtype: torch.dtype | None = None) -> Tensor:
    """A list or a tensor, on the device, without waiting for it."""
    tensor = torch.as_tensor(values, dtype=dtype)
    if tensor.is_cpu and torch.device(device).type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def download(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copies on the host, for the price of one wait."""
    copies = [tensor.detach().to("cpu", non_blocking=True) for tensor in tensors]
    if any(tensor.is_cuda for tensor in tensors):
        torch.cuda.current_stream().synchronize()
        return [copy.clone() for copy in copies]  # out of pinned memory, which is scarce
    return copies
