"""The Sharder interface, and the behaviour that all Sharders share."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from sharding.distributed.ranks import Ranks
from sharding.distributed.sequence_parallel import SequenceParallelGroup
from sharding.errors import UserError
from sharding.models.callers_model import CallersModel
from sharding.models.host_offload import HostOffload
from sharding.models.loading import load_frozen, load_trainable
from sharding.models.lora import base_weight_names
from sharding.models.model_patches import ModelPatches
from sharding.models.placement import Piece, Placement
from sharding.models.prepared_model import PreparedModel
from sharding.models.sequence_classifier import ScalarHeadOptions
from sharding.models.unsharded_model import UnshardedModel, meta_copy
from sharding.optimizer import adam_state, make_optimizer, optimized_weights
from sharding.options import BNB_OPTIMIZERS, SharderOptions
from sharding.state.save_pretrained import save_model
from sharding.state.weight_stream import cast_matrices, stream_weights

log = logging.getLogger("policy_zoo")


class Sharder(ABC):
    """Holds the policy, its optimizer and the frozen models, laid out over the ranks.

    Every rank makes the same calls in the same order. A back end implements `place`, `backward` and `step`, and sets
    the class attributes that differ for it. `python -m sharding.conformance` checks one against plain torch.

    Args:
        options: The layout, precision, optimizer and LoRA settings.
        ranks: The run's processes, already entered as a context.

    Attributes:
        supports: Which of the flags in `sharding.options.OPTIONAL` the back end accepts. With "bnb_optimizers"
            among them, it accepts 8-bit and paged AdamW, which need unsharded weights.
        splits: Which of "weights", "gradients" and "optimizer" it shards. The memory estimate reads this.
        separate_masters: Whether the optimizer has its own copy of the weights. The memory estimate reads this.
        lockstep: Whether forward and backward passes involve other ranks, so that all must make the same number.
            Sequence parallelism sets it on any back end.
        interleaves_passes: Whether a forward pass can wait for its backward pass while later passes run both of theirs.
            If not, the forward pass of a prompt that is kept across micro-batches is made twice.
        in_place: Whether a model is still usable after `place`, so that a caller's model object need not be copied.
        takes_bf16_weights: Whether, with `--bf16`, `place` can take frozen weights in bf16.
        packs_4bit: Whether `place` gets each 4-bit weight as one plain uint8 parameter, with its scales in it, which
            can be sharded as any other. Otherwise it gets bitsandbytes' `Params4bit`.
        compiles: Whether the back end's hooks stay outside the layers, so that `--torch_compile` can trace them.
        options_class: The class of `options`. The `flag` fields of a subclass become command-line flags.
        policy: The model that is trained. `load_policy` sets it.
        optimizer: The policy's optimizer. `place` sets it.
        bf16: Whether forward passes compute in bf16.
        recompute: Whether the policy uses gradient checkpointing. A memory plan may set it before `load_policy`.
    """

    supports: ClassVar[frozenset[str]] = frozenset()
    splits: ClassVar[tuple[str, ...]] = ()
    separate_masters: ClassVar[bool] = False
    lockstep: bool = True
    interleaves_passes: ClassVar[bool] = False
    in_place: ClassVar[bool] = False
    takes_bf16_weights: ClassVar[bool] = False
    packs_4bit: ClassVar[bool] = False
    compiles: ClassVar[bool] = True
    options_class: ClassVar[type[SharderOptions]] = SharderOptions
    policy: PreparedModel
    optimizer: torch.optim.Optimizer

    def __init__(self, options: SharderOptions, ranks: Ranks) -> None:
        self.options = options
        self.ranks = ranks
        on_gpu = ranks.device.type == "cuda"
        gpu_has_bf16 = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
        if options.bf16 and on_gpu and not gpu_has_bf16:
            raise UserError("This GPU has no bf16. Drop --bf16.")
        self.bf16 = gpu_has_bf16 if options.bf16 is None else options.bf16
        self.recompute = bool(options.gradient_checkpointing)
        self._sequence_group = SequenceParallelGroup.of(ranks, options.sequence_parallel_size)
        if self._sequence_group:
            self.lockstep = True
        self._model_patches = ModelPatches()
        self._placements: list[Placement] = []
        self._callers_model = CallersModel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def holds_bf16(self) -> bool:
        """Whether frozen models and an adapter's base are stored in bf16."""
        return self.bf16 and self.takes_bf16_weights

    @abstractmethod
    def place(self, model: UnshardedModel, trainable: bool) -> Placement:
        """Lay a model out over the ranks, and return the Placement that says where its weights are.

        Args:
            model: The model. Its weights get their values from `model.units(device)` or `model.whole(device)`.
            trainable: Whether it is the policy. If so, this method also sets `self.optimizer`.
        """

    @abstractmethod
    def backward(self, loss: Tensor) -> None:
        """Accumulate one micro-batch's gradient. The step's loss is the sum of `loss` over micro-batches and ranks."""

    @abstractmethod
    def step(self, learning_rate: float) -> float:
        """Clip the gradient, take an optimizer step at `learning_rate`, and clear the gradient.

        Returns the gradient's norm before clipping. A gradient that is not finite is cleared without a step.
        """

    def make_optimizer(self, root: torch.nn.Module) -> torch.optim.Optimizer:
        """Build the optimizer that the options ask for, over the trainable weights of `root`."""
        weights = [weight for weight in root.parameters() if weight.requires_grad]
        embeddings = [module.weight for module in root.modules() if isinstance(module, torch.nn.Embedding)]
        can_page = BNB_OPTIMIZERS in self.supports and self.ranks.device.type == "cuda"
        return make_optimizer(weights, self.options, embeddings, can_page)

    def moments(self, name: str) -> dict[torch.nn.Parameter, Piece]:
        """This rank's shard of the AdamW moment `name` ("exp_avg" or "exp_avg_sq"), for each trained weight.

        Override this if the optimizer's state is not sharded in the same way as the weights.
        """
        placement = self.policy.placement
        shards = {}
        for weight in optimized_weights(self.optimizer):
            moment: Any = adam_state(self.optimizer, weight)[name]
            shards[weight] = Piece(placement.start(weight), placement.local(moment))
        return shards

    def restored(self, updates: int) -> None:
        """Finish a resume: the weights and moments now hold a checkpoint made after `updates` optimizer steps."""
        for state in self.optimizer.state.values():
            if isinstance(state.get("step"), Tensor):
                state["step"].fill_(updates)
            elif "step" in state:  # bitsandbytes counts on the host
                state["step"] = updates

    def load_policy(self, source: Any, scalar_head: ScalarHeadOptions | None = None) -> None:
        """Set `self.policy` and `self.optimizer`.

        Args:
            source: A Hub id, a folder or a model object.
            scalar_head: For a critic or a reward model, the head that replaces the LM head.
        """
        loaded = load_trainable(source, self.options, self.ranks, self.holds_bf16, scalar_head, self.packs_4bit)
        model = loaded.model
        self._starts_as_its_base = loaded.starts_as_its_base
        is_object = not isinstance(source, str) and not (scalar_head and scalar_head.copies_source)
        if is_object and not self.in_place:
            model = self._callers_model.copy_for_training(model.module)
        if self.holds_bf16:
            base_names = base_weight_names(model.module)
            model.hold_in_bf16(base_names)
            if is_object and self.in_place:
                self._callers_model.back_up_before_rounding(model.module, base_names)
        prepared = self._prepare(model, trainable=True)
        self.policy = replace(prepared, adapter_layout=loaded.adapter_layout, processor_files=loaded.processor_files)

        trained_count = sum(weight.numel() for weight in self.policy.outline.parameters() if weight.requires_grad)
        log.info(
            "Training %s weights on %s in %s, with gradient checkpointing %s.",
            f"{trained_count:,}",
            self.ranks.device.type,
            "bf16" if self.bf16 else "float32",
            "on" if self.recompute else "off",
        )

    def frozen(self, source: Any, kind: Any = AutoModelForCausalLM) -> PreparedModel:
        """Prepare a model for inference only: in eval mode, with no optimizer and no gradient checkpointing.

        Every frozen model, such as a reference or a reward model, is prepared by this method.

        Args:
            source: A Hub id, a folder, an `UnshardedModel`, or a model object, which is copied.
            kind: The transformers class that loads a Hub id or a folder.
        """
        model = source
        if not isinstance(source, UnshardedModel):
            model = load_frozen(source, self.options, self.ranks, kind, self.holds_bf16, pack_4bit=self.packs_4bit)
        model.module.eval().requires_grad_(False)
        if self.holds_bf16:
            model.hold_in_bf16(name for name, _ in model.module.named_parameters())
        prepared = self._prepare(model, trainable=False)
        if self.options.offload_frozen_models:
            return replace(prepared, parking=HostOffload(prepared.parts(), self.ranks.device))
        return prepared

    def reference(self, source: Any = None, moving: bool = False) -> PreparedModel:
        """Prepare the reference model. Under LoRA, a snapshot of the policy shares the policy's base weights.

        Args:
            source: A model as `frozen` takes it, or None for a snapshot of the policy as it is now.
            moving: Whether `move` will update the reference. Nothing else changes it.
        """
        policy = self.policy
        is_snapshot = source is None
        if is_snapshot and self._starts_as_its_base and not moving:
            return replace(policy, adapter_off=True)  # a new adapter changes nothing, so the base is the snapshot
        if is_snapshot and policy.has_adapter:
            adapter = {name: shard.clone() for name, shard in policy.parts(trainable=True).items()}
            return replace(policy, adapter=adapter)
        if is_snapshot:
            source = UnshardedModel.copy_of(policy.outline, policy.whole)
            source.module.set_attn_implementation(policy.lm.config._attn_implementation)

        reference = self.frozen(source)
        if moving and (policy.has_adapter or _weight_shapes(reference) != _weight_shapes(policy)):
            raise UserError(
                "--sync_ref_model mixes the policy into --ref_model weight by weight, so both have to be of one "
                "architecture and size, without LoRA. Drop one of the two flags."
            )
        if moving and self.holds_bf16:  # in bf16, a small move would be rounded away
            masters = {name: shard.to("cpu", torch.float32) for name, shard in reference.parts().items()}
            reference = replace(reference, masters=masters)
            if is_snapshot:
                self.move(reference, 1.0)  # so that the master weights start from the policy's unrounded values
        return reference

    def move(self, reference: PreparedModel, share: float) -> None:
        """Set the weights of `reference` to `share` * policy + (1 - `share`) * reference, for `--sync_ref_model`."""
        policy_shards = self.policy.parts()
        is_unsharded = not reference.adapter and not reference.placement.split
        for name, shard in reference.exact_parts().items():
            target = self.policy.whole(name) if is_unsharded else policy_shards[name]
            if shard.shape != target.shape:  # ZeRO-3's shards end in padding, which its master weights leave out
                shard = shard[: len(target)]
            shard.lerp_(target.to(shard), share)
        reference.refresh()

    def discard(self, model: PreparedModel) -> None:
        """Release the frozen `model` and undo its patches. A reference that shares the policy's base is ignored."""
        if model.placement is self.policy.placement:
            return
        self._model_patches.undo_for(model)
        self._placements.remove(model.placement)
        model.placement.close()

    def stream(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the policy's unsharded weights one at a time, with LoRA merged, named as in a Hugging Face checkpoint.

        Every rank has to read the stream to its end.
        """
        return stream_weights(self.policy)

    def stream_as(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """Like `stream`, but with the matrices in `dtype`. A back end may cast them before it gathers them."""
        if type(self).stream is _DEFAULT_STREAM:
            return stream_weights(self.policy, dtype)
        return cast_matrices(self.stream(), dtype)

    def save(self, folder: Path, dtype: str) -> None:
        """Save the policy, or its adapter, so that `from_pretrained` loads it. Every rank calls this; rank 0 writes.

        A sequence classifier's adapter is merged, as its base has no head of that size to load it onto.

        Args:
            folder: Where to write.
            dtype: The name of the torch dtype of the saved weights, such as "bfloat16".
        """
        save_model(self.policy, folder, dtype)

    def hand_back(self) -> None:
        """If a copy of the caller's model object was trained, write the trained weights into that object."""
        self._callers_model.receive_trained_weights(self.policy)

    def close(self) -> None:
        """Undo all that training attached to the models. No other rank is involved, so it is safe after an error."""
        self._model_patches.undo_all()
        while self._placements:
            self._placements.pop().close()
        self._callers_model.restore_rounded_weights()

    def _prepare(self, model: UnshardedModel, trainable: bool) -> PreparedModel:
        """Place and patch a model, be it the policy or a frozen one."""
        outline = meta_copy(model.module)
        placement = self.place(model, trainable)
        self._placements.append(placement)
        prepared = PreparedModel(
            module=model.module,
            outline=outline,
            weights=dict(model.module.named_parameters()),
            placement=placement,
            ranks=self.ranks,
            sequence_group=self._sequence_group,
            bf16=self.bf16,
            gather=self.options.gather_for_generation,
            casts=self.holds_bf16 or (self.bf16 and not placement.split),
            compiled=self.options.torch_compile and self.compiles,
            checksums=model.checksums,
        )
        self._model_patches.apply_to(
            prepared,
            trainable=trainable,
            checkpointing=trainable and self.recompute,
            fast_kernels=self.options.fast_kernels,
            offloading=trainable and self.options.activation_offloading,
            lockstep=type(self).lockstep,
        )
        if placement.split:
            local_count = sum(shard.numel() for shard in prepared.parts().values())
            total_count = sum(weight.numel() for weight in outline.parameters())
            role = "the policy" if trainable else "a frozen model"
            log.info("A rank holds %.0f%% of %s.", 100 * local_count / total_count, role)
        return prepared


_DEFAULT_STREAM = Sharder.stream  # `stream_as` has to respect a plug-in that overrides `stream`


def _weight_shapes(model: PreparedModel) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in model.outline.named_parameters()}
