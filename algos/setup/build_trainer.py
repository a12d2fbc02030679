"""The stages of set-up that load the models, and put the Trainer together."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tqdm import tqdm
from transformers import set_seed

from algos.base.callback import Callback
from algos.data.row_stream import RowStream, TrlOrder
from algos.data.splits import DatasetSplits
from algos.data.tokenized_dataset import TokenizedDataset
from algos.outputs.checkpoints.checkpoint_manager import CheckpointManager
from algos.outputs.checkpoints.resume import Fingerprints
from algos.outputs.checkpoints.trainer_state import TrainerState
from algos.setup.further_models import load_critic, load_frozen_models, policy_head
from algos.setup.preflight import Inputs, Plan, Run
from algos.setup.resumed_run import prompts_fingerprint, without_outdated_samples
from algos.setup.stop_tokens import declare_stop_tokens
from algos.trainer.batch_feed import BatchFeed
from algos.trainer.callback_list import open_callbacks
from algos.trainer.collector import Collector
from algos.trainer.critic_model import TrainedCritic
from algos.trainer.evaluator import Evaluator
from algos.trainer.importance_sampling import ImportanceSamplingCorrection
from algos.trainer.intervals import Intervals
from algos.trainer.learner import Learner
from algos.trainer.lookahead import Lookahead
from algos.trainer.model_set import ModelSet
from algos.trainer.plug_in_states import PlugInStates
from algos.trainer.reference import Reference
from algos.trainer.throughput import Throughput
from algos.trainer.trainer import Trainer
from rollout import RolloutManager, choose_logprob_path
from sharding import ShardedState, tuned_malloc

log = logging.getLogger("policy_zoo")


@dataclass(frozen=True, kw_only=True)
class Models:
    """All that holds weights: the `learner`, the `rollout` and the `checkpoints`. `data` has any precomputed values."""

    learner: Learner
    rollout: RolloutManager
    checkpoints: CheckpointManager
    data: DatasetSplits


def load_models(run: Run, inputs: Inputs, plan: Plan) -> Models:
    """Load the policy, the reward models, the reference and the algorithm's further models."""
    sharder = inputs.sharder
    sharder.recompute = plan.budget.plan.checkpointing
    critic = load_critic(run, inputs)
    head = policy_head(run, inputs)
    if head:
        sharder.load_policy(run.settings.run.model_name_or_path, scalar_head=head)
    else:  # a Sharder plug-in may override this method without that argument
        sharder.load_policy(run.settings.run.model_name_or_path)
    if sharder.options.fast_kernels and run.ranks.device.type == "cpu":
        run.cleanup.enter_context(tuned_malloc())
    inputs.scorer.attach(sharder)
    stop_ids = frozenset() if head else declare_stop_tokens(run, sharder.policy.lm, inputs.data.encoder)

    learner = _make_learner(run, inputs, plan, critic)
    checkpoints = _make_checkpoint_manager(run, inputs, learner)  # while the reference is there to hash
    data = inputs.data
    if learner.reference and run.algorithm.precompute_ref_log_probs:
        data = _with_reference_logps(run, data, learner, learner.reference)
        learner.reference.free()

    setup = replace(plan.rollout_setup, end_tokens=stop_ids)
    rollout = run.cleanup.enter_context(RolloutManager(plan.budget.rollout_class, setup))
    return Models(learner=learner, rollout=rollout, checkpoints=checkpoints, data=data)


def _make_learner(run: Run, inputs: Inputs, plan: Plan, critic: TrainedCritic | None) -> Learner:
    settings = run.settings
    sharder = inputs.sharder
    longest = inputs.data.longest
    router_coef = settings.training.router_aux_loss_coef
    request = settings.memory.logprob_path
    path = run.cleanup.enter_context(
        choose_logprob_path(sharder.policy, longest, request, bool(router_coef), sharder.options.fast_kernels)
    )
    if run.algorithm.scalar_head:
        path = path.after_each_token()
    reference = None
    if run.algorithm.needs_reference:
        reference = Reference(settings.reference, sharder, run.algorithm.temperature, longest, request)
    else:
        log.info("Reference: none.")
    correction = ImportanceSamplingCorrection(
        settings.importance_sampling,
        run.ranks,
        sampler_has_own_weights=plan.budget.rollout_class.foreign,
        samples_are_stale=settings.rollout.max_staleness > 0,
    )
    return Learner(
        algorithm=run.algorithm,
        sharder=sharder,
        path=path,
        models=ModelSet(
            algorithm=run.algorithm, sharder=sharder, frozen=load_frozen_models(run, inputs), critic=critic
        ),
        reference=reference,
        correction=correction,
        microbatch_tokens=plan.budget.plan.microbatch_tokens,
        router_aux_loss_coef=router_coef,
    )


