"""Telling whether a run has diverged: from its steps with NaN or inf, and from what its weights give on its data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from algos.outputs.checkpoints.trainer_state import TrainerState
from algos.trainer.learner import Learner
from rollout import Completion, Group, completions_of, fetch_tokens

MAX_BAD_STEPS = 3  # with NaN or inf, in a row, before the run stops
MAX_BAD_FINAL_STEPS = 2  # one may be a bad batch, but after two there is no sign that the run would have recovered
PROBED_ROWS = 8


@dataclass(frozen=True)
class DivergenceCheck:
    """Raises `FloatingPointError` in all ranks for a run that has diverged. Every rank calls it at once.

    Each method takes the `state` after a step, and `groups` to try the weights on: that step's, or any training rows.

    Attributes:
        learner: It holds the policy, and says how log-probs are computed.
        steps: The run's length.
    """

    learner: Learner
    steps: int

    def after_step(self, state: TrainerState, groups: Sequence[Group]) -> None:
        """Stop after `MAX_BAD_STEPS`, or when a shorter run has had no other step."""
        self._require_fewer_bad_steps(min(MAX_BAD_STEPS, self.steps), state, groups)

    def before_final_model(self, state: TrainerState, groups: Sequence[Group]) -> None:
        """Stop unless the weights work. A finite gradient does not ensure that, as the update can be too large."""
        self._require_fewer_bad_steps(MAX_BAD_FINAL_STEPS, state, groups)
        if not self._weights_work(state, groups):
            raise self._error("The last update was too large", weights_work=False)

    def _require_fewer_bad_steps(self, limit: int, state: TrainerState, groups: Sequence[Group]) -> None:
        if state.step - state.last_applied_step >= limit:
            cause = f"Steps {state.last_applied_step + 1} to {state.step} all gave NaN or inf"
            raise self._error(cause, self._weights_work(state, groups))

    @torch.no_grad()
    def _weights_work(self, state: TrainerState, groups: Sequence[Group]) -> bool:
        """Whether the policy's log-probs are finite. It can overflow on real rows, and not on a few random tokens."""
        learner = self.learner
        policy = learner.sharder.policy
        if not state.sampled_finite or not learner.path.gives_finite_logps(policy):
            return False
        longest = sorted(groups, key=lambda group: -group.length)[:PROBED_ROWS]
        fetch_tokens(completions_of(longest), completions_of(longest), policy.ranks)
        microbatches = learner.microbatches([_longest_sequence(group) for group in longest])
        logps = [batch.score(policy, learner.algorithm.temperature, details=False).logps for batch in microbatches]
        return not policy.ranks.any(not all(values.isfinite().all() for values in logps))

    def _error(self, cause: str, weights_work: bool) -> BaseException:
        weights = "Its last good weights are kept"
        if not weights_work:
            weights = "Its weights give NaN or inf too; --save_steps keeps older ones"
        remedy = "Lower --learning_rate, or check the rewards' size."
        error = FloatingPointError(f"{cause}, so the run has stopped. {weights}. {remedy}")
        return self.learner.sharder.ranks.shared(error)


def _longest_sequence(group: Group) -> Group:
    """The prompt with its longest completion. A row with none gets one token, whose logits depend on all the prompt."""
    longest = max(group.completions, key=lambda completion: completion.length, default=Completion([]))
    return Group(group.prompt_ids, [Completion(longest.ids_array.tolist() or group.prompt_ids[-1:])])
