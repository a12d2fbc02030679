"""Sampling with the policy's own weights, in the training process."""

from __future__ import annotations

import logging
import math
import random
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rollout import attention
from rollout.base import Request, Rollout, Sampling, Setup
from rollout.builtin.decoders import Decoder, ModelCache, Uncached
from rollout.builtin.linear import for_decoding
from rollout.builtin.replayed import Replayed
from rollout.builtin.shared import SharedPrompt
from rollout.builtin.tokens import next_tokens
from rollout.groups import Completion, Group
from rollout.probe import objection, plain_logps, probe_groups, require_close
from sharding.batching import fill
from sharding.models.model import Model

log = logging.getLogger("policy_zoo")


@dataclass
class _Row:
    """One completion in flight."""

    owner: int  # which of the decoder's prompts
    request: Request
    stream: random.Random | None  # None: greedy
    completion: Completion


class TorchRollout(Rollout):
    """Decodes at most `max_sequences` completions at a time, and prefills at most `token_budget` tokens at a time."""

    foreign = False

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.model = setup.sharder.policy
        self.max_sequences = setup.options.max_sequences_in_flight
        self.token_budget = setup.options.max_tokens_per_microbatch
        self.decoder = _choose_decoder(self.model, setup.options.fast_kernels)
        self.fast_layers = setup.options.fast_kernels and _layers_serve(self.model, self.decoder)
        log.info("Rollout: torch, with %s.", self.decoder.description)

    def sync(self) -> None:
        """There is no copy to bring up to date."""

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        limit = self.max_sequences if self.decoder.many_prompts else 0
        waves = fill(requests, lambda wave: sum(len(request.seeds) for request in wave), limit)

        def sample(lm: Any) -> list[list[Completion]]:
            with for_decoding(lm) if self.fast_layers else nullcontext():
                return [group for wave in waves for group in self._wave(lm, wave, sampling)]

        return self.model.run_apart(sample)

    def _wave(self, lm: Any, requests: list[Request], sampling: Sampling) -> list[list[Completion]]:
        decoder = self.decoder(lm, [request.prompt_ids for request in requests], self.token_budget)
        rows = [
            _Row(owner, request, None if seed is None else random.Random(seed), Completion([]))
            for owner, request in enumerate(requests)
            for seed in request.seeds
        ]
        for start in range(0, len(rows), self.max_sequences):  # more than once only for a group over the bound
            self._decode(decoder, rows[start : start + self.max_sequences], sampling)
        return [[row.completion for row in rows if row.owner == owner] for owner in range(len(requests))]

    def _decode(self, decoder: Decoder, rows: list[_Row], sampling: Sampling) -> None:
        tensor = partial(torch.tensor, device=self.model.device)
        logits = decoder.begin([row.owner for row in rows], max(row.request.max_tokens for row in rows))
        seen = None
        if sampling.repetition_penalty != 1:
            seen = torch.zeros_like(logits, dtype=torch.bool)
            for index, row in enumerate(rows):
                seen[index, row.request.prompt_ids] = True

        while True:
            count = min(decoder.stride, *(row.request.max_tokens - len(row.completion.ids) for row in rows))
            draws = [[row.stream.random() if row.stream else 0.0 for row in rows] for _ in range(count)]
            greedy = None if all(row.stream for row in rows) else tensor([row.stream is None for row in rows])
            drawn: list[tuple[Tensor, Tensor]] = []
            for draw in tensor(draws, dtype=torch.float64):
                logits = decoder.advance(drawn[-1][0]) if drawn else logits
                drawn.append(next_tokens(logits, sampling, draw, greedy, seen))
                if seen is not None:
                    seen.scatter_(1, drawn[-1][0][:, None], True)
            tokens = drawn[-1][0]
            going_on = list(map(self._extend, rows, *(torch.stack(x, 1).tolist() for x in zip(*drawn, strict=True))))
            if not any(going_on):
                return
            if not all(going_on):
                rows = [row for row, goes_on in zip(rows, going_on, strict=True) if goes_on]
                kept = tensor(going_on).nonzero()[:, 0]
                decoder.keep(kept)
                tokens, seen = tokens[kept], None if seen is None else seen[kept]
            logits = decoder.advance(tokens)

    def _extend(self, row: _Row, tokens: list[int], logps: list[float]) -> bool:
        """Add the tokens up to the row's end, and say whether it goes on."""
        completion = row.completion
        for token, logp in zip(tokens, logps, strict=True):
            completion.ids.append(token)
            completion.mask.append(True)
            completion.sampling_logps.append(logp)
            completion.finished = token in self.setup.end_tokens
            if completion.finished or not math.isfinite(logp):
                return False
        return len(completion.ids) < row.request.max_tokens


def _choose_decoder(model: Model, fast_kernels: bool) -> type[Decoder]:
    lm = model.lm
    decoders: list[type[Decoder]] = [ModelCache]
    if lm.config._attn_implementation == attention.NAME:
        # A graph would not record the hooks that gather a sharded model.
        replays = fast_kernels and model.device.type == "cuda" and not model.placement.split
        decoders = [Replayed, SharedPrompt, ModelCache] if replays else [SharedPrompt, ModelCache]
    for decoder in decoders:
        if not (reason := _objection(model, partial(_check, kind=decoder))):
            return decoder
        log.info("%s cannot sample with %s, as %s.", type(lm).__name__, decoder.description, reason)
    return Uncached


def _layers_serve(model: Model, kind: type[Decoder]) -> bool:
    if reason := _objection(model, partial(_check, kind=kind, layers=for_decoding)):
        log.info("Sampling keeps the model's own linear layers: with the faster ones, %s.", reason)
    return not reason


def _objection(model: Model, check: Callable[[Any], None]) -> str | None:
    """Only float32 shows a small error, and only the run's own precision shows what fails in that."""
    versions = [model.in_float32(), *[model] * model.bf16]
    return objection(lambda: [version.run_apart(check) for version in versions])


def _check(lm: Any, kind: type[Decoder], layers: Callable[[Any], Any] = nullcontext) -> None:
    """Compare with the plain forward pass."""
    groups = probe_groups(lm)[: None if kind.many_prompts else 1]
    for group in groups:
        group.completions.reverse()  # so that a row is dropped from before one that goes on
    with layers(lm):
        found = torch.tensor(_decoded_logps(lm, kind, groups), device=lm.device)
    if not torch.is_autocast_enabled(lm.device.type):
        require_close(found, plain_logps(lm, groups))
    elif not found.isfinite().all():
        raise attention.Unsupported("it gave NaN or inf in bf16")


def _decoded_logps(lm: Any, kind: type[Decoder], groups: list[Group]) -> list[float]:
    """Feed the given tokens through the decoder, dropping rows on the way."""
    decoder = kind(lm, [group.prompt_ids for group in groups], token_budget=100)
    rows = completions = [completion for group in groups for completion in group.completions]
    longest = max(len(completion.ids) for completion in completions)
    logits = decoder.begin([owner for owner, group in enumerate(groups) for _ in group.completions], longest)
    for index in range(longest):
        for row, logps in zip(rows, logits.float().log_softmax(-1), strict=True):
            row.sampling_logps.append(float(logps[row.ids[index]]))
        if kept := [place for place, row in enumerate(rows) if len(row.ids) > index + 1]:
            decoder.keep(torch.tensor(kept, device=lm.device))
            rows = [rows[place] for place in kept]
            logits = decoder.advance(torch.tensor([row.ids[index] for row in rows], device=lm.device))
    return [logp for completion in completions for logp in completion.sampling_logps]
