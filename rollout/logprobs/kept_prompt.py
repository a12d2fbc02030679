"""A prompt that is computed once for all the micro-batches that its group is split into."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import torch

from rollout.fast_path_checks import probe_groups
from rollout.logprobs.prompt_cache import PromptCache
from sharding import PreparedModel, Sharder, UserError

if TYPE_CHECKING:
    from rollout.logprobs.logprob_path import LogProbPath


class _StepGuard:
    """Refuses the next step of `optimizer`, until `lift`. That step would lack the gradient through a prompt."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._hook = optimizer.register_step_pre_hook(self._refuse)

    def lift(self, *_: object) -> None:
        self._hook.remove()

    def _refuse(self, *_: object) -> None:
        self.lift()
        raise UserError(
            "A kept prompt has not had its backward pass. With keep_prompts, score every micro-batch and call "
            "`backward` for it, also for one without groups. A pass that needs no gradient belongs in torch.no_grad()."
        )


class _OpenPrompt(NamedTuple):
    """One model's `cache`. The `output` of the prompt's pass holds its graph, if that was kept."""

    cache: PromptCache
    output: torch.Tensor
    guard: _StepGuard | None


class KeptPrompt:
    """The passes over a split group's prompt, for each model that scores the group.

    A model's passes come in this order: the prompt's forward, each micro-batch's forward and backward, and then the
    prompt's backward. The prompt's last token is not kept, as its logits predict each completion's first token.

    Args:
        prompt_ids: The prompt, of at least two tokens. With None, a dummy prompt keeps this rank in step with others.
        sharder: It holds the policy. Unless it has `interleaves_passes`, the prompt's graph cannot wait while other
            passes run. Its forward pass is then first made without gradients, and again just before its backward pass.
    """

    def __init__(self, prompt_ids: list[int] | None, sharder: Sharder) -> None:
        self.prompt_ids = prompt_ids
        self._sharder = sharder
        self._open: dict[tuple[PreparedModel, bool], _OpenPrompt] = {}  # by model, and whether gradients are on

    def cache(self, path: LogProbPath, model: PreparedModel) -> PromptCache:
        """The prompt's keys and values in `model`. The first call makes the prompt's forward pass."""
        with_gradients = torch.is_grad_enabled()
        if (model, with_gradients) not in self._open:
            prompt_ids = self._ids_for(model)
            cache = PromptCache(len(prompt_ids) - 1)
            with torch.set_grad_enabled(with_gradients and self._sharder.interleaves_passes):
                output = path.prompt_pass(model, prompt_ids, cache)
            is_trained = with_gradients and model is self._sharder.policy
            guard = _StepGuard(self._sharder.optimizer) if is_trained else None
            self._open[model, with_gradients] = _OpenPrompt(cache, output, guard)
        return self._open[model, with_gradients].cache

    def finish(self, path: LogProbPath, model: PreparedModel) -> torch.Tensor:
        """Free what is kept for `model`. Returns an empty tensor, whose backward pass is the prompt's."""
        self.cache(path, model)
        with_gradients = torch.is_grad_enabled()
        cache, output, guard = self._open.pop((model, with_gradients))
        cache.free_states()
        if with_gradients and not self._sharder.interleaves_passes:
            output = path.prompt_pass(model, self._ids_for(model), cache)
        if guard:
            output.register_hook(guard.lift)
        return output[:0]

    def _ids_for(self, model: PreparedModel) -> list[int]:
        return self.prompt_ids or probe_groups(model.lm)[-1].prompt_ids