def _make_checkpoint_manager(run: Run, inputs: Inputs, learner: Learner) -> CheckpointManager:
    """A reference that moves is stored. One that does not is loaded again on a resume, and has to be the same."""
    model = learner.reference.model if learner.reference else None
    critic = learner.models.critic
    frozen = {loaded.declared.name: loaded.model for loaded in learner.models.frozen}
    moves = run.settings.reference.sync_ref_model
    tensors = ShardedState(
        inputs.sharder, moving_reference=model if moves else None, critic=critic.sharder if critic else None
    )
    fixed_reference = None if moves else model
    with_reference = tensors.fingerprint(fixed_reference, frozen)
    without_reference = with_reference if model else None
    if fixed_reference and not fixed_reference.adapter_off:
        without_reference = tensors.fingerprint(None, frozen)
    fingerprints = Fingerprints(
        data=inputs.data.fingerprint,
        prompts=prompts_fingerprint(inputs.data),
        frozen=with_reference,
        frozen_without_reference=without_reference,
    )
    return CheckpointManager(
        run.settings.checkpoints,
        run.directory,
        tensors,
        inputs.data.encoder.tokenizer,
        stores_columns=run.algorithm.needs_columns,
        fingerprints=fingerprints,
    )


def _with_reference_logps(run: Run, data: DatasetSplits, learner: Learner, reference: Reference) -> DatasetSplits:
    """A copy of `data` with the reference's log-probs. The rows of `data` itself are deleted."""
    hide_bar = run.settings.output.disable_tqdm or run.ranks.rank > 0
    train_rows = tqdm(data.train, "Reference log-probs", disable=hide_bar)
    train = TokenizedDataset(reference.precompute(train_rows, learner.microbatches))
    held_out = TokenizedDataset(reference.precompute(data.held_out, learner.microbatches))
    data.train.close()
    data.held_out.close()
    return replace(data, train=train, held_out=held_out)


def make_collector(run: Run, inputs: Inputs, rollout: RolloutManager) -> Collector:
    """What samples with `rollout`, and scores with the run's rewards."""
    return Collector(
        rollout=rollout,
        scorer=inputs.scorer,
        encoder=inputs.data.encoder,
        ranks=run.ranks,
        seed=run.settings.sharder.seed,
        max_completion_length=run.algorithm.max_completion_length,
        context_length=inputs.data.context_length,
        episodes=inputs.episodes,
    )


def _make_feed(run: Run, inputs: Inputs, models: Models, collector: Collector) -> BatchFeed:
    settings = run.settings
    schedule = inputs.schedule
    data_seed = settings.training.data_seed
    order = None if data_seed is None else TrlOrder(data_seed, samples=run.algorithm.max_completion_length > 0)
    shuffle = settings.data.shuffle_dataset
    stream = RowStream(models.data.train, settings.sharder.seed, shuffle, order, schedule.epoch_rows)
    return BatchFeed(
        algorithm=run.algorithm,
        schedule=schedule,
        stream=stream,
        collector=collector,
        learner=models.learner,
        lookahead=Lookahead(settings.rollout.max_staleness, schedule, stream, collector, models.learner),
    )


def build_trainer(run: Run, inputs: Inputs, models: Models, callbacks: Sequence[Callback]) -> Trainer:
    """Load the checkpoint to resume from, take over the output folder, and put the Trainer together."""
    settings = run.settings
    schedule = inputs.schedule
    intervals = Intervals(schedule, settings.output, settings.evaluation, settings.checkpoints)
    directory = run.directory

    set_seed(settings.sharder.seed % 2**32)
    plug_ins = PlugInStates(run.algorithm, inputs.scorer, callbacks, run.ranks)
    state = TrainerState()
    if directory.resume_from:
        state = models.checkpoints.load(directory.resume_from)
        state = without_outdated_samples(state, directory.resume_from, directory, schedule)
        plug_ins.restore(state.plug_ins)
    state = replace(state, plug_ins=plug_ins.snapshot())
    keeps_best = bool(settings.checkpoints.metric_for_best_model)
    directory.begin(schedule.steps, needs_checkpoints=intervals.saves_at_all or keeps_best)
    callback_list = run.cleanup.enter_context(
        open_callbacks(callbacks, settings.report, directory, schedule.steps, run.ranks, intervals.logging_steps)
    )

    collector = make_collector(run, inputs, models.rollout)
    evaluator = Evaluator(
        options=settings.evaluation,
        algorithm=run.algorithm,
        rows=models.data.held_out,
        set_sizes=models.data.set_sizes,
        directory=directory,
        collector=collector,
        learner=models.learner,
        schedule=schedule,
    )
    return Trainer(
        algorithm=run.algorithm,
        sharder=inputs.sharder,
        schedule=schedule,
        intervals=intervals,
        feed=_make_feed(run, inputs, models, collector),
        collector=collector,
        learner=models.learner,
        evaluator=evaluator,
        throughput=Throughput(inputs.sharder.policy),
        checkpoints=models.checkpoints,
        directory=directory,
        callbacks=callback_list,
        plug_ins=plug_ins,
        state=state,
        writes_report=settings.report.write_report,
    )
