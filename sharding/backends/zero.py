"""DeepSpeed's ZeRO. Stage 1 shards the optimizer's state, stage 2 the gradients too, and stage 3 the weights too."""

from __future__ import annotations

import copy
import logging
import math
import os
import warnings
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from sharding.backends.zero_waiting_passes import WaitingPasses
from sharding.distributed.accelerate_config import deepspeed_offloads
from sharding.distributed.deepspeed_json import read_deepspeed_json, without_flag_keys
from sharding.distributed.ranks import Ranks
from sharding.errors import UserError
from sharding.models.layers import separable_layers
from sharding.models.placement import Piece, Placement
from sharding.models.unsharded_model import UnshardedModel
from sharding.optimizer import adam_state, set_learning_rate
from sharding.options import SharderOptions
from sharding.sharder import Sharder

_BF16_CONFIG = {
    "bf16": {"enabled": True},
    "communication_data_type": "fp32",
    "data_types": {"grad_accum_dtype": "fp32", "keep_in_fp32_modules": []},
}


def _init_deepspeed(ranks: Ranks) -> Any:
    """Import DeepSpeed, connect it to the run's process group, and return the module."""
    if find_spec("deepspeed") is None:
        raise UserError("ZeRO needs DeepSpeed. Install the extra, pip install '.[deepspeed]', or use --sharding fsdp2.")
    ranks.join()
    os.environ.setdefault("DS_ACCELERATOR", ranks.device.type)
    os.environ.setdefault("LOCAL_RANK", str(ranks.device.index or 0))
    import deepspeed

    # On a CPU it would compile this op for minutes, and a build that is killed leaves a lock that hangs the next start.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.utils.logger.setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)  # DeepSpeed's calls
    deepspeed.init_distributed(torch.distributed.get_backend())
    ranks.apply_timeout(deepspeed.utils.groups._clone_world_group())
    return deepspeed


def engine_config(stage: int, options: SharderOptions) -> dict[str, Any]:
    """The config for `deepspeed.initialize`: the user's JSON, with the launcher's settings and the flags applied."""
    user_config = read_deepspeed_json(options.deepspeed) if options.deepspeed else {}
    zero_config = deepspeed_offloads() | user_config.get("zero_optimization", {}) | {"stage": stage}
    if options.cpu_offload:
        for name in ("offload_optimizer", "offload_param"):
            zero_config[name] = zero_config.get(name, {}) | {"device": "cpu"}
    if stage < 3:
        zero_config.pop("offload_param", None)  # there are no weight shards to offload
    if stage == 1:
        zero_config["overlap_comm"] = False  # gradients are reduced at the step, with no backward pass left to overlap
    config = without_flag_keys(user_config | {"zero_optimization": zero_config})
    return config | {
        "train_micro_batch_size_per_gpu": 1,  # only for DeepSpeed's statistics
        "gradient_accumulation_steps": 1,  # or it would divide the loss by this
        "managed_gradient_accumulation": False,  # a step has as many micro-batches as it needs
        "gradient_clipping": options.max_grad_norm,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }


