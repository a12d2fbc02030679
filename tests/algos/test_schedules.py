"""Learning-rate schedules, and the steps after which a run evaluates and saves."""

import pytest
import torch
import transformers
from datasets import Dataset

from algos import DPO
from algos.data.row_stream import RowStream
from algos.trainer.lr_schedule import make_lr_schedule
from algos.trainer.options import SchedulerType, TrainingOptions
from algos.trainer.step_schedule import Origin, Schedule
from rollout import Group
from sharding import UserError
from tests import tiny
from tests.algos.test_against_trl import in_trl, trl
from tests.checkpoints.tools import steps_kept

KWARGS = {
    "cosine": {"num_cycles": 0.4},
    "inverse_sqrt": {"timescale": 5},
    "cosine_with_restarts": {"num_cycles": 3},
    "cosine_with_min_lr": {"min_lr": 1e-6},
    "cosine_warmup_with_min_lr": {"min_lr_rate": 0.1, "warmup_lr_rate": 0.3},
    "polynomial": {"lr_end": 2e-6, "power": 2},
    "warmup_stable_decay": {"num_decay_steps": 6, "decay_type": "1-sqrt", "min_lr_ratio": 0.1},
}


@pytest.mark.filterwarnings("ignore:The constant schedule")
@pytest.mark.parametrize("name", SchedulerType.__args__)
def test_a_schedule_gives_the_rates_that_transformers_steps_through(name):
    kwargs = KWARGS.get(name)
    options = TrainingOptions(learning_rate=3e-5, lr_scheduler_type=name, lr_scheduler_kwargs=kwargs, warmup_steps=0.11)
    optimizer = torch.optim.SGD([torch.zeros(())], lr=3e-5)
    scheduler = transformers.get_scheduler(name, optimizer, 3, 20, kwargs)
    rate = make_lr_schedule(options, 20)
    for step in range(1, 21):
        assert [rate(step)] == scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lr_scheduler_type": "reduce_lr_on_plateau"}, "follows a metric"),
        ({"lr_scheduler_kwargs": {"min_lr": 0.1}}, "has min_lr, which the constant schedule does not take"),
        ({"lr_scheduler_type": "cosine_with_min_lr"}, "One of min_lr or min_lr_rate"),
        ({"lr_scheduler_type": "warmup_stable_decay"}, "needs num_decay_steps"),
        ({"lr_scheduler_type": "cosine", "lr_scheduler_kwargs": {"num_cycles": "two"}}, "gives no schedule"),
        ({"lr_scheduler_type": "polynomial", "lr_scheduler_kwargs": {"lr_end": "1e1"}}, "must be smaller"),
        ({"save_steps": 1.5}, "whole number, or below 1 a share"),
        ({"save_strategy": "best"}, "needs --metric_for_best_model"),
    ],
    ids=str,
)
def test_a_faulty_schedule_is_refused_before_weights_load(run, monkeypatch, settings, message):
    monkeypatch.setattr("algos.setup.stages.load_models", lambda *_: pytest.fail("The weights were loaded."))
    with pytest.raises(UserError, match=message):
        run(DPO(), max_steps=4, **settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"save_strategy": "steps", "save_steps": 0.3, "eval_strategy": "steps", "eval_steps": 0.2, "eval_delay": 3},
        {"save_strategy": "epoch", "eval_strategy": "epoch", "eval_delay": 1.5},
        {"save_strategy": "best", "metric_for_best_model": "loss", "eval_strategy": "steps", "logging_steps": 0.3},
        {"save_strategy": "no", "save_steps": 1, "eval_strategy": "epoch"},
    ],
    ids=lambda settings: settings["save_strategy"],
)
def test_a_run_evaluates_and_saves_when_trl_does(run, model_dir, tmp_path, settings):
    settings = settings | {"per_device_train_batch_size": 2, "num_train_epochs": 2.5, "max_steps": -1}
    settings |= {"learning_rate": 1e-3, "data_seed": 0, "eval_on_start": False}
    ours = run(
        DPO(), eval_dataset=tiny.PAIRS, prompts_per_step=None, prompt_format="plain", shuffle_dataset=True, **settings
    )

    rows = Dataset.from_list(tiny.PAIRS)
    config = trl.DPOConfig(**in_trl(tmp_path, **settings))
    trainer = trl.DPOTrainer(str(model_dir), args=config, train_dataset=rows, eval_dataset=rows)
    trainer.train()
    evaluated = [row["step"] for row in trainer.state.log_history if "eval_loss" in row]
    assert [row["step"] for row in ours.metrics if "eval_loss" in row] == evaluated
    at_the_end = [8] if settings["save_strategy"] == "steps" else []  # where we save only the final model
    assert steps_kept(ours.output_dir) + at_the_end == steps_kept(tmp_path / "trl")


@pytest.mark.parametrize("origin", [Origin(), Origin(3, 4), Origin(5, 10), Origin(9, 23)], ids=str)
@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("step_size", [2, 6, 15])
def test_other_batch_sizes_begin_where_the_stream_of_rows_stands(step_size, drop_last, origin):
    sizes = {"completions_per_step": step_size, "generation_batch_size": 6, "dataloader_drop_last": drop_last}
    schedule = Schedule(TrainingOptions(max_steps=40, **sizes), 11, 2, 2, origin)
    stream = RowStream([Group([1], [])] * 11, 0, shuffle=False, epoch_rows=schedule.epoch_rows)
    stream.position = origin.rows
    for step in range(origin.step + 1, 41):
        stream.take(sum(part.rows for part in schedule.parts(step) if part.is_first))
        assert schedule.origin_after(step) == (step, stream.position)
