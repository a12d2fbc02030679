"""The losses on pairs. Each gives [pairs], whose mean over the step is the loss. docs/dpo.md has their formulas."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from algos.losses.logistic import neg_log_sigmoid
from algos.losses.pair_sums import Pairs
from algos.losses.preference_flags import PreferenceLossFlags

if TYPE_CHECKING:
    from torch import Tensor

_HIGHEST_MEAN_LOGP = -1e-8  # at 0, an answer's odds would be infinite


def sigmoid(pairs: Pairs, flags: PreferenceLossFlags) -> Tensor:
    return neg_log_sigmoid(pairs.margin)


def sigmoid_norm(pairs: Pairs, flags: PreferenceLossFlags) -> Tensor:
    return neg_log_sigmoid(flags.beta * _difference(pairs.scores / pairs.lengths))


def hinge(pairs: Pairs, flags: PreferenceLossFlags) -> Tensor:
    return (1 - pairs.margin).relu()


def ipo(pairs: Pairs, flags: PreferenceLossFlags) -> Tensor:
    return (_difference(pairs.scores / pairs.lengths) - 1 / (2 * flags.beta)) ** 2


def robust(pairs: Pairs, flags: PreferenceLossFlags) -> Tensor:
    flipped = flags.label_smoothing
    as_labelled = (1 - flipped) * neg_log_sigmoid(pairs.margin)
    return (as_labelled - flipped * neg_log_sigmoid(-pairs.margin)) / (1 - 2 * flipped)


def udpo(pairs: Pairs, flags: PreferenceLossFlags) -> Tensor:
    if not flags.label_smoothing:
        return neg_log_sigmoid(pairs.margin)
    odds = flags.label_smoothing / (1 - flags.label_smoothing)
    scale = (1 + math.sqrt(odds)) / (1 - math.sqrt(odds))  # it makes the steepest slope 1
    return -scale * (odds + (1 - odds) * pairs.margin.sigmoid()).log()


def exo_pair(pairs: Pairs, flags: PreferenceLossFlags) -> Tensor:
    """The KL divergence from the policy's preference between the two answers to the smoothed label."""
    chosen = -neg_log_sigmoid(pairs.margin)  # log-probs of being preferred
    rejected = -neg_log_sigmoid(-pairs.margin)
    chosen_term = chosen.exp() * (chosen - math.log1p(-flags.label_smoothing))
    return chosen_term + rejected.exp() * (rejected - math.log(flags.label_smoothing))


def discopop(pairs: Pairs, flags: PreferenceLossFlags) -> Tensor:
    blend = pairs.margin / flags.discopop_tau
    exponential = (-neg_log_sigmoid(blend) - pairs.margin).exp()  # in one exp, as exp(-margin) alone can overflow
    return (-blend).sigmoid() * neg_log_sigmoid(pairs.margin) + exponential


def apo_zero(pairs: Pairs, flags: PreferenceLossFlags) -> Tensor:
    chosen, rejected = pairs.rewards.unbind(-1)
    return (-chosen).sigmoid() + rejected.sigmoid()


def apo_down(pairs: Pairs, flags: PreferenceLossFlags) -> Tensor:
    chosen, rejected = pairs.rewards.unbind(-1)
    return chosen.sigmoid() + (rejected - chosen).sigmoid()


def nca_pair(pairs: Pairs, flags: PreferenceLossFlags) -> Tensor:
    chosen, rejected = pairs.rewards.unbind(-1)
    return neg_log_sigmoid(chosen) + (neg_log_sigmoid(-chosen) + neg_log_sigmoid(-rejected)) / 2


def bco_pair(pairs: Pairs, flags: PreferenceLossFlags) -> Tensor:
    chosen, rejected = pairs.rewards.unbind(-1)
    return neg_log_sigmoid(chosen) + neg_log_sigmoid(-rejected)


def sppo_hard(pairs: Pairs, flags: PreferenceLossFlags) -> Tensor:
    chosen, rejected = pairs.log_ratios.unbind(-1)
    target = 1 / (2 * flags.beta)
    return (chosen - target) ** 2 + (rejected + target) ** 2


def aot(pairs: Pairs, flags: PreferenceLossFlags) -> Tensor:
    """The policy's k-th lowest margin of the step against the reference's k-th lowest."""
    partner = pairs.stored("aot")[:, 0]
    return _smoothed(flags.beta * (_difference(pairs.logps) - partner), flags)


def aot_unpaired(pairs: Pairs, flags: PreferenceLossFlags) -> Tensor:
    """The step's k-th lowest chosen log-ratio against its k-th lowest rejected one.

    The two may be in different micro-batches. So each meets the other as a constant and gets its own part of the
    term's gradient, and the term's value is counted once, with the chosen answer.
    """
    chosen, rejected = pairs.log_ratios.unbind(-1)
    partner_of_chosen, partner_of_rejected = pairs.stored("aot_unpaired").unbind(-1)
    through_chosen = _smoothed(flags.beta * (chosen - partner_of_chosen), flags)
    through_rejected = _smoothed(flags.beta * (partner_of_rejected - rejected), flags)
    return through_chosen + (through_rejected - through_rejected.detach())


