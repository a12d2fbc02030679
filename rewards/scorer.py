"""The Scorer: several rewards, combined by weight."""

from __future__ import annotations

import logging
import threading
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from statistics import fmean, mean
from typing import TYPE_CHECKING, Any

from rewards.answers import gold_of
from rewards.attempts import Attempts, Progress, Results, isolating, keywords
from rewards.functions import Functions, Signature
from rewards.names import is_model
from rewards.worker import Worker
from sharding import UserError

if TYPE_CHECKING:
    from rewards.model import RewardModel
    from sharding import Sharder
    from sharding.launch.ranks import Ranks

log = logging.getLogger("policy_zoo")

DEFAULT_TIMEOUT = 300.0
MAX_BAD_BATCHES = 3  # in a row, in which a reward fails for most completions
_ALWAYS_GIVEN = frozenset({"prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra"})


@dataclass(frozen=True)
class Score:
    """`reward` is None if no function scored the completion."""

    reward: float | None
    by_function: dict[str, float | None]
    extras: dict[str, Any]  # from log_extra


@dataclass(frozen=True)
class Scores:
    by_row: list[list[Score]]
    metrics: dict[str, float]


@dataclass(frozen=True)
class _Function:
    signature: Signature
    hosts: Sequence[Functions | Worker]
    index: int  # in each of them


