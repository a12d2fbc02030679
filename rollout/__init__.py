"""Rows to token ids, sampling, and per-token log-probs. Importing this package does not import torch."""

from typing import TYPE_CHECKING

from rollout.engines.registry import find_rollout, rollout_options_class
from rollout.envs.environments import Environments
from rollout.envs.episode_rows import FIRST_OBSERVATION_TOKENS, encode_for_episodes
from rollout.envs.episode_runner import EpisodeRunner
from rollout.envs.options import EnvironmentOptions
from rollout.envs.replies import TOOL_ERROR_START
from rollout.groups import ChatContext, Completion, Episode, Group, completions_of
from rollout.interface import Request, Rollout, Sampling, Setup, sample_seed
from rollout.manager import RolloutManager, make_rollout
from rollout.options import RolloutOptions
from rollout.text.chat_setup import end_tokens, with_chat_template, with_eos_token
from rollout.text.column_layout import ColumnLayout
from rollout.text.demonstrations import Demonstration
from rollout.text.encoder import Encoder
from rollout.text.format_1 import Format1Encoder, Format1Layout
from rollout.text.json_values import MAX_ROW_DEPTH, is_too_deep
from rollout.text.observations import CUT_MARK
from rollout.text.rows import MAX_ROW_CHARACTERS, BadRow, DropRow, Row
from rollout.text.stop_strings import StopStrings
from rollout.text.template_text import common_prefix_length
from rollout.token_exchange import fetch_tokens, share_samples
from rollout.trained_prefixes import share_trained_prefixes
from rollout.turns import EpisodeEnd, Turn, TurnQueue
from sharding._exports import keep_old_module, lazy_exports

if TYPE_CHECKING:
    from rollout.engines.torch.kv_cache import CacheCapacity
    from rollout.logprobs.logits_request import DeferredLogits, LogitsRequest
    from rollout.logprobs.logprob_path import LogProbPath, TokenScores
    from rollout.logprobs.microbatches import MicroBatch, make_microbatches
    from rollout.logprobs.path_selection import choose_logprob_path
    from rollout.logprobs.sequence_parallel_checks import SequenceParallelLimits
    from rollout.logprobs.token_counts import (
        packs_by_default,
        preferred_microbatch_tokens,
        scored_tokens_at_once,
        unique_tokens,
    )

__all__ = [
    "CUT_MARK",
    "FIRST_OBSERVATION_TOKENS",
    "MAX_ROW_CHARACTERS",
    "MAX_ROW_DEPTH",
    "TOOL_ERROR_START",
    "BadRow",
    "CacheCapacity",
    "ChatContext",
    "ColumnLayout",
    "Completion",
    "DeferredLogits",
    "Demonstration",
    "DropRow",
    "Encoder",
    "EnvironmentOptions",
    "Environments",
    "Episode",
    "EpisodeEnd",
    "EpisodeRunner",
    "Format1Encoder",
    "Format1Layout",
    "Group",
    "LogProbPath",
    "LogitsRequest",
    "MicroBatch",
    "Request",
    "Rollout",
    "RolloutManager",
    "RolloutOptions",
    "Row",
    "Sampling",
    "SequenceParallelLimits",
    "Setup",
    "StopStrings",
    "TokenScores",
    "Turn",
    "TurnQueue",
    "choose_logprob_path",
    "common_prefix_length",
    "completions_of",
    "encode_for_episodes",
    "end_tokens",
    "fetch_tokens",
    "find_rollout",
    "is_too_deep",
    "make_microbatches",
    "make_rollout",
    "packs_by_default",
    "preferred_microbatch_tokens",
    "rollout_options_class",
    "sample_seed",
    "scored_tokens_at_once",
    "share_samples",
    "share_trained_prefixes",
    "unique_tokens",
    "with_chat_template",
    "with_eos_token",
]

# These import torch, so they are imported on first use.
__getattr__ = lazy_exports(
    __name__,
    {
        "rollout.engines.torch.kv_cache": ["CacheCapacity"],
        "rollout.logprobs.microbatches": ["MicroBatch", "make_microbatches"],
        "rollout.logprobs.logits_request": ["DeferredLogits", "LogitsRequest"],
        "rollout.logprobs.logprob_path": ["LogProbPath", "TokenScores"],
        "rollout.logprobs.path_selection": ["choose_logprob_path"],
        "rollout.logprobs.sequence_parallel_checks": ["SequenceParallelLimits"],
        "rollout.logprobs.token_counts": [
            "packs_by_default",
            "scored_tokens_at_once",
            "unique_tokens",
            "preferred_microbatch_tokens",
        ],
    },
)

keep_old_module("rollout.data")
keep_old_module("rollout.data.rows", Layout="rollout:ColumnLayout", Row="rollout:Row", DropRow="rollout:DropRow")
