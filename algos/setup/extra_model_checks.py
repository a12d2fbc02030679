"""Refusing a further model that cannot read the policy's tokens or share its ranks, before any weights are loaded."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from algos.base.algorithm import Algorithm
from algos.base.extra_models import Critic, FrozenModel, critic_of, frozen_models_of
from algos.config.settings import Settings
from algos.data.splits import DatasetSplits, context_length_of
from rollout import SequenceParallelLimits
from sharding import UserError, load_config, load_tokenizer


def check_declarations(algorithm: Algorithm) -> None:
    """Refuse a mistake in an algorithm's `extra_models` or `scalar_head`."""
    name = type(algorithm).__name__
    declared = algorithm.extra_models
    if not isinstance(declared, Sequence) or not all(isinstance(model, FrozenModel | Critic) for model in declared):
        raise UserError(f"{name}.extra_models has to be a property that returns a list of FrozenModel and Critic.")
    frozen = frozen_models_of(declared)
    critic = critic_of(declared)
    if sum(isinstance(model, Critic) for model in declared) > 1 or len({model.name for model in frozen}) < len(frozen):
        raise UserError(f"{name}.extra_models can have one Critic, and one FrozenModel of each name. Fix it.")
    needs_lm_head = algorithm.max_completion_length or algorithm.needs_reference or algorithm.needs_logits
    if algorithm.scalar_head and (needs_lm_head or critic):
        raise UserError(f"{name} sets scalar_head, so it can have no samples, logits, reference or critic. Drop one.")


def check_extra_models(algorithm: Algorithm, data: DatasetSplits, policy_config: Any) -> None:
    """Check each further model's vocabulary and context length."""
    critic = critic_of(algorithm.extra_models)
    for model in frozen_models_of(algorithm.extra_models):
        require_same_tokens(model.source, f"The {model.name}", algorithm, data, policy_config, model.gives_logits)
    if critic and critic.source is not None:
        require_same_tokens(critic.source, "The critic", algorithm, data, policy_config)


def sequence_parallel_limits(
    algorithm: Algorithm, settings: Settings, policy_config: Any, longest: int = 0
) -> SequenceParallelLimits:
    """What limits `--sequence_parallel_size`, over all the models that the update runs."""
    configs = {"the policy": policy_config}
    if algorithm.needs_reference and settings.reference.ref_model is not None:
        configs["--ref_model"] = load_config(settings.reference.ref_model, "--ref_model")
    for model in algorithm.extra_models:
        name = f"the {model.name}" if isinstance(model, FrozenModel) else "the critic"
        if model.source is not None:
            configs[name] = load_config(model.source, name)
    return SequenceParallelLimits(
        configs=configs,
        logprob_path=settings.memory.logprob_path,
        longest=longest,
        router_loss=bool(settings.training.router_aux_loss_coef),
    )


def require_same_tokens(
    source: Any, name: str, algorithm: Algorithm, data: DatasetSplits, policy_config: Any, same_size: bool = False
) -> None:
    """Refuse the model `source`, which messages call `name`, unless it takes this run's sequences.

    With `same_size`, it also needs just as many logits as the policy has.
    """
    config = load_config(source, name if name.startswith("--") else name.lower())
    size = config.get_text_config().vocab_size
    policy_size = policy_config.get_text_config().vocab_size
    policy_tokens = {index: token for token, index in data.encoder.tokenizer.get_vocab().items()}
    needed_size = len(policy_tokens)
    if algorithm.max_completion_length:  # a sample may hold any of the policy's outputs, even one with no token
        needed_size = max(needed_size, policy_size)
    if same_size and size != policy_size:
        raise UserError(
            f"{name} has another vocabulary than the policy: {size:,} logits against {policy_size:,}. Give another, or "
            "if the two share a tokenizer and differ only in padding, cut the larger with resize_token_embeddings."
        )
    if size < needed_size or not _has_the_same_tokens(source, policy_tokens):
        raise UserError(f"{name} has another vocabulary than the policy, so it cannot score its tokens. Give another.")

    context_length = context_length_of(config)
    if context_length < data.longest:
        raise UserError(
            f"{name} takes {context_length} tokens, and this run has up to {data.longest}. Lower the length limit."
        )


def _has_the_same_tokens(source: Any, policy_tokens: dict[int, str]) -> bool:
    try:
        vocabulary = load_tokenizer(None, source).get_vocab()
    except UserError:  # a model without a tokenizer of its own is taken to use the policy's
        return True
    return all(policy_tokens.get(index, token) == token for token, index in vocabulary.items())
