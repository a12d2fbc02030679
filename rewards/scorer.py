"""The Scorer, which calls every reward on a batch of completions and sums their scores by weight."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self, get_args

from rewards.builtin.golds import gold_objection
from rewards.failure_monitor import RewardFailureMonitor
from rewards.function_lookup import is_model
from rewards.inputs import EPISODE_KEYWORDS, InputFormat, RewardInput, TrainingProgress, trl_keywords
from rewards.options import DEFAULT_RETRY_SECONDS
from rewards.runners.function_pool import FunctionPool, LoadedFunction
from rewards.runners.results import RewardResults
from rewards.scores import Scores, mean_metrics, row_scores
from rewards.scoring_job import ScoringJob
from sharding import UserError

if TYPE_CHECKING:
    from rewards.runners.classifier_reward import ClassifierReward
    from sharding import Ranks, Sharder


class Scorer:
    """Scores completions with reward functions and reward models, and sums the scores by weight.

    Functions are called with TRL's keyword arguments. With neither `workers` nor `timeout`, those that are given by
    name run in one worker process, and function objects run in this process. Use it in a `with` block, or call
    `close`, to end the workers.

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
        concurrent_batches: The most jobs from `begin` that are open at a time.
        per_group: The names of further functions to call on each group as it ends.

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
        if input_format not in get_args(InputFormat):
            raise UserError(f"input_format must be one of {', '.join(get_args(InputFormat))}, not {input_format!r}.")
        self._settings = {"max_completion_length": max_completion_length} if max_completion_length else {}
        self._settings |= kwargs or {}
        self._input_format = input_format
        self._has_episodes = has_episodes or bool(environment_rewards)
        self._columns: set[str] = set()
        self._ranks: Ranks | None = None
        self._failure_monitor = RewardFailureMonitor()

        self.stopping = threading.Event()
        self._pool = FunctionPool(workers, timeout, retry_seconds, self.stopping)
        try:
            loaded = self._load(functions, model_label, token_budget)
            self.names = _unique_names([*(reward.name for reward in loaded), *environment_rewards])
            rewards = dict(zip(self.names[: len(loaded)], loaded, strict=True))
            self._functions = {name: reward for name, reward in rewards.items() if isinstance(reward, LoadedFunction)}
            self._models = {name: reward for name, reward in rewards.items() if not isinstance(reward, LoadedFunction)}
            self._check_kwargs_are_used(kwargs or {})
            if self._has_episodes:
                for function in self._functions.values():
                    function.require_environments_in_reach()
        except BaseException:
            self.close()
            raise
        self._environment_rewards = dict(zip(self.names[len(loaded) :], environment_rewards, strict=True))
        self.weights = dict(zip(rewards, weights or [1.0] * len(functions), strict=True))
        self.weights |= dict.fromkeys(self._environment_rewards, 1.0)
        self.stateful_copies = {name: len(f.runners) for name, f in self._functions.items() if f.signature.has_state}
        self._needs_gold = [name for name, function in self._functions.items() if function.signature.needs_gold]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def logs_own_metrics(self) -> bool:
        """Whether a function names `log_metric` as a parameter, and so may add metrics of its own."""
        return any("log_metric" in function.signature.named for function in self._functions.values())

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
        if max_failures is None:
            max_failures = sum(len(row.texts) for row in batch) // 2
        rows = [row for row in batch if row.texts]  # all of a row's episodes may have failed
        results = self._call_in_turns(rows, progress or TrainingProgress(), max_rows or max(1, len(rows)))
        for name, reward_results in results.items():
            error = self._failure_monitor.record(name, reward_results, max_failures)
            if error is not None:
                raise self._ranks.shared(error) if self._ranks else error
        metrics = mean_metrics(results)
        for name, key in self._environment_rewards.items():
            scores = [score for row in rows for score in row.environment_scores(key)]
            results[name] = RewardResults(scores=scores, extras=[{} for _ in scores])

        by_row = []
        start = 0
        for row in batch:
            end = start + len(row.texts)
            by_row.append(row_scores(results, self.weights, range(start, end)))
            start = end
        return Scores(by_row, metrics)

    def begin(self, progress: TrainingProgress, *, ahead: bool = False, max_rows: int | None = None) -> ScoringJob:
        """Open a job for this rank's rows of a batch, `ahead` of its step or not. See `score` for the other two."""
        return ScoringJob(progress, max_rows, ahead)

    def finish(self, job: ScoringJob, max_failures: int | None = None) -> Scores:
        """The scores of all ranks' rows of `job`. Every rank calls it at once. `max_failures` is as for `score`."""
        rows = dict(job._rows)
        if self._ranks:
            rank = self._ranks.rank
            blanks = {index: RewardInput("", {}, [""] * len(row.texts), []) for index, row in rows.items()}
            own = {index: replace(row, rank=rank) for index, row in rows.items()}
            for index, row in own.items():
                episodes = [replace(one, prompt=[], messages=[], environment=None) for one in row.episodes or []]
                blanks[index] = replace(blanks[index], rank=rank, episodes=episodes or None)
            rows = {index: row for part in self._ranks.gather(blanks) for index, row in part.items()} | own
        batch = [rows[index] for index in sorted(rows)]
        return self.score(batch, job._progress, max_rows=job._max_rows, max_failures=max_failures)

    def states_of(self, name: str) -> list[Any]:
        """What `state_dict` returns in each of this rank's copies of the reward `name`."""
        function = self._functions[name]
        return [runner.state_dict(function.index) for runner in function.runners]

    def load_states(self, name: str, states: Sequence[Any]) -> None:
        """Give each of this rank's copies of the reward `name` one of `states`, through its `load_state_dict`."""
        function = self._functions[name]
        for runner, state in zip(function.runners, states, strict=True):
            runner.load_state_dict(function.index, state)

    def close(self) -> None:
        """End the worker processes, and everything that they have started."""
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

    def _call_in_turns(
        self, batch: Sequence[RewardInput], progress: TrainingProgress, rows_per_turn: int
    ) -> dict[str, RewardResults]:
        """Each reward's results for `batch`. They end early if a reward is down, which `score` then raises."""
        turns = []
        for start in range(0, max(1, len(batch)), rows_per_turn):
            turns.append(self._call_rewards(batch[start : start + rows_per_turn], progress))
            if any(results.outage for results in turns[-1].values()):
                break
        return {name: RewardResults.concatenate([turn[name] for turn in turns]) for name in turns[0]}

    def _call_rewards(self, batch: Sequence[RewardInput], progress: TrainingProgress) -> dict[str, RewardResults]:
        """Each reward's results for `batch`. Every rank scores a shard of it, and the shards are gathered."""
        ranks = self._ranks
        own_indices = _own_row_indices(batch, ranks) if ranks else list(range(len(batch)))
        own_rows = [batch[index] for index in own_indices]

        # A sharded model runs collectives, which the work given to `ranks.together` must not do.
        model_results = {name: model.score(own_rows) for name, model in self._models.items() if model.is_loaded}

        def own_results() -> tuple[list[int], dict[str, RewardResults]]:
            results = dict(model_results)
            for name, function in self._functions.items():
                keywords_for = partial(self._keywords, function, progress)
                results[name] = self._pool.call(function, own_rows, keywords_for, self._settings)
            return own_indices, results

        by_rank = ranks.together(own_results) if ranks else [own_results()]
        row_of_result = [index for indices, _ in by_rank for index in indices for _ in batch[index].texts]
        shards = [results for _, results in by_rank]
        return {
            name: RewardResults.concatenate([results[name] for results in shards]).sorted_by(row_of_result)
            for name in self.names
            if name in shards[0]
        }

    def _keywords(
        self, function: LoadedFunction, progress: TrainingProgress, rows: Sequence[RewardInput]
    ) -> dict[str, Any]:
        # In an episode's text, a built-in reward could not tell the policy's answer from a tool's.
        needs_roles = function.signature.is_built_in and any(row.episodes for row in rows)
        return trl_keywords(rows, self._columns, progress, "messages" if needs_roles else self._input_format)


def _own_row_indices(batch: Sequence[RewardInput], ranks: Ranks) -> list[int]:
    """The rows that name this rank, and its share of those that name none."""
    for row in batch:
        if row.rank is not None and not 0 <= row.rank < ranks.size:
            raise UserError(f"{row.where} is to be scored in rank {row.rank}. Give a rank below {ranks.size}, or None.")
    pinned = [index for index, row in enumerate(batch) if row.rank == ranks.rank]
    free = [index for index, row in enumerate(batch) if row.rank is None]
    return sorted(pinned + ranks.share(free, [len(batch[index].texts) for index in free]))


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
