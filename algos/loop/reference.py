"""The run's reference model, and its log-probs."""

from __future__ import annotations

import gc
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import islice

import torch

from algos.config.settings import Settings
from algos.loop.rounds import Round, completions_of, move_scores_to_host
from rollout import Group
from rollout.logprobs.choice import choose_path
from rollout.logprobs.path import LogProbPath
from sharding import Sharder, UserError
from sharding.models.model import Model

log = logging.getLogger("policy_zoo")


class Reference:
    def __init__(self, sharder: Sharder, settings: Settings, path: LogProbPath, longest: int, temperature: float):
        self.sharder = sharder
        self.settings = settings
        self.temperature = temperature
        model = sharder.reference(settings.ref_model, moving=settings.sync_ref_model)
        self.model: Model | None = model
        self.path = path
        self._own_path = ExitStack()
        if settings.ref_model is not None:
            log.info("The reference is --ref_model, with a log-prob path of its own.")
            self.path = self._own_path.enter_context(
                choose_path(model, longest, settings.logprob_path, fast_kernels=settings.fast_kernels)
            )

    def is_needed(self, rounds: Iterable[Round]) -> bool:
        """Whether any rank lacks its log-probs. They are kept while completions are reused."""
        return self.sharder.ranks.any(any(c.ref_logps is None for part in rounds for c in part.completions))

    @torch.no_grad()
    def score(self, rounds: Iterable[Round]) -> None:
        """Store its log-probs on the rounds' completions. They stay on the device."""
        if self.model is None:
            raise UserError(
                "`collect` made new completions, which need the reference. Drop --precompute_ref_log_probs."
            )
        with self.model.on_device():
            for part in rounds:
                scores = self.path(self.model, part.groups, self.temperature, sequences=part.sequences, details=False)
                for completion, values in zip(part.completions, part.by_completion(scores.logps), strict=True):
                    completion.ref_logps = values

    def with_logps(self, rows: Iterable[Group], rounds_of: Callable[[list[Group]], list[Round]]) -> Iterator[Group]:
        """The rows, with its log-probs on them in every rank."""
        rows = iter(rows)
        while part := list(islice(rows, 64 * self.sharder.ranks.size)):
            self.score(rounds_of(part))
            completions = completions_of(part)
            move_scores_to_host(completions)
            own = {index: c.ref_logps.tolist() for index, c in enumerate(completions) if c.ref_logps is not None}
            for share in self.sharder.ranks.gather(own):
                for index, logps in share.items():
                    completions[index].ref_logps = torch.tensor(logps)
            yield from part

    def free(self) -> None:
        self._own_path.close()
        if self.model is not None:
            self.sharder.discard(self.model)
        self.model = None
        gc.collect()  # a model's modules can refer to each other

    def after_step(self, number: int) -> None:
        if self.model and self.settings.sync_ref_model and number % self.settings.ref_model_sync_steps == 0:
            self.sharder.move(self.model, self.settings.ref_model_mixup_alpha)
