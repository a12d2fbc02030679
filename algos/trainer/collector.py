"""From prompts to scored samples, in two stages: generate, and then score."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from algos.trainer.episode_scoring import EpisodeFailureMonitor, episode_reward_input, with_failed_episodes
from rewards import RewardInput, Scorer, Scores, TrainingProgress
from rollout import Encoder, EpisodeRunner, Group, Request, RolloutManager, Sampling, sample_seed
from sharding import Ranks

_PROBE_SAMPLES = 4
_PROBE_TOKENS = 16


@dataclass(frozen=True, kw_only=True)
class Collector:
    """Samples and scores groups. Every rank makes the same calls, and gets all of the results.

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

    def generate(self, step: int, rows: Sequence[Group], sampling: Sampling, count: int, greedy: bool) -> list[Group]:
        """Copies of the `rows`, each with `count` samples, and after them a greedy one if asked. None has a score."""
        requests = self._requests(step, rows, count, greedy)
        groups = []
        with self.ranks.clock.phase("sampling"):
            if self.episodes:
                return self.episodes.run(rows, [request.seeds for request in requests], self.rollout, sampling)
            results = self.rollout.generate(requests, sampling)
            for row, completions in zip(rows, results, strict=True):
                for completion in completions:
                    completion.text = self.encoder.decode(self.rollout.without_end_token(completion), row.prompt_ids)
                groups.append(replace(row, completions=completions))
        return groups

    def score(
        self, groups: Sequence[Group], progress: TrainingProgress, max_rows: int | None, max_failures: int
    ) -> Scores:
        """Set the reward of every completion in `groups`. The other arguments and the result are `Scorer.score`'s."""
        with self.ranks.clock.phase("rewards"):
            if self.episodes:
                scores = self._score_episodes(self.episodes, groups, progress, max_rows, max_failures)
            else:
                batch = [_reward_input(group) for group in groups]
                scores = self.scorer.score(batch, progress, max_rows=max_rows, max_failures=max_failures)
        for group, of_group in zip(groups, scores.by_row, strict=True):
            for completion, score in zip(group.completions, of_group, strict=True):
                completion.reward = score.reward
                completion.scores = score.by_function
                completion.extras = score.extras
        return scores

    def prefetch(self, step: int, rows: Sequence[Group], sampling: Sampling, count: int, greedy: bool) -> None:
        """Start in the background what a later `generate` with the same arguments returns."""
        self.rollout.prefetch(self._requests(step, rows, count, greedy), sampling)

    def probe(self, row: Group, sampling: Sampling) -> Group:
        """A few short samples from the present weights, to compare the sampler's log-probs with the trainer's."""
        [request] = self._requests(0, [row], _PROBE_SAMPLES, greedy=False)
        short_request = replace(request, max_tokens=min(_PROBE_TOKENS, request.max_tokens))
        [samples] = self.rollout.generate([short_request], sampling)
        return Group(row.prompt_ids, samples)

    def _score_episodes(
        self,
        runner: EpisodeRunner,
        groups: Sequence[Group],
        progress: TrainingProgress,
        max_rows: int | None,
        max_failures: int,
    ) -> Scores:
        error = self._episode_failures.record(groups, max_failures)
        if error is not None:
            raise self.ranks.shared(error)
        batch = [episode_reward_input(group, runner) for group in groups]
        scores = self.scorer.score(batch, progress, max_rows=max_rows, max_failures=max_failures)
        runner.release()
        return with_failed_episodes(scores, groups, self.scorer.names)

    def _requests(self, step: int, rows: Sequence[Group], count: int, greedy: bool) -> list[Request]:
        requests = []
        for row in rows:
            seeds: list[int | None] = [sample_seed(self.seed, step, row.position, index) for index in range(count)]
            if greedy:
                seeds.append(None)
            max_tokens = min(self.max_completion_length, self.context_length - len(row.prompt_ids))
            requests.append(Request(row.prompt_ids, seeds, max_tokens))
        return requests


def _reward_input(group: Group) -> RewardInput:
    texts = [completion.text for completion in group.completions]
    ids = [completion.ids for completion in group.completions]
    return RewardInput(group.prompt, group.columns, texts, ids, group.where)
