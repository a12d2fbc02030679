"""The processes of a run, and the messages between them."""

from __future__ import annotations

import atexit
import hashlib
import os
import secrets
import sys
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from functools import cache
from itertools import accumulate, chain
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from sharding.errors import UserError
from sharding.launch.alarm import Alarm, Failure
from sharding.launch.clock import Clock
from sharding.launch.environment import launched_ranks

T = TypeVar("T")


@cache
def _host_group(world: dist.ProcessGroup, timeout: timedelta) -> dist.ProcessGroup:
    """For Python values, which need no GPU and must never be taken for a Sharder's tensors."""
    return dist.new_group(backend="gloo", timeout=timeout)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _device(use_cpu: bool) -> torch.device:
    if use_cpu or not torch.cuda.is_available():
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
    if index >= (count := torch.cuda.device_count()):
        raise UserError(f"This node has {count} GPU(s), and more ranks. Start one rank for each GPU, or --use_cpu.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


class Ranks:
    """A context for one run. Every rank calls the same methods in the same order; with one rank they cost nothing."""

    def __init__(self, use_cpu: bool = False, timeout: int = 1800) -> None:
        self.device = _device(use_cpu)
        self.clock = Clock(self.device)
        self.rank, self.size = 0, dist.get_world_size() if dist.is_initialized() else launched_ranks()
        self._timeout = timedelta(seconds=timeout)
        self._shared_error: BaseException | None = None
        self._alarm: Alarm | None = None

    def __enter__(self) -> Ranks:
        if self.size > 1:
            self.join()
            self.rank = dist.get_rank()
            self._host = _host_group(dist.group.WORLD, self._timeout)
            key = f"policy_zoo/failure/{self.gather(secrets.token_hex(8))[0]}"
            self._alarm = Alarm(dist.distributed_c10d._get_default_store(), key)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._alarm is None:
            return
        if error is None:
            self._alarm.stop()
            return
        own = Failure.of(error, self.rank)
        first = self._alarm.sound(own)
        if self.device.type == "cuda":
            atexit.unregister(_leave)  # NCCL would wait for the collectives that will never end
        if first.text != own.text and not self.all_raised(error):
            raise first.error() from None

    def join(self) -> None:
        """Make torch's default process group, unless the program has. It lasts for the process's later runs."""
        if dist.is_initialized():
            return
        where: dict[str, Any] = {"store": dist.HashStore(), "rank": 0, "world_size": 1} if self.size == 1 else {}
        if not where and (missing := {"RANK", "MASTER_ADDR", "MASTER_PORT"} - os.environ.keys()):
            raise UserError(
                f"WORLD_SIZE is {self.size}, but {min(missing)} is not set. "
                "Start the ranks with torchrun or accelerate launch, or unset WORLD_SIZE."
            )
        dist.init_process_group("nccl" if self.device.type == "cuda" else "gloo", timeout=self._timeout, **where)
        atexit.register(_leave)

    def apply_timeout(self, group: dist.ProcessGroup) -> None:
        """Give the run's timeout to a group that a library has made. It would keep NCCL's 10 minutes."""
        dist.distributed_c10d._set_pg_timeout(self._timeout, group)

    def gather(self, value: T) -> list[T]:
        """Each rank's value, in every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self._host)
        return values

    def any(self, flag: bool) -> bool:
        if self.size == 1:
            return bool(flag)
        count = torch.tensor(int(flag))
        dist.all_reduce(count, group=self._host)
        return bool(count)

    def concatenate(self, piece: torch.Tensor) -> torch.Tensor:
        """The ranks' flat pieces, which have one length, end to end on the device."""
        whole = piece.new_empty(self.size, len(piece), device=self.device)
        dist.all_gather(list(whole), piece.to(self.device))
        return whole.flatten()

    def adopt_first(self, tensor: torch.Tensor) -> None:
        """Give a tensor the values that it has in the first rank."""
        if self.size > 1:
            sent = tensor.detach().to(self.device).contiguous()
            dist.broadcast(sent, 0)
            tensor.data.copy_(sent)

    def together(self, work: Callable[[], T]) -> list[T]:
        """Each rank's result of `work`, which must not talk to other ranks. If it raises in one, this does in all."""
        if self.size == 1:
            return [work()]
        result: Any
        self._shared_error = self._shared_error if sys.exception() else None  # one that was caught is over
        try:
            result = work()
        except Exception as error:
            self._shared_error, result = error, Failure.of(error, self.rank)
        results = self.gather(result)
        if failures := [result for result in results if isinstance(result, Failure)]:
            self._shared_error = self._shared_error or failures[0].error()
            raise self._shared_error
        return results

    def on_first(self, work: Callable[[], T]) -> T:
        """Run `work` in the first rank alone. Its result or its error reaches all."""
        return cast("T", self.together(lambda: None if self.rank else work())[0])

    def read_on_first(self, stream: Iterator[T], reader: Callable[[Iterator[T]], object]) -> None:
        """Give the first rank's `reader` a stream that all ranks have to read to its end. Its error reaches all."""
        failure, broken = None, []

        def watched() -> Iterator[T]:
            try:
                yield from chain(stream)  # which the reader then cannot close
            except Exception as error:
                broken.append(error)
                raise

        try:
            if self.rank == 0:
                reader(watched())
        except Exception as error:
            failure = error
        if broken:  # the other ranks are waiting inside the stream, where only the alarm reaches them
            raise broken[0]
        for _ in stream:
            pass

        def outcome() -> None:
            if failure:
                raise failure

        self.together(outcome)

    def shared(self, error: BaseException) -> BaseException:
        """`error`, which every rank is about to raise at this point."""
        self._shared_error = error
        return error

    def all_raised(self, error: BaseException) -> bool:
        """Whether every rank is known to have stopped at the same point, so that they can still work together."""
        return self.size == 1 or error is self._shared_error

    def require_same(self, value: object, what: str, remedy: str) -> None:
        """Ranks that disagree would hang, or train on a mixture."""
        if self.size > 1:
            digests = self.gather(hashlib.sha256(repr(value).encode()).digest())
            if others := [rank for rank, digest in enumerate(digests) if digest != digests[0]]:
                raise UserError(f"Ranks 0 and {others[0]} have different {what}. {remedy}")

    def share(self, items: Sequence[T], costs: Sequence[float]) -> list[T]:
        """This rank's run of `items`. Its cost is within one item's of the mean."""
        total = sum(costs)
        owners = (int((end - cost / 2) * self.size / total) for cost, end in zip(costs, accumulate(costs), strict=True))
        return [item for item, owner in zip(items, owners, strict=True) if owner == self.rank]
