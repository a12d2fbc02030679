"""From rows to groups of finished episodes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from rollout.envs.environments import Environments
from rollout.envs.episode_queue import EpisodeQueue
from rollout.envs.episode_stream import EpisodeLimits, EpisodeStream, EpisodeTask
from rollout.groups import ChatContext, Completion, Group
from rollout.interface import Sampling
from rollout.manager import RolloutManager
from rollout.text.encoder import Encoder
from rollout.turns import TurnQueue, turns_among

if TYPE_CHECKING:
    from sharding import Ranks

OnEpisodes = Callable[[int, Group], None]  # it gets a row's index, and a copy of the row with its episodes


class EpisodeRunner:
    """Plays episodes with a Rollout. Every rank makes the same calls, and from one thread at a time.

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
        """Copies of all `rows`, with their episodes as completions. Call `release` when those have been scored.

        Args:
            rows: The prompts.
            seeds: For each row, a seed for each of its episodes. None decodes greedily.
            rollout: What samples the turns.
            sampling: The sampling settings.
        """
        length = self._limits.max_completion_length
        costs = [len(row.prompt_ids) + len(of_row) * length for row, of_row in zip(rows, seeds, strict=True)]
        indices = rollout.own_share(costs)
        own: dict[int, Group] = {}

        def keep(number: int, group: Group) -> None:
            own[indices[number]] = group

        own_rows = [rows[index] for index in indices]
        rollout.run(lambda: self.play(own_rows, [seeds[index] for index in indices], rollout, sampling, keep))
        groups = {}
        with_environments = self._ranks.gather([index for index, group in own.items() if group in self._rank_by_group])
        for rank, of_rank in enumerate(self._ranks.gather(own)):
            groups.update(own if rank == self._ranks.rank else of_rank)
            self._rank_by_group.update({groups[index]: rank for index in with_environments[rank]})
        return [groups[index] for index in range(len(rows))]

    def play(
        self,
        rows: Sequence[Group],
        seeds: Sequence[list[int | None]],
        rollout: RolloutManager,
        sampling: Sampling,
        on_group: OnEpisodes,
    ) -> None:
        """As `run`, for this rank's `rows` alone and within `RolloutManager.run`.

        The `seeds`, the `rollout` and `sampling` are as there. `on_group` gets each row's index and its group, as soon
        as its last episode has ended.
        """
        self.release()
        tasks = [self._task(row, of_row) for row, of_row in zip(rows, seeds, strict=True)]
        episodes = [self._new_episodes(task, self._limits, rollout.has_end_token) for task in tasks]
        queue = self._start(episodes, rollout.end_at_stop_string, rollout.is_stopping, on_group)
        rollout.sample_turns(queue, sampling)

    def chat_of(self, row: Group) -> ChatContext:
        """What the chat template is given for `row`, which is the `chat` of its group."""
        if row.chat:
            return row.chat
        spec = self._environments.spec_for(row.columns, row.where)
        return self._encoder.with_tools(spec.schemas).chat_context(row.prompt)

    def rehearse(self, rows: Sequence[Group], replies: Sequence[Sequence[str]]) -> list[Group]:
        """As `run`, in this rank and without a model. Each of the `rows` gets a one-turn episode for its `replies`."""
        self.release()
        limits = replace(self._limits, options=replace(self._limits.options, max_turns=1))
        tasks = [self._task(row, [None] * len(texts)) for row, texts in zip(rows, replies, strict=True)]
        episodes = [self._new_episodes(task, limits, lambda _: False) for task in tasks]
        texts = [text for of_row in replies for text in of_row]
        groups: dict[int, Group] = {}
        turns = self._start(episodes, lambda _: None, lambda: False, groups.__setitem__)
        while not turns.is_done:
            for turn in turns_among(turns.take(1.0)):
                ids = self._encoder.tokenizer.encode(texts[turn.episode], add_special_tokens=False)
                ids = ids[: turn.max_tokens]
                turns.submit(turn, Completion(ids, sampling_logps=[-1.0] * len(ids)))
        return [groups[index] for index in range(len(rows))]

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
        chat = self.chat_of(row)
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

    def _start(
        self,
        groups: Sequence[list[EpisodeStream]],
        end_turn: Callable[[Completion], None],
        is_stopping: Callable[[], bool],
        on_group: OnEpisodes,
    ) -> TurnQueue:
        index_of = {episode: index for index, group in enumerate(groups) for episode in group}
        under_way = [len(group) for group in groups]

        def on_end(episode: EpisodeStream) -> None:
            self._release_unless_rewards_need_it(episode)
            index = index_of[episode]
            under_way[index] -= 1
            if not under_way[index]:
                on_group(index, self._group_of(groups[index], queue.requests[index].prompt_ids))

        self._pool.wait_until_closed()
        queue = EpisodeQueue(groups, self._limits.options, self._pool, end_turn, on_end, is_stopping)
        queue.start()
        return queue

    def _release_unless_rewards_need_it(self, episode: EpisodeStream) -> None:
        """One of TRL's environments stays open, as the reward functions may ask it how the episode went."""
        spec = episode.task.spec
        if spec.has_step or spec.factory is None or episode.record.failed:
            self._pool.release(episode.worker)

    def _group_of(self, episodes: Sequence[EpisodeStream], prompt_ids: list[int]) -> Group:
        task = episodes[0].task
        completions = [episode.completion(prompt_ids) for episode in episodes]
        group = replace(task.row, prompt_ids=prompt_ids, completions=completions)
        if task.spec.factory is not None:
            self._rank_by_group[group] = self._ranks.rank
        for completion, episode in zip(completions, episodes, strict=True):
            self._instances[completion] = episode.worker.instance
        return group
