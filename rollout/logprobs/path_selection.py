"""Choosing the fastest log-prob path that is exact for a model, by trying each on a few random tokens."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rollout.attention_hook import ATTN_IMPLEMENTATION, FastPathUnsupported, without_cudnn
from rollout.fast_path_checks import (
    failure_reason,
    plain_logps,
    probe_groups,
    probe_groups_with_shared_prefix,
    relative_error,
    require_close,
)
from rollout.groups import Completion, Group
from rollout.logprobs import packed_attention
from rollout.logprobs.chunked_head import ChunkedHead, score_tokens
from rollout.logprobs.logprob_path import LogProbPath
from rollout.logprobs.prompt_cache import PromptCache
from rollout.logprobs.scalar_head import ScalarHead
from sharding import PreparedModel, UserError
from sharding.models.lora import is_classifier

log = logging.getLogger("policy_zoo")

# A short probe cannot see what a model does only in long sequences, so packing is automatic just for these. The tests
# check the log-probs and gradients of each, on sequences longer than its sliding window.
PACKED_MODEL_TYPES = frozenset(
    {
        "cohere",
        "cohere2",
        "gemma",
        "gemma2",
        "gemma3",
        "gemma3_text",
        "glm4",
        "gpt2",
        "gpt_neox",
        "granite",
        "granitemoe",
        "llama",
        "mistral",
        "mixtral",
        "olmo2",
        "olmo3",
        "olmoe",
        "opt",
        "phi",
        "phi3",
        "qwen2",
        "qwen2_moe",
        "qwen3",
        "qwen3_moe",
        "smollm3",
        "stablelm",
        "starcoder2",
    }
)


def longrope_threshold(config: Any) -> int | None:
    """The sequence length beyond which LongRoPE changes its frequencies, or None if the model does not use LongRoPE.

    The change applies to every token of the forward pass, not only to those past the threshold.
    """
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    per_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    for parameters in [rope, *per_layer_type]:
        if parameters.get("rope_type") == "longrope":
            return parameters["original_max_position_embeddings"]
    return None


@contextmanager
def choose_logprob_path(
    model: PreparedModel, longest: int, request: str = "auto", router_loss: bool = False, fast_kernels: bool = True
) -> Iterator[LogProbPath]:
    """A context manager that yields the fastest LogProbPath that is exact for a model. Every rank enters it at once.

    Each candidate is compared with the model's own forward pass on a few random tokens, and the log says which one was
    chosen. The model's attention implementation is set for that path until the block ends, so train and sample inside
    the block, and call `Sharder.reference` there too. If the Sharder has a `sequence_parallel_size`, the path uses it.

    Args:
        model: The model, such as `sharder.policy`. One that is not causal, or gives NaN, raises UserError.
        longest: The most tokens in a prompt and its completion together.
        request: `auto` packs the architectures that are known to pack exactly. `packed` packs any model that passes the
            check, and raises UserError for others. `plain` never packs.
        router_loss: Whether a mixture of experts' load-balancing loss will be asked for. It is computed for each
            sequence, so each then gets its own forward pass.
        fast_kernels: Whether to use the device's fast kernels, for packed attention and for the log-softmax.
    """
    original_attention = model.lm.config._attn_implementation
    try:
        with without_cudnn():
            with torch.no_grad(), model.on_device():
                path = _choose_path(model.in_float32(), longest, request, router_loss)
                if path.layout == "packed":
                    path = _with_kept_prompts(model.in_float32(), path)
                if fast_kernels and path.layout == "packed":
                    path = _with_fast_kernel(model, path)
                if fast_kernels and model.device.type == "cuda" and not is_classifier(model.lm):
                    path = _with_fused_scores(path, model.device)
                if model.sequence_group:
                    path = _with_sequence_parallelism(model, path)
            yield path
    finally:
        model.lm.set_attn_implementation(original_attention)


def _choose_path(model: PreparedModel, longest: int, request: str, router_loss: bool) -> LogProbPath:
    """Choose the layout and the head, and leave the model with the attention implementation that they need."""
    lm = model.lm
    unpacked_attention = lm.config._attn_implementation
    if getattr(lm.config.get_text_config(), "attn_logit_softcapping", None):
        unpacked_attention = "eager"  # sdpa ignores the cap, which shows only once the scores are large

    groups = probe_groups(lm)
    lm.set_attn_implementation("eager")
    expected = model.run(lambda lm: plain_logps(lm, groups))
    _require_finite_and_causal(model, groups[0], expected)
    head = ScalarHead() if is_classifier(lm) else _choose_head(model, groups, expected)

    def try_path(path: LogProbPath, attn_implementation: str) -> str | None:
        """Set the attention implementation, and return why `path` fails with it, or None if it is exact."""

        def check() -> None:
            lm.set_attn_implementation(attn_implementation)
            require_close(path(model, groups).logps, expected)
            if path.layout == "packed":
                _require_independent_completions(model, path, groups)

        return failure_reason(check)

    packed = LogProbPath("packed", head)
    reason_not_to_batch = why_not_batched(lm.config, longest, router_loss)
    reason = reason_not_to_batch or _reason_not_to_try_packing(lm, request) or try_path(packed, ATTN_IMPLEMENTATION)
    if reason is None:
        log.info("Log-probs: packed path. Each prompt is computed once.")
        return packed
    if model.sequence_group:
        raise _sequence_parallelism_refused(model, reason)
    if request == "packed":
        raise UserError(f"{type(lm).__name__} cannot take the packed path: {reason}. Drop --logprob_path.")

    path = LogProbPath("single" if reason_not_to_batch else "padded", head)
    if try_path(path, unpacked_attention):
        lm.set_attn_implementation("eager")
        if try_path(path, "eager"):
            path = LogProbPath("single", head)
    batching = ", one sequence at a time" if path.layout == "single" else " with padding"
    log.info("Log-probs: plain path%s, because %s.", batching, reason)
    return path


def why_not_batched(config: Any, longest: int, router_loss: bool) -> str | None:
    """Why each sequence needs a forward pass of its own, or None."""
    if router_loss:
        return "the router's loss is computed for each sequence"
    threshold = longrope_threshold(config)
    if threshold and longest > threshold:
        return "its rotary frequencies depend on the longest sequence in a batch"
    return None


def _reason_not_to_try_packing(lm: Any, request: str) -> str | None:
    if request == "plain":
        return "--logprob_path asks for it"
    if request == "auto" and not _is_tested(lm):
        return f"{type(lm).__name__} is not among the architectures known to pack exactly"
    return None


def _is_tested(lm: Any) -> bool:
    return lm.config.model_type in PACKED_MODEL_TYPES and type(lm).__module__.startswith("transformers.")


def _with_kept_prompts(model: PreparedModel, path: LogProbPath) -> LogProbPath:
    """`path` with `keeps_prompts`, unless the model gives other log-probs from a prompt's kept keys and values."""

    def check() -> None:
        groups = probe_groups(model.lm)[:1]
        cache = PromptCache(len(groups[0].prompt_ids) - 1)
        path.prompt_pass(model, groups[0].prompt_ids, cache)
        require_close(path(model, groups, cache=cache).logps, path(model, groups).logps)

    reason = None if _is_tested(model.lm) else failure_reason(check)
    if reason is None:
        return replace(path, keeps_prompts=True)
    if model.sequence_group:  # a teacher's slice of the row would no longer be its student's
        raise _sequence_parallelism_refused(model, f"with a prompt's kept keys and values {reason}")
    log.info("A group that is split computes its prompt in each micro-batch. With kept keys and values %s.", reason)
    return path