def default_bucket_sizes(lm: Any) -> dict[str, int]:
    """Bucket sizes, in weights, of about one layer. DeepSpeed's own are fixed, and would hold all of a small model."""
    layer_sizes = [_count_weights(layer) for layer in separable_layers(lm)]
    largest_layer = max(layer_sizes, default=_count_weights(lm))
    bucket_size = min(largest_layer, 500_000_000)
    return {
        "reduce_bucket_size": bucket_size,
        "stage3_prefetch_bucket_size": bucket_size,
        "stage3_max_live_parameters": 2 * bucket_size,
        "stage3_max_reuse_distance": 2 * bucket_size,
        "stage3_param_persistence_threshold": min(bucket_size // 1000, 100_000),
        "sub_group_size": bucket_size,
    }


def _count_weights(module: torch.nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


class _OptimizerShard(NamedTuple):
    """Where DeepSpeed's optimizer keeps this rank's shard of one trained weight: in `flat[span]`."""

    weight: Any
    start: int  # the index in the flattened weight at which the shard begins
    flat: Tensor  # this rank's float32 master weights for one parameter group, end to end
    span: slice  # empty if other ranks hold all of the weight


class _Zero(Sharder):
    """What the three stages share. Its `place` and `_optimizer_shards` are those of stages 1 and 2."""

    supports = frozenset({"load_in_4bit", "cpu_offload", "deepspeed"})
    interleaves_passes = True
    takes_bf16_weights = True
    packs_4bit = True
    separate_masters = True
    stage: ClassVar[int]

    def __init__(self, options: SharderOptions, ranks: Ranks) -> None:
        super().__init__(options, ranks)
        self.config = engine_config(self.stage, options)
        if self.bf16:
            self.config |= _BF16_CONFIG
        self.deepspeed = _init_deepspeed(ranks)
        try:
            self.deepspeed.DeepSpeedConfig(copy.deepcopy(self.config))
        except (AssertionError, TypeError, ValueError) as error:
            raise UserError(f"DeepSpeed refuses its config: {error}\nFix {options.deepspeed}.") from error

    def place(self, model: UnshardedModel, trainable: bool) -> Placement:
        from sharding.backends.zero_placement import ZeroPlacement

        root = model.whole(self.ranks.device)
        if not trainable:
            return Placement(root)
        unrounded = {}
        for weight in self._weights_to_round(root):
            if weight.requires_grad:  # which range of it this rank gets is known only once the engine exists
                unrounded[weight] = Piece(0, weight.detach().flatten())
            else:
                unrounded[weight] = self._copy_shard_to_host(weight)
        engine = self._make_engine(root, self.make_optimizer(root), self._config_for(root.lm))
        return ZeroPlacement(engine, self._init_masters(unrounded))

    def backward(self, loss: Tensor) -> None:
        self.engine.backward(loss * self.ranks.size)  # DeepSpeed averages over the ranks, and we want the sum

    def step(self, learning_rate: float) -> float:
        set_learning_rate(self.optimizer, learning_rate)
        self.engine.step()
        if not self.engine.was_step_applied():
            return math.nan
        return float(self.engine.get_global_grad_norm())

    def moments(self, name: str) -> dict[torch.nn.Parameter, Piece]:
        pieces = {}
        for shard in self._optimizer_shards():
            if shard.span.start < shard.span.stop:
                flat_moment = adam_state(self.optimizer, shard.flat)[name]
                pieces[shard.weight] = Piece(shard.start, flat_moment[shard.span])
        return pieces

    def restored(self, updates: int) -> None:
        super().restored(updates)
        if not self.bf16:  # in bf16, the checkpoint was read straight into the master weights
            self.engine.optimizer.refresh_fp32_params()

    def _config_for(self, lm: Any) -> dict[str, Any]:
        """A copy of the config with bucket sizes for this model, where the user's file gives none."""
        config = copy.deepcopy(self.config)
        zero_config = config["zero_optimization"]
        for name, size in default_bucket_sizes(lm).items():
            if name.removeprefix("stage3_") not in zero_config:  # DeepSpeed takes both spellings
                zero_config.setdefault(name, size)
        return config

    def _make_engine(
        self, root: torch.nn.Module, optimizer: torch.optim.Optimizer | None, config: dict[str, Any]
    ) -> Any:
        """Wrap `root` in a DeepSpeed engine. The one with an optimizer is the policy's, and becomes `self.engine`."""
        if optimizer:
            optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]
        engine, *_ = self.deepspeed.initialize(model=root, optimizer=optimizer, config=config)
        if optimizer:
            self.engine = engine
            self.optimizer = optimizer
        return engine

    def _weights_to_round(self, module: torch.nn.Module) -> list[torch.nn.Parameter]:
        """The float32 weights of `module` that the engine will hold in bf16."""
        if not self.bf16:
            return []
        return [weight for weight in module.parameters() if weight.dtype == torch.float32]

    def _copy_shard_to_host(self, weight: Tensor) -> Piece:
        """Copy the range of the flattened weight that ZeRO-3 would give this rank, without padding."""
        length = math.ceil(weight.numel() / self.ranks.size)
        start = self.ranks.rank * length
        return Piece(start, weight.detach().flatten()[start : start + length].to("cpu", copy=True))

    def _init_masters(self, unrounded: dict[torch.nn.Parameter, Piece]) -> dict[torch.nn.Parameter, Piece]:
        """Return this rank's float32 shard of each weight that the engine holds in bf16.

        DeepSpeed makes the master weights of trained weights from their bf16 values, so they are overwritten here with
        the `unrounded` ones. A frozen weight has none in DeepSpeed, and keeps its `unrounded` shard.
        """
        if not unrounded:
            return {}
        masters = dict(unrounded)
        for shard in self._optimizer_shards():
            source = unrounded[shard.weight]
            master = shard.flat.detach()[shard.span]
            offset = shard.start - source.start
            length = shard.span.stop - shard.span.start
            master.copy_(source.values[offset:][:length])
            masters[shard.weight] = Piece(shard.start, master)
        return masters

    def _optimizer_shards(self) -> Iterator[_OptimizerShard]:
        """Locate this rank's shard of each trained weight.

        In stages 1 and 2, a parameter group's weights lie end to end in one buffer, and a rank owns one range of that.
        """
        zero = self.engine.optimizer
        if hasattr(zero, "bf16_groups"):  # stage 1 in bf16 has an optimizer class of its own
            groups = zip(zero.fp32_groups_flat_partition, zero.bf16_groups, zero.bf16_groups_flat, strict=True)
        else:
            groups = zip(zero.single_partition_of_fp32_groups, zero.bit16_groups, zero.bit16_groups_flat, strict=True)
        for flat, weights, group_buffer in groups:
            partition_size = len(group_buffer) // self.ranks.size
            partition_start = group_buffer.storage_offset() + self.ranks.rank * partition_size
            for weight in weights:
                offset = weight.storage_offset() - partition_start  # of the weight in `flat`; it can lie outside
                span_start = _clamp(offset, len(flat))
                span_stop = _clamp(offset + weight.numel(), len(flat))
                start = max(span_start - offset, 0)
                yield _OptimizerShard(weight, start, flat, slice(span_start, span_stop))


def _clamp(value: int, maximum: int) -> int:
    return min(max(value, 0), maximum)


class Zero1(_Zero):
    """ZeRO stage 1, which shards the optimizer's state."""

    stage = 1
    splits = ("optimizer",)


class Zero2(_Zero):
    """ZeRO stage 2, which shards the optimizer's state and the gradients."""

    stage = 2
    splits = ("optimizer", "gradients")


class Zero3(_Zero):
    """ZeRO stage 3, which shards the optimizer's state, the gradients, and the weights of every model."""

    stage = 3
    splits = ("optimizer", "gradients", "weights")
    compiles = False

    def __init__(self, options: SharderOptions, ranks: Ranks) -> None:
        super().__init__(options, ranks)
        self._original_linear = torch.nn.functional.linear

    def place(self, model: UnshardedModel, trainable: bool) -> Placement:
        from sharding.backends.zero_placement import Zero3Placement

        # These two need the weights' shapes, which partitioning takes away.
        optimizer = self.make_optimizer(model.root) if trainable else None
        config = self._config_for(model.root.lm)

        dtype = torch.bfloat16 if self.bf16 else torch.float32
        unrounded = {}
        for unit in model.units(self.ranks.device):
            for weight in self._weights_to_round(unit):
                unrounded[weight] = self._copy_shard_to_host(weight)
                weight.data = weight.data.to(dtype)
            self.deepspeed.zero.Init(module=unit, config_dict_or_path=copy.deepcopy(config), dtype=dtype)
        engine = self._make_engine(model.root, optimizer, config)
        if trainable:
            self._waiting_passes = WaitingPasses(model.root)
        return Zero3Placement(engine, self._init_masters(unrounded))

    def backward(self, loss: Tensor) -> None:
        self._waiting_passes.resume_latest()
        super().backward(loss)

    def step(self, learning_rate: float) -> float:
        self._waiting_passes.clear()
        return super().step(learning_rate)

    def close(self) -> None:
        super().close()
        torch.nn.functional.linear = self._original_linear  # DeepSpeed has replaced it for the entire process

    def _optimizer_shards(self) -> Iterator[_OptimizerShard]:
        """In stage 3, a rank's shards of a group's weights lie end to end, each padded to the other ranks' length."""
        zero = self.engine.optimizer
        for flat, weights in zip(zero.fp32_partitioned_groups_flat, zero.fp16_groups, strict=True):
            offset = 0
            for weight in weights:
                padded_length = weight.ds_tensor.numel()
                start = self.ranks.rank * padded_length
                length = _clamp(weight.ds_numel - start, padded_length)
                yield _OptimizerShard(weight, start, flat, slice(offset, offset + length))
                offset += padded_length
