"""A Rollout on all ranks: who samples what, in which thread, and when it gets new weights."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from rollout.engines.registry import ROLLOUTS, find_rollout
from rollout.groups import Completion
from rollout.idle_clock import IdleClock
from rollout.interface import OnGroup, Request, Rollout, Sampling, Setup
from rollout.options import RolloutOptions
from rollout.text.chat_setup import end_tokens
from rollout.text.stop_strings import StopStrings
from rollout.turns import TurnQueue
from sharding import RunError, UserError

if TYPE_CHECKING:
    from sharding import Sharder


class RolloutManager:
    """Runs a Rollout on all ranks, and keeps its weights in sync with the policy's. `make_rollout` builds one.

    Every rank makes the same calls. `generate` gives each rank all of the results. To keep the samples in the rank that
    has drawn them, or to sample in the background, give `run` a function that calls `sample_groups` on `own_share`.

    Args:
        rollout_class: The Rollout. It is started on first use, so an algorithm that never samples starts none.
        setup: What it is made from.

    Attributes:
        is_remote: Whether the Rollout is `remote`.
        is_foreign: Whether it is `foreign`.
    """

    def __init__(self, rollout_class: type[Rollout], setup: Setup) -> None:
        self.is_remote = rollout_class.remote
        self.is_foreign = rollout_class.foreign
        self._rollout_class = rollout_class
        self._setup = setup
        self._ranks = setup.sharder.ranks
        self._only_first_rank_samples = rollout_class.remote and not rollout_class.every_rank_samples
        self._started: Rollout | None = None
        self._needs_sync = True
        self._is_closed = False
        self._background = ThreadPoolExecutor(1)
        self._background_work: list[Future[None]] = []
        self._idle_clock = IdleClock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        """The completions for each of `requests`, drawn from the policy's present weights as `sampling` says."""
        indices = self.own_share([request.cost for request in requests])
        own: dict[int, list[Completion]] = {}

        def keep(number: int, completions: list[Completion]) -> None:
            own[indices[number]] = completions

        self.run(lambda: self.sample_groups([requests[index] for index in indices], sampling, keep))
        results = {index: completions for of_rank in self._ranks.gather(own) for index, completions in of_rank.items()}
        return [results[index] for index in range(len(requests))]

    def own_share(self, costs: Sequence[float]) -> list[int]:
        """The indices of the rows that this rank samples, of rows that have these `costs` in tokens."""
        indices = list(range(len(costs)))
        if self._only_first_rank_samples:
            return indices if self._ranks.rank == 0 else []
        return self._ranks.share(indices, costs)

    def run(self, work: Callable[[], None], in_background: bool = False) -> Future[None]:
        """Give the Rollout the policy's present weights, and call `work`, which samples this rank's share.

        Args:
            work: It calls `sample_groups` or `sample_turns`, and must not communicate with other ranks.
            in_background: Whether a remote Rollout may do it while the policy trains. It keeps these weights until
                then. Any other Rollout needs the device, so it samples at once.

        Returns:
            The end of `work`, with any error that it has raised in the background.
        """

        def timed_work() -> None:
            with self._idle_clock.busy():
                work()

        self._sync()
        if self.is_remote and in_background:
            self._background_work.append(self._background.submit(timed_work))
            return self._background_work[-1]
        if self.is_remote:
            self._wait_for_background()
            self._ranks.together(timed_work)
        else:
            timed_work()
        self._ranks.signals.check()  # after a signal the samples may be unfinished
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def sample_groups(self, requests: Sequence[Request], sampling: Sampling, on_group: OnGroup) -> None:
        """Within `run`: sample this rank's `requests` as `sampling` says, and hand each to `on_group` as it ends."""
        waiting = set(range(len(requests)))

        def hand_over(index: int, completions: list[Completion]) -> None:
            if self.is_stopping():  # they may be unfinished
                return
            waiting.remove(index)
            for completion in completions:
                self.end_at_stop_string(completion)
            on_group(index, completions)

        if self._samples_here:
            self._rollout.generate_groups(requests, sampling, hand_over)
        if waiting and not self.is_stopping():
            raise RunError(
                f"{self._rollout_class.__name__} gave no completions for {len(waiting)} of {len(requests)} requests. "
                "Test it with python -m rollout.conformance."
            )

    def sample_turns(self, turns: TurnQueue, sampling: Sampling) -> None:
        """Within `run`: sample this rank's `turns` as `sampling` says, until its episodes have ended."""
        if self._samples_here:
            self._rollout.generate_turns(turns, sampling)

    def is_stopping(self) -> bool:
        """Whether this thread's samples will be discarded. Those in the background outlast a signal, to be saved."""
        is_in_background = self.is_remote and threading.current_thread() is not threading.main_thread()
        return self._is_closed if is_in_background else bool(self._ranks.signals.received)

    def idle_seconds(self) -> float:
        """The seconds since the last call in which this rank has given the Rollout nothing to do."""
        return self._idle_clock.read()

    def stop_at(self, stop_strings: StopStrings | None) -> None:
        """From now on, end completions at these `stop_strings`, in place of those of the Setup."""
        self._setup = replace(self._setup, stop_strings=stop_strings)
        if self._started is not None:
            self._started.setup = self._setup

    def end_at_stop_string(self, completion: Completion) -> None:
        """Cut a sampled `completion` after its first stop string. So they mean the same for every Rollout."""
        stop_strings = self._setup.stop_strings
        length = stop_strings.length(completion.ids) if stop_strings else None
        if length is None:
            return
        completion.ids = completion.ids[:length]
        completion.mask = completion.mask[:length]
        completion.sampling_logps = completion.sampling_logps[:length]
        completion.finished = math.isfinite(sum(completion.sampling_logps))

    def has_end_token(self, completion: Completion) -> bool:
        """Whether a sampled `completion` ends with an end token, and not at a stop string or a length limit."""
        if completion.finished and self._setup.stop_strings:
            return completion.ids[-1] in self._setup.end_tokens
        return completion.finished

    def without_end_token(self, completion: Completion) -> list[int]:
        """The ids that make up the text of a sampled `completion`."""
        return completion.ids[:-1] if self.has_end_token(completion) else completion.ids

    def weights_changed(self) -> None:
        """Call this after each optimizer step. The Rollout then gets the new weights before it samples again."""
        self._needs_sync = True

    def sleep(self) -> None:
        """Let the Rollout give its memory back until the next `generate`. Call this before an update."""
        if self._started is not None and self._started.sleep():
            self._needs_sync = True

    def close(self) -> None:
        """Stop the Rollout. Leaving a `with` block does this."""
        self._is_closed = True
        self._background.shutdown(wait=False, cancel_futures=True)
        if self._started is not None:
            self._started.close()
        self._background.shutdown()  # its work may use the environments, which are closed next

    @property
    def _rollout(self) -> Rollout:
        if self._started is None:
            self._started = self._rollout_class(self._setup)
        return self._started

    @property
    def _samples_here(self) -> bool:
        return self._ranks.rank == 0 or not self._only_first_rank_samples

    def _wait_for_background(self) -> None:
        pending = self._background_work
        self._background_work = []
        if pending:
            self._ranks.together(lambda: [future.result() for future in pending])

    def _sync(self) -> None:
        if not self._needs_sync:
            return
        self._wait_for_background()  # a batch's samples must all come from one set of weights
        with self._ranks.clock.phase("sync"), self._idle_clock.busy():
            self._rollout.sync()
        self._needs_sync = False


