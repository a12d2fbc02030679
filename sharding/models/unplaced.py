"""A model whose weights arrive one at a time, so that a Sharder can split each layer before the next is whole."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from accelerate.utils import patch_environment
from torch import Tensor, nn

from sharding.launch.ranks import Ranks
from sharding.models.layers import separable_layers
from sharding.models.precision import checksum

Fetchers = dict[nn.Parameter, Callable[[], Tensor]]  # for each stand-in, what gives its values


def bare(module: Any) -> Any:
    """The Hugging Face model. LoRA's layers sit inside it, so it needs no peft wrapper to compute."""
    return module.get_base_model() if hasattr(module, "get_base_model") else module


def _stand_in(weight: Tensor) -> nn.Parameter:
    """It has the shape and takes no memory. Not on the meta device, where peft would put a new adapter too."""
    return nn.Parameter(torch.tensor(torch.nan).expand(weight.shape), weight.requires_grad)


def outline(module: Any) -> Any:
    """A copy with stand-ins for its weights."""
    shared = {id(state): state for part in module.modules() if (state := getattr(part, "quant_state", None))}
    return copy.deepcopy(module, shared | {id(weight): _stand_in(weight) for weight in module.parameters()})


@dataclass(frozen=True)
class _Shard:
    """This rank's flat piece of a matrix. Calling it, in every rank at once, gives the whole matrix."""

    ranks: Ranks
    values: Tensor
    shape: torch.Size
    checksum: int | None  # of the whole matrix before it was rounded, if it was

    def __call__(self) -> Tensor:
        flat = self.ranks.concatenate(self.values) if self.ranks.size > 1 else self.values
        return flat[: self.shape.numel()].view(self.shape)


@contextmanager
def in_pieces(ranks: Ranks, vocabulary: int | None, bf16: bool) -> Iterator[Fetchers]:
    """Within this, `from_pretrained` keeps just this rank's piece of each matrix, as soon as it has read it.

    With `bf16` that piece is rounded at once. Embeddings and the head stay whole and float32 for now, as transformers
    compares them and peft may overwrite them.
    """
    fetchers: Fetchers = {}

    def keep_piece(module: nn.Module, name: str, weight: nn.Parameter) -> Any:
        is_loaded = getattr(weight, "_is_hf_initialized", False) and not weight.is_meta
        if not is_loaded or weight in fetchers or weight.ndim < 2 or len(weight) == vocabulary:
            return None
        piece = weight.new_zeros(-(-weight.numel() // ranks.size), dtype=torch.bfloat16 if bf16 else weight.dtype)
        values = weight.detach().flatten()[ranks.rank * len(piece) :][: len(piece)]
        piece[: len(values)] = values
        stand_in: Any = _stand_in(weight)
        stand_in._is_hf_initialized = True
        fetchers[stand_in] = _Shard(ranks, piece, weight.shape, checksum(weight) if bf16 else None)
        return stand_in

    hook = nn.modules.module.register_module_parameter_registration_hook(keep_piece)
    with hook, patch_environment(HF_DEACTIVATE_ASYNC_LOAD=1):  # or its threads read the whole model ahead
        yield fetchers


class Root(nn.Module):
    """What a Sharder wraps: `root(work)` is `work(lm)`, so whatever we do with a model is one forward pass to it."""

    def __init__(self, lm: Any) -> None:
        super().__init__()
        self.lm = lm

    def forward(self, work: Callable[[Any], Any]) -> Any:
        return work(self.lm)


class Unplaced:
    """A model on its way to the ranks. Its weights hold no values until `units` has come to them."""

    def __init__(self, module: Any, fetchers: Fetchers | None = None) -> None:
        self.module = module
        self.root = Root(bare(module))
        self._fetchers = fetchers or {}
        # These two go by name. A reference to a weight would keep it whole after a Sharder has replaced it by a shard.
        self._held_in_bf16: set[str] = set()
        self.checksums: dict[str, int] = {}  # of those weights before rounding, once `units` has come to them

    def hold_in_bf16(self, names: Iterable[str]) -> None:
        """Have `units` give these frozen weights in bf16. All others come in float32."""
        self._held_in_bf16.update(names)

    @classmethod
    def copy_of(cls, module: Any, values: Callable[[str], Tensor]) -> Unplaced:
        """A model shaped like `module`, whose weights are copies of `values(name)`."""

        def fetch(name: str) -> Tensor:
            return values(name).detach().to(torch.float32, copy=True)

        twin = outline(module).float()
        return cls(twin, {weight: partial(fetch, name) for name, weight in twin.named_parameters()})

    def units(self, device: torch.device) -> Iterator[nn.Module]:
        """Each layer in turn with its whole weights on `device`, and last `root` with those that are in no layer."""
        for buffer in self.root.buffers():
            buffer.data = buffer.to(device)
        waiting = {weight: name for name, weight in self.module.named_parameters()}
        for unit in (*separable_layers(self.root.lm), self.root):
            for weight in unit.parameters():
                if weight in waiting:
                    weight.data = self._fetch(waiting.pop(weight), weight, device)
            yield unit

    def whole(self, device: torch.device) -> Root:
        """`root` with all of its weights on `device`."""
        for _ in self.units(device):
            pass
        return self.root

    def _fetch(self, name: str, weight: nn.Parameter, device: torch.device) -> Tensor:
        fetch = self._fetchers.pop(weight, weight.detach)
        values = fetch()
        if not values.is_floating_point():  # 4-bit
            return values.to(device)
        if name not in self._held_in_bf16:
            return values.to(device, torch.float32)
        known = fetch.checksum if isinstance(fetch, _Shard) else None
        self.checksums[name] = checksum(values) if known is None else known
        return values.to(device, torch.bfloat16)
