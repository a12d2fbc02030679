"""Reward functions, and the Scorer that calls them. Importing this package does not import torch."""

from rewards.answers import accuracy, exact_match
from rewards.scorer import Scorer
from rewards.shape import length_penalty, overlong_penalty, regex_format, think_format

__all__ = ["Scorer", "accuracy", "exact_match", "length_penalty", "overlong_penalty", "regex_format", "think_format"]
