"""Setting a run up. Whatever can be checked without the weights is checked first."""

from __future__ import annotations

import copy
import logging
import math
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from tqdm import tqdm
from transformers import set_seed

from algos.base.algorithm import Algorithm
from algos.base.callback import Callback
from algos.checkpoints.checkpoint import Checkpoint
from algos.checkpoints.keeper import Keeper
from algos.checkpoints.resume import find_start, require_same_run
from algos.checkpoints.state import State
from algos.config.settings import Settings
from algos.files.outputs import Outputs, default_folder
from algos.loop.callbacks import open_callbacks
from algos.loop.check import describe, show, try_rewards
from algos.loop.data import Data, load_data
from algos.loop.gap import Gap
from algos.loop.learner import Learner
from algos.loop.memory import Memory, memory_advice
from algos.loop.reference import Reference
from algos.loop.schedule import Schedule
from algos.loop.step import Stack
from algos.loop.terminal import terminal
from algos.loop.training import Training
from algos.report import hub
from algos.report.trackers import require_installed
from rewards import Scorer
from rollout import Setup
from rollout.builtin.engine import TorchRollout
from rollout.choice import find_rollout
from rollout.data.encoder import Encoder, end_tokens, with_template
from rollout.data.store import Store
from rollout.logprobs.choice import choose_path
from rollout.sampler import Sampler
from sharding import Sharder, UserError
from sharding.choice import make_sharder
from sharding.launch.heap import kept_heap
from sharding.launch.ranks import Ranks
from sharding.models.loading import load_config, load_tokenizer
from sharding.models.model import Model
from sharding.state.training import Tensors, fingerprint

log = logging.getLogger("policy_zoo")


def run(
    algorithm: Algorithm, settings: Settings, own_callbacks: Sequence[Callback]
) -> tuple[list[dict[str, Any]], Path]:
    """Train, and return the metrics and the output folder."""
    memory = None
    with (
        ExitStack() as cleanup,
        Ranks(settings.use_cpu, settings.ddp_timeout) as ranks,
        terminal(ranks.rank),
        memory_advice(lambda: memory.advice() if memory else "Give fewer rows, or run where there is more memory."),
    ):
        ranks.on_first(lambda: require_installed(settings))
        config, start = load_config(settings.model_name_or_path), ranks.on_first(lambda: find_start(settings))
        settings = _settled(algorithm, settings, start, ranks)
        outputs = cleanup.enter_context(closing(Outputs(algorithm, settings, start, ranks)))
        models = [model for model in (settings.model_name_or_path, config, settings.ref_model) if model is not None]
        outputs.check(model if isinstance(model, str) else getattr(model, "name_or_path", "") for model in models)
        sharder = cleanup.enter_context(closing(make_sharder(settings.sharding, settings.sharder_options(), ranks)))
        scorer = cleanup.enter_context(closing(_make_scorer(algorithm, settings)))
        data, schedule = _plan(algorithm, settings, scorer, config, ranks, outputs.began)
        if start:
            require_same_run(start, algorithm, settings, data.fingerprint, schedule.steps)
        options, samples = settings.rollout_options(), algorithm.max_completion_length > 0
        rollout = find_rollout(settings.rollout, options, ranks.device) if samples else TorchRollout
        memory = Memory(algorithm, settings, data, sharder, config, rollout)
        plan = memory.plan
        sharder.recompute = plan.checkpointing
        setup = Setup(
            sharder=sharder,
            config=config,
            options=replace(
                options, max_tokens_per_microbatch=plan.microbatch_tokens, max_sequences_in_flight=plan.rows
            ),
            sampling=algorithm.sampling,
            longest=data.longest,
            longest_prompt=data.longest_prompt,
            output_dir=outputs.folder,
        )
        if settings.check:
            lines = [*describe(data, schedule, memory), *try_rewards(data, scorer)]
            ranks.on_first(lambda: show(lines))
            return [], outputs.folder
        rollout.check(setup)
        repository = settings.push_to_hub and ranks.on_first(lambda: hub.make_repository(settings, outputs.folder))

        sharder.load_policy(settings.model_name_or_path)
        if settings.fast_kernels and ranks.device.type == "cpu":
            cleanup.enter_context(kept_heap())
        scorer.attach(sharder)
        policy, tokenizer = sharder.policy, data.encoder.tokenizer
        router_loss = bool(settings.router_aux_loss_coef)
        path = cleanup.enter_context(
            choose_path(policy, data.longest, settings.logprob_path, router_loss, settings.fast_kernels)
        )
        reference = None
        if algorithm.needs_reference:
            reference = Reference(sharder, settings, path, data.longest, algorithm.temperature)
        keeper = _make_keeper(sharder, settings, outputs, data, reference.model if reference else None)
        gap = Gap(settings, policy, rollout.foreign)
        learner = Learner(algorithm, settings, sharder, path, reference, gap, plan.microbatch_tokens)
        if reference and algorithm.precompute_ref_log_probs:
            _precompute(learner, reference, data)
        setup = replace(setup, end_tokens=end_tokens(tokenizer, policy.lm))
        sampler = cleanup.enter_context(closing(Sampler(rollout, setup)))

        set_seed(settings.seed % 2**32)
        state = keeper.load(start) if start else State()
        outputs.begin(
            schedule.steps, needs_checkpoints=0 < settings.save_steps <= schedule.steps or bool(keeper.metric)
        )
        callbacks = cleanup.enter_context(open_callbacks(own_callbacks, outputs, schedule.steps, ranks))
        Training(Stack(data, learner, sampler, scorer, settings.seed), schedule, keeper, callbacks, state).run()
        metrics = outputs.logs.metrics()
    if repository and ranks.rank == 0:  # with no rank waiting, as it can take longer than --ddp_timeout
        with terminal(0):
            hub.push(repository, outputs.folder, outputs.final_files)
    return metrics, outputs.folder


