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


class _Zero(Sharder):
    supports = frozenset({"cpu_offload", "deepspeed"})
    stage: ClassVar[int]

    def __init__(self, options: Options, ranks: Ranks) -> None:
        super().__init__(options, ranks)
        self.config = engine_config(self.stage, options)
        self.deepspeed = _start_deepspeed(ranks)
        try:
            self.deepspeed.DeepSpeedConfig(copy.deepcopy(self.config))
        except (AssertionError, TypeError, ValueError) as error:
            raise UserError(f"DeepSpeed refuses its config: {error}\nMend {options.deepspeed}.") from error

    def _engine(self, root: torch.nn.Module, optimizer: torch.optim.Optimizer | None) -> Any:
        if optimizer:
            optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]
        engine, *_ = self.deepspeed.initialize(model=root, optimizer=optimizer, config=copy.deepcopy(self.config))
        if optimizer:
            self.engine, self.optimizer = engine, optimizer
        return engine

    def place(self, model: Unplaced, trainable: bool) -> Placement:
        from sharding.backends.partitioned import Engine

        root = model.whole(self.ranks.device)
        return Engine(self._engine(root, self.make_optimizer(root))) if trainable else Placement(root)

    def backward(self, loss: Tensor) -> None:
        self.engine.backward(loss * self.ranks.size)  # DeepSpeed takes the ranks' mean

    def step(self, learning_rate: float) -> float:
        set_learning_rate(self.optimizer, learning_rate)
        self.engine.step()
        return float(self.engine.get_global_grad_norm()) if self.engine.was_step_applied() else math.nan

    def moments(self, name: str) -> dict[torch.nn.Parameter, Piece]:
        pieces = {}
        for flat, weight, size, offset, start, length in self._partitions():
            low, high = max(0, start), min(size, start + length)
            if low < high:
                values = adam_state(self.optimizer, flat)[name]
                pieces[weight] = Piece(low, values[offset + low - start : offset + high - start])
        return pieces

    def _partitions(self) -> Iterator[tuple[Tensor, Any, int, int, int, int]]:
        """`flat[offset:][:length]` stands for `weight.flatten()[start:][:length]`, where that lies within its `size`.

        As (flat, weight, size, offset, start, length). Here a group's weights lie end to end, and a rank has one run.
        """
        zero = self.engine.optimizer
        groups = zip(zero.single_partition_of_fp32_groups, zero.bit16_groups, zero.bit16_groups_flat, strict=True)
        for index, (flat, weights, whole) in enumerate(groups):
            own = self.ranks.rank * int(zero.partition_size[index]) + whole.storage_offset()
            for weight in weights:
                yield flat, weight, weight.numel(), 0, own - weight.storage_offset(), len(flat)

    def restored(self, updates: int) -> None:
        super().restored(updates)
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

    def __init__(self, options: Options, ranks: Ranks) -> None:
        super().__init__(options, ranks)
        self._linear = torch.nn.functional.linear

    def place(self, model: Unplaced, trainable: bool) -> Placement:
        from sharding.backends.partitioned import Partitioned

        optimizer = self.make_optimizer(model.root) if trainable else None  # while the weights have their shapes
        for unit in model.units(self.ranks.device):
            self.deepspeed.zero.Init(module=unit, config_dict_or_path=copy.deepcopy(self.config), dtype=torch.float32)
        return Partitioned(self._engine(model.root, optimizer))

    def _partitions(self) -> Iterator[tuple[Tensor, Any, int, int, int, int]]:
        """Here the rank's parts of a group's weights lie end to end."""
        zero = self.engine.optimizer
        for flat, weights in zip(zero.fp32_partitioned_groups_flat, zero.fp16_groups, strict=True):
            offset = 0
            for weight in weights:
                length = weight.ds_tensor.numel()
                yield flat, weight, weight.ds_numel, offset, self.ranks.rank * length, length
                offset += length

    def close(self) -> None:
        super().close()
        torch.nn.functional.linear = self._linear  # DeepSpeed has replaced it for the whole process
