"""--max_staleness: which weights sample each step, what runs at the same time, and the same run on any layout."""

import asyncio
import copy
import threading
from dataclasses import dataclass

import pytest
import torch

from algos import GRPO, PPO, RLOO, Callback, Distill, ReMax
from rewards import per_group
from rollout.engines.torch.sequence_sampler import SequenceSampler
from sharding import RunError
from tests import plain, tiny
from tests.agents.replay import EPISODE_SETTINGS, Chatter, FlakyChatter
from tests.agents.scripted import Scripted
from tests.overlap.engines import EVERY_RANK, LOCAL, REMOTE
from tests.sharding.layouts import Outcome, job

EPISODES = {"environment": Chatter, "reward_funcs": [], **EPISODE_SETTINGS}
SMALL = {"num_generations": 3, "prompts_per_step": 2, "learning_rate": 0.02}


class KeepsWeights(Callback):
    def __init__(self):
        self.model = tiny.make_model()
        self.versions = [tiny.make_model()]

    def on_step(self, metrics):
        self.versions.append(tiny.make_model())
        self.versions[-1].load_state_dict(self.model.state_dict())


def versions_by_step(result):
    return sorted({(line["step"], line["policy_version"]) for line in result.samples})


@pytest.mark.parametrize(
    ("staleness", "settings"),
    [(0, {}), (2, {}), (9, {}), (2, LOCAL), (2, REMOTE), (2, EPISODES), (2, EPISODES | REMOTE)],
    ids=["serial", "built in", "beyond the run", "plug-in", "remote", "episodes", "remote episodes"],
)
def test_each_step_trains_on_samples_from_the_scheduled_weights(run, staleness, settings):
    collected = []

    @dataclass(kw_only=True)
    class Recording(GRPO):
        def collect(self, step):
            groups = super().collect(step)
            collected.append(copy.deepcopy(groups))
            return groups

    keeper = KeepsWeights()
    settings = SMALL | settings | {"model": keeper.model, "callbacks": [keeper]}
    result = run(Recording(), max_steps=5, max_staleness=staleness, **settings)

    schedule = [(step, max(0, step - 1 - staleness)) for step in range(1, 6)]
    assert versions_by_step(result) == schedule
    assert [row.get("staleness", 0) for row in result.metrics] == [step - 1 - version for step, version in schedule]
    for (_, version), groups in zip(schedule, collected, strict=True):
        errors = [largest_error(model, groups) for model in keeper.versions]
        assert errors.pop(version) < 1e-4
        assert min(errors) > 1e-3


def largest_error(model, groups):
    errors = [
        (plain.logps(model, group.prompt_ids, sample.ids) - torch.tensor(sample.sampling_logps))[sample.mask]
        for group in groups
        for sample in group.completions
    ]
    return torch.cat(errors).abs().max()


def test_the_built_in_samplers_lag_is_corrected(run):
    keeper = KeepsWeights()
    settings = {"model": keeper.model, "callbacks": [keeper], "vllm_importance_sampling_mode": "token_truncate"}
    result = run(GRPO(), max_steps=4, max_staleness=2, **SMALL, **settings)

    sampler, _, policy, updated = keeper.versions[1:]
    terms = []
    for line in result.samples[-6:]:
        now, then = (plain.logps(model, line["prompt_ids"], line["completion_ids"]) for model in (policy, sampler))
        terms.append(-line["advantage"] * (now - then).detach().exp().clamp(max=3) * now)
    expected = SMALL["learning_rate"] * plain.gradient(policy, torch.cat(terms).mean())
    assert plain.relative_error(plain.weights(policy) - plain.weights(updated), expected) < 1e-3


@pytest.mark.parametrize(
    "sizes",
    [
        {"prompts_per_step": 4},
        {"num_iterations": 2},
        {"prompts_per_step": None, "generation_batch_size": 6, "completions_per_step": 12},
    ],
    ids=["short last batch", "reuse", "two batches in a step"],
)
def test_staleness_changes_neither_the_rows_nor_the_rewards_progress(run, sizes):
    def progress(completions, trainer_state):
        return [trainer_state.global_step + trainer_state.epoch] * len(completions)

    settings = SMALL | sizes | {"max_steps": 6, "learning_rate": 0, "shuffle_dataset": True}
    settings |= {"reward_funcs": [tiny.spread_reward, progress]}
    serial, ahead = (run(GRPO(), max_staleness=staleness, **settings) for staleness in (0, 2))
    assert [line | {"policy_version": 0} for line in ahead.samples] == [
        line | {"policy_version": 0} for line in serial.samples
    ]
    assert [row["epoch"] for row in ahead.metrics] == [row["epoch"] for row in serial.metrics]


def test_with_reuse_staleness_counts_batches(run):
    result = run(GRPO(num_iterations=2), max_steps=8, max_staleness=2, **SMALL)
    assert versions_by_step(result) == [(1, 0), (3, 0), (5, 0), (7, 2)]


def test_refills_come_from_the_present_weights_and_repeat_no_row(run):
    def flat_for_odd_answers(completion_ids, answer):
        return [0 if int(gold) % 2 else sum(ids) for ids, gold in zip(completion_ids, answer, strict=True)]

    settings = SMALL | {"max_steps": 4, "max_staleness": 2, "reward_funcs": [flat_for_odd_answers]}
    settings |= {"dataset": [{"prompt": f"Say {n}.", "answer": n} for n in range(40)]}
    local, remote = (run(GRPO(dynamic_sampling=True), **settings, **engine) for engine in (LOCAL, REMOTE))
    assert local.samples == remote.samples
    assert [version for step, version in versions_by_step(local) if step == 4] == [1, 3]
    assert len({str(line["prompt"]) for line in local.samples}) == len(local.samples) // 3


