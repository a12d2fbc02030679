"""Copies between the host and the device with few waits. A plain copy waits for all the work that is queued."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def upload(values: Any, device: torch.device | str, dtype: torch.dtype | None = None) -> Tensor:
    """Copy values to a device without waiting for the work that is queued on it.

    Args:
        values: A tensor, or anything else that `torch.as_tensor` takes, such as a list.
        device: The destination.
        dtype: The dtype of the result. By default it is inferred from `values`.
    """
    tensor = torch.as_tensor(values, dtype=dtype)
    if tensor.is_cpu and torch.device(device).type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def download(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Bring `tensors` to the host, detached, with a single wait for the device."""
    copies = [tensor.detach().to("cpu", non_blocking=True) for tensor in tensors]
    if any(tensor.is_cuda for tensor in tensors):
        torch.cuda.current_stream().synchronize()
        return [copy.clone() for copy in copies]  # out of pinned memory, which is scarce
    return copies
