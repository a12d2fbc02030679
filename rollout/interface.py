"""The interface of a sampling engine, `Rollout`, and the values that it is given."""

from __future__ import annotations

import hashlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from rollout.groups import Completion
from rollout.options import RolloutOptions
from rollout.text.stop_strings import StopStrings
from rollout.turns import POLL_SECONDS, Turn, TurnQueue, context_of, turns_among

if TYPE_CHECKING:
    from sharding import Sharder

OnGroup = Callable[[int, list[Completion]], None]  # it gets a request's index, and all of its completions


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The settings with which tokens are sampled. The defaults leave the model's distribution unchanged.

    They apply in vLLM's order: repetition penalty, temperature, min-p, top-k, top-p.

    Attributes:
        repetition_penalty: Above 1, tokens that are already in the prompt or the completion become less likely: a
            positive logit is divided by it, and a negative one is multiplied by it.
        temperature: The logits are divided by it.
        top_k: Sample only from this many of the likeliest tokens. 0 turns it off.
        top_p: Sample only from the likeliest tokens whose probabilities add up to this. 1 turns it off.
        min_p: Leave out tokens whose probability is below this fraction of the likeliest token's. 0 turns it off.
    """

    repetition_penalty: float = 1.0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


@dataclass(frozen=True)
class Request:
    """One prompt, and the completions to sample for it.

    Attributes:
        prompt_ids: The prompt's token ids.
        seeds: One random seed for each completion. A seed of None asks for the greedy completion.
        max_tokens: The most tokens in a completion, including its end token.
    """

    prompt_ids: list[int]
    seeds: list[int | None]
    max_tokens: int

    @property
    def cost(self) -> int:
        """The most tokens that the prompt and its completions can have. Requests are split over the ranks by it."""
        return len(self.prompt_ids) + len(self.seeds) * self.max_tokens


@dataclass(frozen=True, kw_only=True)
class Setup:
    """Everything that a Rollout is built from.

    `Rollout.check` gets a Setup before any weights are loaded, so it cannot use the policy or `end_tokens`.

    Attributes:
        sharder: The Sharder that holds the policy. `sharder.ranks` is always there. After `check`, `sharder.policy` is
            the model, and `sharder.stream()` yields its unsharded weights one at a time.
        config: The policy's Hugging Face config.
        options: The Rollout's flags, as an instance of its `options_class`.
        sampling: The settings that `generate` will usually get.
        longest: The most tokens in a prompt and its completion together: the context length that the engine needs.
        output_dir: The run's output folder.
        end_tokens: The ids of the tokens that end a completion. It is empty during `check`.
        longest_prompt: The most tokens in a prompt, or 0 if that is not known.
        stop_strings: Texts that end a completion, if there are any. A Rollout may ignore them, as its completions are
            cut there afterwards. One that stops there saves time.
    """

    sharder: Sharder
    config: Any
    options: RolloutOptions
    sampling: Sampling
    longest: int
    output_dir: Path
    end_tokens: Collection[int] = ()
    longest_prompt: int = 0
    stop_strings: StopStrings | None = None


class Rollout(ABC):
    """A sampling engine: it takes prompts as token ids, and returns the policy's completions as token ids.

    A subclass defines `sync` and `generate`, and `python -m rollout.conformance` tests it. A run calls `check` before
    it loads the policy, and builds the Rollout when it first samples. It calls `sync` before `generate` whenever the
    weights have changed, `sleep` before each update, and `close` at the end. With an environment or tools it calls
    `generate_turns` in place of `generate`.

    Each rank has its own instance, and all ranks make the same calls in the same order. `generate` gets only this
    rank's share of the requests, which may be empty.

    Args:
        setup: The policy, the options and the run's limits. It is kept as `self.setup`.

    Attributes:
        foreign: Whether the engine has its own copy of the weights. If so, the trainer checks the engine's log-probs
            against its own, and corrects for the difference by importance sampling.
        remote: Whether the engine runs outside the training processes, as a server does. If so, `generate` may be
            called from a background thread, so it must not use the policy or communicate with other ranks. No two
            calls overlap, and none overlaps with `sync`.
        every_rank_samples: Whether each rank calls a `remote` engine's `generate`, with its share of the requests.
            Otherwise only rank 0 does, with all of them, and it then scores them all too.
        options_class: The class of `setup.options`. To add command-line flags, set it to a subclass of
            `RolloutOptions` with `flag` fields.
    """

    foreign: ClassVar[bool] = True
    remote: ClassVar[bool] = False
    every_rank_samples: ClassVar[bool] = False
    options_class: ClassVar[type[RolloutOptions]] = RolloutOptions

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if "generate" in vars(cls) and "generate_groups" not in vars(cls):  # an inherited one would bypass `generate`
            cls.generate_groups = Rollout.generate_groups  # type: ignore[method-assign]

    @classmethod
    def check(cls, setup: Setup) -> None:
        """Raise UserError if the engine cannot work with `setup`. This is called before any weights are loaded."""
        return

    @classmethod
    def reserved_gpu_share(cls, options: RolloutOptions) -> float:
        """The fraction of each training GPU's memory that the engine holds during the update, given `options`."""
        return 0.0

    @abstractmethod
    def sync(self) -> None:
        """Load the policy's current weights, and drop whatever earlier weights computed, such as a prefix cache."""

    def sleep(self) -> bool:
        """Free the engine's memory for the update, and return whether it now needs a `sync` before it samples."""
        return False

    def close(self) -> None:
        """Release the engine's resources. This must not communicate with other ranks."""
        return

    @abstractmethod
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        """Sample one completion for each seed of each request.

        A completion includes its end token, and must not depend on what else is in the batch. If the model's logits
        are not finite, the completion ends at that token, with a NaN log-prob.

        Once `setup.sharder.ranks.signals.received` is true, the run is stopping and will discard the result. A call in
        the main thread may then return at once. One in the background has to finish, as the checkpoint holds its batch.

        Args:
            requests: The prompts, each with its seeds and its length limit.
            sampling: The sampling settings, for all of the requests.

        Returns:
            For each request, its completions in the order of its seeds, with `ids`, `finished` and `sampling_logps`.
        """

    def generate_groups(self, requests: Sequence[Request], sampling: Sampling, on_group: OnGroup) -> None:
        """Sample as `generate` does, and hand over each request's completions as soon as all of them have ended.

        The default hands them over when `generate` returns. Override it so that rewards can start earlier.

        Args:
            requests: The prompts, each with its seeds and its length limit.
            sampling: The sampling settings, for all of the requests.
            on_group: Call it once for each request, in any order and in this thread, with the request's index and
                its completions. After a signal, the remaining requests may be left out.
        """
        for index, completions in enumerate(self.generate(requests, sampling)):
            on_group(index, completions)

    def generate_turns(self, turns: TurnQueue, sampling: Sampling) -> None:
        """Sample the turns of multi-turn episodes as they arrive, until `turns.is_done`.

        A turn's completion is what `generate` gives for its request's prompt and its history, with its seed. What
        `generate` says of signals holds here too.

        The default works in rounds, each a call of `generate` with the turns that have arrived. Unless the Rollout is
        `remote`, all ranks make the same number of calls. Override it to keep an episode's KV cache between its turns,
        or to start a turn while others are running.

        Args:
            turns: This rank's episodes, of which there may be none.
            sampling: The sampling settings, for all of the turns.
        """
        ranks = self.setup.sharder.ranks
        in_any_rank = bool if self.remote else ranks.any
        is_prefetch = self.remote and threading.current_thread() is not threading.main_thread()

        def is_stopping() -> bool:
            return bool(ranks.signals.received) and not is_prefetch

        has_sampled = True
        while in_any_rank(not turns.is_done and not is_stopping()):
            # A rank waits only if none had work in the last round, as it holds up the others.
            arrived = turns_among(turns.take(0 if has_sampled else POLL_SECONDS))
            has_sampled = in_any_rank(bool(arrived))
            if not has_sampled:
                continue
            batches = _batches_by_request(arrived)
            requests = [_request_for(batch, turns) for batch in batches]
            results = self.generate(requests, sampling)
            if is_stopping():  # the results may be unfinished
                continue
            for batch, completions in zip(batches, results, strict=True):
                for turn, completion in zip(batch, completions, strict=True):
                    turns.submit(turn, completion)


def _batches_by_request(arrived: list[Turn]) -> list[list[Turn]]:
    """Group the turns that differ only in their seeds, as a group's first turns do. Each group is one Request."""
    batches: dict[tuple[int, ...], list[Turn]] = {}
    for turn in arrived:
        batches.setdefault((turn.request, turn.max_tokens, *turn.history), []).append(turn)
    return list(batches.values())


def _request_for(batch: list[Turn], turns: TurnQueue) -> Request:
    return Request(context_of(batch[0], turns), [turn.seed for turn in batch], batch[0].max_tokens)


def sample_seed(seed: int, step: int, position: int, index: int) -> int:
    """The 63-bit seed of one completion. It does not depend on which rank samples it, or in which batch.

    Args:
        seed: The run's seed.
        step: The number of the training step.
        position: The row's position in the run, as in `Group.position`.
        index: The completion's index in its group.
    """
    digest = hashlib.sha256(f"{seed} {step} {position} {index}".encode()).digest()
    return int.from_bytes(digest[:8]) >> 1
