"""The stages of a run that only evaluates. It shares `prepare_inputs` and `plan_run` with a run that trains.

open_evaluation → prepare_inputs → plan_run → load_frozen_policy → evaluate_sets
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from transformers import PreTrainedConfig, set_seed

from algos.base.algorithm import Algorithm
from algos.base.callback import Callback
from algos.config.sample_limits import check_sample_counts
from algos.config.settings import Settings
from algos.config.training_only import training_flag_names
from algos.outputs.config_yaml import RunConfig
from algos.outputs.evaluation_directory import EvaluationDirectory
from algos.outputs.run_directory import default_output_dir
from algos.report.trackers import require_trackers_installed
from algos.setup import dry_run
from algos.setup.build_trainer import make_collector
from algos.setup.checkpoint_as_model import ExportedCheckpoint, checkpoint_in
from algos.setup.dry_run_checks import check_rollout
from algos.setup.evaluation_settings import choose_rows, folder_to_resume, with_named_sets, without_training_flags
from algos.setup.memory_budget import MemoryBudget
from algos.setup.memory_hardware import Hardware
from algos.setup.memory_planner import MemoryPlan, MemoryPlanner
from algos.setup.memory_report import describe_memory
from algos.setup.out_of_memory import explain_out_of_memory
from algos.setup.preflight import Inputs, Plan, Run, plan_run, prepare_inputs
from algos.setup.stop_tokens import declare_stop_tokens
from algos.trainer.callback_list import open_callbacks
from algos.trainer.collector import Collector
from algos.trainer.evaluator import evaluation_sizes
from algos.trainer.resumable_evaluation import evaluate_sets
from rollout import RolloutManager, choose_logprob_path
from sharding import (
    Ranks,
    ShardedState,
    UserError,
    describes_classifier,
    load_config,
    model_source,
    rehearse_loading,
    tuned_malloc,
)

log = logging.getLogger("policy_zoo")


@dataclass(frozen=True, kw_only=True)
class EvaluationRun(Run):
    """A `Run` that evaluates. In its settings, the model and the data are those that are really loaded.

    Attributes:
        exported: The checkpoint that is evaluated, if it is one.
        chosen_rows: Which rows are evaluated on, in words.
    """

    directory: EvaluationDirectory
    exported: ExportedCheckpoint | None
    chosen_rows: str


class _FrozenBudget(MemoryBudget):
    """The memory of a policy that has no gradients and no optimizer."""

    @cached_property
    def planner(self) -> MemoryPlanner:
        planner = super().planner
        # The estimate knows a frozen policy as the base of an adapter with no weights.
        return replace(planner, model=replace(planner.model, trained=0, has_adapter=True))

    def flags(self, plan: MemoryPlan) -> str:
        return f"--max_tokens_per_microbatch {plan.microbatch_tokens} --max_sequences_in_flight {plan.rows}"

    def advice(self) -> str:
        return (
            f"It ran with {self.flags(self.plan)}. Lower those, or try --sharding fsdp2 --gather_for_generation false "
            "on several ranks, shorter texts or a smaller model."
        )


def set_up_and_evaluate(
    algorithm: Algorithm, settings: Settings, callbacks: Sequence[Callback], ranks: Ranks, cleanup: ExitStack
) -> EvaluationRun:
    """Run the stages and the evaluation, or with `--check` only the stages that load no weights."""
    with explain_out_of_memory(lambda: "Give fewer rows, or run where there is more memory."):
        run = open_evaluation(algorithm, settings, ranks, cleanup)
        inputs = _with_evaluation_rows(run, prepare_inputs(run))
        # No pass keeps its activations, which the estimate knows as gradient checkpointing.
        recomputing = replace(run.settings.sharder, gradient_checkpointing=True)
        plan = plan_run(replace(run, settings=replace(run.settings, sharder=recomputing)), inputs, _FrozenBudget)
    check_rollout(run, plan)
    if settings.run.check:
        _check_only(run, inputs, plan)
        return run

    with explain_out_of_memory(plan.budget.advice):
        collector = load_frozen_policy(run, inputs, plan)
        set_seed(collector.seed % 2**32)
        sharder = inputs.sharder
        run.directory.start(ShardedState(sharder).fingerprint(fixed_reference=sharder.policy))
        callback_list = cleanup.enter_context(open_callbacks(callbacks, run.settings.report, run.directory, 0, ranks))
        sizes = evaluation_sizes(run.settings.evaluation, inputs.schedule, algorithm, ranks.size)
        evaluate_sets(algorithm, inputs.data, collector, sizes, run.directory, callback_list)
    return run


def open_evaluation(algorithm: Algorithm, given: Settings, ranks: Ranks, cleanup: ExitStack) -> EvaluationRun:
    """Check the flags and the output folder, and find the model and the rows."""
    settings = without_training_flags(given, warns=ranks.rank == 0)
    ranks.on_first(lambda: require_trackers_installed(settings.report))
    output_dir = ranks.on_first(
        lambda: folder_to_resume(given) or given.output.output_dir or default_output_dir(type(algorithm).__name__)
    )
    output = replace(settings.output, output_dir=output_dir)
    settings = replace(settings, output=output, data=with_named_sets(settings.data))

    unused = training_flag_names()
    config = RunConfig.of(algorithm, {name: x for name, x in settings.flag_values().items() if name not in unused})
    asked_to_resume = bool(settings.checkpoints.resume_from_checkpoint)
    directory = EvaluationDirectory(settings.output, config, ranks, asked_to_resume=asked_to_resume)
    cleanup.enter_context(closing(directory))
    directory.check(take_lock=not settings.run.check)

    source = settings.run.model_name_or_path
    checkpoint = ranks.on_first(lambda: checkpoint_in(source))
    exported = None
    if checkpoint:
        if "config.json" in checkpoint.files:
            _refuse_classifier(PreTrainedConfig.from_json_file(checkpoint.folder / "config.json"))  # runs no code
        exported = cleanup.enter_context(closing(ExportedCheckpoint(checkpoint, ranks)))
        exported.write_configs()
        source = model_source(str(exported.folder), init_kwargs=settings.run.model_init_kwargs)
    model_config = load_config(source)
    _refuse_classifier(model_config)
    data, chosen_rows = choose_rows(settings.data)
    return EvaluationRun(
        algorithm=algorithm,
        settings=replace(settings, run=replace(settings.run, model_name_or_path=source), data=data),
        ranks=ranks,
        hardware=Hardware.of(settings, ranks),
        model_config=model_config,
        directory=directory,
        cleanup=cleanup,
        exported=exported,
        chosen_rows=chosen_rows,
    )


def load_frozen_policy(run: EvaluationRun, inputs: Inputs, plan: Plan) -> Collector:
    """Load the model and the reward models, and return what samples and scores with them."""
    sharder = inputs.sharder
    if run.exported:
        run.exported.write_weights()
    sharder.policy = sharder.frozen(run.settings.run.model_name_or_path)
    run.cleanup.enter_context(sharder.policy.on_device())  # --offload_frozen_models is for the reward models
    if sharder.options.fast_kernels and run.ranks.device.type == "cpu":
        run.cleanup.enter_context(tuned_malloc())
    inputs.scorer.attach(sharder)
    # No log-prob is computed, but this sets the attention that continuous batching needs, as it does in training.
    request = run.settings.memory.logprob_path
    run.cleanup.enter_context(choose_logprob_path(sharder.policy, inputs.data.longest, request, fast_kernels=False))
    setup = replace(plan.rollout_setup, end_tokens=declare_stop_tokens(run, sharder.policy.lm, inputs.data.encoder))
    rollout = run.cleanup.enter_context(RolloutManager(plan.budget.rollout_class, setup))
    return make_collector(run, inputs, rollout)


def _refuse_classifier(config: Any) -> None:
    if describes_classifier(config):
        raise UserError("--model is a classifier, which cannot sample. To score with it, give it as --reward_funcs.")


def _with_evaluation_rows(run: EvaluationRun, inputs: Inputs) -> Inputs:
    """`inputs` with the rows to evaluate on as both of its splits."""
    data = inputs.data
    rows = data.held_out or data.train
    check_sample_counts(run.algorithm, prompts_per_step=0, held_out_rows=len(rows))
    run.directory.require_same_data(" ".join([data.fingerprint, *data.set_sizes]))
    samples = getattr(run.algorithm, "samples_in_evaluation", run.algorithm.num_generations)
    if not run.settings.run.check:  # which prints it with the rest
        log.info("Evaluating on %s: %d rows, with %d sample(s) each.", run.chosen_rows, len(rows), samples)
    return replace(inputs, data=replace(data, train=rows, held_out=rows))


def _check_only(run: EvaluationRun, inputs: Inputs, plan: Plan) -> None:
    lines = [
        *dry_run.describe_data(inputs.data, schedule=None),
        f"Evaluating on {run.chosen_rows}: {len(inputs.data.held_out)} rows.",
        *describe_memory(plan.budget, run.settings.training),
        *dry_run.try_rewards(inputs.data, inputs.scorer, inputs.episodes),
    ]
    run.ranks.on_first(lambda: dry_run.print_lines(lines))
    load_in_4bit = inputs.sharder.options.load_in_4bit
    model = run.settings.run.model_name_or_path
    rehearse_loading(model, run.hardware.ranks, load_in_4bit=load_in_4bit, is_trained=False)
