"""The stages of set-up that load no weights: the output folder, the data and rewards, and the memory plan."""

from __future__ import annotations

import logging
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from algos.base.algorithm import Algorithm
from algos.base.sampling_algorithm import generation_settings_of
from algos.config.sample_limits import check_sample_counts
from algos.config.settings import Settings
from algos.data.splits import DatasetSplits, context_length_of, format_1_fingerprint, load_splits
from algos.outputs.checkpoints.manifest import Checkpoint
from algos.outputs.checkpoints.resume import find_resume_checkpoint
from algos.outputs.config_yaml import RunConfig
from algos.outputs.run_directory import RunDirectory, default_output_dir
from algos.report import hub
from algos.report.trackers import require_trackers_installed
from algos.setup import dry_run
from algos.setup.extra_model_checks import check_declarations, check_extra_models, sequence_parallel_limits
from algos.setup.memory_budget import MemoryBudget
from algos.setup.memory_hardware import Hardware
from algos.setup.memory_report import describe_memory
from algos.setup.pass_at_checks import check_pass_at
from algos.setup.reference_checks import check_reference
from algos.setup.resumed_run import schedule_for, with_stored_defaults, with_stored_mode
from algos.trainer.batch_sizes import settle_batch_sizes
from algos.trainer.step_schedule import Schedule
from rewards import Scorer
from rollout import (
    Encoder,
    Environments,
    EpisodeRunner,
    Format1Encoder,
    RolloutOptions,
    Setup,
    StopStrings,
    find_rollout,
    with_chat_template,
    with_eos_token,
)
from sharding import Ranks, Sharder, UserError, load_config, load_tokenizer

log = logging.getLogger("policy_zoo")


@dataclass(frozen=True, kw_only=True)
class Run:
    """What every later stage needs.

    Attributes:
        algorithm: What is trained.
        settings: With `output_dir` and the batch sizes set, so that they give the same run on any number of ranks.
        ranks: The run's processes.
        hardware: What it is planned for. With `--check`, that can be other ranks than these.
        model_config: The policy's.
        directory: The run's folder, which has been checked and not yet changed.
        cleanup: A stage puts here whatever has to be closed when the run ends.
    """

    algorithm: Algorithm
    settings: Settings
    ranks: Ranks
    hardware: Hardware
    model_config: Any
    directory: RunDirectory
    cleanup: ExitStack


def open_run(algorithm: Algorithm, settings: Settings, ranks: Ranks, cleanup: ExitStack) -> Run:
    """Find the checkpoint to resume from, settle the output folder and the batch size, and check that folder."""
    check_declarations(algorithm)
    hardware = Hardware.of(settings, ranks)
    ranks.on_first(lambda: require_trackers_installed(settings.report))
    model_config = load_config(settings.run.model_name_or_path)
    asked_to_resume = settings.checkpoints.resume_from_checkpoint
    resume_from = ranks.on_first(lambda: find_resume_checkpoint(asked_to_resume, settings.output.output_dir))
    output_dir = ranks.on_first(lambda: settings.output.output_dir or _output_dir_for(algorithm, resume_from))
    training = with_stored_defaults(settings.training, resume_from, ranks)
    settled = replace(
        settings,
        output=replace(settings.output, output_dir=output_dir),
        training=settle_batch_sizes(training, algorithm, hardware.ranks, settings.sharder.sequence_parallel_size),
        importance_sampling=with_stored_mode(settings, resume_from, ranks),
    )

    sources = [settings.run.model_name_or_path, model_config, settings.reference.ref_model]
    sources += [model.source for model in algorithm.extra_models]
    sources += settings.rewards.reward_funcs or []
    directory = RunDirectory(
        settled.output,
        RunConfig.of(algorithm, settled.flag_values()),
        ranks,
        source_models=[model if isinstance(model, str) else getattr(model, "name_or_path", "") for model in sources],
        asked_to_resume=bool(asked_to_resume),
        resume_from=resume_from,
    )
    cleanup.enter_context(closing(directory))
    directory.check(take_lock=not settings.run.check)
    return Run(
        algorithm=algorithm,
        settings=settled,
        ranks=ranks,
        hardware=hardware,
        model_config=model_config,
        directory=directory,
        cleanup=cleanup,
    )


def _output_dir_for(algorithm: Algorithm, resume_from: Checkpoint | None) -> str:
    return str(resume_from.folder.absolute().parent) if resume_from else default_output_dir(type(algorithm).__name__)


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """The `sharder` and the `scorer`, which hold no models yet, the tokenized `data`, and the `schedule` for it.

    With an environment or tools, `episodes` plays them.
    """

    sharder: Sharder
    scorer: Scorer
    data: DatasetSplits
    schedule: Schedule
    episodes: EpisodeRunner | None


