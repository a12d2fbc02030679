"""The run's reference model, and its log-probs."""

from __future__ import annotations

import gc
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice

import torch

from algos.trainer.host_scores import move_scores_to_host, share_scores
from algos.trainer.options import ReferenceOptions
from rollout import Group, LogProbPath, MicroBatch, choose_logprob_path, completions_of
from sharding import PreparedModel, Sharder, UserError

log = logging.getLogger("policy_zoo")

_PRECOMPUTE_ROWS_PER_RANK = 64


class Reference:
    """Loads the reference, and stores its log-probs on completions.

    Args:
        options: The reference's flags.
        sharder: It prepares the model, and has to hold the policy already.
        temperature: The logits are divided by it.
        longest: The most tokens in a sequence.
        logprob_path: The flag of that name, for a `--ref_model`, whose architecture may differ from the policy's.

    Attributes:
        model: The model, until `free`.
    """

    def __init__(
        self, options: ReferenceOptions, sharder: Sharder, temperature: float, longest: int, logprob_path: str
    ) -> None:
        model = sharder.reference(options.ref_model, moving=options.sync_ref_model)
        self.model: PreparedModel | None = model
        self._options = options
        self._sharder = sharder
        self._temperature = temperature
        self._cleanup = ExitStack()
        self._own_path: LogProbPath | None = None
        if options.ref_model is None:
            log.info("Reference: the policy as training began.")
        else:
            log.info("Reference: --ref_model, with a log-prob path of its own.")
            self._own_path = self._cleanup.enter_context(
                choose_logprob_path(model, longest, logprob_path, fast_kernels=sharder.options.fast_kernels)
            )

    def is_needed(self, microbatches: Sequence[MicroBatch]) -> bool:
        """Whether any rank lacks its log-probs. They are kept while completions are reused."""
        completions = completions_of(microbatches)
        return self._sharder.ranks.any(any(completion.ref_logps is None for completion in completions))

    @torch.no_grad()
    def score(self, microbatches: Sequence[MicroBatch]) -> None:
        """Set `ref_logps` on the completions in `microbatches`. They stay on the device."""
        if self.model is None:
            raise UserError(
                "`collect` made new completions, which need the reference. Drop --precompute_ref_log_probs."
            )
        with self.model.on_device():
            for microbatch in self._sharder.ranks.signals.checking(microbatches, self._sharder.lockstep):
                on_own_path = replace(microbatch, path=self._own_path or microbatch.path)
                logps = on_own_path.score(self.model, self._temperature, details=False).logps
                for completion, values in zip(microbatch.completions, microbatch.split(logps), strict=True):
                    completion.ref_logps = values

    def precompute(
        self, rows: Iterable[Group], microbatches_of: Callable[[list[Group]], list[MicroBatch]]
    ) -> Iterator[Group]:
        """The `rows`, with `ref_logps` set in every rank."""
        ranks = self._sharder.ranks
        rows = iter(rows)
        while chunk := list(islice(rows, _PRECOMPUTE_ROWS_PER_RANK * ranks.size)):
            self.score(microbatches_of(chunk))
            completions = completions_of(chunk)
            move_scores_to_host(completions)
            share_scores(completions, "ref_logps", ranks)
            yield from chunk

    def after_step(self, step: int) -> None:
        """Move the reference towards the policy, if `--sync_ref_model` asks for that after `step`."""
        options = self._options
        if self.model and options.sync_ref_model and step % options.ref_model_sync_steps == 0:
            self._sharder.move(self.model, options.ref_model_mixup_alpha)

    def free(self) -> None:
        """Give the model's memory back."""
        self._cleanup.close()
        if self.model is not None:
            self._sharder.discard(self.model)
        self.model = None
        gc.collect()  # a model's modules can refer to each other
