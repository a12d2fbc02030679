"""What happens at which step. Everything here is a function of the step's number, which counts from 1."""

from __future__ import annotations

import math

import torch
from transformers import get_scheduler

from algos.config.settings import Settings


class Schedule:
    def __init__(self, settings: Settings, rows: int, prompts_per_step: int, iterations: int) -> None:
        self.settings = settings
        self.rows = rows
        self.prompts_per_step = prompts_per_step
        self.iterations = iterations
        self.batches_per_epoch = math.ceil(rows / prompts_per_step)
        self.steps_per_epoch = self.batches_per_epoch * iterations
        by_epochs = math.ceil(settings.num_train_epochs * self.steps_per_epoch)
        self.steps = settings.max_steps if settings.max_steps > 0 else by_epochs

        warmup = settings.warmup_steps
        warmup_steps = int(warmup) if warmup >= 1 else math.ceil(warmup * self.steps)
        stand_in = torch.optim.SGD([torch.zeros(())])  # we want only the curve
        self._curve = get_scheduler(settings.lr_scheduler_type, stand_in, warmup_steps, self.steps).lr_lambdas[0]

    def learning_rate(self, step: int) -> float:
        return self.settings.learning_rate * self._curve(step - 1)

    def new_rows(self, step: int) -> int:
        """0 while groups are being reused. An epoch's last batch takes the rows that are left."""
        batch, iteration = divmod(step - 1, self.iterations)
        left = self.rows - batch % self.batches_per_epoch * self.prompts_per_step
        return 0 if iteration else min(self.prompts_per_step, left)

    def next_batch(self, step: int) -> int | None:
        """The step that takes new rows after this one did."""
        return step + self.iterations if step + self.iterations <= self.steps else None

    def evaluates(self, step: int) -> bool:
        settings = self.settings
        if settings.eval_strategy == "no":
            return False
        if step == 0:
            return settings.eval_on_start
        interval = {
            "auto": settings.eval_steps or self.steps,
            "steps": settings.eval_steps or settings.logging_steps,
            "epoch": self.steps_per_epoch,
        }[settings.eval_strategy]
        return step % interval == 0 or step == self.steps

    def saves(self, step: int) -> bool:
        return self.settings.save_steps > 0 and step % self.settings.save_steps == 0

    def logs_completions(self, step: int) -> bool:
        return (
            self.settings.log_completions and (step - 1) % (self.iterations * self.settings.log_completions_steps) == 0
        )
