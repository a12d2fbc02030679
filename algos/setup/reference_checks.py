"""Refusing a reference model that cannot score the policy's tokens, before any weights are loaded."""

from __future__ import annotations

import warnings
from typing import Any

from algos.base.algorithm import Algorithm
from algos.data.splits import DatasetSplits
from algos.trainer.options import ReferenceOptions
from sharding import UserError, load_config, load_tokenizer


def check_reference(algorithm: Algorithm, options: ReferenceOptions, data: DatasetSplits, policy_config: Any) -> None:
    """Check the reference's flags, and the vocabulary and context length of a `--ref_model`."""
    if not algorithm.needs_reference:
        if options.ref_model is not None or options.sync_ref_model:
            reason = f"as {type(algorithm).__name__} uses no reference" if algorithm.beta else "with --beta 0"
            warnings.warn(f"--ref_model and --sync_ref_model have no effect {reason}.", stacklevel=4)
        return
    if options.sync_ref_model and algorithm.precompute_ref_log_probs:
        raise UserError("--sync_ref_model moves the reference, which --precompute_ref_log_probs frees. Drop one.")
    if options.ref_model is None:
        return

    config = load_config(options.ref_model, "--ref_model").get_text_config()
    policy_tokens = {index: token for token, index in data.encoder.tokenizer.get_vocab().items()}
    needed_size = len(policy_tokens)
    if algorithm.max_completion_length:  # a sample may hold any of the policy's outputs, even one with no token
        needed_size = max(needed_size, policy_config.get_text_config().vocab_size)
    if config.vocab_size < needed_size or not _has_the_same_tokens(options.ref_model, policy_tokens):
        raise UserError(
            "--ref_model has another vocabulary than the policy, so it cannot score its tokens. Give another."
        )

    context_length = getattr(config, "max_position_embeddings", None) or 0
    if 0 < context_length < data.longest:
        raise UserError(
            f"--ref_model takes {context_length} tokens, and this run has up to {data.longest}. Lower the length limit."
        )


def _has_the_same_tokens(ref_model: Any, policy_tokens: dict[int, str]) -> bool:
    try:
        vocabulary = load_tokenizer(None, ref_model).get_vocab()
    except UserError:  # a model without a tokenizer of its own is taken to use the policy's
        return True
    return all(policy_tokens.get(index, token) == token for token, index in vocabulary.items())
