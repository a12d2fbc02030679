"""Reward functions, and the Scorer that calls them. Importing this package does not import torch."""

from rewards.answers import accuracy
from rewards.scorer import Scorer

__all__ = ["Scorer", "accuracy"]
