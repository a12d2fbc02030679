"""The Algorithm interface."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar, Self

from algos.base.batch import Batch
from algos.base.extra_models import Critic, FrozenModel
from algos.base.hidden_flags import settle_own_flags, without_own_flags
from algos.base.step import Step
from rollout import Encoder, Group, Row, Sampling, completions_of
from sharding import validate_flags

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(kw_only=True)
class Algorithm(ABC):
    """The base of every algorithm: it says how rows become groups, and what their loss is.

    A subclass is a dataclass whose fields are its flags. Its module should not import torch at the top, so that
    `--help` and mistyped flags are answered at once.

    If it defines `state_dict()` and `load_state_dict(state)`, checkpoints hold that state.

    The loop reads the attributes from `beta` on. A subclass that declares one of them as a field makes it a flag.

    Attributes:
        trains: With False, the run loads a frozen model, calls `evaluate` once, and never calls `loss`.
        needs_rewards: Whether it needs `--reward_funcs`.
        accepts_rewards: Whether it takes them without needing them. With neither, that flag is refused.
        needs_columns: Whether `loss` reads `batch.columns`.
        scalar_head: Whether the policy gets a head with one output in place of its LM head, as a reward model does.
            `batch.values` then has its outputs, and the log-probs are 0.
        whole_groups: Keep each group in one micro-batch and in its order, for a loss that relates its completions.
        flag_defaults: Other defaults for shared flags, by name, such as `learning_rate`.
        redeclares: The flags, such as `entropy_coef`, that this class declares again with their built-in meaning.
        headline: The metrics to show in the terminal.
        loss_scales_with_advantage: A promise that with `beta` 0, a completion whose advantage is 0 adds nothing to the
            loss. Such completions are then skipped. Overriding `loss` resets it to False.
        reads_all_tokens: Whether every rank gets the tokens and the text of every sample. With False, which saves
            memory and time on many ranks, they can be read only in `loss`, in `evaluate` and after `Step.forward`.
            It is not inherited: a subclass has True unless it sets False itself.
        config_id: Stored in config.yaml beside the class's name, so that the config or the checkpoint of another class
            of that name is refused.
        beta: The weight of the reference model. With 0, none is loaded.
        temperature: Logits are divided by it, in sampling and in every log-prob.
        num_generations: Samples for each prompt.
        num_iterations: Optimizer steps on each batch of groups.
        max_completion_length: The most tokens in a sample. With 0, the algorithm does not sample.
        precompute_ref_log_probs: Run the reference over all rows before training, and then free it.
        recombined_length: If it puts one row's answer after another's prompt, the most tokens that it lets the two
            have. `review_data` can set it.
    """

    trains: ClassVar[bool] = True
    needs_rewards: ClassVar[bool] = False
    accepts_rewards: ClassVar[bool] = False
    needs_columns: ClassVar[bool] = False
    scalar_head: ClassVar[bool] = False
    whole_groups: ClassVar[bool] = False
    flag_defaults: ClassVar[Mapping[str, Any]] = {}
    redeclares: ClassVar[tuple[str, ...]] = ()
    headline: ClassVar[tuple[str, ...]] = ("loss",)
    loss_scales_with_advantage: ClassVar[bool] = False
    reads_all_tokens: ClassVar[bool] = True
    config_id: ClassVar[str | None] = None

    beta = 0.0
    temperature = 1.0
    num_generations = 1
    num_iterations = 1
    max_completion_length = 0
    precompute_ref_log_probs = False
    recombined_length = 0

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "loss" in vars(cls) and "loss_scales_with_advantage" not in vars(cls):
            cls.loss_scales_with_advantage = False  # what held for the parent's loss may not hold for this one
        if "reads_all_tokens" not in vars(cls):
            cls.reads_all_tokens = True  # any method that it adds may read them

    def __post_init__(self) -> None:
        validate_flags(self)
        settle_own_flags(self)

    @property
    def builtin_flags(self) -> Self:
        """What the built-in losses read their flags from. It lacks those that a subclass uses for its own purpose."""
        return without_own_flags(self)

    @property
    def needs_reference(self) -> bool:
        """Whether the run loads a reference model, whose log-probs are `batch.ref_logps`."""
        return self.beta != 0

    @property
    def needs_entropy_gradient(self) -> bool:
        """Whether `batch.entropy` has a gradient, which takes more time and memory."""
        return False

    @property
    def needs_logits(self) -> bool:
        """Whether `reduce_logits` is called. By default it is, if a subclass defines it."""
        return type(self).reduce_logits is not Algorithm.reduce_logits

    @property
    def extra_models(self) -> Sequence[FrozenModel | Critic]:
        """The models to load beside the policy and the reference: any frozen ones, and at most one critic."""
        return ()

    @property
    def sampling(self) -> Sampling:
        """The settings that it samples with."""
        return Sampling(temperature=self.temperature)

    def encode(self, row: Row, encoder: Encoder) -> Group | list[Group]:
        """Tokenize one row. This happens once, before any weights are loaded, and maybe in several threads.

        By default the group is the row's prompt, with no completions. Raise `DropRow` to drop and count the row.
        Each group of a list is from then on a row of its own.

        Args:
            row: The row's columns, with helpers that find its prompt and answers.
            encoder: It applies the chat template and the tokenizer.
        """
        prompt = row.prompt
        return Group(encoder.prompt(prompt), prompt=prompt, columns=row.columns)

    def review_data(self, rows: Sequence[Group], context_length: int) -> None:  # noqa: B027 (optional)
        """Look at all the data once, before any weights are loaded, for example to warn about it.

        Args:
            rows: An epoch's training rows, as `encode` made them. Changes to them are not kept.
            context_length: The most tokens that the model takes.
        """

    def collect(self, step: Step) -> list[Group]:
        """The groups to train on in `step`. By default they are its rows, as `encode` made them.

        Every rank runs this and has to return the same groups, so seed any random choice with `step.number`.
        """
        return step.rows

    def normalizers(self, groups: Sequence[Group]) -> dict[str, float]:
        """Counts over all of the step's `groups`, which `loss` finds in `batch.totals` to divide by.

        They are `groups`, `sequences` (completions with a token in their mask) and `tokens` (in the masks). A group
        whose episodes have all failed is in none.
        """
        lengths = [completion.trained_tokens for completion in completions_of(groups)]
        sequences = sum(length > 0 for length in lengths)
        failed_groups = sum(map(_has_only_failed, groups))
        return {"groups": len(groups) - failed_groups, "sequences": sequences, "tokens": sum(lengths)}

    def step_statistics(self, groups: Sequence[Group], forward: Callable[[Sequence[Group]], Batch]) -> dict[str, float]:
        """Numbers over the whole step, which `loss` finds in `batch.statistics`. They are logged too.

        Every rank calls it before each update, and before an evaluation's loss.

        Args:
            groups: All that the update trains on.
            forward: It does what `Step.forward` does, with the present weights.
        """
        return {}

    def reduce_logits(self, logits: Tensor, **frozen: Tensor) -> dict[str, Tensor]:
        """Named values of [tokens], from one chunk's logits. `loss` finds them in `batch.from_logits`.

        It is called again in the backward pass, so the logits are never all in memory. It must treat each token on its
        own, return the same names each time, and change no argument in place.

        Args:
            logits: [tokens, vocabulary]. The policy's, with their gradient, in float32 and divided by the temperature.
            frozen: The same for each `FrozenModel` with `gives_logits`, under its name, with no gradient.
        """
        return {}

    @abstractmethod
    def loss(self, batch: Batch) -> dict[str, Tensor]:
        """The share that the micro-batch `batch` has of the step's `loss`, and of any other metrics, as scalars.

        The loop adds up the shares of all micro-batches and ranks. So divide by `batch.totals`, and never by the
        size of the batch, or the result will depend on how the step is split.
        """

    def review_update(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """Look at the `metrics` of an update that was applied, for example to adapt a weight of the loss.

        Every rank calls it with the same values. What it returns is logged with them.
        """
        return {}

    def evaluate(self, step: Step) -> dict[str, float]:
        """Metrics on the held-out rows, which are the rows of `step`. By default they are those of `loss`."""
        return step.measure(self.collect(step))

    @classmethod
    def main(cls, arguments: Sequence[str] | None = None) -> None:
        """Run this algorithm as a command, with `arguments` or else those of the command line."""
        run_command = resolve_name("algos.setup.cli:run_command")  # by name, as the command is built on this class
        run_command(cls, arguments)


def _has_only_failed(group: Group) -> bool:
    return bool(group.completions) and all(completion.failed for completion in group.completions)
