"""The losses of GRPO and DPO as pure functions in tables, with their flags, and the parts that other algorithms reuse.

Use it as `from algos import losses`. Importing it does not import torch.
"""

from algos.losses.adaptive_entropy import EntropyControl
from algos.losses.logistic import neg_log_sigmoid
from algos.losses.pair_encoding import cut_answer, encode_pair, room_for_answer
from algos.losses.pair_sums import Pairs, log_sum_squared_probs, pair_totals, with_prompt_in_answers
from algos.losses.policy_flags import PolicyLossFlags
from algos.losses.policy_losses import POLICY_LOSSES, TokenLoss
from algos.losses.preference_flags import PreferenceLossFlags
from algos.losses.preference_losses import PREFERENCE_LOSSES, preference_metrics, store_sorted_partners
from algos.losses.reward_scaling import normalize_then_sum, reward_scale
from algos.losses.token_selection import entropy_bonus, select_high_entropy_tokens, selected_tokens

__all__ = [
    "POLICY_LOSSES",
    "PREFERENCE_LOSSES",
    "EntropyControl",
    "Pairs",
    "PolicyLossFlags",
    "PreferenceLossFlags",
    "TokenLoss",
    "cut_answer",
    "encode_pair",
    "entropy_bonus",
    "log_sum_squared_probs",
    "neg_log_sigmoid",
    "normalize_then_sum",
    "pair_totals",
    "preference_metrics",
    "reward_scale",
    "room_for_answer",
    "select_high_entropy_tokens",
    "selected_tokens",
    "store_sorted_partners",
    "with_prompt_in_answers",
]
