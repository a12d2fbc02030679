"""A prompt that is computed once for all the micro-batches that its group is split into."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import torch

from rollout.fast_path_checks import probe_groups
from rollout.logprobs.prompt_cache import PromptCache
from sharding import PreparedModel

if TYPE_CHECKING:
    from rollout.logprobs.logprob_path import LogProbPath


class _OpenPrompt(NamedTuple):
    """One model's `cache`. The `output` of the prompt's pass holds its graph, if that was kept."""

    cache: PromptCache
    output: torch.Tensor


class KeptPrompt:
    """The passes over a split group's prompt, for each model that scores the group.

    A model's passes come in this order: the prompt's forward, each micro-batch's forward and backward, and then the
    prompt's backward. The prompt's last token is not kept, as its logits predict each completion's first token.

    Args:
        prompt_ids: The prompt, of at least two tokens. With None, a dummy prompt keeps this rank in step with others.
        keeps_graph: Whether the prompt's graph can wait while other passes run, as `Sharder.interleaves_passes` says.
            If not, its forward pass is first made without gradients, and again just before its backward pass.
    """

    def __init__(self, prompt_ids: list[int] | None, keeps_graph: bool) -> None:
        self.prompt_ids = prompt_ids
        self._keeps_graph = keeps_graph
        self._open: dict[tuple[PreparedModel, bool], _OpenPrompt] = {}  # by model, and whether gradients are on

    def cache(self, path: LogProbPath, model: PreparedModel) -> PromptCache:
        """The prompt's keys and values in `model`. The first call makes the prompt's forward pass."""
        key = (model, torch.is_grad_enabled())
        if key not in self._open:
            prompt_ids = self._ids_for(model)
            cache = PromptCache(len(prompt_ids) - 1)
            with torch.set_grad_enabled(torch.is_grad_enabled() and self._keeps_graph):
                self._open[key] = _OpenPrompt(cache, path.prompt_pass(model, prompt_ids, cache))
        return self._open[key].cache

    def finish(self, path: LogProbPath, model: PreparedModel) -> torch.Tensor:
        """Free what is kept for `model`. Returns an empty tensor, whose backward pass is the prompt's."""
        self.cache(path, model)
        cache, output = self._open.pop((model, torch.is_grad_enabled()))
        cache.free_states()
        if torch.is_grad_enabled() and not self._keeps_graph:
            output = path.prompt_pass(model, self._ids_for(model), cache)
        return output[:0]

    def _ids_for(self, model: PreparedModel) -> list[int]:
        return self.prompt_ids or probe_groups(model.lm)[-1].prompt_ids
