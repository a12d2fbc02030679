"""Setting a run up, in stages. Each returns what the next ones need.

    open_run → prepare_inputs → plan_run → load_models → build_trainer

The first three load no weights, so most faults show within seconds, and `--check` stops after them. An algorithm
that trains nothing takes the stages in evaluation_stages.py.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from algos.base.algorithm import Algorithm
from algos.base.callback import Callback
from algos.config.settings import Settings
from algos.outputs.terminal import terminal_logging
from algos.report import hub
from algos.setup.build_trainer import build_trainer, load_models
from algos.setup.dry_run_checks import refuse_what_the_run_would
from algos.setup.evaluation_stages import set_up_and_evaluate
from algos.setup.out_of_memory import explain_out_of_memory
from algos.setup.preflight import connect_to_services, open_run, plan_run, prepare_inputs, print_dry_run
from sharding import Ranks, trusting_remote_code


def set_up_and_train(
    algorithm: Algorithm, settings: Settings, callbacks: Sequence[Callback]
) -> tuple[list[dict[str, Any]], Path]:
    """Run the stages and the Trainer, and return the metrics and the output folder."""
    # `cleanup` is outermost, so that after an error the other ranks are told before anything slow is closed.
    with (
        ExitStack() as cleanup,
        Ranks(settings.sharder.use_cpu, settings.sharder.ddp_timeout) as ranks,
        terminal_logging(ranks.rank),
        trusting_remote_code(settings.run.trust_remote_code),
    ):
        if not algorithm.trains:
            directory = set_up_and_evaluate(algorithm, settings, callbacks, ranks, cleanup).directory
            return [] if settings.run.check else directory.logs.metrics(), directory.folder

        with explain_out_of_memory(lambda: "Give fewer rows, or run where there is more memory."):
            run = open_run(algorithm, settings, ranks, cleanup)
            inputs = prepare_inputs(run)
            plan = plan_run(run, inputs)
        if settings.run.check:
            print_dry_run(run, inputs, plan, settings)
            refuse_what_the_run_would(run, inputs, plan)
            return [], run.directory.folder

        repository = connect_to_services(run, plan)
        with explain_out_of_memory(plan.budget.advice):
            models = load_models(run, inputs, plan)
            build_trainer(run, inputs, models, callbacks).run()
        metrics = run.directory.logs.metrics()

    if repository and ranks.rank == 0:  # with no rank waiting, as it can take longer than --ddp_timeout
        with terminal_logging(rank=0):
            hub.push(repository, run.directory.folder, run.directory.final_files, settings.report)
    return metrics, run.directory.folder
