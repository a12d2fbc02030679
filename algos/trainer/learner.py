"""From groups to gradients: micro-batches, the models' outputs, the loss, and backward."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from algos.base.algorithm import Algorithm
from algos.base.batch import Batch
from algos.trainer.gathered_outputs import gather_outputs
from algos.trainer.host_scores import fetch_scores, move_scores_to_host, share_scores
from algos.trainer.importance_sampling import ImportanceSamplingCorrection, record_gaps
from algos.trainer.model_outputs import make_batch
from algos.trainer.model_set import ForwardPass, ModelSet
from algos.trainer.reference import Reference
from rollout import Completion, Group, LogProbPath, MicroBatch, completions_of, fetch_tokens, make_microbatches
from sharding import Sharder, UserError

_ENTROPY_SUM = "_entropy_sum"  # over the computed tokens. It gives `entropy`, unless the algorithm's loss does


def in_chunks(groups: Sequence[Group], size: int | None) -> list[Sequence[Group]]:
    """Consecutive runs of at most `size` groups. There is always at least one, and with None just one."""
    if size is None or not groups:
        return [groups]
    return [groups[start : start + size] for start in range(0, len(groups), size)]


@dataclass(frozen=True, kw_only=True)
class Learner:
    """The forward and backward passes of a step.

    It waits for the device once in a step, after the last micro-batch, so the host can run ahead until then.

    Attributes:
        algorithm: It gives the loss.
        sharder: It holds the policy, and gets the gradient.
        path: How log-probs are computed.
        models: The policy, with the algorithm's further models.
        reference: None if the algorithm needs none.
        correction: Importance sampling, for a sampler with its own weights.
        microbatch_tokens: The most tokens in a micro-batch.
        router_aux_loss_coef: The weight of a mixture of experts' load-balancing loss.
    """

    algorithm: Algorithm
    sharder: Sharder
    path: LogProbPath
    models: ModelSet
    reference: Reference | None
    correction: ImportanceSamplingCorrection
    microbatch_tokens: int
    router_aux_loss_coef: float

    def run(self, groups: Sequence[Group], chunk_rows: int | None = None) -> dict[str, float]:
        """The loss and its metrics on `groups`. Unless gradients are off, the Sharder has the gradient afterwards.

        With `chunk_rows`, the device holds the per-token values of only so many groups at a time.
        """
        statistics = self.algorithm.step_statistics(groups, partial(self.forward, chunk_rows=chunk_rows))
        totals = self.algorithm.normalizers(groups)
        computed = self.without_skipped(groups)
        metrics: dict[str, float] = defaultdict(float, loss=0.0)
        own_completions = []
        for chunk in in_chunks(computed, chunk_rows):
            microbatches = self.microbatches(chunk)
            own_shares = self._run_microbatches(microbatches, totals, statistics)
            # The ranks of a sequence-parallel group have the same shares.
            for of_rank in self.sharder.ranks.gather(own_shares)[:: self.path.sequence_parallel_size]:
                for name, share in of_rank:
                    metrics[name] += share
            own_completions += completions_of(microbatches)

        tokens = sum(completion.trained_tokens for completion in completions_of(computed))
        if _ENTROPY_SUM in metrics:
            metrics["entropy"] = metrics.pop(_ENTROPY_SUM) / max(1, tokens)
        return dict(metrics) | statistics | self.correction.metrics(own_completions)

    @torch.no_grad()
    def forward(self, groups: Sequence[Group], chunk_rows: int | None = None) -> Batch:
        """What `Step.forward` returns for `groups`. `chunk_rows` is as for `run`."""
        ranks = self.sharder.ranks
        completions = completions_of(groups)
        if not completions:
            raise UserError("The algorithm called `forward` with no completions. Give it at least one.")
        own = []
        with ranks.clock.phase("forward_backward"):
            for chunk in in_chunks(groups, chunk_rows):
                microbatches = self.microbatches(chunk)
                self._score_with_reference(microbatches)
                for microbatch in ranks.signals.checking(microbatches, self.sharder.lockstep):
                    own.append((microbatch, self.models.forward(microbatch).outputs))
                move_scores_to_host(completions_of(microbatches))
            outputs = gather_outputs(completions, own, ranks)
            # Every rank builds the Batch of the whole step.
            fetch_tokens(completions, completions, ranks)
            share_scores(completions, "old_logps", ranks)
            share_scores(completions, "ref_logps", ranks)
        whole_step = MicroBatch(list(groups), len(completions), self.path, torch.device("cpu"))
        return make_batch(self.algorithm, whole_step, outputs, self.algorithm.normalizers(groups), {})

    @torch.no_grad()
    def record_old_logps(self, groups: Sequence[Group]) -> None:
        """Give the completions of `groups`, each in one rank, what a first update with the present weights would."""
        ranks = self.sharder.ranks
        if not self.correction.sampler_has_own_weights:  # otherwise any sample may have to show the sampler's gap
            groups = self.without_skipped(groups)
        with ranks.clock.phase("forward_backward"):
            microbatches = self.microbatches(groups)
            self._score_with_reference(microbatches)
            for microbatch in ranks.signals.checking(microbatches, self.sharder.lockstep):
                scores = microbatch.score(self.sharder.policy, self.algorithm.temperature)
                record_gaps(microbatch, scores)
                for completion, logps in zip(microbatch.completions, microbatch.split(scores.logps), strict=True):
                    if completion.old_logps is None:
                        completion.old_logps = logps
            move_scores_to_host(completions_of(microbatches))

    def microbatches(self, groups: Sequence[Group]) -> list[MicroBatch]:
        """This rank's share of `groups`, with the log-probs that an earlier pass has left in any rank."""
        microbatches = make_microbatches(
            groups, self.sharder, self.path, self.microbatch_tokens, self.algorithm.whole_groups, keep_prompts=True
        )
        fetch_scores(completions_of(groups), completions_of(microbatches), self.sharder.ranks)
        return microbatches

    def without_skipped(self, groups: Sequence[Group]) -> Sequence[Group]:
        """The `groups` without the completions that cannot add to the loss. Those still count in the normalizers."""
        if self.algorithm.whole_groups:
            return groups
        kept_groups = []
        for group in groups:
            kept = [completion for completion in group.completions if self._adds_to_loss(completion)]
            if kept:
                kept_groups.append(replace(group, completions=kept))
        if not kept_groups and self.correction.sampler_has_own_weights:
            return _first_unmasked_sample(groups)  # it adds nothing, but shows whether the sampler's weights are stale
        return kept_groups

    @torch.no_grad()
    def check_sampler(self, probe: Group) -> None:
        """Stop the run unless the samples in `probe` have the log-probs that the policy gives them."""
        microbatches = self.microbatches([probe])
        for microbatch in microbatches:
            record_gaps(microbatch, microbatch.score(self.sharder.policy, self.algorithm.temperature))
        completions = completions_of(microbatches)
        move_scores_to_host(completions)
        self.correction.require_small_difference(self.correction.metrics(completions))

    def _adds_to_loss(self, completion: Completion) -> bool:
        if not completion.trained_tokens:
            return False
        algorithm = self.algorithm
        has_other_terms = (
            algorithm.beta or algorithm.needs_entropy_gradient or self.models.critic or self.router_aux_loss_coef
        )
        if has_other_terms or not algorithm.loss_scales_with_advantage:
            return True
        if completion.token_advantages is not None:
            return any(completion.token_advantages)
        return completion.advantage != 0

    def _score_with_reference(self, microbatches: list[MicroBatch]) -> None:
        if self.reference and self.reference.is_needed(microbatches):
            with self.sharder.ranks.clock.phase("reference"):
                self.reference.score(microbatches)

    def _run_microbatches(
        self, microbatches: list[MicroBatch], totals: dict[str, float], statistics: Mapping[str, float]
    ) -> list[tuple[str, float]]:
        """Returns each micro-batch's share of each metric."""
        self._score_with_reference(microbatches)
        names = []
        on_device: list[Tensor] = []
        for microbatch in self.sharder.ranks.signals.checking(microbatches, self.sharder.lockstep):
            shares = self._forward_backward(microbatch, totals, statistics)
            names += list(shares)
            on_device += shares.values()
        on_host = move_scores_to_host(completions_of(microbatches), on_device)
        return [(name, float(share)) for name, share in zip(names, on_host, strict=True)]

    def _forward_backward(
        self, microbatch: MicroBatch, totals: dict[str, float], statistics: Mapping[str, float]
    ) -> dict[str, Tensor]:
        """Returns the micro-batch's shares of the metrics, on the device."""
        forward_pass = self.models.forward(microbatch, router_loss=bool(self.router_aux_loss_coef))
        scores = forward_pass.scores
        is_padding = not microbatch.groups  # it keeps this rank in step with the others, or ends a kept prompt
        shares = (
            {"loss": scores.logps.sum()} if is_padding else self._loss(microbatch, forward_pass, totals, statistics)
        )
        if scores.router_loss is not None:  # for padding too, so that every rank's backward pass takes one route
            shares["aux_loss"] = scores.router_loss / (totals["sequences"] or 1)
            shares["loss"] = shares["loss"] + self.router_aux_loss_coef * shares["aux_loss"]
        if torch.is_grad_enabled():
            self.models.backward(forward_pass, shares["loss"])
        return {name: share.detach() for name, share in shares.items()}

    def _loss(
        self,
        microbatch: MicroBatch,
        forward_pass: ForwardPass,
        totals: dict[str, float],
        statistics: Mapping[str, float],
    ) -> dict[str, Tensor]:
        record_gaps(microbatch, forward_pass.scores)
        batch = make_batch(self.algorithm, microbatch, forward_pass.outputs, totals, statistics)
        self.correction.apply(microbatch, batch)
        shares = dict(self.algorithm.loss(batch))
        if not self.algorithm.scalar_head and "entropy" not in shares:
            shares[_ENTROPY_SUM] = batch.entropy.sum()
        return shares


def _first_unmasked_sample(groups: Sequence[Group]) -> list[Group]:
    for group in groups:
        for completion in group.completions:
            if completion.trained_tokens:
                return [replace(group, completions=[completion])]
    return []
