"""Where models live: loading, LoRA, trainable and frozen models, the optimizer step and saving.

Importing this package does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sharding.errors import RunError, UserError

if TYPE_CHECKING:
    from sharding.base import Sharder
    from sharding.models.placement import Placement

__all__ = ["Placement", "RunError", "Sharder", "UserError"]

_LAZY = {"Placement": "sharding.models.placement", "Sharder": "sharding.base"}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'sharding' has no attribute {name!r}")