def prepare_inputs(run: Run) -> Inputs:
    """Import the user's code, tokenize the data, and check both against the models, the ranks and the checkpoint."""
    settings = run.settings
    _check_sequence_parallelism(run, longest=0)  # all that does not have to wait for the data
    sharder = run.cleanup.enter_context(closing(run.hardware.open_sharder(settings.sharder, run.ranks)))
    environments = _open_environments(run)
    scorer = run.cleanup.enter_context(_make_scorer(run, environments))
    has_router = hasattr(run.model_config.get_text_config(), "output_router_logits")
    if settings.training.router_aux_loss_coef and not has_router:
        raise UserError(f"A {run.model_config.model_type} model has no router loss. Drop --router_aux_loss_coef.")

    if settings.training.router_aux_loss_coef and run.algorithm.scalar_head:
        raise UserError("transformers' classifiers compute no router loss. Drop --router_aux_loss_coef.")

    data = _load_data(run, scorer, environments)
    episodes = _make_episode_runner(run, environments, data) if environments else None
    check_extra_models(run.algorithm, data, run.model_config)
    check_reference(run.algorithm, settings.reference, data, run.model_config)
    _check_sequence_parallelism(run, data.longest)
    if settings.checkpoints.metric_for_best_model and not data.held_out:
        raise UserError("--metric_for_best_model needs an evaluation. Give --eval_dataset or --eval_fraction.")
    check_pass_at(run.algorithm.builtin_flags, scorer.names, evaluates=bool(data.held_out) or not run.algorithm.trains)

    checkpoint = run.directory.resume_from
    fingerprint = _fingerprint_to_resume_with(run, checkpoint, data, scorer) if checkpoint else data.fingerprint
    schedule = schedule_for(run.algorithm, settings, run.directory, run.ranks, data, fingerprint)
    if schedule.epoch_rows < schedule.rows:
        log.warning(
            "Each epoch skips its last %d of %d rows, which fill no batch. --dataloader_drop_last false keeps them.",
            *(schedule.rows - schedule.epoch_rows, schedule.rows),
        )
    check_sample_counts(run.algorithm, schedule.prompts_per_step, len(data.held_out))
    agreed: tuple[object, ...] = (
        schedule.steps,
        schedule.prompts_per_step,
        settings.sharder.seed,
        settings.checkpoints.save_steps,
    )
    agreed += (settings.checkpoints.save_strategy, settings.training.data_seed)
    run.ranks.require_same(agreed, "settings", "Give every node the same flags.")
    return Inputs(sharder=sharder, scorer=scorer, data=data, schedule=schedule, episodes=episodes)


def _check_sequence_parallelism(run: Run, longest: int) -> None:
    size = run.settings.sharder.sequence_parallel_size
    if size > 1:
        limits = sequence_parallel_limits(run.algorithm, run.settings, run.model_config, longest)
        limits.require(size, run.hardware.ranks)


def _open_environments(run: Run) -> Environments | None:
    options = run.settings.episodes
    if not options.has_episodes:
        return None
    environments = run.cleanup.enter_context(closing(Environments(options)))
    if run.algorithm.needs_rewards is True and not (environments.reward_names or run.settings.rewards.reward_funcs):
        raise UserError(
            f"{type(run.algorithm).__name__} needs a reward. Give --reward_funcs, or the environment a `get_reward`."
        )
    return environments


def _make_episode_runner(run: Run, environments: Environments, data: DatasetSplits) -> EpisodeRunner:
    runner = EpisodeRunner(
        environments,
        data.encoder,
        run.ranks,
        max_prompt_length=data.longest_prompt,
        max_completion_length=run.algorithm.max_completion_length,
        context_length=data.context_length,
    )
    runner.check(data.train[0])
    return runner


def _make_scorer(run: Run, environments: Environments | None) -> Scorer:
    options = run.settings.rewards
    workers = options.reward_workers
    if workers is None and options.reward_timeout is None and run.settings.episodes.shares_state(options.reward_funcs):
        workers = 0
    return Scorer(
        options.reward_funcs,
        options.reward_weights,
        timeout=options.reward_timeout,
        workers=workers,
        retry_seconds=options.reward_retry_seconds,
        kwargs=options.reward_kwargs,
        input_format=options.reward_input_format,
        model_label=options.reward_model_label,
        max_completion_length=run.algorithm.max_completion_length,
        token_budget=run.settings.memory.max_tokens_per_microbatch or RolloutOptions.max_tokens_per_microbatch,
        environment_rewards=environments.reward_names if environments else (),
        has_episodes=environments is not None,
        per_group=options.reward_per_group or (),
        concurrent_batches=run.settings.rollout.max_staleness + 1,
    )


