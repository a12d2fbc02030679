"""What the trainer has waited for, from the `wait/` metrics, and so which side of the run to add to."""

from __future__ import annotations

from dataclasses import dataclass

from algos.report.log_reader import RunLog, steps_per_batch, values

_LONG_WAIT = 0.1  # of the steps' time
_LONG_IDLE = 0.25  # of that time, for the servers, apart from the trainer's own waits
_WAITS = {"sampling": "samples", "rewards": "rewards", "sync": "the weight transfer"}


@dataclass(frozen=True)
class Waits:
    """Where a run's time went. Each share is of the time of the steps from `first_step` to `last_step`.

    Attributes:
        first_step: The first step after the warm-up.
        last_step: The last step at which a further batch was sampled.
        shares: How long the trainer waited, for each key of `_WAITS`.
        sampler_idle: How long no request was out. It is None if the trainer's own devices sample.
        sampling: How long the trainer sampled, or waited for samples.
        max_staleness: The run's flag.
    """

    first_step: int
    last_step: int
    shares: dict[str, float]
    sampler_idle: float | None
    sampling: float
    max_staleness: int

    @classmethod
    def of(cls, record: RunLog) -> Waits | None:
        """None if the run in `record` does not sample, has not logged its waits, or is still warming up."""
        max_staleness = record.config.get("max_staleness") or 0
        batch_steps = steps_per_batch(record.config)
        # The first batch starts the sampler and fills the pipeline, and the last ones leave nothing to sample ahead.
        warm_up = (1 + max_staleness) * batch_steps
        end = max(0, len(record.steps) - max_staleness * batch_steps)
        steps = [row for row in record.steps[warm_up:end] if "wait/sampling_time" in row]
        seconds = sum(values(steps, "step_time"))
        if not seconds or not any(values(steps, "sampling_time")):
            return None

        def share(metric: str) -> float:
            return sum(values(steps, metric)) / seconds

        return cls(
            first_step=steps[0]["step"],
            last_step=steps[-1]["step"],
            shares={name: share(f"wait/{name}_time") for name in _WAITS},
            sampler_idle=share("wait/sampler_idle_time") if values(steps, "wait/sampler_idle_time") else None,
            sampling=share("sampling_time"),
            max_staleness=max_staleness,
        )

    @property
    def evidence(self) -> str:
        """The shares, in words."""
        is_remote = self.sampler_idle is not None
        waits = [
            f"{self.shares[name]:.0%} for {what}" for name, what in _WAITS.items() if is_remote or name != "sampling"
        ]
        sampler = f"Sampling on its own devices took {self.sampling:.0%}."
        if is_remote:
            sampler = f"The servers were idle for {self.sampler_idle:.0%}."
        return (
            f"Of the time of steps {self.first_step} to {self.last_step}, the trainer waited "
            f"{', '.join(waits[:-1])} and {waits[-1]}. {sampler}"
        )

    @property
    def advice(self) -> str | None:
        """Which side to add to, or None if neither holds the other up for long."""
        longest = max(self.shares, key=self.shares.__getitem__)
        if self.shares[longest] >= _LONG_WAIT:
            return self._remedy(longest)
        # Servers also idle while the trainer waits for rewards or sends weights, which more GPUs would not shorten.
        idle_for_training = (self.sampler_idle or 0) - self.shares["rewards"] - self.shares["sync"]
        if idle_for_training >= _LONG_IDLE:
            return "Training is the slow side. Give the trainer more GPUs, or use fewer servers."
        return None

    def _remedy(self, wait: str) -> str:
        if wait == "sync":
            return (
                "The weight transfer is slow. Send the weights to servers by NCCL or through a faster "
                "--vllm_shared_dir, or send less with LoRA, or less often with a higher --prompts_per_step."
            )
        if wait == "rewards":
            return (
                "Scoring is the slow side. Raise --reward_workers for functions that compute, or raise --max_staleness "
                f"from {self.max_staleness} to score more batches at a time. A reward model needs more trainer GPUs."
            )
        if not self.max_staleness:
            return "The servers and the trainer take turns. Give --max_staleness 1, so that both work at once."
        return (
            "Sampling is the slow side. Add servers, or GPUs to each. If they are not full, raise "
            "--max_sequences_in_flight first."
        )
