"""What a run finds out while it loads its models and starts, and `--check` has to find out without doing so."""

from __future__ import annotations

from algos.base.extra_models import critic_of, frozen_models_of
from algos.outputs.checkpoints.resume import require_same_shapes
from algos.report import hub
from algos.setup.further_models import critic_head, critic_source, policy_head
from algos.setup.preflight import Inputs, Plan, Run
from algos.setup.trial_evaluation import require_evaluation_metric
from sharding import UserError, adapter_of, rehearse_loading


def refuse_what_the_run_would(run: Run, inputs: Inputs, plan: Plan) -> None:
    """Check the models, the output folder, the best model's metric, the Rollout and the Hub. Nothing is changed."""
    settings = run.settings
    _check_models(run, inputs)
    run.directory.require_no_later_steps(inputs.schedule.steps)
    metric = settings.checkpoints.metric_for_best_model
    if metric:
        has_router_loss = bool(settings.training.router_aux_loss_coef)
        require_evaluation_metric(metric, run.algorithm, inputs.data, inputs.scorer, has_router_loss, inputs.episodes)
    check_rollout(run, plan)
    if settings.report.push_to_hub:
        run.ranks.on_first(lambda: hub.check_access(settings.report, run.directory.folder))


def check_rollout(run: Run, plan: Plan) -> None:
    """Check the Rollout's engine or server. For described GPUs, which are elsewhere, check only its ranks."""
    if not run.hardware.is_described:
        plan.budget.rollout_class.check(plan.rollout_setup)
        return
    size = run.settings.rollout.vllm_tensor_parallel_size
    if plan.budget.room.engine_share and run.hardware.ranks % size:
        raise UserError(
            f"--vllm_tensor_parallel_size {size} does not divide the {run.hardware.ranks} rank(s). Give one that does."
        )


def _check_models(run: Run, inputs: Inputs) -> None:
    options = inputs.sharder.options
    world_size = run.hardware.ranks
    model = run.settings.run.model_name_or_path
    shapes = rehearse_loading(
        model, world_size, options.lora, options.load_in_4bit, scalar_head=policy_head(run, inputs)
    )
    if run.directory.resume_from and not options.load_in_4bit:
        require_same_shapes(run.directory.resume_from, shapes)

    critic = critic_of(run.algorithm.extra_models)
    if critic:
        source = critic_source(run, critic)
        rehearse_loading(source, world_size, options.lora, options.load_in_4bit, scalar_head=critic_head(run))
    for frozen in frozen_models_of(run.algorithm.extra_models):
        rehearse_loading(frozen.source, world_size, load_in_4bit=options.load_in_4bit, is_trained=False)

    reference = run.settings.reference
    if not run.algorithm.needs_reference or reference.ref_model is None:
        return
    reference_shapes = rehearse_loading(
        reference.ref_model, world_size, load_in_4bit=options.load_in_4bit, is_trained=False
    )
    if reference.sync_ref_model and (options.lora or adapter_of(model) or reference_shapes != shapes):
        raise UserError(
            "--sync_ref_model needs a --ref_model like the policy, without LoRA. Drop one of the two flags."
        )
