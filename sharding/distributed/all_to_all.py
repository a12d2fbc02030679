"""An all-to-all of Python values, which torch has only for tensors."""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist

T = TypeVar("T")


def all_to_all_objects(values: Mapping[int, T], group: dist.ProcessGroup) -> dict[int, T]:
    """Send each of `values` to the rank that is its key, over the gloo `group`. Returns those received, by sender."""
    messages = [pickle.dumps(values[rank], protocol=5) if rank in values else b"" for rank in range(group.size())]
    sent_sizes = torch.tensor([len(message) for message in messages])  # (ranks,)
    received_sizes = torch.empty_like(sent_sizes)
    dist.all_to_all_single(received_sizes, sent_sizes, group=group)

    sent = torch.from_numpy(np.frombuffer(bytearray().join(messages), np.uint8))
    received = torch.empty(int(received_sizes.sum()), dtype=torch.uint8)
    dist.all_to_all_single(received, sent, received_sizes.tolist(), sent_sizes.tolist(), group=group)
    parts = received.split(received_sizes.tolist())
    return {rank: pickle.loads(part.numpy().data) for rank, part in enumerate(parts) if len(part)}