def make_rollout(
    sharder: Sharder,
    tokenizer: Any,
    max_length: int,
    *,
    options: RolloutOptions | None = None,
    sampling: Sampling | None = None,
    output_dir: str | Path = ".",
    stop_strings: Sequence[str] = (),
) -> RolloutManager:
    """Build a Rollout that samples from a Sharder's policy.

    Args:
        sharder: It has to have loaded its policy.
        tokenizer: The policy's. With the model's generation config, it says which tokens end a completion.
        max_length: The most tokens in a prompt and its completion together.
        options: Which engine to use, and its settings. By default `RolloutOptions()`.
        sampling: The settings that `generate` will usually get, for which vLLM is set up. By default `Sampling()`.
        output_dir: A folder through which weights can go to a server.
        stop_strings: Texts that end a completion, which keeps the token that completes one.
    """
    if not hasattr(sharder, "policy"):
        raise UserError("The Sharder has no policy to sample from. Call its load_policy first.")
    options = options or RolloutOptions(fast_kernels=sharder.options.fast_kernels)
    rollout_class = find_rollout(options, sharder.ranks.device)
    setup = Setup(
        sharder=sharder,
        config=sharder.policy.lm.config,
        options=ROLLOUTS.options_for(rollout_class, options),
        sampling=sampling or Sampling(),
        longest=max_length,
        output_dir=Path(output_dir),
        stop_strings=StopStrings(stop_strings, tokenizer) if stop_strings else None,
    )
    rollout_class.check(setup)
    return RolloutManager(rollout_class, replace(setup, end_tokens=end_tokens(tokenizer, sharder.policy.lm)))
