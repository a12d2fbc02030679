"""Activation offloading: what a layer saves for its backward pass waits in host memory.

The unit is the layer. While one runs forward, the saved tensors of the one before it are copied to the host, and while
it runs backward they are copied back. So those of two layers are on the device, however many graphs are alive.

torch's `save_on_cpu` is not used because it copies on the compute stream, and copies weights and each view of a tensor.
"""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum, auto
from functools import partial
from operator import call
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.autograd.graph import saved_tensors_hooks

from sharding.activations import copy_stream
from sharding.activations.copy_stream import Copy, CopyStream, Transfer, as_bytes
from sharding.errors import UserError
from sharding.models.forward_patch import ForwardPatch, wrapped_forward
from sharding.models.layers import outermost_layers
from sharding.models.mixed_precision import weight_owners

log = logging.getLogger("policy_zoo")

MIN_BYTES = 1024  # a smaller storage is not worth a copy

Saved = Callable[[], Tensor]  # what autograd keeps in place of a tensor: a function that returns it


def offload_activations(lm: Any, device: torch.device) -> list[ForwardPatch]:
    """Patch the layers of `lm` to offload what they save, and return the patches. Apply them after any others."""
    layers = outermost_layers(lm)
    if not layers:
        raise UserError(
            f"{type(lm).__name__} names no layers, which --activation_offloading needs. "
            "Pass --activation_offloading false."
        )
    if device.type == "cpu":
        log.warning("--activation_offloading saves no memory on a CPU, where it only copies from host to host.")
    offloader = _Offloader(device)
    return [wrapped_forward(layer, partial(offloader.run_layer, index)) for index, layer in enumerate(layers)]


def save_tensor(tensor: Tensor) -> Saved:
    """Save `tensor` as the running layer would. This is for saved-tensor hooks inside a layer, which hide its own."""
    layer = _running_layer.get()
    return layer.pack(tensor) if layer else _keep(tensor)


def _keep(tensor: Tensor) -> Saved:
    # A saved output would keep its own graph alive. A parameter stays itself, as ZeRO-3 replaces its `data`.
    kept = tensor if isinstance(tensor, nn.Parameter) else tensor.detach()
    return lambda: kept


class _SavedStorage:
    """The memory under one or more saved tensors. It lives as long as autograd keeps one of them."""

    def __init__(self, storage: UntypedStorage, layer: _LayerActivations) -> None:
        self.layer = layer
        self.original = weakref.ref(storage)
        self.on_device: UntypedStorage | None = storage
        self.pages: list[Tensor] = []  # the host's copy
        self.is_shared = False

    def share(self, storage: UntypedStorage) -> None:
        """Leave it on the device for good, as several layers save it. Rotary angles and masks are such."""
        self.is_shared = True
        self.on_device = storage
        self.pages = []

    def copies_to_host(self) -> list[Copy]:
        """Allocate the host's copy, and return the copies that fill it."""
        if self.is_shared or self.on_device is None:
            return []
        sources = as_bytes(self.on_device).split(copy_stream.PAGE_BYTES)
        self.pages = [copy_stream.host_page(source) for source in sources]
        return list(zip(self.pages, sources, strict=True))

    def copies_to_device(self, device: torch.device) -> list[Copy]:
        """Allocate it on the device again, and return the copies that fill it."""
        pages = self.pages
        self.pages = []
        if self.on_device is None:
            self.on_device = self.original()  # something else may have kept it
        if self.on_device is not None:
            return []
        sizes = [len(page) for page in pages]
        destination = torch.empty(sum(sizes), dtype=torch.uint8, device=device)
        self.on_device = destination.untyped_storage()
        return list(zip(destination.split(sizes), pages, strict=True))


class _Stage(Enum):
    SAVED = auto()
    LEAVING = auto()
    ON_HOST = auto()
    RETURNING = auto()