def _load_data(run: Run, scorer: Scorer, environments: Environments | None) -> DatasetSplits:
    settings = run.settings
    options = settings.data
    tokenizer = load_tokenizer(settings.run.tokenizer_name_or_path, settings.run.model_name_or_path)
    tokenizer = with_chat_template(with_eos_token(tokenizer, options.eos_token), options.chat_template)
    encoder = Encoder(
        tokenizer,
        options.prompt_format,
        options.system_prompt,
        _template_variables(run),
        split_special_tokens=options.split_special_tokens,
        context_length=context_length_of(run.model_config),
        max_prompt_length=options.max_prompt_length,
        tool_format=options.tool_format,
    )

    strategy = settings.evaluation.eval_strategy
    evaluates = strategy != "auto" or settings.evaluation.eval_steps is not None or options.eval_dataset is not None
    data = load_splits(
        run.algorithm,
        options,
        encoder,
        scorer,
        run.model_config,
        needs_eval_split=evaluates and strategy != "no" and not options.eval_fraction,
        seed=settings.sharder.seed,
        environments=environments,
    )
    fingerprints = [data.fingerprint, *(stats.fingerprint for stats in data.stats)]
    run.ranks.require_same(fingerprints, "data", "Give every rank all of the rows, in one order: the run splits them.")
    if not settings.run.check:  # which prints it with the rest
        log.info("The first prompt, as the model sees it: %r", tokenizer.decode(data.train[0].prompt_ids))
    return data


def _template_variables(run: Run) -> dict[str, Any]:
    # Some templates print the date, which would change the prompts between nodes, or on a resume.
    fixed_date = {"strftime_now": datetime.fromisoformat(run.directory.began).strftime}
    return fixed_date | (run.settings.data.chat_template_kwargs or {})


def _fingerprint_to_resume_with(run: Run, checkpoint: Checkpoint, data: DatasetSplits, scorer: Scorer) -> str:
    """That of `data`, or the checkpoint's own if that has the same rows, as an earlier release tokenized them."""
    if checkpoint.data_fingerprint == data.fingerprint or checkpoint.format_version > 1:
        return data.fingerprint
    options = run.settings.data
    encoder = Format1Encoder(
        data.encoder.tokenizer, options.prompt_format, options.system_prompt, _template_variables(run)
    )
    if format_1_fingerprint(run.algorithm, options, encoder, scorer, run.model_config) != checkpoint.data_fingerprint:
        return data.fingerprint
    log.warning(
        "%s was written by an earlier release, which made other tokens or loss masks of the same rows. "
        "The run goes on with the corrected tokens, and so differently than it would have. --check shows them.",
        checkpoint.folder,
    )
    return checkpoint.data_fingerprint


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The memory `budget`, which names the Rollout's class, and the `rollout_setup` with that budget's limits."""

    budget: MemoryBudget
    rollout_setup: Setup


def plan_run(run: Run, inputs: Inputs, budget_class: type[MemoryBudget] = MemoryBudget) -> Plan:
    """Choose the Rollout, and fit the run into memory as `budget_class` estimates it."""
    options = run.settings.rollout
    samples = run.algorithm.max_completion_length > 0
    budget = budget_class(
        algorithm=run.algorithm,
        settings=run.settings,
        data=inputs.data,
        hardware=run.hardware,
        sharder=inputs.sharder,
        model_config=run.model_config,
        rollout_class=find_rollout(options if samples else RolloutOptions(rollout="torch"), run.hardware.device),
        reward_configs=inputs.scorer.model_configs,
    )
    limits = budget.plan
    generation = generation_settings_of(run.algorithm)
    highest_stop = max(generation.stop_token_ids, default=0)
    if highest_stop >= run.model_config.get_text_config().vocab_size:
        raise UserError(f"The model has no token {highest_stop} to stop at. Check --generation_kwargs.")
    tokenizer = inputs.data.encoder.tokenizer
    rollout_setup = Setup(
        sharder=inputs.sharder,
        config=run.model_config,
        options=replace(
            options, max_tokens_per_microbatch=limits.microbatch_tokens, max_sequences_in_flight=limits.rows
        ),
        sampling=run.algorithm.sampling,
        longest=inputs.data.longest,
        longest_prompt=inputs.data.longest_prompt,
        output_dir=run.directory.folder,
        stop_strings=StopStrings(generation.stop_strings, tokenizer) if generation.stop_strings else None,
    )
    return Plan(budget=budget, rollout_setup=rollout_setup)


def print_dry_run(run: Run, inputs: Inputs, plan: Plan, given: Settings) -> None:
    """What `--check` does in place of the remaining stages. `given` has the batch sizes before they were settled."""
    lines = [
        *dry_run.describe_data(inputs.data, inputs.schedule),
        *describe_memory(plan.budget, given.training),
        *dry_run.try_rewards(inputs.data, inputs.scorer, inputs.episodes),
    ]
    run.ranks.on_first(lambda: dry_run.print_lines(lines))


def connect_to_services(run: Run, plan: Plan) -> str | None:
    """Check the Rollout's engine or server, and return the Hub repository if there is to be one."""
    plan.budget.rollout_class.check(plan.rollout_setup)
    if not run.settings.report.push_to_hub:
        return None
    return run.ranks.on_first(lambda: hub.make_repository(run.settings.report, run.directory.folder))
