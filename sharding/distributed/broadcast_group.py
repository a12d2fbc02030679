"""Broadcasting tensors from this process to processes outside the run, such as an SGLang server's workers."""

from __future__ import annotations

import socket
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class Rendezvous:
    """A TCP store, at which other processes can join this one's groups. It listens only at the given address.

    Args:
        host: An IP address of this machine.
        port: A free port. Otherwise this raises OSError.
        family: The address family of `host`.
        timeout: Seconds to wait for the other processes.
    """

    def __init__(self, host: str, port: int, family: socket.AddressFamily, timeout: float) -> None:
        self.host = host
        self.port = port
        self.timeout = timedelta(seconds=timeout)
        listener = socket.create_server((host, port), family=family)
        self.store: Any = dist.TCPStore(  # its annotations lack `clone`
            host, port, is_master=True, timeout=self.timeout, wait_for_workers=False, master_listen_fd=listener.detach()
        )


def backend_for(device: torch.device) -> str:
    """The name of the back end that a BroadcastGroup uses on `device`."""
    return "nccl" if device.type == "cuda" else "gloo"


class BroadcastGroup:
    """A process group in which this process is rank 0. It has nothing to do with the run's own groups.

    With gloo, the constructor waits for the other members. With NCCL, the first broadcast does.

    Args:
        rendezvous: Where the others join.
        name: The group's name, which no earlier group at `rendezvous` has had.
        size: The number of members, with this process.
        device: The device of the tensors.
    """

    def __init__(self, rendezvous: Rendezvous, name: str, size: int, device: torch.device) -> None:
        self._device = device
        # The other members' keys have these prefixes: SGLang adds the first, and torch the next two.
        store = rendezvous.store.clone()  # a connection of its own, as a group that never forms blocks it
        for prefix in (name, f"{name}/", f"{device.type}/"):
            store = dist.PrefixStore(prefix, store)
        self._backend: Any
        if device.type == "cuda":
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = rendezvous.timeout
            self._backend = dist.ProcessGroupNCCL(store, 0, size, options)
        else:
            self._backend = dist.ProcessGroupGloo(store, 0, size, rendezvous.timeout)

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        """Send the contiguous `tensors` one by one, and wait until they have gone. Any thread may call it."""
        self._synchronize()  # they may have been computed on another thread's stream
        for work in [self._backend.broadcast(tensor, 0) for tensor in tensors]:
            work.wait()
        self._synchronize()

    def close(self) -> None:
        """Leave the group, without waiting for the other members or for a broadcast."""
        self._backend.abort()

    def _synchronize(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
