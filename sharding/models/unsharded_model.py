"""A model whose weights are materialized a layer at a time, so that a Sharder can shard each layer before the next."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from accelerate.utils import patch_environment
from torch import Tensor, nn

from sharding.distributed.ranks import Ranks
from sharding.models.layers import separable_layers
from sharding.models.lora import unwrap_peft
from sharding.models.mixed_precision import checksum
from sharding.models.packed_4bit import PackedLayout, PackedLinear4bit
from sharding.models.qlora import layers_in_4bit

Fetchers = dict[nn.Parameter, Callable[[], Tensor]]  # for each placeholder weight, a function that returns its values


def _placeholder(weight: Tensor) -> nn.Parameter:
    """A parameter with the shape of `weight` that takes no memory.

    It is not on the meta device, because peft would then put a new adapter there too.
    """
    return nn.Parameter(torch.tensor(torch.nan).expand(weight.shape), weight.requires_grad)


def _packed_placeholder(layout: PackedLayout) -> nn.Parameter:
    """A placeholder for a packed 4-bit weight. It reads as a matrix of zeros, from which peft starts DoRA."""
    return nn.Parameter(torch.zeros((), dtype=torch.uint8).expand(layout.packed_shape), requires_grad=False)


def meta_copy(module: Any) -> Any:
    """A deep copy of `module` with placeholders for its weights. It shares any 4-bit quantization state."""
    replacements = {}  # deepcopy's memo: by an object's id, what to use as its copy
    for submodule in module.modules():
        quant_state = getattr(submodule, "quant_state", None)
        if quant_state:
            replacements[id(quant_state)] = quant_state
    for weight in module.parameters():
        replacements[id(weight)] = _placeholder(weight)
    return copy.deepcopy(module, replacements)


def fetchers_from(copied: Any, values: Callable[[str], Tensor]) -> Fetchers:
    """For each weight of a `meta_copy`, a function that copies what `values` returns for its name."""

    def fetch(name: str) -> Tensor:
        return values(name).detach().to(torch.float32, copy=True)

    return {weight: partial(fetch, name) for name, weight in copied.named_parameters()}


def _pack_copied_layers(copied: Any, original: Any) -> Fetchers:
    """Make the 4-bit layers of a `meta_copy` packed ones, and return the fetchers of their new placeholders."""
    fetchers: Fetchers = {}
    for name, layer in layers_in_4bit(copied).items():
        weight = original.get_parameter(name)
        layout = PackedLayout.of(weight, weight.quant_state)
        PackedLinear4bit.convert(layer, layout)
        layer.weight = _packed_placeholder(layout)
        fetchers[layer.weight] = partial(layout.pack, weight, weight.quant_state)
    return fetchers


@dataclass(frozen=True)
class _LoadedShard:
    """This rank's flat shard of a matrix. Calling it, in every rank at once, gathers the full matrix."""

    ranks: Ranks
    values: Tensor  # (ceil(numel / ranks),), padded with zeros
    shape: torch.Size  # of the full matrix
    checksum: int | None  # of the full matrix before it was cast to bf16, if it was

    @classmethod
    def of(cls, weight: Tensor, ranks: Ranks, bf16: bool) -> _LoadedShard:
        """Copy this rank's shard out of the full `weight`, casting it if `bf16`."""
        shard_size = math.ceil(weight.numel() / ranks.size)
        start = ranks.rank * shard_size
        padded = weight.new_zeros(shard_size, dtype=torch.bfloat16 if bf16 else weight.dtype)
        values = weight.detach().flatten()[start : start + shard_size]
        padded[: len(values)] = values
        return cls(ranks, padded, weight.shape, checksum(weight) if bf16 else None)

    def __call__(self) -> Tensor:
        flat = self.ranks.concatenate(self.values) if self.ranks.size > 1 else self.values
        return flat[: self.shape.numel()].view(self.shape)


