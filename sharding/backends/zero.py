"""DeepSpeed's ZeRO. Stage 1 splits the optimizer's state, stage 2 the gradients too, and stage 3 the weights too."""

from __future__ import annotations

import copy
import logging
import math
import os
import warnings
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any, ClassVar

import torch
from torch import Tensor

from sharding.base import Sharder
from sharding.errors import UserError
from sharding.launch.deepspeed_json import for_engine, read_json
from sharding.launch.environment import deepspeed_offloads
from sharding.launch.ranks import Ranks
from sharding.models.layers import separable_layers
from sharding.models.optimizer import adam_state, set_learning_rate
from sharding.models.placement import Piece, Placement
from sharding.models.unplaced import Unplaced
from sharding.options import Options


def _start_deepspeed(ranks: Ranks) -> Any:
    if find_spec("deepspeed") is None:
        raise UserError("ZeRO needs DeepSpeed. Install the extra, pip install '.[deepspeed]', or use --sharding fsdp2.")
    ranks.join()
    os.environ.setdefault("DS_ACCELERATOR", ranks.device.type)
    os.environ.setdefault("LOCAL_RANK", str(ranks.device.index or 0))
    import deepspeed

    # On a CPU it would compile this for minutes, and a build that is killed leaves a lock that hangs the next start.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.utils.logger.setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)  # DeepSpeed's calls
    deepspeed.init_distributed(torch.distributed.get_backend())
    ranks.apply_timeout(deepspeed.utils.groups._clone_world_group())
    return deepspeed


def engine_config(stage: int, options: Options) -> dict[str, Any]:
    config = read_json(options.deepspeed) if options.deepspeed else {}
    zero = deepspeed_offloads() | config.get("zero_optimization", {}) | {"stage": stage}
    for name in ("offload_optimizer", "offload_param") if options.cpu_offload else ():
        zero[name] = zero.get(name, {}) | {"device": "cpu"}
    if stage < 3:
        zero.pop("offload_param", None)  # there are no parts to offload
    if stage == 1:
        zero["overlap_comm"] = False  # gradients are summed at the step, with no backward pass left to overlap
    return for_engine(config | {"zero_optimization": zero}) | {
        "train_micro_batch_size_per_gpu": 1,  # only for its statistics
        "gradient_accumulation_steps": 1,  # or it would divide the loss by this
        "managed_gradient_accumulation": False,  # a step has as many micro-batches as it needs
        "gradient_clipping": options.max_grad_norm,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }


_MIXED_PRECISION = {
    "bf16": {"enabled": True},
    "communication_data_type": "fp32",
    "data_types": {"grad_accum_dtype": "fp32", "keep_in_fp32_modules": []},
}


