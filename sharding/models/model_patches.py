"""Choosing the `forward` patches of a prepared model: those that save activation memory, casting and fast paths."""

from __future__ import annotations

from collections.abc import Iterable

from sharding.activations.activation_offloading import offload_activations
from sharding.activations.gradient_checkpointing import wrap_layers
from sharding.activations.mlp_tiling import MlpTiling
from sharding.activations.selective_checkpointing import checkpoint_selectively
from sharding.cpu.onednn_linear import patch_onednn_linear
from sharding.models.forward_patch import ForwardPatch
from sharding.models.fused_layers import fuse_layers
from sharding.models.fused_lora import fuse_lora
from sharding.models.prepared_model import PreparedModel
from sharding.models.qlora import follow_autocast


class ModelPatches:
    """The `forward` patches on all of one Sharder's models, kept so that they can be undone."""

    def __init__(self) -> None:
        self._patches: list[ForwardPatch] = []  # oldest first

    def add(self, patches: Iterable[ForwardPatch]) -> None:
        """Keep track of `patches`, which are already applied."""
        self._patches.extend(patches)

    def apply_to(
        self,
        model: PreparedModel,
        *,
        trainable: bool,
        checkpointing: bool,
        fast_kernels: bool,
        offloading: bool,
        lockstep: bool,
    ) -> None:
        """Apply the patches that suit a model's device, precision and layout.

        Args:
            model: A model that has just been placed.
            trainable: Whether it is the policy.
            checkpointing: Whether its layers recompute their activations in the backward pass.
            fast_kernels: Whether to use the device's fast paths.
            offloading: Whether what its layers save for the backward pass goes to the host.
            lockstep: Whether the Sharder's passes involve other ranks.
        """
        # ZeRO-1 and ZeRO-2 need the gradients in one order in all ranks. A compiled layer gives them in another order
        # than one that tiles, and only the ranks with a long micro-batch would tile.
        must_stay_compiled = model.compiled and lockstep and not model.placement.split
        # Tiles are recomputed. Checkpointing does that anyway, and it is faster than copying to the host and back.
        tiles_with_gradients = (checkpointing or offloading) and not must_stay_compiled
        tiling = MlpTiling(model.lm, model.device, tiles_with_gradients)

        if checkpointing or model.casts or model.compiled:
            self.add(wrap_layers(model.lm, checkpointing, model.compiled, tiling.applies_to))
        if model.bf16:
            self.add(follow_autocast(model.lm))
        if fast_kernels:
            self._apply_fast_paths(model, saves_activations=trainable and not checkpointing)
        # These two come last, as they wrap whatever `forward` a module has.
        self.add(tiling.patch())
        if offloading:
            self.add(offload_activations(model.lm, model.device))

    def _apply_fast_paths(self, model: PreparedModel, saves_activations: bool) -> None:
        if model.device.type == "cuda":
            self.add(fuse_layers(model.lm, model.device, model.bf16))
            if model.has_adapter and not model.placement.split and not model.compiled:
                self.add(fuse_lora(model.lm))
        if model.device.type == "cpu" and not model.placement.split and not model.compiled:
            self.add(patch_onednn_linear(model.module))
            if saves_activations and not model.bf16:
                self.add(checkpoint_selectively(model.lm))

    def undo_for(self, model: PreparedModel) -> None:
        """Undo the patches on the modules of `model`, and keep those of other models."""
        modules = set(model.module.modules())
        for patch in reversed(self._patches):
            if patch.module in modules:
                patch.undo()
        self._patches = [patch for patch in self._patches if patch.module not in modules]

    def undo_all(self) -> None:
        """Undo the patches of every model."""
        while self._patches:
            self._patches.pop().undo()
