"""Loading the models beside the policy and the reference, and saying how a model gets a scalar head."""

from __future__ import annotations

import logging
from contextlib import closing
from dataclasses import replace
from typing import Any

from algos.base.extra_models import Critic, FrozenModel, critic_of, frozen_models_of
from algos.setup.preflight import Inputs, Run
from algos.trainer.critic_model import TrainedCritic
from algos.trainer.frozen_models import LoadedFrozenModel
from algos.trainer.lr_schedule import make_lr_schedule
from rewards import TRAINED_PROMPT_FORMAT
from rollout import LogProbPath, choose_logprob_path
from sharding import PreparedModel, ScalarHeadOptions, UserError, make_sharder

log = logging.getLogger("policy_zoo")

_CRITIC_HEAD_SCALE = 0.01  # so that the first values are near 0, and do not drown the first rewards


def policy_head(run: Run, inputs: Inputs) -> ScalarHeadOptions | None:
    """The scalar head of the policy, or None for its LM head."""
    if not run.algorithm.scalar_head:
        return None
    tokenizer = inputs.data.encoder.tokenizer
    config = {"pad_token_id": inputs.data.encoder.pad_id, TRAINED_PROMPT_FORMAT: run.settings.data.prompt_format}
    tokenizer.pad_token_id = config["pad_token_id"]  # it is saved with the model, whose users pad with it
    # An adapter would stay in the layers of a language model object, which would not know of it.
    has_lora = run.settings.sharder.lora is not None
    return ScalarHeadOptions(seed=run.settings.sharder.seed, config=config, copies_source=has_lora)


def critic_head(run: Run) -> ScalarHeadOptions:
    """The scalar head of the critic. Every token's value is read, so which one pads does not matter."""
    seed = run.settings.sharder.seed
    return ScalarHeadOptions(scale=_CRITIC_HEAD_SCALE, seed=seed, config={"pad_token_id": 0}, copies_source=True)


def critic_source(run: Run, critic: Critic) -> Any:
    """What the `critic` is loaded from."""
    return run.settings.run.model_name_or_path if critic.source is None else critic.source


def load_critic(run: Run, inputs: Inputs) -> TrainedCritic | None:
    """Call this before the policy is loaded, which may add an adapter to the model object that the critic copies."""
    critic = critic_of(run.algorithm.extra_models)
    if critic is None:
        return None
    log.info("Loading the critic.")
    sharder = run.cleanup.enter_context(closing(make_sharder(run.settings.sharder, run.ranks)))
    sharder.recompute = inputs.sharder.recompute
    try:
        sharder.load_policy(critic_source(run, critic), scalar_head=critic_head(run))
        path = _choose_path(run, inputs, sharder.policy)
    except UserError as error:
        origin = ", which starts from the policy" if critic.source is None else ""
        error.args = (f"Cannot load the critic{origin}. {error}",)  # the same object, which all ranks know of
        raise

    training = run.settings.training
    if critic.learning_rate is not None:
        training = replace(training, learning_rate=critic.learning_rate)
    log.info("Loading the policy.")
    return TrainedCritic(sharder, path, make_lr_schedule(training, inputs.schedule.steps))


def load_frozen_models(run: Run, inputs: Inputs) -> list[LoadedFrozenModel]:
    """Prepare each of the algorithm's frozen models, as the reference is prepared."""
    return [_load_frozen(run, inputs, declared) for declared in frozen_models_of(run.algorithm.extra_models)]


def _load_frozen(run: Run, inputs: Inputs, declared: FrozenModel) -> LoadedFrozenModel:
    log.info("Loading the %s.", declared.name)
    model = inputs.sharder.frozen(declared.source)
    path = _choose_path(run, inputs, model)
    if declared.gives_logits:
        path.deferred_logits(model, [])  # so that a head which cannot give them is refused before the first step
    return LoadedFrozenModel(declared, model, path)


def _choose_path(run: Run, inputs: Inputs, model: PreparedModel) -> LogProbPath:
    request = run.settings.memory.logprob_path
    fast_kernels = run.settings.sharder.fast_kernels
    return run.cleanup.enter_context(choose_logprob_path(model, inputs.data.longest, request, False, fast_kernels))
