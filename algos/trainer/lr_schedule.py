"""The learning rate of each step. `SchedulerType`, in options.py, lists the schedules that the flag accepts."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable

import torch
from transformers import SchedulerType, get_scheduler
from transformers.optimization import TYPE_TO_SCHEDULER_FUNCTION

from algos.trainer.options import TrainingOptions
from sharding import UserError

_SET_BY_THE_RUN = {"optimizer", "num_warmup_steps", "num_training_steps", "last_epoch"}
_CHECKED_STEPS = 10_000  # spread evenly over a longer run


def make_lr_schedule(options: TrainingOptions, steps: int) -> Callable[[int], float]:
    """A function from a step's number, from 1, to its learning rate in a run of `steps`. It holds no state."""
    name = options.lr_scheduler_type
    kwargs = options.lr_scheduler_kwargs or {}
    _check_keys(name, set(kwargs))
    warmup = options.warmup_steps
    warmup_steps = int(warmup) if warmup >= 1 else math.ceil(warmup * steps)
    # Only the scheduler's curve is used. Those with an absolute floor divide it by the optimizer's rate.
    placeholder = torch.optim.SGD([torch.zeros(())], lr=options.learning_rate or 1.0)
    described = f"--lr_scheduler_type {name} with --lr_scheduler_kwargs {kwargs}"
    try:
        curve = get_scheduler(name, placeholder, warmup_steps, steps, kwargs).lr_lambdas[0]
        factors = {step: float(curve(step - 1)) for step in [*range(1, steps, 1 + steps // _CHECKED_STEPS), steps]}
    except (ArithmeticError, TypeError, ValueError) as error:
        raise UserError(
            f"{described} gives no schedule for {steps} steps, of which {warmup_steps} warm up: "
            f"{str(error).rstrip('.')}. Correct one of them."
        ) from error
    for step, factor in factors.items():
        if not 0 <= factor < math.inf:
            raise UserError(f"{described} multiplies the learning rate by {factor:g} at step {step}. Correct them.")
    return lambda step: options.learning_rate * curve(step - 1)


def _check_keys(name: str, given: set[str]) -> None:
    parameters = inspect.signature(TYPE_TO_SCHEDULER_FUNCTION[SchedulerType(name)]).parameters
    known = [key for key in parameters if key not in _SET_BY_THE_RUN]
    unknown = sorted(map(str, given - set(known)))
    if unknown:
        raise UserError(
            f"--lr_scheduler_kwargs has {', '.join(unknown)}, which the {name} schedule does not take. "
            f"It takes {', '.join(known) or 'none'}."
        )
    missing = [key for key in known if parameters[key].default is inspect.Parameter.empty and key not in given]
    if missing:
        raise UserError(f"The {name} schedule needs {', '.join(missing)}. Give that in --lr_scheduler_kwargs.")
