"""The processes of a run, and the communication between them."""

from __future__ import annotations

import atexit
import hashlib
import os
import secrets
import sys
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from datetime import timedelta
from functools import cache
from itertools import accumulate, chain
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from sharding.distributed.accelerate_config import launched_ranks
from sharding.distributed.all_to_all import all_to_all_objects
from sharding.distributed.failure_watchdog import FailureWatchdog, RankFailure
from sharding.distributed.phase_timer import PhaseTimer
from sharding.distributed.stop_signals import StopSignals
from sharding.errors import UserError
from sharding.options import SharderOptions

T = TypeVar("T")
Key = TypeVar("Key", bound=Hashable)


@cache
def _gloo_group(world: dist.ProcessGroup, timeout: timedelta) -> dist.ProcessGroup:
    """A group for Python values, which need no GPU and must never be confused with a Sharder's collectives.

    `world` is only the cache's key: a new default group needs a new gloo group.
    """
    return dist.new_group(backend="gloo", timeout=timeout)


def _destroy_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _select_device(use_cpu: bool) -> torch.device:
    if use_cpu or not torch.cuda.is_available():
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
    gpu_count = torch.cuda.device_count()
    if index >= gpu_count:
        raise UserError(f"This node has {gpu_count} GPU(s), and more ranks. Start one rank for each GPU, or --use_cpu.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


class Ranks:
    """The processes of one run, as one of them sees them. Use it as a context: `with Ranks() as ranks`.

    Every rank calls the same methods in the same order. With a single rank they cost nothing. If an exception leaves
    the context in one rank, the other ranks are ended too.

    Args:
        use_cpu: Whether to stay on the CPU even if there is a GPU.
        timeout: The seconds that a rank waits for the others in a collective.

    Attributes:
        rank: This process's index among all ranks. It is valid once the context has been entered.
        size: The number of ranks (the world size).
        device: The device that this rank computes on.
        clock: Times the phases of this rank's training step.
        signals: Lets SIGTERM or Ctrl-C in any rank stop all of them at the same point.
    """

    def __init__(self, use_cpu: bool = False, timeout: int = SharderOptions.ddp_timeout) -> None:
        self.device = _select_device(use_cpu)
        self.clock = PhaseTimer(self.device)
        self.signals = StopSignals(self)
        self.rank = 0
        self.size = dist.get_world_size() if dist.is_initialized() else launched_ranks()
        self._timeout = timedelta(seconds=timeout)
        self._shared_error: BaseException | None = None  # the last error that all ranks raised at the same point
        self._watchdog: FailureWatchdog | None = None
        self._store: dist.Store = dist.HashStore()  # for `publish`

    def __enter__(self) -> Ranks:
        if self.size > 1:
            self.join()
            self.rank = dist.get_rank()
            self._host_group = _gloo_group(dist.group.WORLD, self._timeout)
            run_id = self.gather(secrets.token_hex(8))[0]  # the store outlives a run, so each needs its own key
            store = dist.distributed_c10d._get_default_store()
            self._watchdog = FailureWatchdog(store, f"policy_zoo/failure/{run_id}", self.signals)
            own_connection = store.clone()  # type: ignore[attr-defined]  # torch's may be blocked
            self._store = dist.PrefixStore(f"policy_zoo/published/{run_id}", own_connection)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._watchdog is None:
            return
        if error is None:
            self._watchdog.stop()
            return
        own_failure = RankFailure.of(error, self.rank)
        first_failure = self._watchdog.report(own_failure)
        if self.device.type == "cuda":
            atexit.unregister(_destroy_process_group)  # NCCL would wait for collectives that will never end
        if first_failure.text != own_failure.text and not self.all_raised(error):
            raise first_failure.to_exception() from None

    def join(self) -> None:
        """Create torch's default process group, unless there is one. It stays for later runs in this process."""
        if dist.is_initialized():
            return
        rendezvous: dict[str, Any] = {}
        if self.size == 1:
            rendezvous = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
        else:
            missing = {"RANK", "MASTER_ADDR", "MASTER_PORT"} - os.environ.keys()
            if missing:
                raise UserError(
                    f"WORLD_SIZE is {self.size}, but {min(missing)} is not set. "
                    "Start the ranks with torchrun or accelerate launch, or unset WORLD_SIZE."
                )
        backend = "nccl" if self.device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=self._timeout, **rendezvous)
        atexit.register(_destroy_process_group)

    def apply_timeout(self, group: dist.ProcessGroup) -> None:
        """Give the run's timeout to a process `group` that a library has made, which would keep NCCL's 10 minutes."""
        dist.distributed_c10d._set_pg_timeout(self._timeout, group)

    def gather(self, value: T) -> list[T]:
        """All-gather a picklable `value`: every rank gets the list of all ranks' values, in rank order."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self._host_group)
        return values

    def gather_on_first(self, value: T) -> list[T]:
        """Gather a picklable `value`: rank 0 gets the list of all ranks' values, and the others an empty one."""
        return list(self.exchange({0: value}).values())

    def exchange(self, values: Mapping[int, T]) -> dict[int, T]:
        """All-to-all: send picklable `values`, each to the rank that is its key. Returns those received, by sender."""
        received = {self.rank: values[self.rank]} if self.rank in values else {}
        if self.size > 1:
            for_others = {rank: value for rank, value in values.items() if rank != self.rank}
            received |= all_to_all_objects(for_others, self._host_group)
        return dict(sorted(received.items()))

    def fetch(self, keys: Sequence[Key], look_up: Callable[[Key], T | None]) -> dict[Key, T]:
        """Ask the other ranks for some values. Returns those that any of them has, by their keys.

        Args:
            keys: What this rank asks for, which may be nothing.
            look_up: This rank's picklable value for a key that another rank asks for, or None if it has none.
        """
        keys_by_rank = self.gather(keys)
        if not any(keys_by_rank):
            return {}
        replies = {}
        for rank, its_keys in enumerate(keys_by_rank):
            values = {key: look_up(key) for key in its_keys} if rank != self.rank else {}
            found = {key: value for key, value in values.items() if value is not None}
            if found:
                replies[rank] = found
        return {key: value for reply in self.exchange(replies).values() for key, value in reply.items()}

    def gather_within(self, group: dist.ProcessGroup, value: T) -> list[T]:
        """As `gather`, for a `value` of each rank in a process `group` that a library has made."""
        values = [value] * group.size()
        dist.all_gather_object(values, value, group)
        return values

    def any(self, flag: bool) -> bool:
        """Whether `flag` is true in at least one rank."""
        if self.size == 1:
            return bool(flag)
        count = torch.tensor(int(flag))
        dist.all_reduce(count, group=self._host_group)
        return bool(count)

    def max_byte(self, value: int) -> int:
        """The largest `value`, from 0 to 255, of all ranks. It involves only the hosts, and waits for no device.

        Unlike in other collectives, this rank's signal handlers can run while it waits for the others.
        """
        if self.size == 1:
            return value
        buffer = bytearray([value])
        tensor = torch.frombuffer(buffer, dtype=torch.uint8)
        reduction = dist.all_reduce(tensor, dist.ReduceOp.MAX, self._host_group, async_op=True)
        pause = 1e-4
        while not reduction.is_completed():
            time.sleep(pause)
            pause = min(1.2 * pause, 0.01)
        reduction.wait()  # which raises if it has failed
        return buffer[0]

    def concatenate(self, piece: torch.Tensor) -> torch.Tensor:
        """All-gather the 1-D tensor `piece`, which has the same length in every rank, into one on the device."""
        gathered = piece.new_empty(self.size, len(piece), device=self.device)  # (ranks, length)
        dist.all_gather(list(gathered), piece.to(self.device))
        return gathered.flatten()

    def adopt_first(self, tensor: torch.Tensor) -> None:
        """Broadcast `tensor` from rank 0, in place. It may be on any device."""
        if self.size > 1:
            buffer = tensor.detach().to(self.device).contiguous()
            dist.broadcast(buffer, 0)
            tensor.data.copy_(buffer)

    def together(self, work: Callable[[], T]) -> list[T]:
        """Call `work` in every rank, and return all ranks' results. If it raises in any rank, this raises in all.

        Args:
            work: Returns a picklable value, and must not communicate with other ranks.
        """
        if self.size == 1:
            return [work()]
        if not sys.exception():  # an earlier shared error matters only while it is still being handled
            self._shared_error = None
        result: Any
        try:
            result = work()
        except Exception as error:
            self._shared_error = error
            result = RankFailure.of(error, self.rank)
        self.max_byte(0)  # another rank's work can take long, and a signal to this one should end it
        results = self.gather(result)
        failures = [result for result in results if isinstance(result, RankFailure)]
        if failures:
            self._shared_error = self._shared_error or failures[0].to_exception()
            raise self._shared_error
        return results

    def on_first(self, work: Callable[[], T]) -> T:
        """Call `work` in rank 0 only. Its result, or its error, reaches every rank."""
        results = self.together(lambda: work() if self.rank == 0 else None)
        return cast("T", results[0])

    def read_on_first(self, stream: Iterator[T], reader: Callable[[Iterator[T]], object]) -> None:
        """Call `reader(stream)` in rank 0, while every rank reads `stream` to its end.

        Args:
            stream: An iterator that makes collective calls, such as `Sharder.stream()`.
            reader: Consumes the items in rank 0, and may stop early. If it raises, this raises in every rank.
        """
        reader_error = None
        stream_errors = []  # kept apart, as the reader may catch or wrap them

        def watched_stream() -> Iterator[T]:
            try:
                yield from chain(stream)  # `chain` has no `close`, so the reader cannot close `stream`
            except Exception as error:
                stream_errors.append(error)
                raise

        try:
            if self.rank == 0:
                reader(watched_stream())
        except Exception as error:
            reader_error = error
        if stream_errors:  # the other ranks are waiting inside the stream, where only the watchdog reaches them
            raise stream_errors[0]
        for _ in stream:
            pass

        def raise_reader_error() -> None:
            if reader_error:
                raise reader_error

        self.together(raise_reader_error)

    def publish(self, key: str, text: str) -> None:
        """Store `text` under `key`, where all ranks can read it. This is no collective, so any thread may call it."""
        self._store.set(key, text)
        self._store.check([key])  # `set` does not wait until the store has it

    def published(self, key: str) -> str | None:
        """The text that any rank has last given to `publish` for `key`, or None. It does not wait for one."""
        return self._store.get(key).decode() if self._store.check([key]) else None

    def shared(self, error: BaseException) -> BaseException:
        """Mark `error` as one that every rank raises at this point, and return it: `raise ranks.shared(error)`."""
        self._shared_error = error
        return error

    def all_raised(self, error: BaseException) -> bool:
        """Whether every rank is known to have raised `error` at the same point, so that collectives still work."""
        return self.size == 1 or error is self._shared_error

    def require_same(self, value: object, what: str, remedy: str) -> None:
        """Raise `UserError` in every rank unless all have the same value. Ranks that disagree would hang or diverge.

        Args:
            value: What to compare, by its `repr`.
            what: Completes the message "Ranks 0 and 1 have different ...".
            remedy: A sentence that tells the user what to do.
        """
        if self.size == 1:
            return
        digests = self.gather(hashlib.sha256(repr(value).encode()).digest())
        for rank, digest in enumerate(digests):
            if digest != digests[0]:
                raise UserError(f"Ranks 0 and {rank} have different {what}. {remedy}")

    def share(self, items: Sequence[T], costs: Sequence[float], group_size: int = 1) -> list[T]:
        """Split a list over the ranks into contiguous slices of about equal cost, and return this rank's slice.

        A slice's cost is within one item's cost of the mean. No communication takes place.

        Args:
            items: The same list in every rank.
            costs: The cost of each item, such as its number of tokens.
            group_size: So many consecutive ranks get the same slice.
        """
        slices = self.size // group_size
        total_cost = sum(costs)
        own_items = []
        for item, cost, cumulative_cost in zip(items, costs, accumulate(costs), strict=True):
            midpoint = cumulative_cost - cost / 2
            owner = int(midpoint * slices / total_cost)
            if owner == self.rank // group_size:
                own_items.append(item)
        return own_items
