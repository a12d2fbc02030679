"""Detecting from its metrics what has gone wrong with a run, and saying which setting to change."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any

from algos.outputs.held_out_sets import metric_prefix, split_by_set
from algos.report.episode_findings import episode_findings
from algos.report.log_reader import Line, has_critic, learns_from_rewards, steps_per_batch, values

WINDOW = 10  # the latest steps that a finding is based on, or all the steps of a shorter run
_BASELINE_STEPS = WINDOW // 2  # the first steps of a run, which show what is normal for it
_CURRENT_STEPS = 3  # a metric's current value is its median over so many, so that one outlier makes no finding
_CRITIC_WARM_UP_STEPS = 50  # a new critic explains nothing at first
_OVERFITTING_RISE = 1.05  # of the held-out loss, over its lowest value
_MUCH_REMOVED = 0.25  # of the gradient's tokens


@dataclass(frozen=True)
class Finding:
    """A problem with a run.

    Attributes:
        step: The first step at which it showed.
        title: The problem in a few words.
        text: The evidence and the remedy, worded to follow the title and a colon.
    """

    step: int
    title: str
    text: str

    def __str__(self) -> str:
        return f"{self.title}: {self.text}"


class FindingDetector:
    """Follows a run's metrics step by step, and makes each finding once, at the first step that shows it.

    Args:
        config: The run's settings.
        steps: The number of steps that the run will have in all, which is 0 if it only evaluates.
        rows: The metrics of the steps and evaluations that are already done, in order.

    Attributes:
        found: The findings so far, by title.
    """

    def __init__(self, config: dict[str, Any], steps: int, rows: Iterable[Line] = ()) -> None:
        self.config = config
        self.found: dict[str, Finding] = {}
        self._baseline: list[Line] = []
        window = max(2, min(WINDOW * steps_per_batch(config), steps))
        self._recent: deque[Line] = deque(maxlen=window)
        self._only_evaluates = steps == 0
        self._lowest_losses: dict[str, Line] = {}  # for each held-out set, the evaluation that had it
        for row in rows:
            if "eval_runtime" in row:
                self.add_evaluation(row)
            else:
                self.add_step(row)

    def add_step(self, row: Line) -> list[Finding]:
        """Take the next step's metrics, `row`, and return the findings that are new."""
        if len(self._baseline) < _BASELINE_STEPS:
            self._baseline.append(row)
        self._recent.append(row)
        if len(self._recent) != self._recent.maxlen:
            return []

        # Each rule returns its finding's text, or None if the recent steps do not show it.
        rules = {
            "Nothing is being learned": self._no_reward_variance,
            "Most samples are cut off": self._mostly_truncated,
            "Entropy has collapsed": self._entropy_collapse,
            "The KL has run away": self._runaway_kl,
            "Gradients are exploding": self._exploding_gradients,
            "Both answers are becoming less likely": self._both_answers_falling,
            "The critic predicts nothing": self._useless_critic,
            "Importance weights remove much of the gradient": self._much_removed,
        }
        recent = list(self._recent)
        texts = {title: rule(recent) for title, rule in rules.items()}
        return self._record(row["step"], texts | episode_findings(recent, self.config))

    def add_evaluation(self, row: Line) -> list[Finding]:
        """Take the next evaluation's metrics, `row`, and return the findings that are new."""
        new = []
        for set_name, line in split_by_set(row).items():
            texts = {"The model is overfitting": self._overfitting(set_name, line)}
            if self._only_evaluates:
                texts["Most samples are cut off"] = self._truncated_evaluation(line)
                texts["No sample counts as right"] = self._threshold_out_of_reach(line)
                texts |= episode_findings([line], self.config, prefix="eval_")
            where = f"on {set_name}, " if set_name else ""
            new += self._record(row["step"], {title: where + text for title, text in texts.items() if text})
            lowest = self._lowest_losses.get(set_name)
            if values([line], "eval_loss") and (not lowest or line["eval_loss"] < lowest["eval_loss"]):
                self._lowest_losses[set_name] = line
        return new

    def _record(self, step: int, texts: dict[str, str | None]) -> list[Finding]:
        new = [Finding(step, title, text) for title, text in texts.items() if text and title not in self.found]
        self.found.update((finding.title, finding) for finding in new)
        return new

    def _initial(self, metric: str) -> float:
        """A metric's first finite value, or 0 if the first steps have none."""
        return next(iter(values(self._baseline, metric)), 0)

    def _no_reward_variance(self, recent: list[Line]) -> str | None:
        if not any(map(learns_from_rewards, recent)):
            return None
        # With a critic, any two rewards that differ teach something, even if they are for different prompts.
        if any(map(has_critic, recent)) and (any(values(recent, "reward_std")) or len({*values(recent, "reward")}) > 1):
            return None
        for row in recent:
            # Equal rewards still teach something if the baseline comes from outside the group.
            has_advantages = row.get("frac_zero_advantage", 1) != 1 and not has_critic(row)
            if row.get("frac_reward_zero_std") != 1 or has_advantages:
                return None
        last = recent[-1]
        truncated = last.get("completions/clipped_ratio", 0)
        if last.get("episodes/ended/timeout", 0) + last.get("episodes/ended/error", 0) > 0.5:
            cause = "Most episodes failed, and so have no reward. Their errors are in completions.jsonl."
        elif last.get("reward") is None:
            cause = "No reward function gave a score. Try them with --check."
        elif last.get("frac_identical_samples") == 1 and self.config.get("num_generations") != 1:
            cause = "A prompt's samples are all the same. Raise --temperature, or loosen --top_k and --top_p."
        elif truncated > 0.5:
            cause = (
                f"{truncated:.0%} of the samples were cut off, perhaps before their answer. "
                "Raise --max_completion_length."
            )
        else:
            cause = (
                f"The mean reward is {last['reward']:.3g}: the task is too hard or too easy, or the reward does not "
                "find the answer. Try it with --check, and read completions.jsonl."
            )
        equal = "all rewards" if has_critic(last) else "every group's rewards"
        return f"for {len(recent)} steps, {equal} were equal. {cause}"

    def _mostly_truncated(self, recent: list[Line]) -> str | None:
        truncated = fmean(values(recent, "completions/clipped_ratio") or [0])
        if truncated <= 0.5:
            return None
        return (
            f"{truncated:.0%} of the samples in {len(recent)} steps reached the limit before they ended. Unless that "
            f"is meant, raise {self._length_limits()}."
        )

    def _length_limits(self) -> str:
        limits = f"--max_completion_length from {self.config.get('max_completion_length')}"
        turn_limit = self.config.get("max_turn_length")
        return f"{limits}, or --max_turn_length from {turn_limit}" if turn_limit else limits

    def _entropy_collapse(self, recent: list[Line]) -> str | None:
        baseline_entropies = values(self._baseline, "entropy")
        if not learns_from_rewards(recent[-1]) or not baseline_entropies:
            return None
        initial = baseline_entropies[0]
        current = _current(recent, "entropy")
        has_fallen = bool(values(recent, "entropy")) and current < min(0.1, initial / 5)
        if has_fallen:
            evidence = f"it fell from {initial:.2g} to {current:.2g} for each token"
        elif self._samples_became_identical(recent):
            # Identical samples are not trained on, so a sudden collapse leaves no entropy in the log.
            evidence = f"it began at {initial:.2g} for each token, and now each prompt's samples are all the same"
        else:
            return None
        return (
            f"{evidence}, so the model has all but stopped exploring. If the reward is still too low, lower "
            "--learning_rate, or raise --beta or --temperature."
        )

    def _samples_became_identical(self, recent: list[Line]) -> bool:
        at_first = self._baseline[0].get("frac_identical_samples", 0)
        now = [row.get("frac_identical_samples", 0) for row in recent[-_CURRENT_STEPS:]]
        return at_first < 0.5 and min(now) == 1

    def _runaway_kl(self, recent: list[Line]) -> str | None:
        kl = _current(recent, "kl")
        if kl <= 1 or not learns_from_rewards(recent[-1]):  # without samples, `kl` is that of a whole answer
            return None
        return (
            f"it is {kl:.2g}, so the policy is far from its reference and may be exploiting the reward. Read its "
            f"samples, and raise --beta from {self.config.get('beta')} or lower --learning_rate."
        )

    def _exploding_gradients(self, recent: list[Line]) -> str | None:
        steps_with_norm = sum("grad_norm" in row for row in recent)
        non_finite = steps_with_norm - len(values(recent, "grad_norm"))
        baseline_norms = [norm for norm in values(self._baseline, "grad_norm") if norm != 0]
        current = _current(recent, "grad_norm")
        if non_finite:
            evidence = f"{non_finite} of {len(recent)} steps gave NaN or inf"
        elif baseline_norms and current > 10 * median(baseline_norms):
            evidence = f"their norm rose from {median(baseline_norms):.2g} to {current:.2g}"
        else:
            return None
        clipping_advice = "" if self.config.get("max_grad_norm") else ", and set --max_grad_norm 1"
        is_unrestrained = any(map(learns_from_rewards, recent)) and not self.config.get("beta")
        beta_advice = " With --beta 0 nothing holds the policy back: try 0.04." if is_unrestrained else ""
        return f"{evidence}. Lower --learning_rate{clipping_advice}.{beta_advice}"

    def _both_answers_falling(self, recent: list[Line]) -> str | None:
        # The logged rewards are beta times a log-prob. They start at 0 only if that is relative to a reference.
        beta = self.config.get("beta") or 1
        chosen = (_current(recent, "rewards/chosen") - self._initial("rewards/chosen")) / beta
        rejected = (_current(recent, "rewards/rejected") - self._initial("rewards/rejected")) / beta
        if max(chosen, rejected) > -2:
            return None
        remedy = "Lower --learning_rate, or raise --beta."
        if "desirable_weight" in self.config:
            remedy = "Lower --learning_rate, or raise --beta or --desirable_weight."
        elif "rewards/accuracies" in recent[-1]:
            remedy = "Lower --learning_rate, raise --beta, or use --loss_type sigmoid sft."
        return (
            f"the chosen ones' log-probs fell by {-chosen:.2g} and the rejected ones' by {-rejected:.2g}, so "
            f"probability is going to texts that are neither. {remedy}"
        )

    def _useless_critic(self, recent: list[Line]) -> str | None:
        explained = values(recent, "critic/explained_variance")
        if not explained or recent[-1]["step"] < _CRITIC_WARM_UP_STEPS or max(explained) >= 0:
            return None
        rate_flag = "--critic_learning_rate" if "critic_learning_rate" in self.config else "--learning_rate"
        return (
            f"its explained variance has been below 0 for {len(recent)} steps, and is now {explained[-1]:.2g}. So its "
            f"values add noise to the advantages. Try another {rate_flag}, or more --prompts_per_step."
        )

    def _much_removed(self, recent: list[Line]) -> str | None:
        removed = fmean(values(recent, "sampling/frac_removed_tokens") or [0])
        if removed <= _MUCH_REMOVED:
            return None
        max_staleness = self.config.get("max_staleness")
        lower_bound = self.config.get("vllm_importance_sampling_clip_min")
        mode = self.config.get("vllm_importance_sampling_mode") or ""
        if mode.startswith("sequence"):
            remedy = (
                "A sample's weight is the product of its tokens', so most long samples get almost none. Use "
                "--vllm_importance_sampling_mode token_truncate."
            )
        elif mode == "token_mask" and lower_bound:
            remedy = (
                f"Lower --vllm_importance_sampling_clip_min from {lower_bound}, or use "
                "--vllm_importance_sampling_mode token_truncate."
            )
        elif max_staleness:
            remedy = f"The policy outruns its samples. Lower --max_staleness from {max_staleness}, or --learning_rate."
        else:
            remedy = "The sampler is far from the trainer. Give it the same model and precision, without quantization."
        return f"in {len(recent)} steps, {removed:.0%} of the trained tokens were masked or weighted near 0. {remedy}"

    def _overfitting(self, set_name: str, evaluation: Line) -> str | None:
        best = self._lowest_losses.get(set_name)
        training_losses = values(list(self._recent), "loss")
        if not (best and training_losses and values([evaluation], "eval_loss")):
            return None
        lowest = best["eval_loss"]
        held_out = evaluation["eval_loss"]
        training = fmean(training_losses[-_CURRENT_STEPS:])
        # If the training loss has not fallen, the run is diverging, which more data would not cure.
        training_has_fallen = training < min(lowest, self._initial("loss"))
        if lowest <= 0 or held_out < _OVERFITTING_RISE * lowest or not training_has_fallen:
            return None
        return (
            f"the held-out loss rose from {lowest:.3g} at step {best['step']} to {held_out:.3g}, while "
            f"the training loss fell to {training:.3g}. Train for fewer steps or on more rows, or keep the best model "
            f"with --eval_steps, --metric_for_best_model {metric_prefix(set_name)}loss and --load_best_model_at_end."
        )

    def _truncated_evaluation(self, evaluation: Line) -> str | None:
        truncated = evaluation.get("eval_completions/clipped_ratio") or 0
        if truncated <= 0.5:
            return None
        return (
            f"{truncated:.0%} of the samples reached the limit before they ended, which may have cost them their "
            f"reward. Unless that is meant, raise {self._length_limits()}."
        )

    def _threshold_out_of_reach(self, evaluation: Line) -> str | None:
        chances = [value for name, value in evaluation.items() if name.startswith("eval_pass@")]
        judge = self.config.get("pass_reward")
        deviations = [value for name, value in evaluation.items() if re.fullmatch(r"eval_rewards/.+/std", name)]
        deviation = deviations[0] if deviations and not judge else evaluation.get("eval_reward_std")
        if not chances or any(chances) or not evaluation.get(f"eval_rewards/{judge}/std", deviation):
            return None
        return (
            f"the scores differ, but pass@k is 0, as no score reached {self.config.get('pass_threshold')}. If a lower "
            "one is right, set --pass_threshold, or name another reward as --pass_reward."
        )


def _current(recent: list[Line], metric: str) -> float:
    """The median of a metric's last few finite values, or 0 if it has none."""
    latest = values(recent, metric)[-_CURRENT_STEPS:]
    return median(latest) if latest else 0