class Scorer:
    """Calls reward functions with TRL's keywords, and reward models, and sums their scores by weight.

    The keywords are the flags `--reward_*`. With neither `workers` nor `timeout`, functions that are given by name run
    in one worker process, and function objects in this one.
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
    ) -> None:
        if weights is not None and len(weights) != len(functions):
            raise UserError(
                f"--reward_weights has {len(weights)} values for {len(functions)} reward functions. Give one for each."
            )
        if workers == 0 and timeout is not None:
            raise UserError(
                "Only a worker process can be stopped in time. Drop --reward_timeout or --reward_workers 0."
            )
        if odd := [source for source in functions if not (isinstance(source, str) or callable(source))]:
            raise UserError(f"A reward must be a function, a model or the name of one, not a {type(odd[0]).__name__}.")
        self._settings = {"max_completion_length": max_completion_length} if max_completion_length else {}
        self._settings |= kwargs or {}
        self.stopping = threading.Event()  # once it is set, no worker is waited for
        self._hosts: list[Functions | Worker] = []
        self._threads = ThreadPoolExecutor(workers or 1)  # they last, as a worker ends with the thread that started it
        self._rewards: dict[str, _Function | RewardModel] = {}
        try:
            self._load(functions, timeout, workers, model_label, token_budget)
            if unused := set(kwargs or ()).difference(*(f.signature.named for f in self._functions.values())):
                raise UserError(f"No reward has a parameter {min(unused)!r}. Check --reward_kwargs.")
        except BaseException:
            self.close()
            raise
        self.names = list(self._rewards)
        self._weights = dict(zip(self.names, weights or [1.0] * len(functions), strict=True))
        self._needs_gold = [name for name, function in self._functions.items() if function.signature.needs_gold]
        self._columns: set[str] = set()
        self._ranks: Ranks | None = None
        self._bad_batches: dict[str, int] = {}
        self._warnings: Counter[str] = Counter()

    def _load(
        self, sources: Sequence[Any], timeout: float | None, workers: int | None, label: Any, budget: int
    ) -> None:
        found: dict[int, _Function | RewardModel] = {}
        places: dict[bool, dict[int, Any]] = {False: {}, True: {}}  # by whether they run in workers
        for place, source in enumerate(sources):
            if is_model(source):
                from rewards.model import RewardModel

                found[place] = RewardModel(source, label, budget)
            else:
                places[bool(timeout or isinstance(source, str)) if workers is None else workers > 0][place] = source
        for apart, own in places.items():
            first, functions = len(self._hosts), list(own.values())
            for _ in range((workers or 1) * bool(own) if apart else 1):
                self._hosts.append(
                    Worker(functions, timeout or DEFAULT_TIMEOUT, self.stopping) if apart else Functions(functions)
                )
            for index, place in enumerate(own):
                found[place] = _Function(self._hosts[first].signatures[index], self._hosts[first:], index)
        seen: Counter[str] = Counter()
        for _, reward in sorted(found.items()):
            name = reward.signature.name if isinstance(reward, _Function) else reward.name
            seen[name] += 1
            self._rewards[name + (f"_{seen[name]}" if seen[name] > 1 else "")] = reward

    @property
    def _functions(self) -> dict[str, _Function]:
        return {name: reward for name, reward in self._rewards.items() if isinstance(reward, _Function)}

    def objection(self, columns: Mapping[str, Any]) -> str | None:
        """What keeps a row with these columns from being scored."""
        if self._needs_gold and gold_of(columns) is None:
            return f"has no `answer` or `solution` for {self._needs_gold[0]}; --answer_column names another column."
        return None

    def expect(self, columns: Collection[str], prompt: Any = "a") -> None:
        """Refuse a function that needs a column outside `columns`. Where a row lacks one of them, it gets None."""
        self._columns.update(columns)
        for reward in self._rewards.values():
            if not isinstance(reward, _Function):
                reward.ids(prompt, "a")
        given = _ALWAYS_GIVEN | set(columns) - {"prompt"}
        for name, function in self._functions.items():
            for parameter in sorted(function.signature.required - self._settings.keys()):
                if function.signature.column_for(parameter, given) is None:
                    raise UserError(
                        f"The reward {name} needs {parameter!r}, which is not among the keywords that this data gives: "
                        f"{', '.join(sorted(given))}. Rename the parameter or the column, or give --reward_kwargs."
                    )

    def attach(self, sharder: Sharder) -> None:
        """Load the reward models, and from now on share each batch among the ranks, which all call `score` with it."""
        self._ranks = sharder.ranks
        for reward in self._rewards.values():
            if not isinstance(reward, _Function):
                reward.attach(sharder)

    def score(self, batch: Sequence[Attempts], progress: Progress) -> Scores:
        """Reward models take part once they are attached."""
        ranks = self._ranks
        own = ranks.share(batch, [len(row.texts) for row in batch]) if ranks else batch
        models = {
            name: reward.score(reward.model, own)
            for name, reward in self._rewards.items()
            if not isinstance(reward, _Function) and reward.model
        }

        def work() -> dict[str, Results]:
            return models | {name: self._call(function, own, progress) for name, function in self._functions.items()}

        parts = ranks.together(work) if ranks else [work()]
        results = {name: Results.joined([part[name] for part in parts]) for name in self.names if name in parts[0]}
        logged: dict[str, list[tuple[float, int]]] = defaultdict(list)
        for name, found in results.items():
            self._watch(name, found)
            logged[f"rewards/{name}/failures"] = [(len(found.failures), 1)]
            for key, value, weight in found.metrics:
                logged[key].append((value, weight))
        each = iter(range(sum(len(row.texts) for row in batch)))
        by_row = [self._combine(results, list(islice(each, len(row.texts)))) for row in batch]
        return Scores(by_row, {key: fmean(*zip(*pairs, strict=True)) for key, pairs in logged.items()})

    def close(self) -> None:
        for host in self._hosts:
            host.close(grace=1) if isinstance(host, Worker) else host.close()
        self._threads.shutdown(wait=False)

    def _call(self, function: _Function, batch: Sequence[Attempts], progress: Progress) -> Results:
        count = len(function.hosts)

        def share(number: int) -> Results:
            host, rows = (
                function.hosts[number],
                batch[number * len(batch) // count : (number + 1) * len(batch) // count],
            )
            return isolating(
                lambda part: host.call(function.index, keywords(part, self._columns, progress), self._settings), rows
            )

        return Results.joined(list(self._threads.map(share, range(count)))) if count > 1 else share(0)

    def _watch(self, name: str, results: Results) -> None:
        """Name failures, and stop if they persist. Every rank has the same `results`."""
        failed, count = len(results.failures), len(results.scores)
        never_worked = name not in self._bad_batches and failed == count > 0
        self._bad_batches[name] = self._bad_batches.get(name, 0) + 1 if failed > count / 2 else 0
        if not failed and not results.retried:
            return
        where, how = results.failures[0] if failed else ("", results.retried or "")
        if never_worked or self._bad_batches[name] >= MAX_BAD_BATCHES:
            often = "every completion" if never_worked else f"most completions of {MAX_BAD_BATCHES} batches in a row"
            error = UserError(f"The reward {name} failed for {often}. Mend it. For {where}:\n{how}")
            raise self._ranks.shared(error) if self._ranks else error
        self._warnings[name] += 1
        if self._warnings[name].bit_count() == 1:  # ever more rarely: the metrics have the counts
            what = f"for {failed} of {count} completions, which get no score from it. For {where}:"
            log.warning("The reward %s failed %s\n%s", name, what if failed else "for a batch, but not its parts:", how)

    def _combine(self, results: dict[str, Results], places: list[int]) -> list[Score]:
        group = [{name: found.scores[place] for name, found in results.items()} for place in places]
        # A missing score counts as the group's mean, which gives its sample no edge either way.
        filler = {name: mean([x for scores in group if (x := scores[name]) is not None] or [0.0]) for name in results}

        def total(scores: dict[str, float | None]) -> float | None:
            given = {name: value for name, value in scores.items() if value is not None}
            return sum(self._weights[name] * value for name, value in (filler | given).items()) if given else None

        extras = [{key: x for found in results.values() for key, x in found.extras[place].items()} for place in places]
        return [Score(total(scores), scores, own) for scores, own in zip(group, extras, strict=True)]
