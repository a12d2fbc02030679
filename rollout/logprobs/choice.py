"""Choosing the fastest log-prob path that is exact for a model."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rollout import attention
from rollout.attention import Unsupported
from rollout.groups import Completion, Group
from rollout.logprobs import kernels
from rollout.logprobs.head import ChunkedHead
from rollout.logprobs.path import LogProbPath
from rollout.probe import objection, plain_logps, probe_groups, probe_tree, require_close
from sharding import UserError
from sharding.models.model import Model

log = logging.getLogger("policy_zoo")

# A short probe cannot see what a model does only in long texts, so packing is automatic just for these. The tests
# check each of them, log-probs and gradients, beyond its window.
PACKED_MODEL_TYPES = frozenset(
    {
        *("cohere", "cohere2", "gemma", "gemma2", "gemma3", "gemma3_text", "glm4", "gpt2", "gpt_neox", "granite"),
        *("granitemoe", "llama", "mistral", "mixtral", "olmo2", "olmo3", "olmoe", "opt", "phi", "phi3", "qwen2"),
        *("qwen2_moe", "qwen3", "qwen3_moe", "smollm3", "stablelm", "starcoder2"),
    }
)


def rope_switch(config: Any) -> int | None:
    """The length beyond which LongRoPE changes its frequencies, for every token of the forward pass."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    kinds = [rope, *(value for value in rope.values() if isinstance(value, dict))]  # some have one for each layer type
    return next((k["original_max_position_embeddings"] for k in kinds if k.get("rope_type") == "longrope"), None)


@contextmanager
def choose_path(
    model: Model, longest: int, request: str = "auto", router_loss: bool = False, fast_kernels: bool = True
) -> Iterator[LogProbPath]:
    """Set the model up for sequences of up to `longest` tokens. `request` is `auto`, `packed` or `plain`."""
    original = model.lm.config._attn_implementation
    try:
        with attention.without_cudnn():
            with torch.no_grad(), model.on_device():
                path = _choose(model.in_float32(), longest, request, router_loss)
                if fast_kernels and path.layout == "packed":
                    path = _with_kernel(model, path)
            yield path
    finally:
        model.lm.set_attn_implementation(original)


def _choose(model: Model, longest: int, request: str, router_loss: bool) -> LogProbPath:
    lm, groups = model.lm, probe_groups(model.lm)
    own_attention = lm.config._attn_implementation
    if getattr(lm.config.get_text_config(), "attn_logit_softcapping", None):
        own_attention = "eager"  # sdpa leaves the cap out, which shows only once the scores are large
    lm.set_attn_implementation("eager")
    expected = model.run(lambda lm: plain_logps(lm, groups))
    _require_causal(model, groups[0], expected)
    head = _choose_head(model, groups, expected)

    def check(path: LogProbPath, implementation: str) -> None:
        lm.set_attn_implementation(implementation)
        require_close(path(model, groups).logps, expected)
        if path.layout == "packed":
            _require_separate(model, path, groups)

    one_by_one = None
    if router_loss:
        one_by_one = "the router's loss is taken for each sequence"
    elif longest > (rope_switch(lm.config) or longest):
        one_by_one = "its rotary frequencies depend on the longest sequence in a batch"

    packed, padded, single = LogProbPath("packed", head), LogProbPath("padded", head), LogProbPath("single", head)
    reason = one_by_one or _not_asked(lm, request) or objection(lambda: check(packed, attention.NAME))
    if reason is None:
        log.info("Log-probs: packed path. Each prompt is computed once.")
        return packed
    if request == "packed":
        raise UserError(f"{type(lm).__name__} cannot take the packed path: {reason}. Drop --logprob_path.")

    path = single if one_by_one else padded
    if objection(lambda: check(path, own_attention)):
        lm.set_attn_implementation("eager")
        path = single if objection(lambda: check(path, "eager")) else path
    log.info(
        "Log-probs: plain path%s, as %s.", ", one sequence at a time" if path is single else " with padding", reason
    )
    return path


def _with_kernel(model: Model, path: LogProbPath) -> LogProbPath:
    """With the device's own attention, if it gives the plain one's gradients in each layer, at the run's precision."""
    kernel = kernels.for_device(model.device)
    trial = replace(path, kernel=kernels.checked(kernel))
    reason = objection(lambda: trial(replace(model, compiled=False), probe_tree(model.lm), details=False))
    if reason:
        log.info("Attention: the plain kernel. The %s one does not serve, as %s.", kernel.__name__, reason)
        return path
    log.info("Attention: the %s kernel.", kernel.__name__)
    return replace(path, kernel=kernel)


def _not_asked(lm: Any, request: str) -> str | None:
    if request == "plain":
        return "--logprob_path asks"
    tested = lm.config.model_type in PACKED_MODEL_TYPES and type(lm).__module__.startswith("transformers.")
    if request == "auto" and not tested:
        return f"{type(lm).__name__} is not among the architectures known to pack exactly"
    return None


def _require_causal(model: Model, group: Group, expected: Tensor) -> None:
    name = type(model.lm).__name__
    if not expected.isfinite().all():
        raise UserError(f"{name} gives NaN or inf before any training. Check its weights.")
    first = group.completions[0].ids
    other_ending = Group(group.prompt_ids, [Completion(first[:2] + group.prompt_ids[:2])])
    logps = model.run(lambda lm: plain_logps(lm, [other_ending]))
    if objection(lambda: require_close(torch.cat([logps[:2], expected[2:]]), expected)):
        raise UserError(f"{name} lets a token depend on later ones. Give a causal language model.")


def _choose_head(model: Model, groups: list[Group], expected: Tensor) -> ChunkedHead | None:
    heads = []

    def check() -> None:
        ids = torch.tensor([groups[0].prompt_ids], device=model.device)
        heads.append(model.run(lambda lm: ChunkedHead.measure(lm, ids)))
        require_close(LogProbPath("single", heads[0])(model, groups).logps, expected)

    if reason := objection(check):
        log.info("The LM head is applied whole, which takes more memory, as %s.", reason)
        return None
    return heads[0]


def _require_separate(model: Model, path: LogProbPath, groups: list[Group]) -> None:
    """NaN in one completion must reach no other. This finds a recurrence or convolution however small its weights."""
    prompt, first = len(groups[0].prompt_ids), len(groups[0].completions[0].ids)

    def poison(module: Any, inputs: Any, embeddings: Tensor) -> None:
        embeddings[:, prompt : prompt + first - 1] = torch.nan

    with model.lm.get_input_embeddings().register_forward_hook(poison):
        if path(model, groups).logps[first:].isnan().any():
            raise Unsupported("its layers carry state from one token to the next")