class _LayerActivations:
    """What one layer has saved in one forward pass. Only the graph keeps it alive.

    Args:
        offloader: The model's.
        layer: The module.
        index: Its position in the model.
        before: Those of the layer that ran before it in this pass, which the backward pass needs next.
    """

    def __init__(self, offloader: _Offloader, layer: nn.Module, index: int, before: _LayerActivations | None) -> None:
        self.index = index
        self._offloader = offloader
        self._owners = weight_owners(layer)
        self._before = before
        self._storages: weakref.WeakSet[_SavedStorage] = weakref.WeakSet()
        self._stage = _Stage.SAVED
        self._transfer: Transfer | None = None

    @torch.compiler.disable
    def pack(self, tensor: Tensor) -> Saved:
        """The saved-tensor hook."""
        if not self._is_activation(tensor):
            return _keep(tensor)
        storage = tensor.untyped_storage()
        known = self._offloader.storages
        saved = known.get(id(storage))
        if saved is None or saved.original() is not storage:  # a freed storage's id can come again
            saved = _SavedStorage(storage, self)
            known[id(storage)] = saved
            self._storages.add(saved)
        elif saved.layer is not self:
            saved.share(storage)
        return partial(self._unpack, saved, tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride()))

    def start_leaving(self) -> None:
        """Begin to copy to the host, unless the backward pass has come already."""
        if self._stage is _Stage.SAVED:
            self._stage = _Stage.LEAVING
            copies = [copy for saved in self._storages for copy in saved.copies_to_host()]
            self._transfer = self._offloader.stream.start(copies)

    def finish_leaving(self) -> None:
        """Free the device's memory, once it is copied."""
        if self._stage is _Stage.LEAVING:
            self._stage = _Stage.ON_HOST
            # A host that ran far ahead would pin new pages, as the last backward pass has yet to read the old ones.
            self._wait(block_host=True)
            for saved in self._storages:
                if saved.pages:
                    saved.on_device = None

    def start_returning(self) -> None:
        """Begin to copy back whatever has left the device."""
        if self._stage is _Stage.RETURNING:
            return
        self._stage = _Stage.RETURNING
        self._wait()
        copies = [copy for saved in self._storages for copy in saved.copies_to_device(self._offloader.device)]
        if copies:
            self._transfer = self._offloader.stream.start(copies)

    def _wait(self, block_host: bool = False) -> None:
        if self._transfer:
            self._transfer.wait(block_host)
            self._transfer = None

    def _unpack(self, saved: _SavedStorage, dtype: torch.dtype, view_layout: tuple[Any, ...]) -> Tensor:
        self.start_returning()
        self._wait()
        if self._before:
            self._before.start_returning()
            self._before = None
        assert saved.on_device is not None
        return torch.empty(0, dtype=dtype, device=self._offloader.device).set_(saved.on_device, *view_layout)

    def _is_activation(self, tensor: Tensor) -> bool:
        """Whether it is a plain tensor on the device, and no weight of the layer, nor a cast or a view of one."""
        if type(tensor) is not Tensor or tensor.layout is not torch.strided or tensor.is_conj() or tensor.is_neg():
            return False
        storage = tensor.untyped_storage()
        if tensor.device != self._offloader.device or storage.nbytes() < MIN_BYTES:
            return False
        # They are read now, because a module holds its gathered or cast weights only while it runs.
        weights = (weight for owner in self._owners for weight in owner._parameters.values() if weight is not None)
        return not any(storage is weight.untyped_storage() for weight in weights)


_running_layer: ContextVar[_LayerActivations | None] = ContextVar("running_layer", default=None)


class _Offloader:
    """Moves one model's saved activations on, each time that a layer begins a forward pass.

    Attributes:
        storages: All that are saved, by the `id` of the original.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = torch.empty(0, device=device).device  # with its index, as a tensor gives it
        self.stream = CopyStream(device)
        self.storages: weakref.WeakValueDictionary[int, _SavedStorage] = weakref.WeakValueDictionary()
        self._last: Callable[[], _LayerActivations | None] = lambda: None
        self._leaving: Callable[[], _LayerActivations | None] = lambda: None

    def run_layer(self, index: int, layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call the layer's `forward`."""
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        with self._saving(layer, index):
            return forward(*args, **kwargs)

    @contextmanager
    def _saving(self, layer: nn.Module, index: int) -> Iterator[None]:
        leaving = self._leaving()
        if leaving:
            leaving.finish_leaving()
        last = self._last()
        if last:
            last.start_leaving()
        # The last layer of an earlier pass is not prefetched, as its backward pass may come much later.
        is_same_pass = last is not None and last.index < index
        activations = _LayerActivations(self, layer, index, before=last if is_same_pass else None)
        self._leaving = self._last
        self._last = weakref.ref(activations)

        token = _running_layer.set(activations)
        try:
            with saved_tensors_hooks(activations.pack, call):
                yield
        finally:
            _running_layer.reset(token)
