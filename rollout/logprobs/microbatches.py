"""A micro-batch, and making this rank's micro-batches of a step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from rollout.groups import Completion, Group, completions_of
from rollout.logprobs.group_splitting import split_over_ranks
from rollout.logprobs.kept_prompt import KeptPrompt
from rollout.logprobs.logits_request import DeferredLogits, LogitsRequest
from rollout.logprobs.logprob_path import LogProbPath, TokenScores
from rollout.logprobs.pass_schedule import PassScheduler
from rollout.logprobs.prompt_cache import PromptCache
from rollout.options import RolloutOptions
from rollout.token_exchange import fetch_tokens
from sharding import PreparedModel, Ranks, Sharder, upload


@dataclass(frozen=True)
class MicroBatch:
    """The groups of one forward and backward pass in this rank. `make_microbatches` builds them.

    Under FSDP2 and ZeRO every rank has to make the same number of passes, so a micro-batch may have no groups. It
    still has to be scored, and a loss made from its (empty) log-probs has to go to `Sharder.backward`. The same
    holds for the one that ends a kept prompt, on any Sharder: its backward pass is that prompt's.

    Attributes:
        groups: Whole groups, or copies that hold some of a group's completions. The completions are not copied.
        max_sequences: The most sequences that any rank has in this micro-batch.
        path: How its log-probs are computed.
        device: Where its tensors are.
        kept_prompt: The prompt whose keys and values are kept during this micro-batch, if any.
        ends_prompt: Whether this is the empty micro-batch that follows the last one of `kept_prompt`.
    """

    groups: list[Group]
    max_sequences: int
    path: LogProbPath
    device: torch.device
    kept_prompt: KeptPrompt | None = None
    ends_prompt: bool = False

    @property
    def completions(self) -> list[Completion]:
        """Those of all its groups, in the order of the scores."""
        return completions_of(self.groups)

    def score(
        self,
        model: PreparedModel,
        temperature: float = 1.0,
        router_loss: bool = False,
        details: bool = True,
        request: LogitsRequest | None = None,
    ) -> TokenScores:
        """The log-probs of the completions' tokens, as one flat tensor.

        Args:
            model: The policy, or a reference of the same architecture.
            temperature: The logits are divided by it.
            router_loss: Whether to compute a mixture of experts' load-balancing loss too.
            details: With False, only `logps` is computed.
            request: What else to compute from the logits.
        """
        logps = self._finish_prompt(model)
        if logps is not None:
            return TokenScores(logps, logps.detach(), logps.detach(), router_loss=None)
        cache = self._prompt_cache(model)
        return self.path(model, self.groups, temperature, router_loss, self.max_sequences, details, request, cache)

    @torch.no_grad()
    def deferred_logits(self, model: PreparedModel) -> DeferredLogits:
        """The logits of a frozen `model` for the completions' tokens, for a `LogitsRequest`."""
        no_states = self._finish_prompt(model)
        if no_states is not None:
            return DeferredLogits(no_states, lambda rows: rows)
        return self.path.deferred_logits(model, self.groups, self.max_sequences, self._prompt_cache(model))

    def split(self, values: Tensor) -> tuple[Tensor, ...]:
        """Cut `values` of [completion tokens] into one tensor for each completion."""
        if not self.groups:
            return ()
        return values.split([completion.length for completion in self.completions])

    def concatenate(self, rows: Sequence[Tensor]) -> Tensor:
        """The inverse of `split`. The result is on the device, wherever `rows` are."""
        if all(row.is_cpu for row in rows):
            return upload(torch.cat(list(rows)), self.device)
        return torch.cat([upload(row, self.device) for row in rows])

    def pad(self, values: Tensor) -> Tensor:
        """Turn `values` of [completion tokens] into [completions, tokens], with zeros after each completion's end."""
        indices, shape = self._padded_layout
        return values.new_zeros(shape.numel()).index_copy(0, indices, values).view(shape)

    def _prompt_cache(self, model: PreparedModel) -> PromptCache | None:
        """The kept keys and values of this micro-batch's prompt, or None if it has to compute its prompts itself."""
        if not self.kept_prompt or not self.path.keeps_prompts:
            return None
        cache = self.kept_prompt.cache(self.path, model)  # even if unused, as the other ranks make this pass now
        prompts = [group.prompt_ids for group in self.groups]
        return cache if prompts == [self.kept_prompt.prompt_ids] else None

    def _finish_prompt(self, model: PreparedModel) -> Tensor | None:
        """If this micro-batch ends a prompt that `model` has kept, the result of `KeptPrompt.finish`."""
        if self.kept_prompt and self.ends_prompt and self.path.keeps_prompts:
            return self.kept_prompt.finish(self.path, model)
        return None

    @cached_property
    def _padded_layout(self) -> tuple[Tensor, torch.Size]:
        """Each token's index in the flattened padded tensor, and that tensor's shape."""
        lengths = [completion.length for completion in self.completions]
        width = max(lengths)
        indices = torch.cat([row * width + torch.arange(length) for row, length in enumerate(lengths)])
        return upload(indices, self.device), torch.Size([len(lengths), width])


def make_microbatches(
    groups: Sequence[Group],
    sharder: Sharder,
    path: LogProbPath,
    max_tokens: int = RolloutOptions.max_tokens_per_microbatch,
    whole_groups: bool = False,
    keep_prompts: bool = False,
) -> list[MicroBatch]:
    """This rank's micro-batches. Every rank calls it at once.

    The same groups are always split in the same way, so a rank can keep what it has computed for a completion. If
    `share_samples` has left a sample's tokens in another rank, they are fetched here by the rank that trains on it.

    Args:
        groups: All of the step's groups, the same in every rank.
        sharder: It says whether all ranks need the same number of micro-batches.
        path: It says how many tokens a group takes.
        max_tokens: The most tokens in a micro-batch, unless one sequence or one whole group has more. With sequence
            parallelism, each rank's slice has so many.
        whole_groups: Keep each group in one micro-batch, for a loss that relates its completions.
        keep_prompts: Compute the prompt of a group that is split only once. A model then has to go through all the
            micro-batches in order, the empty ones too, each with its backward pass, before the optimizer steps.
    """
    ranks = sharder.ranks
    if ranks.size > 1:
        _require_same_groups(groups, ranks)
    own_groups = split_over_ranks(path, groups, ranks, whole_groups)
    fetch_tokens(completions_of(groups), completions_of(own_groups), ranks)

    budget = max_tokens * path.sequence_parallel_size
    scheduler = PassScheduler(sharder=sharder, path=path, budget=budget, whole_groups=whole_groups)
    return [
        MicroBatch(batch.groups, max_sequences, path, ranks.device, batch.kept_prompt, batch.ends_prompt)
        for batch, max_sequences in scheduler.with_padding(scheduler.schedule(own_groups, keep_prompts))
    ]


def _require_same_groups(groups: Sequence[Group], ranks: Ranks) -> None:
    described = [
        (group.prompt_ids, [(c.ids_hash, c.advantage, c.token_advantages) for c in group.completions])
        for group in groups
    ]
    ranks.require_same(
        described,
        "groups to train on",
        "Every rank runs the algorithm's `collect`, so any random choice in it needs a seed, such as `step.number`.",
    )