def sft(pairs: Pairs, flags: PreferenceLossFlags) -> Tensor:
    totals = pairs.batch.totals
    chosen_logps = pairs.answer_sum(pairs.batch.logps)[:, 0]
    return -chosen_logps * totals["groups"] / totals["chosen_tokens"]  # a mean over tokens, not pairs


def simpo(pairs: Pairs, flags: PreferenceLossFlags) -> Tensor:
    return _smoothed(flags.beta * _difference(_shaped_logps(pairs)) - flags.simpo_gamma, flags)


def orpo(pairs: Pairs, flags: PreferenceLossFlags) -> Tensor:
    return _prompt_and_chosen_nll(pairs) + flags.beta * neg_log_sigmoid(_log_odds_ratio(pairs))


PREFERENCE_LOSSES: dict[str, Callable[[Pairs, PreferenceLossFlags], Tensor]] = {
    "sigmoid": sigmoid,
    "hinge": hinge,
    "ipo": ipo,
    "robust": robust,
    "apo_zero": apo_zero,
    "apo_down": apo_down,
    "sigmoid_norm": sigmoid_norm,
    "sft": sft,
    "exo_pair": exo_pair,
    "nca_pair": nca_pair,
    "bco_pair": bco_pair,
    "sppo_hard": sppo_hard,
    "aot": aot,
    "aot_unpaired": aot_unpaired,
    "discopop": discopop,
    "udpo": udpo,
    "simpo": simpo,
    "orpo": orpo,
}


def store_sorted_partners(whole_step: Pairs) -> None:
    """Sort the pairs of `whole_step`, and store with each the values that `aot` and `aot_unpaired` set against it.

    A sort only permutes the gradient. So with the order fixed beforehand, those losses are exact sums over pairs.
    """
    ref_margins = _of_equal_rank(_difference(whole_step.logps), _difference(whole_step.ref_logps))
    whole_step.store("aot", ref_margins[:, None].expand(-1, 2))
    log_ratios = whole_step.log_ratios
    whole_step.store("aot_unpaired", _of_equal_rank(log_ratios, log_ratios.flip(-1)))


def preference_metrics(pairs: Pairs) -> dict[str, Tensor]:
    """The metrics of `pairs` under TRL's names, each as [pairs]. With no reference, they are means over tokens."""
    flags = pairs.flags
    logps = pairs.mean_logps if flags.is_reference_free else pairs.logps
    rewards = flags.beta * _shaped_logps(pairs) if flags.is_reference_free else pairs.rewards
    margins = _difference(rewards)
    metrics = {
        "rewards/chosen": rewards[:, 0],
        "rewards/rejected": rewards[:, 1],
        "rewards/margins": margins,
        "rewards/accuracies": margins > 0,
        "logps/chosen": logps[:, 0],
        "logps/rejected": logps[:, 1],
    }
    if "orpo" in flags.loss_type:
        metrics["nll_loss"] = _prompt_and_chosen_nll(pairs)
        metrics["log_odds_chosen"] = _log_odds_ratio(pairs)
        metrics["log_odds_ratio"] = -neg_log_sigmoid(metrics["log_odds_chosen"])
    return metrics


def _difference(values: Tensor) -> Tensor:
    """From [pairs, 2] to [pairs]: chosen minus rejected."""
    return values[:, 0] - values[:, 1]


def _shaped_logps(pairs: Pairs) -> Tensor:
    """[pairs, 2]. Each answer's mean log p, or AlphaPO's (1 - p^-alpha) / alpha of it (arXiv 2501.03884)."""
    alpha = pairs.flags.alpha if "simpo" in pairs.flags.loss_type else 0
    return -(-alpha * pairs.mean_logps).expm1() / alpha if alpha else pairs.mean_logps


def _smoothed(margin: Tensor, flags: PreferenceLossFlags) -> Tensor:
    """The cross-entropy with a label that is flipped with the probability `label_smoothing`."""
    flipped = flags.label_smoothing
    return (1 - flipped) * neg_log_sigmoid(margin) + flipped * neg_log_sigmoid(-margin)


def _of_equal_rank(values: Tensor, others: Tensor) -> Tensor:
    """For each of `values`, the one of `others` that has the same place when both are sorted along dimension 0."""
    ranks = values.argsort(dim=0, stable=True).argsort(dim=0)
    return others.sort(dim=0).values.gather(0, ranks)


def _prompt_and_chosen_nll(pairs: Pairs) -> Tensor:
    totals = pairs.batch.totals
    logps = pairs.batch.logps[0::2].sum(-1)  # [pairs]: the chosen rows, which start with the prompt
    return -logps * totals["groups"] / totals["prompt_and_chosen_tokens"]


def _log_odds_ratio(pairs: Pairs) -> Tensor:
    """[pairs]. An answer's odds are p / (1 - p), where p is the geometric mean of its tokens' probabilities."""
    logps = pairs.mean_logps.clamp(max=_HIGHEST_MEAN_LOGP)
    return _difference(logps - (-logps.expm1()).log())
