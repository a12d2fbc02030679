"""Post-training algorithms, and the one loop that runs them. Importing this package does not import torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import algos._import_guard  # noqa: F401 (before anything imports our other packages)
from algos import losses
from algos.base.algorithm import Algorithm
from algos.base.batch import Batch
from algos.base.callback import Callback
from algos.base.extra_models import Critic, FrozenModel
from algos.base.online import OnlineAlgorithm
from algos.base.sampling_algorithm import SamplingAlgorithm
from algos.base.step import Step
from algos.setup.api import Result, train
from sharding import RunError, UserError, flag

if TYPE_CHECKING:
    from algos.dpo import DPO
    from algos.grpo import GRPO
    from algos.remax import ReMax

__all__ = [
    "DPO",
    "GRPO",
    "Algorithm",
    "Batch",
    "Callback",
    "Critic",
    "FrozenModel",
    "OnlineAlgorithm",
    "ReMax",
    "Result",
    "RunError",
    "SamplingAlgorithm",
    "Step",
    "UserError",
    "flag",
    "losses",
    "train",
]

# Imported on first use, or `python -m algos.grpo` would import its module twice.
_ALGORITHMS = {"DPO": "algos.dpo", "GRPO": "algos.grpo", "ReMax": "algos.remax"}


def __getattr__(name: str) -> Any:
    if name not in _ALGORITHMS:
        raise AttributeError(f"module 'algos' has no attribute {name!r}")
    return getattr(import_module(_ALGORITHMS[name]), name)
