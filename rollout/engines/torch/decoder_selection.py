"""Choosing the fastest way to decode that is exact for a model, by trying each on a few random tokens."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from rollout.attention_hook import ATTN_IMPLEMENTATION, FastPathUnsupported
from rollout.engines.torch import cuda_graphs, decode_attention, extend_attention
from rollout.engines.torch.cpu_decode_linear import swapped_linear_layers
from rollout.engines.torch.decoders import Decoder, ModelCacheDecoder, UncachedDecoder
from rollout.engines.torch.kv_cache import CacheCapacity, CacheSlot
from rollout.engines.torch.shared_prompt_decoder import SharedPromptDecoder
from rollout.fast_path_checks import failure_reason, plain_logps, probe_groups, require_close
from rollout.groups import Completion, Group
from rollout.logprobs import packed_attention
from rollout.logprobs.packed import PackedKernel, by_segment
from sharding import PreparedModel

log = logging.getLogger("policy_zoo")


@dataclass(frozen=True)
class DecoderConfig:
    """Which Decoder to use, and with which fast paths. Only `SharedPromptDecoder` has kernels and CUDA graphs.

    Attributes:
        decoder_class: The Decoder.
        prefill_kernel: The attention kernel for prompts.
        kernel: The attention kernel for decode steps.
        use_graphs: Whether decode steps are replayed from CUDA graphs.
        swap_linear_layers: Whether linear layers take the CPU's fast path, `swapped_linear_layers`.
        extend_kernel: The attention kernel for the tokens that an episode gains between two turns.
        keeps_episodes: Whether the Decoder can go on from an episode's cache. `choose_turn_config` sets these two.
    """

    decoder_class: type[Decoder]
    prefill_kernel: PackedKernel = by_segment
    kernel: decode_attention.DecodeKernel = decode_attention.padded
    use_graphs: bool = False
    swap_linear_layers: bool = False
    extend_kernel: extend_attention.ExtendKernel = extend_attention.by_sequence
    keeps_episodes: bool = False

    def __str__(self) -> str:
        description = self.decoder_class.description
        return f"{description}, in CUDA graphs" if self.use_graphs else description

    @contextmanager
    def open_decoder(self, lm: Any, capacity: CacheCapacity) -> Iterator[Decoder]:
        """A context that gives a new Decoder for `lm`, with an empty KV cache of this `capacity`."""
        with swapped_linear_layers(lm) if self.swap_linear_layers else nullcontext():
            if self.decoder_class is SharedPromptDecoder:
                yield SharedPromptDecoder(
                    lm, capacity, self.prefill_kernel, self.kernel, self.use_graphs, self.extend_kernel
                )
            else:
                yield self.decoder_class(lm, replace(capacity, prompts=1))


def choose_decoder_config(model: PreparedModel, fast_kernels: bool) -> DecoderConfig:
    """The fastest DecoderConfig for `model`. Each fast path is added only if it reproduces the results without it."""
    config = _choose_decoder_class(model)
    if not fast_kernels:
        return config
    if config.decoder_class is SharedPromptDecoder:
        config = _with_fast_attention(model, config)
        if cuda_graphs.available(model.device):
            config = _with_cuda_graphs(model, config)
    if model.device.type == "cpu" and not model.bf16:
        config = _with_swapped_linear_layers(model, config)
    return config


def choose_turn_config(model: PreparedModel, config: DecoderConfig, fast_kernels: bool) -> DecoderConfig:
    """`config` for episodes, which also append several tokens at once to a cache. Not every model can do that."""
    if config.decoder_class is UncachedDecoder:
        return config
    reason = _run_check(_require_exact_extension, model.in_float32(), DecoderConfig(config.decoder_class))
    if reason and config.decoder_class is SharedPromptDecoder:
        log.info("Episodes are sampled without continuous batching, because %s.", reason)
        return choose_turn_config(model, _first_exact_decoder(model, [ModelCacheDecoder]), fast_kernels)
    if reason:
        log.info("Each turn computes its episode again, which is slower. From the model's cache, %s.", reason)
        return config
    config = replace(config, keeps_episodes=True)
    if fast_kernels and config.decoder_class is SharedPromptDecoder:
        config = _with_fast_extension(model, config)
    return config


def _choose_decoder_class(model: PreparedModel) -> DecoderConfig:
    if model.lm.config._attn_implementation == ATTN_IMPLEMENTATION:
        return _first_exact_decoder(model, [SharedPromptDecoder, ModelCacheDecoder])
    return _first_exact_decoder(model, [ModelCacheDecoder])


def _first_exact_decoder(model: PreparedModel, candidates: list[type[Decoder]]) -> DecoderConfig:
    for decoder_class in candidates:
        config = DecoderConfig(decoder_class)
        # A small error shows only in float32, and a failure that is specific to bf16 only in bf16.
        reason = _run_check(_require_exact, model.in_float32(), config)
        if model.bf16 and not reason:
            reason = _run_check(_require_finite, model, config)
        if not reason:
            return config
        log.info("%s cannot sample with %s, because %s.", type(model.lm).__name__, decoder_class.description, reason)
    return DecoderConfig(UncachedDecoder)


def _with_fast_attention(model: PreparedModel, config: DecoderConfig) -> DecoderConfig:
    prefill_kernel = packed_attention.packed_kernel_for(model.device)
    for decode_kernel in decode_attention.decode_kernels_for(model.device):
        checked_config = replace(
            config,
            prefill_kernel=packed_attention.checked_packed_kernel(prefill_kernel),
            kernel=decode_attention.checked_decode_kernel(decode_kernel),
        )
        reason = _run_check(_require_finite, model, checked_config)
        if not reason:
            return replace(config, prefill_kernel=prefill_kernel, kernel=decode_kernel)
        name = decode_kernel.__name__
        log.info("Sampling uses a slower attention kernel. The fast one (%s) failed its check: %s.", name, reason)
    return config


def _with_fast_extension(model: PreparedModel, config: DecoderConfig) -> DecoderConfig:
    kernel = extend_attention.extend_kernel_for(model.device)
    if kernel is config.extend_kernel:
        return config
    checked_config = replace(config, extend_kernel=extend_attention.checked_extend_kernel(kernel))
    reason = _run_check(_extended_logps, model, checked_config)
    if reason:
        log.info("Observations take a slower attention kernel. The fast one failed its check: %s.", reason)
        return config
    return replace(config, extend_kernel=kernel)


def _with_cuda_graphs(model: PreparedModel, config: DecoderConfig) -> DecoderConfig:
    graph_config = replace(config, use_graphs=True)
    reason: str | None = "--gather_for_generation false gathers the weights in every pass"
    if model.samples_alone:
        reason = _run_check(_require_graphs_match_eager, model, graph_config)
    if reason:
        log.info("Sampling runs without CUDA graphs, which is slower, because %s.", reason)
        return config
    return graph_config


def _with_swapped_linear_layers(model: PreparedModel, config: DecoderConfig) -> DecoderConfig:
    swapped_config = replace(config, swap_linear_layers=True)
    reason = _run_check(_require_exact, model, swapped_config)
    if reason:
        log.info("Sampling keeps the model's own linear layers: with the faster ones, %s.", reason)
        return config
    return swapped_config


def _run_check(
    check: Callable[[Any, DecoderConfig], object], model: PreparedModel, config: DecoderConfig
) -> str | None:
    """Run `check(lm, config)` with the model set up for sampling. Returns why it failed, or None if it passed."""

    def check_lm(lm: Any) -> None:
        check(lm, config)

    return failure_reason(lambda: model.run_apart(check_lm))


def _require_exact(lm: Any, config: DecoderConfig) -> None:
    require_close(_decoded_logps(lm, config), plain_logps(lm, _probe_groups(lm, config)))


def _require_exact_extension(lm: Any, config: DecoderConfig) -> None:
    require_close(_extended_logps(lm, config), _plain_last_logps(lm, probe_groups(lm)))


def _require_finite(lm: Any, config: DecoderConfig) -> None:
    if not _decoded_logps(lm, config).isfinite().all():
        raise FastPathUnsupported("it gave NaN or inf")


def _require_graphs_match_eager(lm: Any, config: DecoderConfig) -> None:
    expected = _decoded_logps(lm, replace(config, use_graphs=False))
    error = float((_decoded_logps(lm, config) - expected).abs().mean())
    # The tolerance is wide, as padding rows change the rounding. A value that was wrongly recorded as a constant gives
    # an error of about the log-probs' full spread.
    if not error <= 0.1 * float(expected.std()):
        raise FastPathUnsupported(f"its log-probs were off by {error:.1g}")


def _probe_groups(lm: Any, config: DecoderConfig) -> list[Group]:
    groups = probe_groups(lm)
    if not config.decoder_class.continuous:  # it holds one prompt at a time
        groups = groups[:1]
    for group in groups:
        group.completions.reverse()  # the short one first, so that a row is dropped from before one that continues
    return groups


def _decoded_logps(lm: Any, config: DecoderConfig) -> Tensor:
    """The probe's log-probs [completion tokens], from feeding its tokens through the decoder one step at a time."""
    groups = _probe_groups(lm, config)
    prompts = {prompt_slot: group.prompt_ids for prompt_slot, group in enumerate(groups)}
    slots: dict[Completion, CacheSlot] = {}
    for prompt_slot, group in enumerate(groups):
        for completion in group.completions:
            slots[completion] = CacheSlot(prompt_slot, len(group.prompt_ids), index=len(slots))
    longest_completion = max(len(completion.ids) for completion in slots)
    capacity = CacheCapacity.of(
        requests=len(groups),
        group_size=2,
        prompt_tokens=max(map(len, prompts.values())),
        completion_tokens=longest_completion,
        rows=len(slots),
    )

    running = list(slots)
    with config.open_decoder(lm, capacity) as decoder:
        logits = decoder.prefill(prompts)  # [prompts, vocabulary]
        logits = logits[[slot.prompt_slot for slot in slots.values()]]  # [rows, vocabulary]
        for step in range(longest_completion):
            for completion, logps in zip(running, logits.float().log_softmax(-1), strict=True):
                completion.sampling_logps.append(float(logps[completion.ids[step]]))
            running = [completion for completion in running if len(completion.ids) > step + 1]
            if running:
                decoder.set_batch([slots[completion] for completion in running])
                tokens = torch.tensor([completion.ids[step] for completion in running], device=lm.device)
                logits = decoder.decode_step(tokens)
    return torch.tensor([logp for completion in slots for logp in completion.sampling_logps], device=lm.device)


