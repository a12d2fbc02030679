"""A reward function that is ready to be called, and what decides when it can be."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

from rewards.runners.in_process import InProcessRunner
from rewards.runners.retries import RetryingCaller
from rewards.runners.reward_signature import RewardSignature
from rewards.runners.runner_copies import RunnerCopies
from rewards.runners.worker_process import WorkerProcess
from sharding import UserError

_USE_A_WORKER = "Give --reward_workers 1."


@dataclass(frozen=True)
class EnvironmentsOutOfReach:
    """What a function gets as `environments` if it cannot have them. With `**kwargs`, only reading them is refused."""

    message: str

    def refuse(self, *_: object) -> NoReturn:
        """Raise the `message`."""
        raise UserError(self.message)

    __iter__ = __getitem__ = __len__ = refuse


@dataclass(frozen=True)
class LoadedFunction:
    """A reward function that is ready to be called.

    Attributes:
        signature: Its name and parameters.
        shards: The runners that divide a batch's rows: the in-process one, or each of `--reward_workers`.
        index: Its index among the functions of each of those runners.
        callers: What retries its calls, one for each of the `shards`.
    """

    signature: RewardSignature
    shards: Sequence[RunnerCopies]
    index: int
    callers: Sequence[RetryingCaller]

    @property
    def name(self) -> str:
        """The function's own name."""
        return self.signature.name

    @property
    def runs_in_worker(self) -> bool:
        """Whether it is called in other processes than this one."""
        return isinstance(self.shards[0].first, WorkerProcess)

    @property
    def may_use_environments(self) -> bool:
        """Whether it has to run while the environments are live. It can reach them through globals too."""
        return not (self.runs_in_worker or self.signature.has_state or self.signature.is_built_in)

    @property
    def why_it_waits(self) -> str | None:
        """Why it runs only in `Scorer.finish`, and the remedy, worded to follow "it". None if it need not wait."""
        if self.signature.has_state:
            return "has a state, which must change in the order of the steps. Move its slow part to another reward."
        if self.runs_in_worker:
            return None
        if self._has_own_folder:
            return f"needs the working directory that a reward's import has set. {_USE_A_WORKER}"
        if self.signature.uses_math_verify:
            return f"runs in the training process, where only the main thread can limit its time. {_USE_A_WORKER}"
        if self.signature.is_per_group or self.signature.is_async:
            return None
        return "is a plain function in the training process. Make it async or per_group, or give --reward_workers 1."

    def as_per_group(self) -> LoadedFunction:
        """The same function, as if it had `per_group`."""
        return replace(self, signature=replace(self.signature, is_per_group=True))

    def stand_in_for_environments(self, ahead: bool) -> EnvironmentsOutOfReach | None:
        """What it gets in place of live environments, in a batch that is `ahead` or not. None if it gets those."""
        if self.runs_in_worker:
            return EnvironmentsOutOfReach(
                f"The reward {self.name} reads `environments`, which exist only in the training process. "
                "Give --reward_workers 0, and no --reward_timeout."
            )
        if ahead and self.signature.has_state:
            return EnvironmentsOutOfReach(
                f"The reward {self.name} has a state, so it runs at its batch's step, when the `environments` that it "
                "reads are in other episodes. Read those in a reward without a state, or give --max_staleness 0."
            )
        return None

    def require_environments_in_reach(self, ahead: bool) -> None:
        """Raise `UserError` if it is known that it cannot score episodes, in batches that are `ahead` or not."""
        stand_in = self.stand_in_for_environments(ahead)
        if stand_in is not None and "environments" in self.signature.named:
            stand_in.refuse()
        if ahead and self.may_use_environments and self._has_own_folder:
            raise UserError(
                f"The reward {self.name} would run beside the training, but in the working directory that a reward's "
                "import has set. Do not call os.chdir there, or give --max_staleness 0."
            )

    @property
    def _has_own_folder(self) -> bool:
        runner = self.shards[0].first
        return isinstance(runner, InProcessRunner) and runner.has_own_folder
