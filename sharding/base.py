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
from sharding.models.layers import checkpoint_layers
from sharding.models.lean import make_lean
from sharding.models.loading import load_frozen, load_trainable
from sharding.models.model import Model
from sharding.models.optimizer import adam_state, make_optimizer
from sharding.models.placement import Piece, Placement
from sharding.models.products import multiply_with_onednn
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
    lockstep: ClassVar[bool] = True  # passes involve other ranks, so each rank has to make the same number
    in_place: ClassVar[bool] = False  # `place` leaves a model usable, so a caller's object need not be copied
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
        self.recompute = cuda if options.gradient_checkpointing is None else options.gradient_checkpointing
        self._patched: list[Any] = []  # modules with a `forward` of ours
        self._placements: list[Placement] = []
        self._callers_model: Any = None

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
        model, self._fresh_adapter = load_trainable(source, self.options, self.ranks)
        if not isinstance(source, str) and not self.in_place:
            self._callers_model = model.module
            model = Unplaced.copy_of(model.module, model.module.get_parameter)
        self.policy = self._prepare(model, trainable=True)
        if self.recompute:
            self._patched += checkpoint_layers(self.policy.lm)
        elif self._takes_cpu_short_cuts(self.policy):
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
        model = source if isinstance(source, Unplaced) else load_frozen(source, self.options, self.ranks, kind)
        model.module.eval().requires_grad_(False)
        return self._prepare(model, trainable=False)

    def reference(self, source: Any = None, moving: bool = False) -> Model:
        """The model `source`, or else the policy as it is now. Only `move` changes it, and only if `moving`."""
        policy = self.policy
        if source is not None:
            reference = self.frozen(source)
            if moving and (policy.has_adapter or _shapes(reference) != _shapes(policy)):
                raise UserError(
                    "--sync_ref_model mixes the policy into --ref_model weight by weight, so both have to be of one "
                    "architecture and size, without LoRA. Drop one of the two flags."
                )
            return reference
        if self._fresh_adapter and not moving:
            return replace(policy, adapter_off=True)
        if policy.has_adapter:
            return replace(policy, adapter={name: x.clone() for name, x in policy.parts(trainable=True).items()})
        copy = Unplaced.copy_of(policy.outline, policy.whole)
        copy.module.set_attn_implementation(policy.lm.config._attn_implementation)
        return self.frozen(copy)

    def move(self, reference: Model, share: float) -> None:
        """Make the reference `share` of the policy and the rest of itself. No weight leaves its rank."""
        targets = self.policy.parts()
        for name, part in (reference.adapter or reference.parts()).items():
            part.lerp_(targets[name], share)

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

    def _prepare(self, model: Unplaced, trainable: bool) -> Model:
        before = outline(model.module)
        self._placements.append(self.place(model, trainable))
        prepared = Model(
            module=model.module,
            outline=before,
            weights=dict(model.module.named_parameters()),
            placement=self._placements[-1],
            ranks=self.ranks,
            bf16=self.bf16,
            gather=self.options.gather_for_generation,
        )
        if self._takes_cpu_short_cuts(prepared):
            self._patched += multiply_with_onednn(prepared.module)
        if prepared.placement.split:
            held, whole = (sum(map(Tensor.numel, x)) for x in (prepared.parts().values(), before.parameters()))
            log.info("A rank holds %.0f%% of %s.", 100 * held / whole, "the policy" if trainable else "a frozen model")
        return prepared

    def _takes_cpu_short_cuts(self, model: Model) -> bool:
        return self.options.fast_kernels and self.ranks.device.type == "cpu" and not model.placement.split


def _shapes(model: Model) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in model.outline.named_parameters()}