def _with_sequence_parallelism(model: PreparedModel, path: LogProbPath) -> LogProbPath:
    """`path` with the model's sequence-parallel group. If that changes the log-probs, this raises UserError."""
    parallel_path = replace(path, sequence_group=model.sequence_group)

    def check() -> None:
        groups = probe_groups(model.lm)
        exact_model = model.in_float32()
        require_close(parallel_path(exact_model, groups).logps, path(exact_model, groups).logps)

    reason = failure_reason(check)
    if reason:
        raise _sequence_parallelism_refused(model, reason)
    log.info("Sequence parallelism: %d ranks share each micro-batch.", parallel_path.sequence_parallel_size)
    return parallel_path


def _sequence_parallelism_refused(model: PreparedModel, reason: str) -> UserError:
    return UserError(f"{type(model.lm).__name__} cannot be sequence-parallel: {reason}. Drop --sequence_parallel_size.")


def _choose_head(model: PreparedModel, groups: list[Group], expected: Tensor) -> ChunkedHead | None:
    """The model's ChunkedHead if that gives the `expected` log-probs for `groups`, and otherwise None."""
    head = None

    def check() -> None:
        nonlocal head
        ids = torch.tensor([groups[0].prompt_ids], device=model.device)
        head = model.run(lambda lm: ChunkedHead.measure(lm, ids))
        path = LogProbPath("single", head)
        require_close(path(model, groups).logps, expected)

    reason = failure_reason(check)
    if reason:
        log.info("The LM head is not applied in chunks, because %s. This takes more memory.", reason)
        return None
    return head


