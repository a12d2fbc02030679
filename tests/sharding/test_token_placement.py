"""Which rank holds which tokens, and that no result depends on it."""

from dataclasses import dataclass

import pytest
import torch

from algos import GRPO, PPO, RLOO, Distill, OnlineAlgorithm, ReMax, UserError
from algos.outputs import jsonl_logs
from rollout import Completion, Episode, completions_of, fetch_tokens, share_samples, token_exchange
from sharding import Ranks
from tests.agents.replay import EPISODE_SETTINGS, FlakyChatter
from tests.sharding.layouts import Outcome, job


def two_valued_reward(completion_ids, **_):
    """Equal within some groups, which dynamic sampling then replaces."""
    return [float(sum(ids) % 3 == 0) for ids in completion_ids]


# Batches that straddle steps, so that a completion's second pass is often in another rank than its first.
REGROUPED = {"prompts_per_step": 2, "generation_batch_size": 20, "max_steps": 5, "save_steps": 2}
CASES = {
    "single turns": (
        GRPO(num_generations=4, num_iterations=2, beta=0.1, mask_truncated_completions=True, dynamic_sampling=True),
        REGROUPED | {"reward_funcs": [two_valued_reward], "rollout": "examples.engine:SecondCopy"},
    ),
    "episodes": (
        GRPO(num_iterations=2, beta=0.1),
        REGROUPED | EPISODE_SETTINGS | {"environment": FlakyChatter, "reward_funcs": []},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_train_log_and_resume_as_one_does(same_as_alone, on_ranks, case):
    algorithm, settings = CASES[case]
    whole = same_as_alone(algorithm, **settings)
    resumed = on_ranks(algorithm, resume_from_checkpoint=whole.folder / "checkpoint-2", **settings)
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)
    assert (resumed.samples, resumed.metrics) == (whole.samples, whole.metrics)


def test_samples_and_their_log_stay_in_order_when_they_are_sent_in_many_parts(two_ranks, alone, model_dir, tmp_path):
    work = job(WatchingAll(), model_dir, tmp_path / "run", max_steps=1)

    def in_small_parts():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(jsonl_logs, "_TOKENS_IN_A_PART", 70)
            patch.setattr(token_exchange, "_TOKENS_IN_A_GATHER", 2)
            return work()

    assert Outcome(tmp_path / "run", two_ranks(in_small_parts)).samples == alone(GRPO(), max_steps=1).samples


@dataclass(kw_only=True)
class Watching(GRPO):
    """It notes which of a step's samples have their tokens in this rank."""

    reads_all_tokens = False

    def collect(self, step):
        groups = super().collect(step)
        self.samples = completions_of(groups)
        self.held_in_collect = self.held()
        self.trained = set()
        return groups

    def loss(self, batch):
        assert all(len(sample.ids) == sample.length and isinstance(sample.text, str) for sample in batch.completions)
        self.trained |= set(map(self.samples.index, batch.completions))
        return super().loss(batch)

    def review_update(self, metrics):
        SEEN.update(collect=self.held_in_collect, trained=self.trained, end=self.held())
        return super().review_update(metrics)

    def held(self):
        return {index for index, sample in enumerate(self.samples) if sample.has_tokens}


SEEN = {}


@dataclass(kw_only=True)
class WatchingAll(Watching):
    """It does not say that it can do without the tokens."""


def watch(two_ranks, algorithm, model_dir, folder):
    work = job(algorithm, model_dir, folder, max_steps=1)

    def watched_work():
        from tests.sharding.test_token_placement import SEEN  # this rank's own

        work()
        return dict(SEEN)

    return two_ranks(watched_work)


def test_a_rank_holds_only_what_it_has_sampled_or_trains_on(two_ranks, model_dir, tmp_path):
    first, second = watch(two_ranks, Watching(beta=0.1), model_dir, tmp_path / "run")
    for name in ("collect", "trained"):
        assert sorted([*first[name], *second[name]]) == list(range(40))
    assert first["trained"] != first["collect"]
    for seen in (first, second):
        assert seen["end"] == seen["collect"] | seen["trained"]
        assert len(seen["end"]) < 40


def test_a_subclass_gets_all_tokens_unless_it_says_otherwise(two_ranks, model_dir, tmp_path):
    for seen in watch(two_ranks, WatchingAll(), model_dir, tmp_path / "run"):
        assert seen["collect"] == set(range(40))
    assert OnlineAlgorithm.reads_all_tokens
    assert not any(algorithm.reads_all_tokens for algorithm in (GRPO, RLOO, ReMax, PPO, Distill))


def test_another_ranks_sample_names_the_remedy_until_it_is_fetched(two_ranks):
    def work():
        with Ranks(use_cpu=True) as ranks:
            messages = [{"role": "assistant", "content": f"rank {ranks.rank}"}]
            episode = Episode(messages=messages, turns=3)
            own = Completion([5, ranks.rank], [True, False], text="hi", sampling_logps=[-0.1, 0.0], episode=episode)
            rows = share_samples({1 - ranks.rank: [own]}, ranks, with_tokens=False)
            assert rows[1 - ranks.rank] == [own]
            [other] = rows[ranks.rank]
            assert (other.length, other.trained_tokens, other.episode.turns) == (2, 1, 3)
            assert repr(other) == f"<Completion of 2 tokens, which are in rank {1 - ranks.rank}>"
            absent = ["ids", "mask", "sampling_logps", "ids_array", "text"]
            for source, name in [*((other, name) for name in absent), (other.episode, "messages")]:
                with pytest.raises(UserError, match="Set `reads_all_tokens = True` on its class"):
                    getattr(source, name)

            other.mask_out()
            fetch_tokens([*rows[0], *rows[1]], [other] if ranks.rank == 1 else [], ranks)
            if not other.has_tokens:
                return None
            return other.ids, other.mask, other.sampling_logps, other.text, other.episode.messages[0]["content"]

    assert two_ranks(work) == [None, ([5, 0], [False, False], [-0.1, 0.0], "hi", "rank 0")]


def test_values_reach_only_the_ranks_that_they_are_for(two_ranks):
    def work():
        with Ranks(use_cpu=True) as ranks:
            held = {"a": 0} if ranks.rank == 0 else {"b": 1}
            return (
                ranks.exchange({0: "own", 1: b"x" * 100_000} if ranks.rank == 0 else {}),
                ranks.exchange({}),
                ranks.gather_on_first(ranks.rank),
                ranks.fetch(["a", "c"] if ranks.rank == 1 else [], held.get),
            )

    assert two_ranks(work) == [({0: "own"}, {}, [0, 1], {}), ({0: b"x" * 100_000}, {}, [], {"a": 0})]
