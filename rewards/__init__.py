"""Reward functions, and the Scorer that calls them. Importing this package does not import torch."""

from rewards.builtin.accuracy import accuracy, exact_match
from rewards.builtin.format_and_length import length_penalty, overlong_penalty, regex_format, think_format
from rewards.builtin.golds import gold_of
from rewards.builtin.open_r1_rewards import OPEN_R1_PARAMETERS
from rewards.function_lookup import check_reward_name, name_for_config
from rewards.inputs import TRAINED_PROMPT_FORMAT, EpisodeInput, RewardInput, TrainingProgress
from rewards.options import RewardOptions
from rewards.runners.reward_signature import per_group
from rewards.runners.reward_state import has_state
from rewards.scorer import Scorer
from rewards.scores import Score, Scores
from rewards.scoring_job import ScoringJob
from sharding._exports import keep_old_module

__all__ = [
    "OPEN_R1_PARAMETERS",
    "TRAINED_PROMPT_FORMAT",
    "EpisodeInput",
    "RewardInput",
    "RewardOptions",
    "Score",
    "Scorer",
    "Scores",
    "ScoringJob",
    "TrainingProgress",
    "accuracy",
    "check_reward_name",
    "exact_match",
    "gold_of",
    "has_state",
    "length_penalty",
    "name_for_config",
    "overlong_penalty",
    "per_group",
    "regex_format",
    "think_format",
]

keep_old_module("rewards.attempts", Attempts="rewards:RewardInput", Progress="rewards:TrainingProgress")