def _plain_last_logps(lm: Any, groups: list[Group]) -> Tensor:
    """The log-probs [groups * vocabulary] after each group's first completion, from an ordinary forward pass."""
    logits = []
    for group in groups:
        ids = torch.tensor([group.prompt_ids + group.completions[0].ids], device=lm.device)
        logits.append(lm(input_ids=ids, use_cache=False).logits[0, -1])
    return torch.stack(logits).float().log_softmax(-1).flatten()


def _extended_logps(lm: Any, config: DecoderConfig) -> Tensor:
    """Those log-probs, from appending each completion to its prompt's cache in two pieces."""
    groups = probe_groups(lm)
    prompts = [group.prompt_ids for group in groups]
    completions = [group.completions[0].ids for group in groups]
    capacity = CacheCapacity.of(len(groups), 1, max(map(len, prompts)), max(map(len, completions)), rows=len(groups))
    with config.open_decoder(lm, capacity) as decoder:
        if isinstance(decoder, SharedPromptDecoder):
            slots = [CacheSlot(index, len(prompt), index) for index, prompt in enumerate(prompts)]
            decoder.prefill(dict(enumerate(prompts)))
            decoder.extend(slots, [ids[:1] for ids in completions])
            logits = decoder.extend(slots, [ids[1:] for ids in completions])
        else:
            assert isinstance(decoder, ModelCacheDecoder)
            logits = torch.cat([_resumed_logits(decoder, *pair) for pair in zip(prompts, completions, strict=True)])
    return logits.float().log_softmax(-1).flatten()


def _resumed_logits(decoder: ModelCacheDecoder, prompt: list[int], completion: list[int]) -> Tensor:
    first_piece = prompt + completion[:1]
    decoder.prefill({0: prompt})
    decoder.resume(decoder.save(0, prompt), first_piece)
    return decoder.resume(decoder.save(0, first_piece), prompt + completion)
