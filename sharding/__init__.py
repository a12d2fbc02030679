"""Where models live: loading, LoRA, trainable and frozen models, the optimizer step and saving.

Importing this package does not import torch.
"""

from sharding.base import Sharder
from sharding.errors import UserError

__all__ = ["Sharder", "UserError"]
