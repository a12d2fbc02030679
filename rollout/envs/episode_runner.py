"""From rows to groups of finished episodes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from rollout.envs.environments import Environments
from rollout.envs.episode_queue import EpisodeQueue
from rollout.envs.episode_stream import EpisodeLimits, EpisodeStream, EpisodeTask
from rollout.groups import Completion, Group
from rollout.interface import Sampling
from rollout.manager import RolloutManager
from rollout.text.encoder import Encoder
from rollout.turns import TurnQueue, turns_among

if TYPE_CHECKING:
    from sharding import Ranks


class _Played(NamedTuple):
    """One row's result, as it is sent to all ranks."""

    prompt_ids: list[int]
    completions: list[Completion]
    rank: int


class EpisodeRunner:
    """Plays episodes with a Rollout. Every rank makes the same calls, and gets all of the results.

    Args:
        environments: The environments and tools.
        encoder: The chat template and the tokenizer.
        ranks: The run's processes.
        max_prompt_length: The most tokens before an episode's first turn. A longer first observation is cut.
        max_completion_length: The most tokens after those, the environment's included.
        context_length: The most tokens that the model takes.
    """

    def __init__(
        self,
        environments: Environments,
        encoder: Encoder,
        ranks: Ranks,
        *,
        max_prompt_length: int,
        max_completion_length: int,
        context_length: int,
    ) -> None:
        self._environments = environments
        self._pool = environments.pool
        self._encoder = encoder
        self._ranks = ranks
        self._limits = EpisodeLimits(
            options=environments.options,
            max_prompt_length=min(max_prompt_length, context_length - 1),
            max_completion_length=max_completion_length,
            context_length=context_length,
        )
        self._instances: dict[Completion, Any] = {}
        self._rank_by_group: dict[Group, int] = {}

    def check(self, row: Group) -> None:
        """Raise UserError if the chat template cannot express the episodes of `row`."""
        task = self._task(row, [])
        task.format.check(user_turns=task.spec.has_step)

    def run(
        self, rows: Sequence[Group], seeds: Sequence[list[int | None]], rollout: RolloutManager, sampling: Sampling
    ) -> list[Group]:
        """Copies of `rows` with their episodes as completions. Call `release` when those have been scored.

        Args:
            rows: The prompts.
            seeds: For each row, a seed for each of its episodes. None decodes greedily.
            rollout: What samples the turns.
            sampling: The sampling settings.
        """
        self.release()
        tasks = [self._task(row, of_row) for row, of_row in zip(rows, seeds, strict=True)]
        episodes = {}

        def play(indices: Sequence[int], serve: Callable[[TurnQueue], None]) -> list[_Played]:
            for index in indices:
                episodes[index] = self._new_episodes(tasks[index], self._limits, rollout.has_end_token)
            return self._play(list(episodes.values()), rollout.end_at_stop_string, serve)

        costs = [len(task.row.prompt_ids) + len(task.seeds) * self._limits.max_completion_length for task in tasks]
        return self._groups(tasks, rollout.generate_episodes(costs, play, sampling), episodes)

    def rehearse(self, rows: Sequence[Group], replies: Sequence[Sequence[str]]) -> list[Group]:
        """As `run`, in this rank and without a model. Each of the `rows` gets a one-turn episode for its `replies`."""
        self.release()
        limits = replace(self._limits, options=replace(self._limits.options, max_turns=1))
        tasks = [self._task(row, [None] * len(texts)) for row, texts in zip(rows, replies, strict=True)]
        episodes = [self._new_episodes(task, limits, lambda _: False) for task in tasks]
        texts = [text for of_row in replies for text in of_row]

        def serve(turns: TurnQueue) -> None:
            while not turns.is_done:
                for turn in turns_among(turns.take(1.0)):
                    ids = self._encoder.tokenizer.encode(texts[turn.episode], add_special_tokens=False)
                    ids = ids[: turn.max_tokens]
                    turns.submit(turn, Completion(ids, sampling_logps=[-1.0] * len(ids)))

        return self._groups(tasks, self._play(episodes, lambda _: None, serve), dict(enumerate(episodes)))

    def instance_of(self, completion: Completion) -> Any:
        """The environment of one of the latest episodes, if this rank has played that `completion`. Otherwise None."""
        return self._instances.get(completion)

    def rank_of(self, group: Group) -> int | None:
        """The rank that has the environments of one of the latest groups, or None if that `group` has none."""
        return self._rank_by_group.get(group)

    def release(self) -> None:
        """Close the latest episodes' environments that are still open, or keep them for reuse."""
        self._instances.clear()
        self._rank_by_group.clear()
        self._pool.release_all()

    def _task(self, row: Group, seeds: list[int | None]) -> EpisodeTask:
        spec = self._environments.spec_for(row.columns, row.where)
        chat = row.chat or self._encoder.with_tools(spec.schemas).chat_context(row.prompt)
        return EpisodeTask(
            row=replace(row, chat=chat),
            seeds=seeds,
            spec=spec,
            format=self._encoder.episode_format(chat),
            reset_keywords=self._environments.reset_keywords(row.columns, row.prompt),
        )

    def _new_episodes(
        self, task: EpisodeTask, limits: EpisodeLimits, has_end_token: Callable[[Completion], bool]
    ) -> list[EpisodeStream]:
        return [EpisodeStream(task, seed, self._pool.acquire(task.spec), limits, has_end_token) for seed in task.seeds]

    def _play(
        self,
        groups: Sequence[list[EpisodeStream]],
        end_turn: Callable[[Completion], None],
        serve: Callable[[TurnQueue], None],
    ) -> list[_Played]:
        self._pool.wait_until_closed()
        signals = self._ranks.signals
        options = self._limits.options
        queue = EpisodeQueue(groups, options, self._pool, end_turn, self._on_end, lambda: bool(signals.received))
        queue.start()
        serve(queue)
        return [
            _Played(request.prompt_ids, [episode.completion(request.prompt_ids) for episode in group], self._ranks.rank)
            for request, group in zip(queue.requests, groups, strict=True)
        ]

    def _on_end(self, episode: EpisodeStream) -> None:
        """One of TRL's environments stays open, as the reward functions may ask it how the episode went."""
        spec = episode.task.spec
        if spec.has_step or spec.factory is None or episode.record.failed:
            self._pool.release(episode.worker)

    def _groups(
        self, tasks: Sequence[EpisodeTask], results: Sequence[_Played], own_episodes: dict[int, list[EpisodeStream]]
    ) -> list[Group]:
        groups = []
        for index, (task, played) in enumerate(zip(tasks, results, strict=True)):
            group = replace(task.row, prompt_ids=played.prompt_ids, completions=played.completions)
            groups.append(group)
            if task.spec.factory is not None:
                self._rank_by_group[group] = played.rank
            for completion, episode in zip(group.completions, own_episodes.get(index, []), strict=False):
                self._instances[completion] = episode.worker.instance
        return groups
