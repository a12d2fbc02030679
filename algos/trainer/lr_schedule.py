"""The learning rate of each step. `SchedulerType`, in options.py, lists the schedules that the flag accepts."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from transformers import get_scheduler

from algos.trainer.options import TrainingOptions


def make_lr_schedule(options: TrainingOptions, steps: int) -> Callable[[int], float]:
    """A function from a step's number, from 1, to its learning rate in a run of `steps`. It holds no state."""
    warmup = options.warmup_steps
    warmup_steps = int(warmup) if warmup >= 1 else math.ceil(warmup * steps)
    placeholder = torch.optim.SGD([torch.zeros(())])  # only the scheduler's curve is used
    curve = get_scheduler(options.lr_scheduler_type, placeholder, warmup_steps, steps).lr_lambdas[0]
    return lambda step: options.learning_rate * curve(step - 1)