def _with_fast_kernel(model: PreparedModel, path: LogProbPath) -> LogProbPath:
    """`path` with the device's fast attention kernel, if that agrees with the fallback at the run's precision."""
    kernel = packed_attention.packed_kernel_for(model.device)
    checked_path = replace(path, kernel=packed_attention.checked_packed_kernel(kernel))

    def check() -> None:
        uncompiled = replace(model, compiled=False)
        checked_path(uncompiled, probe_groups_with_shared_prefix(model.lm), details=False)

    reason = failure_reason(check)
    if reason:
        log.info("Attention: the fallback kernel. The fast one (%s) failed its check: %s.", kernel.__name__, reason)
        return path
    log.info("Attention: the %s kernel.", kernel.__name__)
    return replace(path, kernel=kernel)


def _with_fused_scores(path: LogProbPath, device: torch.device) -> LogProbPath:
    """`path` with the Triton kernels for the log-softmax, if they run and agree with torch."""

    @torch.enable_grad()
    def scores_and_gradient(score_kernel: Any) -> Tensor:
        logits = torch.arange(300.0, device=device).sin().view(3, 100).requires_grad_()
        scores = score_kernel(5 * logits, torch.tensor([0, 7, 99], device=device), 0.7, True)
        [gradient] = torch.autograd.grad(scores[:, 0].sum(), logits)
        return torch.cat([scores.detach(), gradient], dim=1)

    def check() -> None:
        nonlocal path
        from rollout.logprobs.fused_scores import fused_score_tokens

        error = relative_error(scores_and_gradient(fused_score_tokens), scores_and_gradient(score_tokens))
        if not error <= 1e-4:
            raise FastPathUnsupported(f"its scores or gradient were off by {error:.1g}")
        path = replace(path, score_kernel=fused_score_tokens)

    reason = failure_reason(check)
    if reason:
        log.info("The log-softmax keeps torch's kernels, which is slower. Triton's failed its check: %s.", reason)
    return path


def _require_finite_and_causal(model: PreparedModel, group: Group, expected: Tensor) -> None:
    """Raise UserError for a model that cannot be trained. `expected` starts with the log-probs of `group`."""
    name = type(model.lm).__name__
    if not expected.isfinite().all():
        raise UserError(f"{name} gives NaN or inf before any training. Check its weights.")

    # Replacing what follows a completion's first two tokens must not change their log-probs.
    changed_ids = group.completions[0].ids[:2] + group.prompt_ids[:2]
    changed_group = Group(group.prompt_ids, [Completion(changed_ids)])
    changed_logps = model.run(lambda lm: plain_logps(lm, [changed_group]))
    found = torch.cat([changed_logps[:2], expected[2:]])  # the rest only sets the tolerance
    if failure_reason(lambda: require_close(found, expected)):
        raise UserError(f"{name} lets a token depend on later ones. Give a causal language model.")


def _require_independent_completions(model: PreparedModel, path: LogProbPath, groups: list[Group]) -> None:
    """Put NaN in the first completion's embeddings, and raise FastPathUnsupported if it reaches another completion.

    This finds a recurrence or a convolution along the packed row, however small its weights are.
    """
    prompt_length = len(groups[0].prompt_ids)
    completion_length = len(groups[0].completions[0].ids)

    def insert_nan(module: Any, inputs: Any, embeddings: Tensor) -> None:
        embeddings[:, prompt_length : prompt_length + completion_length - 1] = torch.nan

    with model.lm.get_input_embeddings().register_forward_hook(insert_nan):
        other_logps = path(model, groups).logps[completion_length:]
        if other_logps.isnan().any():
            raise FastPathUnsupported("its layers carry state from one token to the next")
