"""Choosing the fastest way to decode that is exact for a model."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rollout import attention
from rollout.attention import Unsupported
from rollout.builtin import graphs, kernels
from rollout.builtin.cache import Capacity, Seat
from rollout.builtin.decoders import Decoder, ModelCache, Uncached
from rollout.builtin.linear import for_decoding
from rollout.builtin.shared import SharedPrompt
from rollout.groups import Group
from rollout.logprobs import kernels as packed_kernels
from rollout.logprobs import packed
from rollout.probe import objection, plain_logps, probe_groups, require_close
from sharding.models.model import Model

log = logging.getLogger("policy_zoo")


@dataclass(frozen=True)
class Decoding:
    """A decoder, and the fast paths that it takes. The kernels and the graphs are `SharedPrompt`'s."""

    kind: type[Decoder]
    prefill_kernel: packed.Kernel = packed.by_segment
    kernel: kernels.Kernel = kernels.padded
    use_graphs: bool = False
    fast_layers: bool = False

    def __str__(self) -> str:
        return self.kind.description + (", in CUDA graphs" if self.use_graphs else "")

    @contextmanager
    def decoder(self, lm: Any, capacity: Capacity) -> Iterator[Decoder]:
        with for_decoding(lm) if self.fast_layers else nullcontext():
            if self.kind is SharedPrompt:
                yield SharedPrompt(lm, capacity, self.prefill_kernel, self.kernel, self.use_graphs)
            else:
                yield self.kind(lm, replace(capacity, prompts=1))


def choose_decoding(model: Model, fast_kernels: bool) -> Decoding:
    """Each fast path is taken only after it has reproduced the way without it."""
    chosen = _choose_decoder(model)
    if not fast_kernels:
        return chosen
    if chosen.kind is SharedPrompt:
        chosen = _with_kernels(model, chosen)
        if graphs.available(model.device):
            chosen = _with_graphs(model, chosen)
    if model.device.type == "cpu" and not model.bf16:
        trial = replace(chosen, fast_layers=True)
        reason = objection(lambda: model.run_apart(partial(_require_exact, decoding=trial)))
        if not reason:
            return trial
        log.info("Sampling keeps the model's own linear layers: with the faster ones, %s.", reason)
    return chosen


def _choose_decoder(model: Model) -> Decoding:
    """Only float32 shows a small error, and only the run's own precision shows what fails in that."""
    is_packed = model.lm.config._attn_implementation == attention.NAME
    kinds: list[type[Decoder]] = [SharedPrompt, ModelCache] if is_packed else [ModelCache]
    for kind in kinds:
        trial = Decoding(kind)
        reason = objection(partial(model.in_float32().run_apart, partial(_require_exact, decoding=trial)))
        if model.bf16 and not reason:
            reason = objection(partial(model.run_apart, partial(_require_finite, decoding=trial)))
        if not reason:
            return trial
        log.info("%s cannot sample with %s, as %s.", type(model.lm).__name__, kind.description, reason)
    return Decoding(Uncached)


def _with_kernels(model: Model, plain: Decoding) -> Decoding:
    fast = replace(
        plain, prefill_kernel=packed_kernels.for_device(model.device), kernel=kernels.for_device(model.device)
    )
    trial = replace(
        fast, prefill_kernel=packed_kernels.checked(fast.prefill_kernel), kernel=kernels.checked(fast.kernel)
    )
    reason = objection(lambda: model.run_apart(partial(_require_finite, decoding=trial)))
    if reason:
        log.info("Sampling takes the plain attention kernel. The %s one fails, as %s.", fast.kernel.__name__, reason)
        return plain
    return fast


def _with_graphs(model: Model, eager: Decoding) -> Decoding:
    recorded = replace(eager, use_graphs=True)

    def check(lm: Any) -> None:
        expected = _decoded_logps(lm, eager)
        # Padding rows change the rounding. A value that a graph has frozen is off by about the whole spread.
        error = float((_decoded_logps(lm, recorded) - expected).abs().mean())
        if not error <= 0.1 * float(expected.std()):
            raise Unsupported(f"its log-probs were off by {error:.1g}")

    reason: str | None = "--gather_for_generation false gathers the weights in every pass"
    if model.samples_alone:
        reason = objection(lambda: model.run_apart(check))
    if reason:
        log.info("Sampling goes without CUDA graphs, which is slower, as %s.", reason)
        return eager
    return recorded


def _probe_groups(lm: Any, decoding: Decoding) -> list[Group]:
    groups = probe_groups(lm)[: None if decoding.kind.continuous else 1]
    for group in groups:
        group.completions.reverse()  # so that a row is dropped from before one that goes on
    return groups


def _require_exact(lm: Any, decoding: Decoding) -> None:
    require_close(_decoded_logps(lm, decoding), plain_logps(lm, _probe_groups(lm, decoding)))


def _require_finite(lm: Any, decoding: Decoding) -> None:
    if not _decoded_logps(lm, decoding).isfinite().all():
        raise Unsupported("it gave NaN or inf")


def _decoded_logps(lm: Any, decoding: Decoding) -> Tensor:
    """[completion tokens]: feed the probe's tokens through the decoder, dropping rows on the way."""
    groups = _probe_groups(lm, decoding)
    rows = [(slot, group, completion) for slot, group in enumerate(groups) for completion in group.completions]
    seats = {c: Seat(slot, len(group.prompt_ids), index) for index, (slot, group, c) in enumerate(rows)}
    longest = max(len(completion.ids) for completion in seats)
    capacity = Capacity.of(len(groups), 2, max(len(group.prompt_ids) for group in groups), longest, len(rows))
    live = list(seats)
    with decoding.decoder(lm, capacity) as decoder:
        logits = decoder.prefill({slot: group.prompt_ids for slot, group in enumerate(groups)})
        logits = logits[[seat.prompt_slot for seat in seats.values()]]
        for index in range(longest):
            for completion, logps in zip(live, logits.float().log_softmax(-1), strict=True):
                completion.sampling_logps.append(float(logps[completion.ids[index]]))
            live = [completion for completion in live if len(completion.ids) > index + 1]
            if live:
                decoder.seat([seats[completion] for completion in live])
                logits = decoder.advance(torch.tensor([c.ids[index] for c in live], device=lm.device))
    return torch.tensor([logp for completion in seats for logp in completion.sampling_logps], device=lm.device)