def _settled(algorithm: Algorithm, settings: Settings, start: Checkpoint | None, ranks: Ranks) -> Settings:
    """With a folder, and with the step's size in rows, so that they give the same run on any number of ranks."""
    own = str(start.folder.absolute().parent) if start else default_folder(type(algorithm).__name__)
    settled = copy.copy(settings)
    settled.output_dir = ranks.on_first(lambda: settings.output_dir or own)
    settled.prompts_per_step = _prompts_per_step(algorithm, settings, ranks.size)
    settled.per_device_train_batch_size = settled.gradient_accumulation_steps = None
    return settled


def _plan(
    algorithm: Algorithm, settings: Settings, scorer: Scorer, config: Any, ranks: Ranks, began: str
) -> tuple[Data, Schedule]:
    if settings.router_aux_loss_coef and not hasattr(config.get_text_config(), "output_router_logits"):
        raise UserError(f"A {config.model_type} model has no router loss. Drop --router_aux_loss_coef.")
    tokenizer = load_tokenizer(settings.tokenizer_name_or_path, settings.model_name_or_path)
    tokenizer = with_template(tokenizer, settings.chat_template)
    # Some templates print the date, which would change the prompts between nodes, or on a resume.
    variables = {"strftime_now": datetime.fromisoformat(began).strftime} | (settings.chat_template_kwargs or {})
    encoder = Encoder(tokenizer, settings.prompt_format, settings.system_prompt, variables)
    data = load_data(algorithm, settings, encoder, scorer, config)
    digests = [intake.digest.digest() for intake in data.intakes]
    ranks.require_same(digests, "data", "Give every rank all of the rows, in one order: the run deals them out.")
    _check_reference(algorithm, settings, data, config)
    if settings.metric_for_best_model and not data.held_out:
        raise UserError("--metric_for_best_model needs an evaluation. Give --eval_dataset or --eval_fraction.")
    schedule = Schedule(settings, len(data.train), settings.prompts_per_step or 1, algorithm.num_iterations)
    agreed = (schedule.steps, settings.prompts_per_step, settings.seed, settings.save_steps)
    ranks.require_same(agreed, "settings", "Give every node the same flags.")
    return data, schedule


def _make_keeper(sharder: Sharder, settings: Settings, outputs: Outputs, data: Data, reference: Model | None) -> Keeper:
    """A reference that moves is stored. One that does not is made again from the start, and has to be the same."""
    moving, fixed = (reference, None) if settings.sync_ref_model else (None, reference)
    tensors, start = Tensors(sharder, moving), fingerprint(sharder, fixed)
    return Keeper(outputs, tensors, data.encoder.tokenizer, data.fingerprint, start)


def _make_scorer(algorithm: Algorithm, settings: Settings) -> Scorer:
    return Scorer(
        settings.reward_funcs,
        settings.reward_weights,
        timeout=settings.reward_timeout,
        workers=settings.reward_workers,
        kwargs=settings.reward_kwargs,
        model_label=settings.reward_model_label,
        max_completion_length=algorithm.max_completion_length,
        token_budget=settings.rollout_options().max_tokens_per_microbatch,
    )


def _check_reference(algorithm: Algorithm, settings: Settings, data: Data, policy_config: Any) -> None:
    if not algorithm.needs_reference:
        if settings.ref_model is not None or settings.sync_ref_model:
            warnings.warn("--ref_model and --sync_ref_model have no effect with --beta 0.", stacklevel=4)
        return
    if settings.sync_ref_model and algorithm.precompute_ref_log_probs:
        raise UserError("--sync_ref_model moves the reference, which --precompute_ref_log_probs frees. Drop one.")
    if settings.ref_model is None:
        return
    config, tokenizer = load_config(settings.ref_model, "--ref_model").get_text_config(), data.encoder.tokenizer
    try:
        theirs = load_tokenizer(None, settings.ref_model).get_vocab()
    except UserError:  # a model without a tokenizer of its own is taken to use the policy's
        theirs = {}
    ours = {index: token for token, index in tokenizer.get_vocab().items()}
    sampled = policy_config.get_text_config().vocab_size if algorithm.max_completion_length else 0
    if config.vocab_size < max(sampled, len(ours)) or any(ours.get(i, token) != token for token, i in theirs.items()):
        raise UserError(
            "--ref_model has another vocabulary than the policy, so it cannot score its tokens. Give another."
        )
    if 0 < (context := getattr(config, "max_position_embeddings", None) or 0) < data.longest:
        raise UserError(
            f"--ref_model takes {context} tokens, and this run has up to {data.longest}. Lower the length limit."
        )


def _precompute(learner: Learner, reference: Reference, data: Data) -> None:
    quiet = learner.settings.disable_tqdm or learner.sharder.ranks.rank > 0
    data.train = Store(reference.with_logps(tqdm(data.train, "Reference log-probs", disable=quiet), learner.rounds))
    data.held_out = Store(reference.with_logps(data.held_out, learner.rounds))
    reference.free()


def _prompts_per_step(algorithm: Algorithm, settings: Settings, ranks: int) -> int:
    if not (settings.per_device_train_batch_size or settings.gradient_accumulation_steps):
        return settings.prompts_per_step or 8
    size, accumulation = settings.per_device_train_batch_size or 8, settings.gradient_accumulation_steps or 1
    prompts = math.ceil(size * accumulation * ranks / algorithm.num_generations)
    log.info(
        "A batch size of %d with %d accumulation steps on %d rank(s) is --prompts_per_step %d.",
        *(size, accumulation, ranks, prompts),
    )
    return prompts
