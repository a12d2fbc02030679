"""Post-training algorithms, and the one loop that runs them. Importing this package does not import torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import algos.siblings  # noqa: F401 (before anything imports one of them)
from algos.api import Result, train
from algos.base.algorithm import Algorithm
from algos.base.batch import Batch
from algos.base.callback import Callback
from algos.base.online import OnlineAlgorithm
from algos.config.flags import flag
from sharding import RunError, UserError

if TYPE_CHECKING:
    from algos.dpo import DPO
    from algos.grpo import GRPO
    from algos.loop.step import Step
    from algos.remax import ReMax

__all__ = [
    "DPO",
    "GRPO",
    "Algorithm",
    "Batch",
    "Callback",
    "OnlineAlgorithm",
    "ReMax",
    "Result",
    "RunError",
    "Step",
    "UserError",
    "flag",
    "train",
]

# On demand, or `python -m algos.grpo` would import its module twice, and Step would import torch.
_LAZY = {"DPO": "algos.dpo", "GRPO": "algos.grpo", "ReMax": "algos.remax", "Step": "algos.loop.step"}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'algos' has no attribute {name!r}")
