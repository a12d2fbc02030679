"""The base of algorithms that sample from the policy."""

from __future__ import annotations

from dataclasses import dataclass, fields

from algos.base.algorithm import Algorithm
from algos.base.step import Step
from rollout import Group, Sampling
from sharding import flag


@dataclass(kw_only=True)
class SamplingAlgorithm(Algorithm):
    """The base of algorithms that train on the policy's own samples. It adds the sampling flags.

    `--reward_funcs` are optional. Their scores are logged, whether or not the loss reads them.
    """

    accepts_rewards = True

    num_generations: int = flag(8, "Samples for each prompt", minimum=1, maximum=2**16)
    num_generations_eval: int | None = flag(
        None, "Samples for each prompt in an evaluation; by default num_generations", minimum=1, maximum=2**16
    )
    max_completion_length: int = flag(512, "The most tokens in a sample", minimum=1, maximum=10**8)
    temperature: float = flag(
        1.0, "Sampling temperature, at which log-probs are taken too", above=0, minimum=1e-12, maximum=10**6
    )
    top_p: float = flag(1.0, "Sample from the likeliest tokens that make up this probability", above=0, maximum=1)
    top_k: int = flag(0, "Sample from this many of the likeliest tokens; 0 is off", minimum=0, maximum=10**9)
    min_p: float = flag(0.0, "Cut tokens less likely than this share of the likeliest", minimum=0, maximum=1)
    repetition_penalty: float = flag(
        1.0, "Above 1, penalizes tokens that are already in the text", minimum=1e-6, maximum=10**6
    )

    @property
    def sampling(self) -> Sampling:
        return Sampling(**{field.name: getattr(self, field.name) for field in fields(Sampling)})

    def collect(self, step: Step) -> list[Group]:
        """The rows of `step`, each with `num_generations` samples."""
        return step.sample(step.rows, self.sampling, self.num_generations)

    def evaluate(self, step: Step) -> dict[str, float]:
        """The rewards and lengths of samples for the rows of `step`."""
        return step.describe(self.evaluation_samples(step))

    def evaluation_samples(self, step: Step) -> list[Group]:
        """The rows of `step`, each with `num_generations_eval` scored samples."""
        return step.sample(step.rows, self.sampling, self.num_generations_eval or self.num_generations)
