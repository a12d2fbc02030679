"""The Scorer, which calls every reward on a batch of completions and sums their scores by weight."""

from __future__ import annotations

import logging
import math
import threading
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, Self, get_args

from rewards.builtin.golds import gold_objection
from rewards.failure_monitor import RewardFailureMonitor
from rewards.function_lookup import is_model
from rewards.gathering import GatheredResults, gather_results, own_row_indices
from rewards.inputs import EPISODE_KEYWORDS, InputFormat, RewardInput, TrainingProgress
from rewards.options import DEFAULT_RETRY_SECONDS
from rewards.runners.function_calls import CallContext
from rewards.runners.function_pool import FunctionPool
from rewards.runners.loaded_function import LoadedFunction
from rewards.scores import Scores, mean_metrics, row_scores
from rewards.scoring_job import ScoringJob
from sharding import UserError

if TYPE_CHECKING:
    from rewards.runners.classifier_reward import ClassifierReward
    from sharding import Ranks, Sharder

log = logging.getLogger("policy_zoo")


class Scorer:
    """Scores completions with reward functions and reward models, and sums the scores by weight.

    Functions are called with TRL's keyword arguments. With neither `workers` nor `timeout`, those that are given by
    name run in one worker process, and function objects run in this process. Use it in a `with` block, or call
    `close`, to end the workers. `score` takes a whole batch. `begin` and `finish` score one as it is sampled.

    Args:
        functions: The rewards, as for `--reward_funcs`. Each is a function, a sequence classifier, a built-in name,
            `file.py:function`, `module.function`, or a reward model's id or folder.
        weights: The weight of each reward in the sum. By default each is 1.
        timeout: The seconds that one call in a worker may take, by default 300. If it is given, function objects
            run in a worker too.
        workers: The number of worker processes, which divide a batch's rows among them. With 0, every function runs
            in this process.
        kwargs: More keyword arguments, each of which goes to the functions that have a parameter of its name.
        model_label: The label of a classifier whose probability is the reward. By default it is `positive`.
        max_completion_length: The limit on a completion's tokens, for functions with a parameter of this name.
        token_budget: The most tokens, padding included, in one micro-batch of a reward model.
        retry_seconds: How long to wait for a function that is down, such as a judge with a rate limit.
        input_format: Whether functions get `text` or `messages`. With `auto`, they get the form of each row's prompt,
            and an episode as messages.
        environment_rewards: The names of further rewards, whose scores come with the episodes, in
            `EpisodeInput.rewards`. Each has the weight 1.
        has_episodes: Whether the rows come with episodes, so that a function may require `environments` or
            `sampled_ids`. Any `environment_rewards` imply it.
        concurrent_batches: The most jobs from `begin` that are open at a time. Their calls overlap.
        per_group: Functions to treat as if they had `rewards.per_group`, each as in `names` or in `functions`.

    Attributes:
        names: The name of each reward, in the order of `functions` and then `environment_rewards`. A repeated name
            gets `_2`, `_3` and so on.
        weights: The weight of each reward in the sum, by its name.
        stateful_copies: For each reward with `state_dict` and `load_state_dict`, its copies in this rank.
        stopping: An event to set when the run is stopping. `score` then raises instead of waiting or retrying.
    """

    def __init__(
        self,
        functions: Sequence[Any],
        weights: Sequence[float] | None = None,
        *,
        timeout: float | None = None,
        workers: int | None = None,
        kwargs: Mapping[str, Any] | None = None,
        model_label: str | None = None,
        max_completion_length: int | None = None,
        token_budget: int = 2048,
        retry_seconds: float = DEFAULT_RETRY_SECONDS,
        input_format: InputFormat = "auto",
        environment_rewards: Sequence[str] = (),
        has_episodes: bool = False,
        concurrent_batches: int = 1,
        per_group: Sequence[str] = (),
    ) -> None:
        _check_arguments(functions, weights, timeout, workers)
        if concurrent_batches < 1:
            raise UserError(f"concurrent_batches must be at least 1, not {concurrent_batches}.")
        if input_format not in get_args(InputFormat):
            raise UserError(f"input_format must be one of {', '.join(get_args(InputFormat))}, not {input_format!r}.")
        self._settings = {"max_completion_length": max_completion_length} if max_completion_length else {}
        self._settings |= kwargs or {}
        self._input_format = input_format
        self._has_episodes = has_episodes or bool(environment_rewards)
        self._overlaps = concurrent_batches > 1
        self._columns: set[str] = set()
        self._ranks: Ranks | None = None
        self._failure_monitor = RewardFailureMonitor()

        self.stopping = threading.Event()
        self._pool = FunctionPool(workers, timeout, retry_seconds, concurrent_batches, self.stopping)
        try:
            loaded = self._load(functions, model_label, token_budget)
            self.names = _unique_names([*(reward.name for reward in loaded), *environment_rewards])
            rewards = dict(zip(self.names[: len(loaded)], loaded, strict=True))
            self._functions = {name: reward for name, reward in rewards.items() if isinstance(reward, LoadedFunction)}
            self._models = {name: reward for name, reward in rewards.items() if not isinstance(reward, LoadedFunction)}
            self._check_kwargs_are_used(kwargs or {})
            self._mark_per_group(per_group, dict(zip(rewards, functions, strict=True)))
            if self._has_episodes:
                for function in self._functions.values():
                    function.require_environments_in_reach(self._overlaps)
        except BaseException:
            self.close()
            raise
        self._environment_rewards = dict(zip(self.names[len(loaded) :], environment_rewards, strict=True))
        self.weights = dict(zip(rewards, weights or [1.0] * len(functions), strict=True))
        self.weights |= dict.fromkeys(self._environment_rewards, 1.0)
        self.stateful_copies = {name: len(f.shards) for name, f in self._functions.items() if f.signature.has_state}
        self._needs_gold = [name for name, function in self._functions.items() if function.signature.needs_gold]
        if self._overlaps:
            self._log_what_waits()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def logs_own_metrics(self) -> bool:
        """Whether a function names `log_metric` as a parameter, and so may add metrics of its own."""
        return any("log_metric" in function.signature.named for function in self._functions.values())

    @property
    def model_configs(self) -> dict[str, Any]:
        """The Hugging Face config of each reward model, by its name."""
        return {name: model.config for name, model in self._models.items()}

    @property
    def solution_readers(self) -> list[str]:
        """The names of the built-in rewards that take a row's `solution` as its gold, even if it has an `answer`."""
        return [name for name, function in self._functions.items() if function.signature.reads_solution]

    def objection(self, columns: Mapping[str, Any]) -> str | None:
        """Why a row with these `columns` cannot be scored, or None if it can.

        The text is worded to follow the row's location, as in `rows.csv, line 2 has no ...`.
        """
        problems = (gold_objection(columns, name) for name in self._needs_gold)
        return next(filter(None, problems), None)

    def expect(self, columns: Collection[str], prompt: Any = "a") -> None:
        """Declare the data set's columns, and raise `UserError` if a reward cannot work with that data.

        Args:
            columns: The names of all the columns. From now on each is passed in every call, as None for a row that
                lacks it. A function with a required parameter that neither they nor `kwargs` give is refused.
            prompt: One of the data set's prompts, on which each reward model's chat template is tried.
        """
        self._columns.update(columns)
        for model in self._models.values():
            model.tokenize(prompt, "a")
        keywords = [*columns, *EPISODE_KEYWORDS] if self._has_episodes else columns
        for name, function in self._functions.items():
            function.signature.check_columns(name, keywords, self._settings)

    def attach(self, sharder: Sharder) -> None:
        """Load the reward models with `sharder`, and from now on divide each batch among its ranks.

        After this, every rank must call `score` at the same point, with the same batch.
        """
        self._ranks = sharder.ranks
        for model in self._models.values():
            model.load(sharder)

    def score(
        self,
        batch: Sequence[RewardInput],
        progress: TrainingProgress | None = None,
        *,
        max_rows: int | None = None,
        max_failures: int | None = None,
    ) -> Scores:
        """Score every completion of a batch. Reward models are left out until `attach` has loaded them.

        A completion for which a reward fails gets no score from it. This raises `UserError` if a reward fails for too
        many, or is still down after `retry_seconds`.

        Args:
            batch: The rows with their completions. Every rank passes all of them, and gets all of their scores.
            progress: What the functions get as `trainer_state`. By default it is the start of a run.
            max_rows: The most rows that are scored at a time, and so share a time limit. By default all are.
            max_failures: The most completions for which one reward may fail. By default it is half of them.
        """
        rows = [row for row in batch if row.texts]  # all of a row's episodes may have failed
        rows_per_turn = max_rows or max(1, len(rows))
        turns = []
        for start in range(0, max(1, len(rows)), rows_per_turn):
            turn = rows[start : start + rows_per_turn]
            own_indices = own_row_indices(turn, self._ranks)
            columns = self._columns.union(*(turn[index].columns for index in own_indices))
            job = self._open_job(progress or TrainingProgress(), columns, ahead=False, rows_per_call=None)
            for index in own_indices:
                job.add(index, turn[index])
            turns.append(self._gather(job))
            if turns[-1].has_outage:
                break
        gathered = replace(GatheredResults.concatenate(turns), sizes=[len(row.texts) for row in batch])
        return self._combine(gathered, max_failures, job)

    def begin(self, progress: TrainingProgress, *, ahead: bool = False, max_rows: int | None = None) -> ScoringJob:
        """Open a job, to which this rank adds its rows of one batch. It involves no other rank.

        Args:
            progress: What the functions get as `trainer_state`.
            ahead: Whether the batch is for a later step. Its whole-batch rewards then run in the background too.
            max_rows: The most rows of all ranks together that are scored at a time. By default all are.
        """
        rank_count = self._ranks.size if self._ranks else 1
        rows_per_call = math.ceil(max_rows / rank_count) if max_rows else None
        return self._open_job(progress, self._columns, ahead, rows_per_call)

    def finish(self, job: ScoringJob, max_failures: int | None = None) -> Scores:
        """Run the rewards that had to wait, and return the scores of all ranks' rows, in the order of their indices.

        Every rank calls it at once, in its main thread. It raises as `score` does, also for a background call.

        Args:
            job: This rank's job for the batch.
            max_failures: The most completions for which one reward may fail. By default it is half of them.
        """
        return self._combine(self._gather(job), max_failures, job)

    def states_of(self, name: str) -> list[Any]:
        """What `state_dict` returns in each of this rank's copies of the reward `name`."""
        function = self._functions[name]
        return [copies.first.state_dict(function.index) for copies in function.shards]

    def load_states(self, name: str, states: Sequence[Any]) -> None:
        """Give each of this rank's copies of the reward `name` one of `states`, through its `load_state_dict`."""
        function = self._functions[name]
        for copies, state in zip(function.shards, states, strict=True):
            copies.first.load_state_dict(function.index, state)

    def close(self) -> None:
        """End the background calls, the worker processes, and everything that those have started."""
        self._pool.close()

    def _load(
        self, sources: Sequence[Any], model_label: str | None, token_budget: int
    ) -> list[LoadedFunction | ClassifierReward]:
        """Check each reward model and load each function. The result is in the order of `sources`."""
        rewards: dict[int, LoadedFunction | ClassifierReward] = {}
        function_sources = {}
        for position, source in enumerate(sources):
            if is_model(source):
                from rewards.runners.classifier_reward import ClassifierReward  # it imports torch

                rewards[position] = ClassifierReward(source, model_label, token_budget)
            else:
                function_sources[position] = source
        rewards.update(self._pool.load(function_sources))
        return [rewards[position] for position in range(len(sources))]

    def _check_kwargs_are_used(self, kwargs: Mapping[str, Any]) -> None:
        unused = set(kwargs)
        for function in self._functions.values():
            unused -= function.signature.named
        if unused:
            raise UserError(f"No reward has a parameter {min(unused)!r}. Check --reward_kwargs.")

    def _mark_per_group(self, requested: Sequence[str], sources: Mapping[str, Any]) -> None:
        for given in requested:
            names = [name for name in self._functions if given in (name, sources[name])]
            if not names:
                choices = ", ".join(self._functions) or "there is none"
                raise UserError(f"--reward_per_group has {given!r}. Name one of the reward functions: {choices}.")
            for name in names:
                self._functions[name] = self._functions[name].as_per_group()

    def _log_what_waits(self) -> None:
        reasons = {name: function.why_it_waits for name, function in self._functions.items()}
        reasons |= dict.fromkeys(self._models, "is a model, which all ranks run together. Serve it, and call that.")
        for name, reason in reasons.items():
            if reason:
                log.info("The reward %s does not overlap with training, as it %s", name, reason)

    def _open_job(
        self, progress: TrainingProgress, columns: Collection[str], ahead: bool, rows_per_call: int | None
    ) -> ScoringJob:
        context = CallContext(progress, frozenset(columns), self._input_format, self._settings, ahead, rows_per_call)
        return ScoringJob(self._functions, context)

    def _gather(self, job: ScoringJob) -> GatheredResults:
        models = {name: model for name, model in self._models.items() if model.is_loaded}
        names = [name for name in self.names if name in models or name not in self._models]
        return gather_results(job, names, models, self._environment_rewards, self._ranks)

    def _combine(self, gathered: GatheredResults, max_failures: int | None, job: ScoringJob) -> Scores:
        """The scores, unless a reward has failed too often. The `job` then keeps none of that reward's results."""
        if max_failures is None:
            max_failures = sum(gathered.sizes) // 2
        results = gathered.by_reward
        called = {name: results[name] for name in results if name not in self._environment_rewards}
        for name, reward_results in called.items():
            error = self._failure_monitor.record(name, reward_results, max_failures)
            if error is not None:
                job._discard(name)
                raise self._ranks.shared(error) if self._ranks else error
        bounds = pairwise(accumulate(gathered.sizes, initial=0))
        by_row = [row_scores(results, self.weights, range(start, end)) for start, end in bounds]
        return Scores(by_row, mean_metrics(called))


def _check_arguments(
    functions: Sequence[Any], weights: Sequence[float] | None, timeout: float | None, workers: int | None
) -> None:
    if weights is not None and len(weights) != len(functions):
        raise UserError(
            f"--reward_weights has {len(weights)} values for {len(functions)} reward functions. Give one for each."
        )
    if workers == 0 and timeout is not None:
        raise UserError("Only a worker process can be stopped in time. Drop --reward_timeout or --reward_workers 0.")
    for source in functions:
        if not (isinstance(source, str) or callable(source)):
            raise UserError(f"A reward must be a function, a model or the name of one, not a {type(source).__name__}.")


def _unique_names(names: Sequence[str]) -> list[str]:
    """The `names`, where the second `f` becomes `f_2`."""
    unique = []
    uses: Counter[str] = Counter()
    for name in names:
        uses[name] += 1
        unique.append(name if uses[name] == 1 else f"{name}_{uses[name]}")
    return unique