@pytest.mark.parametrize("name", ["remax", "rloo", "ppo", "distill"])
def test_every_online_algorithm_takes_stale_samples(run, name):
    algorithm = {
        "remax": ReMax,
        "rloo": RLOO,
        "ppo": PPO,
        "distill": lambda: Distill(teacher_model_name_or_path=tiny.make_model(seed=1), max_completion_length=8),
    }[name]()
    result = run(algorithm, dataset=tiny.QUESTIONS, max_steps=3, max_staleness=1, **SMALL)
    assert versions_by_step(result) == [(1, 0), (2, 0), (3, 1)]
    assert result.metrics[-1]["sampling/importance_sampling_ratio/max"] > 1.001


def test_a_judge_scores_all_batches_in_flight_at_once(run):
    """No call returns before all four have begun."""
    begun = set()

    async def judge(completion_ids, trainer_state):
        begun.add(trainer_state.global_step)
        async with asyncio.timeout(30):
            while len(begun) < 4:
                await asyncio.sleep(0.01)
        return [sum(ids) % 5 for ids in completion_ids]

    result = run(GRPO(), reward_funcs=[judge], max_steps=5, max_staleness=3, **SMALL)
    assert [row["rewards/judge/failures"] for row in result.metrics] == [0] * 5


def test_a_reward_sees_the_state_that_its_own_batch_left_in_the_tools(run, monkeypatch):
    calls = []

    def ping() -> str:
        """Count a call."""
        calls.append(None)
        return "pong"

    def calls_so_far(completions):
        return [len(calls)] * len(completions)

    monkeypatch.setattr(Scripted, "script", ('<tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call>', "Done."))
    settings = {"model": tiny.make_model(max_position_embeddings=2048), "max_completion_length": 600, **SMALL}
    settings |= {"rollout": "tests.agents.scripted:Scripted", "tools": [ping], "tool_format": "text"}
    result = run(GRPO(), reward_funcs=[calls_so_far], max_steps=3, max_staleness=2, **settings)
    assert [row["reward"] for row in result.metrics] == [6, 12, 18]


def test_a_group_is_scored_while_the_next_is_sampled(run, monkeypatch):
    scored = threading.Event()
    sample_first_tokens = SequenceSampler.sample_first_tokens
    prefills = []
    whole_batches = []

    def wait_before_the_last_group(self, *args):
        prefills.append(scored.wait(30) if len(prefills) == 2 else None)
        return sample_first_tokens(self, *args)

    @per_group
    def early(completion_ids):
        scored.set()
        return [sum(ids) % 5 for ids in completion_ids]

    def whole(completions):
        whole_batches.append(len(completions))
        return [0] * len(completions)

    monkeypatch.setattr(SequenceSampler, "sample_first_tokens", wait_before_the_last_group)
    run(GRPO(num_generations=2), reward_funcs=[early, whole], max_sequences_in_flight=2, max_tokens_per_microbatch=8)
    assert prefills == [None, None, True]
    assert whole_batches == [6]


@pytest.mark.parametrize("change", ["rows", "columns", "settings"])
def test_an_algorithm_that_asks_for_something_else_gets_it_with_a_warning(run, caplog, change):
    @dataclass(kw_only=True)
    class Unpredictable(GRPO):
        def collect(self, step):
            if change == "columns":
                for row in step.rows:
                    row.columns["answer"] = step.number
            if change == "settings":
                self.num_generations = 2 + step.number
            return self.sample(step, step.rows[1:] if change == "rows" else step.rows)

    def reward(completion_ids, answer):
        return [sum(ids) % 5 + int(gold) for ids, gold in zip(completion_ids, answer, strict=True)]

    settings = SMALL | {"max_steps": 3, "reward_funcs": [reward], "learning_rate": 0}
    serial, ahead = (run(Unpredictable(), max_staleness=staleness, **settings) for staleness in (0, 1))
    assert ahead.samples == serial.samples
    assert "did not ask for the batch" in caplog.text


def test_the_waits_are_logged(run):
    local, remote = (run(GRPO(), max_steps=3, max_staleness=1, **SMALL, **engine) for engine in ({}, REMOTE))
    for row in local.metrics:
        assert row["wait/sampling_time"] == 0 < row["wait/rewards_time"]
        assert "wait/sampler_idle_time" not in row
    for row in remote.metrics:
        assert 0 < row["wait/sampling_time"] + row["wait/rewards_time"] + row["wait/sync_time"] < row["step_time"]
        assert 0 <= row["wait/sampler_idle_time"] <= row["step_time"]
    assert remote.metrics[1]["wait/sync_time"] > 0


def test_a_rollout_that_leaves_out_a_request_is_named(run, monkeypatch):
    monkeypatch.setattr("examples.engine.SecondCopy.generate", lambda *_: [])
    with pytest.raises(RunError, match="SecondCopy gave no completions for 3 of 3"):
        run(GRPO(), **LOCAL)


@pytest.mark.parametrize(
    "settings",
    [
        {"sharding": "fsdp2"},
        {"sharding": "zero3", **EVERY_RANK},
        {**EPISODES, **EVERY_RANK, "environment": FlakyChatter},
    ],
    ids=["built in", "remote", "remote episodes"],
)
def test_two_ranks_give_the_same_run(two_ranks, model_dir, tmp_path, settings):
    settings = settings | {"max_steps": 4, "max_staleness": 2}
    alone = {name: value for name, value in settings.items() if name != "sharding"}
    one = Outcome(tmp_path / "one", [job(GRPO(), model_dir, tmp_path / "one", **alone)()])
    Outcome(tmp_path / "two", two_ranks(job(GRPO(), model_dir, tmp_path / "two", **settings))).assert_same(one)
