"""The Sharder interface, and all that Sharders have in common."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from sharding.errors import UserError
from sharding.launch.ranks import Ranks
from sharding.models.layers import wrap_layers
from sharding.models.lean import make_lean
from sharding.models.loading import base_names, load_frozen, load_trainable
from sharding.models.model import Model
from sharding.models.norms import fuse_rms_norms
from sharding.models.optimizer import adam_state, make_optimizer
from sharding.models.parking import Parking
from sharding.models.placement import Piece, Placement
from sharding.models.products import multiply_with_onednn
from sharding.models.quantized import follow_autocast
from sharding.models.saving import save_model
from sharding.models.stream import stream_weights
from sharding.models.unplaced import Unplaced, outline
from sharding.options import Options

log = logging.getLogger("policy_zoo")


class Sharder(ABC):
    """Holds the policy, its optimizer and the frozen models in some layout. Every rank makes the same calls in order.

    A back end gives `place`, `backward` and `step`. `python -m sharding.conformance` checks one.
    """

    supports: ClassVar[frozenset[str]] = frozenset()  # of the flags in `sharding.options.OPTIONAL`
    splits: ClassVar[tuple[str, ...]] = ()  # of "weights", "gradients" and "optimizer", for estimates of memory
    separate_masters: ClassVar[bool] = False  # the optimizer has its own copy of the weights, for those estimates
    lockstep: ClassVar[bool] = True  # passes involve other ranks, so each rank has to make the same number
    in_place: ClassVar[bool] = False  # `place` leaves a model usable, so a caller's object need not be copied
    takes_bf16_weights: ClassVar[bool] = False  # with --bf16, `place` can take frozen weights in bf16
    compiles: ClassVar[bool] = True  # its hooks stay outside the layers, so --torch_compile can trace those
    policy: Model
    optimizer: torch.optim.Optimizer

    def __init__(self, options: Options, ranks: Ranks) -> None:
        self.options = options
        self.ranks = ranks
        cuda = ranks.device.type == "cuda"
        has_bf16 = cuda and torch.cuda.is_bf16_supported(including_emulation=False)
        if options.bf16 and cuda and not has_bf16:
            raise UserError("This GPU has no bf16. Drop --bf16.")
        self.bf16 = has_bf16 if options.bf16 is None else options.bf16
        self.recompute = bool(options.gradient_checkpointing)  # a run's memory plan may set it, before `load_policy`
        self._patched: list[Any] = []  # modules with a `forward` of ours
        self._placements: list[Placement] = []
        self._callers_model: Any = None
        self._callers_base: dict[torch.nn.Parameter, Tensor] = {}  # its values from before they were rounded in place

    @property
    def holds_bf16(self) -> bool:
        """Whether frozen models and an adapter's base take 2 bytes a weight."""
        return self.bf16 and self.takes_bf16_weights

    @abstractmethod
    def place(self, model: Unplaced, trainable: bool) -> Placement:
        """Lay a model out over the ranks, from `model.units(device)`. The trainable one gets `self.optimizer` here."""

    @abstractmethod
    def backward(self, loss: Tensor) -> None:
        """Add one micro-batch's gradient. `loss` is its share of the step's: shares are summed, also over ranks."""

    @abstractmethod
    def step(self, learning_rate: float) -> float:
        """Clip, apply and clear the gradient, and return its norm. A gradient that is not finite is only cleared."""

    def make_optimizer(self, root: torch.nn.Module) -> torch.optim.Optimizer:
        """The optimizer that the flags ask for, on the trainable weights of `root`."""
        return make_optimizer([weight for weight in root.parameters() if weight.requires_grad], self.options)

    def moments(self, name: str) -> dict[torch.nn.Parameter, Piece]:
        """This rank's pieces of AdamW's state `name`. As it is here, they are laid out as their weights are."""
        placement = self.policy.placement
        weights = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        states: dict[Any, Any] = {weight: adam_state(self.optimizer, weight)[name] for weight in weights}
        return {weight: Piece(placement.start(weight), placement.local(state)) for weight, state in states.items()}

    def restored(self, updates: int) -> None:
        """A checkpoint, made after so many updates, has been written into the weights' parts and the moments."""
        for state in self.optimizer.state.values():
            if "step" in state:
                state["step"].fill_(updates)

    def load_policy(self, source: Any) -> None:
        """Make `self.policy` and its optimizer from a Hub id, a folder or a model object."""
        model, self._fresh_adapter = load_trainable(source, self.options, self.ranks, self.holds_bf16)
        is_object = not isinstance(source, str)
        if is_object and not self.in_place:
            self._callers_model = model.module
            model = Unplaced.copy_of(model.module, model.module.get_parameter)
        if self.holds_bf16:
            base = base_names(model.module)
            model.hold_in_bf16(base)
            if is_object and self.in_place:
                self._callers_base = _values_that_bf16_would_round(model.module, base)
        self.policy = self._prepare(model, trainable=True)
        if self._takes_cpu_short_cuts(self.policy) and not self.recompute and not self.bf16:
            self._patched += make_lean(self.policy.lm)
        log.info(
            "Training %s weights on %s in %s, with gradient checkpointing %s.",
            f"{sum(weight.numel() for weight in self.policy.outline.parameters() if weight.requires_grad):,}",
            self.ranks.device.type,
            "bf16" if self.bf16 else "float32",
            "on" if self.recompute else "off",
        )

    def frozen(self, source: Any, kind: Any = AutoModelForCausalLM) -> Model:
        """Prepare a model that is only ever read: in eval mode, with no optimizer and no checkpointing.

        Every such model comes through here. `source` is a model, or a name for the transformers class `kind` to load.
        """
        model = source
        if not isinstance(source, Unplaced):
            model = load_frozen(source, self.options, self.ranks, kind, self.holds_bf16)
        model.module.eval().requires_grad_(False)
        if self.holds_bf16:
            model.hold_in_bf16(name for name, _ in model.module.named_parameters())
        prepared = self._prepare(model, trainable=False)
        if self.options.offload_frozen_models:
            return replace(prepared, parking=Parking(prepared.parts(), self.ranks.device))
        return prepared

    def reference(self, source: Any = None, moving: bool = False) -> Model:
        """The model `source`, or else the policy as it is now. Only `move` changes it, and only if `moving`."""
        policy = self.policy
        if source is None and self._fresh_adapter and not moving:
            return replace(policy, adapter_off=True)
        if source is None and policy.has_adapter:
            return replace(policy, adapter={name: x.clone() for name, x in policy.parts(trainable=True).items()})
        is_copy = source is None
        if is_copy:
            source = Unplaced.copy_of(policy.outline, policy.whole)
            source.module.set_attn_implementation(policy.lm.config._attn_implementation)
        reference = self.frozen(source)
        if moving and (policy.has_adapter or _shapes(reference) != _shapes(policy)):
            raise UserError(
                "--sync_ref_model mixes the policy into --ref_model weight by weight, so both have to be of one "
                "architecture and size, without LoRA. Drop one of the two flags."
            )
        if moving and self.holds_bf16:  # in bf16, a small move would be rounded away
            masters = {name: part.to("cpu", torch.float32) for name, part in reference.parts().items()}
            reference = replace(reference, masters=masters)
            if is_copy:
                self.move(reference, 1.0)  # so that they begin unrounded
        return reference

    def move(self, reference: Model, share: float) -> None:
        """Make the reference `share` of the policy and the rest of itself."""
        targets = self.policy.parts()
        is_whole = not reference.adapter and not reference.placement.split
        for name, part in reference.exact_parts().items():
            target = self.policy.whole(name) if is_whole else targets[name]
            if part.shape != target.shape:  # ZeRO-3's shards end in padding, which its master weights leave out
                part = part[: len(target)]
            part.lerp_(target.to(part), share)
        reference.refresh()

    def discard(self, model: Model) -> None:
        """Let go of a frozen model."""
        if model.placement is not self.policy.placement:
            for module in set(model.module.modules()).intersection(self._patched):
                self._patched.remove(module)
                del module.forward
            self._placements.remove(model.placement)
            model.placement.close()

    def stream(self) -> Iterator[tuple[str, Tensor]]:
        """The policy's weights, one at a time and whole, under their names in a checkpoint and with LoRA merged."""
        return stream_weights(self.policy)

    def stream_as(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """`stream` with its matrices in `dtype`, which is also what they are gathered in."""
        if type(self).stream is _OWN_STREAM:
            return stream_weights(self.policy, dtype)
        return ((name, x.to(dtype) if x.ndim > 1 and x.is_floating_point() else x) for name, x in self.stream())

    def save(self, folder: Path, dtype: str) -> None:
        """Write the policy, or its adapter, from the first rank."""
        save_model(self.policy, folder, dtype)

    def hand_back(self) -> None:
        """If a copy of the caller's model object was trained, give that object the trained weights."""
        if self._callers_model is not None:
            for name, weight in self._callers_model.named_parameters():
                if weight.requires_grad:
                    weight.data.copy_(self.policy.whole(name))

    def close(self) -> None:
        """Undo what training attached to the models. It involves no other rank, so it is safe after an error."""
        while self._patched:
            del self._patched.pop().forward
        while self._placements:
            self._placements.pop().close()
        while self._callers_base:
            weight, values = self._callers_base.popitem()
            weight.data = values.to(weight.device)

    def _prepare(self, model: Unplaced, trainable: bool) -> Model:
        before = outline(model.module)
        self._placements.append(self.place(model, trainable))
        placement = self._placements[-1]
        prepared = Model(
            module=model.module,
            outline=before,
            weights=dict(model.module.named_parameters()),
            placement=placement,
            ranks=self.ranks,
            bf16=self.bf16,
            gather=self.options.gather_for_generation,
            casts=self.holds_bf16 or (self.bf16 and not placement.split),
            compiled=self.options.torch_compile and self.compiles,
            checksums=model.checksums,
        )
        self._patch(prepared, checkpointing=trainable and self.recompute)
        if prepared.placement.split:
            held, whole = (sum(map(Tensor.numel, x)) for x in (prepared.parts().values(), before.parameters()))
            log.info("A rank holds %.0f%% of %s.", 100 * held / whole, "the policy" if trainable else "a frozen model")
        return prepared

    def _patch(self, model: Model, checkpointing: bool) -> None:
        if checkpointing or model.casts or model.compiled:
            self._patched += wrap_layers(model.lm, checkpointing, model.compiled)
        if self.bf16:
            self._patched += follow_autocast(model.lm)
        if self.options.fast_kernels and self.ranks.device.type == "cuda":
            self._patched += fuse_rms_norms(model.lm)
        if self._takes_cpu_short_cuts(model):
            self._patched += multiply_with_onednn(model.module)

    def _takes_cpu_short_cuts(self, model: Model) -> bool:
        on_cpu = self.ranks.device.type == "cpu"
        return self.options.fast_kernels and on_cpu and not model.placement.split and not model.compiled


_OWN_STREAM = Sharder.stream  # a plug-in may have another


def _values_that_bf16_would_round(module: Any, names: list[str]) -> dict[torch.nn.Parameter, Tensor]:
    weights = map(module.get_parameter, names)
    return {weight: weight.detach().cpu() for weight in weights if weight.dtype in (torch.float32, torch.float16)}


def _shapes(model: Model) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in model.outline.named_parameters()}