@contextmanager
def sharded_loading(ranks: Ranks, vocab_size: int | None, bf16: bool) -> Iterator[Fetchers]:
    """Make `from_pretrained` keep only this rank's shard of each matrix, as soon as it has read the matrix.

    The model gets placeholders for these matrices, and the context's value holds their fetchers.

    Args:
        ranks: The run's processes.
        vocab_size: Identifies the embeddings and the head. They stay unsharded and float32 for now, as transformers
            compares them and peft may overwrite them.
        bf16: Whether each shard is cast to bf16 at once, unless it is in 4 bits.
    """
    fetchers: Fetchers = {}

    def replace_by_placeholder(module: Any, name: str, weight: nn.Parameter) -> Any:
        is_loaded = getattr(weight, "_is_hf_initialized", False) and not weight.is_meta
        is_placeholder = weight in fetchers
        if not is_loaded or is_placeholder or weight.ndim < 2:
            return None
        is_packed = isinstance(module, PackedLinear4bit)
        # peft copies a scalar head in order to train it, so that needs its values too.
        if not is_packed and len(weight) in (vocab_size, 1):
            return None
        placeholder: Any = _packed_placeholder(module.layout) if is_packed else _placeholder(weight)
        placeholder._is_hf_initialized = True
        fetchers[placeholder] = _LoadedShard.of(weight, ranks, bf16 and not is_packed)
        return placeholder

    hook = nn.modules.module.register_module_parameter_registration_hook(replace_by_placeholder)
    with hook, patch_environment(HF_DEACTIVATE_ASYNC_LOAD=1):  # or transformers' threads read the full model ahead
        yield fetchers


class RootModule(nn.Module):
    """The module that a Sharder wraps, so that whatever we do with the model `lm` is one forward pass to it."""

    def __init__(self, lm: Any) -> None:
        super().__init__()
        self.lm = lm

    def forward(self, work: Callable[[Any], Any]) -> Any:
        """Return `work(lm)`."""
        return work(self.lm)


class UnshardedModel:
    """A model that is loaded but not yet laid out over the ranks, as `Sharder.place` receives it.

    Its weights may be placeholders until `units` or `whole` materializes them.

    Args:
        module: The Hugging Face model, or the peft wrapper around it.
        fetchers: For each weight that is a placeholder, a function that returns its values.

    Attributes:
        root: The module for a Sharder to wrap. `root.lm` is the Hugging Face model, and `root(work)` is `work(lm)`.
        checksums: For each weight that has been materialized in bf16, the checksum of its values before rounding.
    """

    def __init__(self, module: Any, fetchers: Fetchers | None = None) -> None:
        self.module = module
        self.root = RootModule(unwrap_peft(module))
        self._fetchers = fetchers or {}
        # These two go by name. A reference to a weight would keep it alive after a Sharder has replaced it by a shard.
        self._bf16_names: set[str] = set()
        self.checksums: dict[str, int] = {}

    def hold_in_bf16(self, names: Iterable[str]) -> None:
        """Have `units` materialize the frozen weights with these `names` in bf16. All others come in float32."""
        self._bf16_names.update(names)

    @classmethod
    def copy_of(cls, module: Any, values: Callable[[str], Tensor]) -> UnshardedModel:
        """Make a copy of a model. Each weight is copied only when it is materialized.

        Args:
            module: The model whose structure is copied.
            values: Returns the unsharded values of a weight, given its name.
        """
        copied = meta_copy(module).float()
        packed_fetchers = _pack_copied_layers(copied, module)
        return cls(copied, fetchers_from(copied, values) | packed_fetchers)

    def units(self, device: torch.device) -> Iterator[nn.Module]:
        """Yield the units of sharding, each with its unsharded weights just materialized on `device`.

        The layers come first, and last comes `root`, with the weights that are in no layer. Shard each unit before
        taking the next. Every rank iterates at once, as materializing a weight may gather it.
        """
        for buffer in self.root.buffers():
            buffer.data = buffer.to(device)
        pending_names = {weight: name for name, weight in self.module.named_parameters()}
        for unit in (*separable_layers(self.root.lm), self.root):
            for weight in unit.parameters():
                if weight in pending_names:
                    name = pending_names.pop(weight)
                    weight.data = self._materialize(name, weight, device)
            yield unit

    def whole(self, device: torch.device) -> RootModule:
        """Materialize all weights, unsharded, on `device`, and return `root`."""
        for _ in self.units(device):
            pass
        return self.root

    def _materialize(self, name: str, weight: nn.Parameter, device: torch.device) -> Tensor:
        """The unsharded values of a weight, on `device` and in the dtype in which it is stored."""
        fetch = self._fetchers.pop(weight, weight.detach)
        values = fetch()
        if not values.is_floating_point():  # 4-bit
            return values.to(device)
        if name not in self._bf16_names:
            return values.to(device, torch.float32)
        if isinstance(fetch, _LoadedShard) and fetch.checksum is not None:  # its values are rounded already
            self.checksums[name] = fetch.checksum
        else:
            self.checksums[name] = checksum(values)
        return values.to(device, torch.bfloat16)