def scaled_buckets(lm: Any) -> dict[str, int]:
    """Bucket sizes, in weights, of about one layer. DeepSpeed's own are fixed, and hold all of a small model."""
    total = sum(weight.numel() for weight in lm.parameters())
    layers = [sum(weight.numel() for weight in layer.parameters()) for layer in separable_layers(lm)]
    layer = min(max(layers, default=total), 500_000_000)
    return {
        "reduce_bucket_size": layer,
        "stage3_prefetch_bucket_size": layer,
        "stage3_max_live_parameters": 2 * layer,
        "stage3_max_reuse_distance": 2 * layer,
        "stage3_param_persistence_threshold": min(layer // 1000, 100_000),
        "sub_group_size": layer,
    }


class _Zero(Sharder):
    supports = frozenset({"cpu_offload", "deepspeed"})
    takes_bf16_weights = True
    separate_masters = True
    stage: ClassVar[int]

    def __init__(self, options: Options, ranks: Ranks) -> None:
        super().__init__(options, ranks)
        self.config = engine_config(self.stage, options)
        if self.bf16:
            self.config |= _MIXED_PRECISION
        self.deepspeed = _start_deepspeed(ranks)
        try:
            self.deepspeed.DeepSpeedConfig(copy.deepcopy(self.config))
        except (AssertionError, TypeError, ValueError) as error:
            raise UserError(f"DeepSpeed refuses its config: {error}\nMend {options.deepspeed}.") from error

    def _config_for(self, lm: Any) -> dict[str, Any]:
        """The config with buckets for this model, where the user's file gives none."""
        config = copy.deepcopy(self.config)
        zero = config["zero_optimization"]
        for name, size in scaled_buckets(lm).items():
            if name.removeprefix("stage3_") not in zero:  # DeepSpeed takes both spellings
                zero.setdefault(name, size)
        return config

    def _engine(self, root: torch.nn.Module, optimizer: torch.optim.Optimizer | None, config: dict[str, Any]) -> Any:
        if optimizer:
            optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]
        engine, *_ = self.deepspeed.initialize(model=root, optimizer=optimizer, config=config)
        if optimizer:
            self.engine, self.optimizer = engine, optimizer
        return engine

    def place(self, model: Unplaced, trainable: bool) -> Placement:
        from sharding.backends.partitioned import Engine

        root = model.whole(self.ranks.device)
        if not trainable:
            return Placement(root)
        exact = {}
        for weight in self._weights_to_round(root):
            exact[weight] = Piece(0, weight.detach().flatten()) if weight.requires_grad else self._own_shard(weight)
        engine = self._engine(root, self.make_optimizer(root), self._config_for(root.lm))
        return Engine(engine, self._masters(exact))

    def _weights_to_round(self, module: torch.nn.Module) -> list[torch.nn.Parameter]:
        return [weight for weight in module.parameters() if self.bf16 and weight.dtype == torch.float32]

    def _own_shard(self, weight: Tensor) -> Piece:
        """A copy on the host of the run of the weight that ZeRO-3 gives this rank, without padding."""
        length = math.ceil(weight.numel() / self.ranks.size)
        start = self.ranks.rank * length
        return Piece(start, weight.detach().flatten()[start : start + length].to("cpu", copy=True))

    def _masters(self, exact: dict[torch.nn.Parameter, Piece]) -> dict[torch.nn.Parameter, Piece]:
        """This rank's float32 shards. DeepSpeed makes its own from the rounded weights, so they get `exact` values."""
        if not exact:
            return {}
        masters = dict(exact)
        for flat, weight, start, span in self._own_runs():
            known = exact[weight]
            masters[weight] = Piece(start, flat.detach()[span])
            masters[weight].values.copy_(known.values[start - known.start :][: span.stop - span.start])
        return masters

    def backward(self, loss: Tensor) -> None:
        self.engine.backward(loss * self.ranks.size)  # DeepSpeed takes the ranks' mean

    def step(self, learning_rate: float) -> float:
        set_learning_rate(self.optimizer, learning_rate)
        self.engine.step()
        return float(self.engine.get_global_grad_norm()) if self.engine.was_step_applied() else math.nan

    def moments(self, name: str) -> dict[torch.nn.Parameter, Piece]:
        return {
            weight: Piece(start, adam_state(self.optimizer, flat)[name][span])
            for flat, weight, start, span in self._own_runs()
            if span.start < span.stop
        }

    def _own_runs(self) -> Iterator[tuple[Tensor, Any, int, slice]]:
        """(flat, weight, start, span) for each trained weight: `flat[span]` is this rank's run of it from `start`.

        `flat` is one of the optimizer's float32 tensors. The span is empty where other ranks hold all of the weight.
        Here a group's weights lie end to end, and a rank has one run of the group.
        """
        zero = self.engine.optimizer
        if hasattr(zero, "bf16_groups"):  # stage 1 in bf16 has an optimizer class of its own
            groups = zip(zero.fp32_groups_flat_partition, zero.bf16_groups, zero.bf16_groups_flat, strict=True)
        else:
            groups = zip(zero.single_partition_of_fp32_groups, zero.bit16_groups, zero.bit16_groups_flat, strict=True)
        for flat, weights, whole in groups:
            own_start = whole.storage_offset() + self.ranks.rank * (len(whole) // self.ranks.size)
            for weight in weights:
                offset = weight.storage_offset() - own_start  # where the weight begins, counted from the start of flat
                first = min(max(offset, 0), len(flat))
                last = min(max(offset + weight.numel(), 0), len(flat))
                yield flat, weight, max(first - offset, 0), slice(first, last)

    def restored(self, updates: int) -> None:
        super().restored(updates)
        if not self.bf16:  # in bf16 the checkpoint has gone straight into the masters
            self.engine.optimizer.refresh_fp32_params()


class Zero1(_Zero):
    stage = 1
    splits = ("optimizer",)


class Zero2(_Zero):
    stage = 2
    splits = ("optimizer", "gradients")


class Zero3(_Zero):
    stage = 3
    splits = ("optimizer", "gradients", "weights")
    compiles = False

    def __init__(self, options: Options, ranks: Ranks) -> None:
        super().__init__(options, ranks)
        self._linear = torch.nn.functional.linear

    def place(self, model: Unplaced, trainable: bool) -> Placement:
        from sharding.backends.partitioned import Partitioned

        # These two need the weights' shapes, which partitioning takes away.
        optimizer = self.make_optimizer(model.root) if trainable else None
        config = self._config_for(model.root.lm)
        dtype = torch.bfloat16 if self.bf16 else torch.float32
        exact = {}
        for unit in model.units(self.ranks.device):
            for weight in self._weights_to_round(unit):
                exact[weight] = self._own_shard(weight)
                weight.data = weight.data.to(dtype)
            self.deepspeed.zero.Init(module=unit, config_dict_or_path=copy.deepcopy(config), dtype=dtype)
        engine = self._engine(model.root, optimizer, config)
        return Partitioned(engine, self._masters(exact))

    def _own_runs(self) -> Iterator[tuple[Tensor, Any, int, slice]]:
        """Here the rank's shards of a group's weights lie end to end, each padded to the other ranks' length."""
        zero = self.engine.optimizer
        for flat, weights in zip(zero.fp32_partitioned_groups_flat, zero.fp16_groups, strict=True):
            offset = 0
            for weight in weights:
                padded = weight.ds_tensor.numel()
                start = self.ranks.rank * padded
                length = min(max(weight.ds_numel - start, 0), padded)
                yield flat, weight, start, slice(offset, offset + length)
                offset += padded

    def close(self) -> None:
        super().close()
        torch.nn.functional.linear = self._linear  # DeepSpeed has replaced it for the whole process
