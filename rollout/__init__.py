"""Rows to token ids, sampling, and per-token log-probs. Importing this package does not import torch."""

from rollout.base import Request, Rollout, Sampling, Setup
from rollout.data.encoder import Encoder
from rollout.data.rows import DropRow, Row
from rollout.groups import Completion, Group

__all__ = ["Completion", "DropRow", "Encoder", "Group", "Request", "Rollout", "Row", "Sampling", "Setup"]
