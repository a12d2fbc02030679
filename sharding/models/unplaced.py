"""A model whose weights arrive one at a time, so that a Sharder can split each layer before the next is whole."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from accelerate.utils import patch_environment
from torch import Tensor, nn

from sharding.launch.ranks import Ranks
from sharding.models.layers import separable_layers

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


@contextmanager
def in_pieces(ranks: Ranks, vocabulary: int | None) -> Iterator[Fetchers]:
    """Within this, `from_pretrained` keeps just this rank's piece of each matrix, as soon as it has read it.

    Embeddings and the head stay whole, as transformers compares them and peft may overwrite them.
    """
    fetchers: Fetchers = {}

    def keep_piece(module: nn.Module, name: str, weight: nn.Parameter) -> Any:
        is_loaded = getattr(weight, "_is_hf_initialized", False) and not weight.is_meta
        if not is_loaded or weight in fetchers or weight.ndim < 2 or len(weight) == vocabulary:
            return None
        piece = weight.new_zeros(-(-weight.numel() // ranks.size))
        values = weight.detach().flatten()[ranks.rank * len(piece) :][: len(piece)]
        piece[: len(values)] = values
        stand_in: Any = _stand_in(weight)
        stand_in._is_hf_initialized = True
        fetchers[stand_in] = partial(_join, ranks, piece, weight.shape)
        return stand_in

    hook = nn.modules.module.register_module_parameter_registration_hook(keep_piece)
    with hook, patch_environment(HF_DEACTIVATE_ASYNC_LOAD=1):  # or its threads read the whole model ahead
        yield fetchers


def _join(ranks: Ranks, piece: Tensor, shape: torch.Size) -> Tensor:
    return ranks.concatenate(piece)[: shape.numel()].view(shape)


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
        waiting = set(self.root.parameters())
        for unit in (*separable_layers(self.root.lm), self.root):
            for weight in unit.parameters():
                if weight in waiting:
                    waiting.remove(weight)
                    weight.data = self._fetchers.pop(weight, weight.detach)().to(device)
            yield unit

    def whole(self, device: torch.device) -> Root:
        """`root` with all of its weights on `device`."""
        for _ in self.units(device):
            pass
        return self.root
