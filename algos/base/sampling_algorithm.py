"""The base of algorithms that sample from the policy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from algos.base.algorithm import Algorithm
from algos.base.generation_kwargs import GenerationSettings
from algos.base.reward_statistics import judged_prompts, pass_at_k, standard_errors
from algos.base.step import Step
from rollout import Group, Sampling, completions_of
from sharding import UserError, flag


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
    generation_kwargs: dict[str, Any] | None = flag(
        None, 'Stop strings, and values that replace the sampling flags, such as {"stop": ["</answer>"]}'
    )
    eval_temperature: float | None = flag(
        None, "The temperature in an evaluation; 0 decodes each prompt once, greedily", minimum=0, maximum=10**6
    )
    pass_at: list[int] | None = flag(None, "An evaluation reports pass@K for each of these K", minimum=1, maximum=2**16)
    pass_reward: str | None = flag(
        None, "The reward that judges for pass@K, or `reward` for the weighted sum; by default the first"
    )
    pass_threshold: float = flag(
        1.0, "For pass@K, a sample is right if that reward gives at least this", minimum=-1e30, maximum=1e30
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        generation_settings_of(self).override_flags(self)
        if 0 < (self.builtin_flags.eval_temperature or 0) < 1e-12:
            raise UserError("--eval_temperature must be at least 1e-12, or 0 to decode greedily.")
        tries = max(self.builtin_flags.pass_at or [1])
        if tries > self.samples_in_evaluation:
            count_flag = "--num_generations_eval" if self.trains or self.num_generations_eval else "--num_generations"
            warmer = "an --eval_temperature" if self.builtin_flags.eval_temperature == 0 else "a --temperature"
            remedy = f"sample at {warmer} above 0" if self._evaluates_greedily else f"raise {count_flag}"
            raise UserError(
                f"--pass_at {tries} needs at least {tries} samples for each prompt, and an evaluation draws "
                f"{self.samples_in_evaluation}. Lower it, or {remedy}."
            )

    @property
    def samples_in_evaluation(self) -> int:
        """The samples that an evaluation draws for each prompt."""
        return 1 if self._evaluates_greedily else self.num_generations_eval or self.num_generations

    @property
    def _evaluates_greedily(self) -> bool:
        temperature = self.builtin_flags.eval_temperature
        return (self.temperature if temperature is None else temperature) == 0

    @property
    def sampling(self) -> Sampling:
        return Sampling(**{field.name: getattr(self, field.name) for field in fields(Sampling)})

    def collect(self, step: Step) -> list[Group]:
        """The rows of `step`, each with `num_generations` samples."""
        return step.sample(step.rows, self.sampling, self.num_generations)

    def evaluate(self, step: Step) -> dict[str, float]:
        """The rewards and lengths of samples for the rows of `step`."""
        return step.describe(self.sample_held_out(step))

    def sample_held_out(self, step: Step) -> list[Group]:
        """The rows of `step`, with scored samples at `eval_temperature`. It logs their `reward_statistics`."""
        temperature = self.builtin_flags.eval_temperature
        if self._evaluates_greedily:
            decoded = step.sample(step.rows, self.sampling, count=0, greedy=True)
            groups = [replace(group, completions=[group.greedy], greedy=None) for group in decoded if group.greedy]
        else:
            sampling = replace(self.sampling, temperature=temperature) if temperature else self.sampling
            groups = step.sample(step.rows, sampling, self.samples_in_evaluation)
        for completion in completions_of(groups):
            completion.at_other_temperature = temperature not in (None, self.temperature)
        step.metrics |= self.reward_statistics(groups)
        return groups

    def reward_statistics(self, groups: Sequence[Group]) -> dict[str, float]:
        """The rewards' standard errors and each `pass@K` of the scored `groups`, as far as they are defined."""
        metrics = standard_errors(groups)
        flags = self.builtin_flags
        for k in sorted(flags.pass_at or []):
            metrics[f"pass@{k}"] = pass_at_k(groups, k, flags.pass_reward, flags.pass_threshold)
        if flags.pass_at:
            metrics["judged_rows"] = judged_prompts(groups, flags.pass_reward)
        return {name: value for name, value in metrics.items() if value is not None}


def generation_settings_of(algorithm: Algorithm) -> GenerationSettings:
    """What the built-in `--generation_kwargs` asks for. An algorithm's own flag of that name is left to it."""
    if not isinstance(algorithm, SamplingAlgorithm):
        return GenerationSettings()
    return GenerationSettings.read(algorithm.builtin_flags.generation_kwargs)
