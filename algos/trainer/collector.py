"""From prompts to scored samples: `start` samples a batch and starts its rewards, and `finish` waits for both."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace

from algos.outputs.checkpoints.trainer_state import SavedBatch
from algos.trainer.episode_scoring import EpisodeFailureMonitor, episode_reward_input, with_failed_episodes
from algos.trainer.pending_batch import BatchOrder, PendingBatch
from rewards import RewardInput, Scorer, Scores, ScoringJob
from rollout import (
    Completion,
    Encoder,
    EpisodeRunner,
    Group,
    Request,
    RolloutManager,
    Sampling,
    sample_seed,
    share_samples,
)
from sharding import Ranks

_PROBE_SAMPLES = 4
_PROBE_TOKENS = 16


@dataclass(frozen=True, kw_only=True)
class Collector:
    """Samples and scores groups. Every rank makes the same calls, and scores the rows that it has sampled.

    Attributes:
        rollout: What samples.
        scorer: What scores.
        encoder: It decodes the samples.
        ranks: The run's processes.
        seed: With the step and the row's position, it fixes each sample.
        max_completion_length: The most tokens in a sample.
        context_length: The most tokens that the model takes, which may end a sample earlier.
        episodes: With an environment or tools, what plays each sample as a multi-turn episode.
    """

    rollout: RolloutManager
    scorer: Scorer
    encoder: Encoder
    ranks: Ranks
    seed: int
    max_completion_length: int
    context_length: int
    episodes: EpisodeRunner | None = None
    _episode_failures: EpisodeFailureMonitor = field(default_factory=EpisodeFailureMonitor)

    def order(self, step: int, rows: Sequence[Group], sampling: Sampling, count: int, greedy: bool) -> BatchOrder:
        """What `step` samples for `rows`: `count` completions for each, and after them a greedy one if asked."""
        requests = []
        for row in rows:
            seeds: list[int | None] = [sample_seed(self.seed, step, row.position, index) for index in range(count)]
            if greedy:
                seeds.append(None)
            max_tokens = min(self.max_completion_length, self.context_length - len(row.prompt_ids))
            requests.append(Request(row.prompt_ids, seeds, max_tokens))
        return BatchOrder(list(rows), requests, sampling)

    def start(
        self, order: BatchOrder, job: ScoringJob, policy_version: int | None, in_background: bool = False
    ) -> PendingBatch:
        """Sample `order` from the present weights, and give each group to `job` as soon as it is complete.

        With `in_background`, a remote Rollout does that while the policy trains.
        """
        own: dict[int, Group] = {}

        def on_group(index: int, group: Group) -> None:
            own[index] = group
            for completion in group.completions:
                completion.policy_version = policy_version
                completion.compact()
            job.add(index, self._reward_input(group))

        def work() -> None:
            self._sample_own_rows(order, on_group)
            if self.rollout.is_stopping():
                return
            job.seal()
            if self.episodes and job.ahead:
                self.episodes.release()

        with self.ranks.clock.phase("sampling"):
            return PendingBatch(order, own, job, self.rollout.run(work, in_background))

    def resume(self, saved: SavedBatch, rows: Sequence[Group], job: ScoringJob) -> PendingBatch:
        """The batch of `rows` that a checkpoint holds as `saved`. `job` gets this rank's share of it."""
        order = BatchOrder(list(rows), saved.requests, saved.sampling)
        own = {}
        for index in self._own_indices(order):
            row = saved.rows[index]
            own[index] = replace(rows[index], prompt_ids=row.group.prompt_ids, completions=row.group.completions)
            if row.scores is None:  # format 1, which has no texts either
                self._decode(own[index])
            job.add(index, self._reward_input(own[index]), row.scores)
        job.seal()
        sampled: Future[None] = Future()
        sampled.set_result(None)
        return PendingBatch(order, own, job, sampled)

    def finish(
        self, batch: PendingBatch, rows: Sequence[Group], max_failures: int, with_tokens: bool
    ) -> tuple[list[Group], Scores]:
        """Wait for `batch`. Returns copies of its `rows` with their scored completions, and the scores themselves.

        Args:
            batch: What `start` or `resume` has returned.
            rows: Its rows, as the algorithm has them.
            max_failures: The most completions for which a reward or the environment may fail.
            with_tokens: Whether this rank gets the tokens and texts of the other ranks' samples too.
        """
        with self.ranks.clock.phase("sampling"):
            self.ranks.together(batch.sampled.result)
            groups = self._shared(rows, batch.copy_of_own_groups(), with_tokens)
        with self.ranks.clock.phase("rewards"):
            scores = self._scores(batch.job, groups, max_failures)
        for group, of_group in zip(groups, scores.by_row, strict=True):
            for completion, score in zip(group.completions, of_group, strict=True):
                completion.reward = score.reward
                completion.scores = score.by_function
                completion.extras = score.extras
        return groups, scores

    def generate(self, order: BatchOrder) -> list[Group]:
        """Copies of the rows of `order` with their samples, in every rank, and without scores."""
        own: dict[int, Group] = {}
        self.rollout.run(lambda: self._sample_own_rows(order, own.__setitem__))
        return self._shared(order.rows, own, with_tokens=True)

    def probe(self, row: Group, sampling: Sampling) -> Group:
        """A few short samples from the present weights, to compare the sampler's log-probs with the trainer's."""
        [request] = self.order(0, [row], sampling, _PROBE_SAMPLES, greedy=False).requests
        short_request = replace(request, max_tokens=min(_PROBE_TOKENS, request.max_tokens))
        [samples] = self.rollout.generate([short_request], sampling)
        return Group(row.prompt_ids, samples)

    def _own_indices(self, order: BatchOrder) -> list[int]:
        costs = [request.cost for request in order.requests]
        return self.rollout.own_share(costs)

    def _sample_own_rows(self, order: BatchOrder, on_group: Callable[[int, Group], None]) -> None:
        indices = self._own_indices(order)
        rows = [order.rows[index] for index in indices]
        requests = [order.requests[index] for index in indices]

        def on_episodes(number: int, group: Group) -> None:
            on_group(indices[number], group)

        def on_completions(number: int, completions: list[Completion]) -> None:
            group = replace(rows[number], completions=completions)
            self._decode(group)
            on_group(indices[number], group)

        if self.episodes:
            self.episodes.play(rows, [request.seeds for request in requests], self.rollout, order.sampling, on_episodes)
        else:
            self.rollout.sample_groups(requests, order.sampling, on_completions)

    def _decode(self, group: Group) -> None:
        for completion in group.completions:
            completion.text = self.encoder.decode(self.rollout.without_end_token(completion), group.prompt_ids)

    def _reward_input(self, group: Group) -> RewardInput:
        if self.episodes:
            return episode_reward_input(group, self.episodes)
        texts = [completion.text for completion in group.completions]
        ids = [completion.ids_array for completion in group.completions]
        return RewardInput(group.prompt, group.columns, texts, ids, group.where)

    def _shared(self, rows: Sequence[Group], own: dict[int, Group], with_tokens: bool) -> list[Group]:
        """All ranks' groups, of which this rank has sampled `own`."""
        samples = share_samples({index: group.completions for index, group in own.items()}, self.ranks, with_tokens)
        groups = [replace(row, completions=completions) for row, completions in zip(rows, samples, strict=True)]
        if self.episodes:  # their prompts go on into the first observations
            for prompts in self.ranks.gather({index: group.prompt_ids for index, group in own.items()}):
                for index, prompt_ids in prompts.items():
                    groups[index].prompt_ids = prompt_ids
                    groups[index].chat = self.episodes.chat_of(rows[index])
        return groups

    def _scores(self, job: ScoringJob, groups: Sequence[Group], max_failures: int) -> Scores:
        if not self.episodes:
            return self.scorer.finish(job, max_failures)
        error = self._episode_failures.record(groups, max_failures)
        if error is not None:
            raise self.ranks.shared(error)
        scores = self.scorer.finish(job, max_failures)
        if not job.ahead:
            self.episodes.release()
        return with_failed_episodes(scores, groups, self.scorer.names)
