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
    from algos.distill import Distill
    from algos.dpo import DPO
    from algos.evaluate import Evaluate
    from algos.grpo import GRPO
    from algos.kto import KTO
    from algos.ppo import PPO
    from algos.remax import ReMax
    from algos.reward_model import RewardModel
    from algos.rloo import RLOO
    from algos.sft import SFT

__all__ = [
    "DPO",
    "GRPO",
    "KTO",
    "PPO",
    "RLOO",
    "SFT",
    "Algorithm",
    "Batch",
    "Callback",
    "Critic",
    "Distill",
    "Evaluate",
    "FrozenModel",
    "OnlineAlgorithm",
    "ReMax",
    "Result",
    "RewardModel",
    "RunError",
    "SamplingAlgorithm",
    "Step",
    "UserError",
    "flag",
    "losses",
    "train",
]

# Imported on first use, or `python -m algos.grpo` would import its module twice.
_ALGORITHMS = {
    "DPO": "algos.dpo",
    "GRPO": "algos.grpo",
    "ReMax": "algos.remax",
    "Distill": "algos.distill",
    "Evaluate": "algos.evaluate",
    "KTO": "algos.kto",
    "PPO": "algos.ppo",
    "RewardModel": "algos.reward_model",
    "RLOO": "algos.rloo",
    "SFT": "algos.sft",
}


def __getattr__(name: str) -> Any:
    if name not in _ALGORITHMS:
        raise AttributeError(f"module 'algos' has no attribute {name!r}")
    return getattr(import_module(_ALGORITHMS[name]), name)
