"""A checkpoint holds the batches that are in flight, however the run has stopped."""

import asyncio
import itertools
import os
import signal
import threading
from dataclasses import replace

import pytest
import torch

from algos import GRPO, Callback
from sharding import UserError
from tests import plain, tiny
from tests.agents.replay import EPISODE_SETTINGS, Chatter, FlakyChatter
from tests.checkpoints.tools import outcome, steps_kept, trained, weights_in
from tests.overlap.engines import EVERY_RANK, REMOTE, Remote

ALGORITHM = GRPO(num_generations=3, max_completion_length=6)
SETTINGS = {"dataset": tiny.QUESTIONS, "max_staleness": 2, "prompts_per_step": 2, "max_steps": 6, "save_steps": 3}
EPISODES = {"environment": FlakyChatter, "reward_funcs": [], **EPISODE_SETTINGS, "max_turns": 2}


async def judge(completion_ids, log_metric, log_extra):
    log_metric("longest", max(map(len, completion_ids)))
    log_extra("first", [ids[0] for ids in completion_ids])
    return [sum(ids) % 7 / 7 for ids in completion_ids]


def mostly_flat(completion_ids):
    return [sum(ids) % 4 == 0 for ids in completion_ids]


class Counting:
    """Its scores depend on the order of its calls."""

    calls = 0

    async def __call__(self, completion_ids):
        self.calls += 1
        return [sum(ids) % (2 + self.calls) for ids in completion_ids]

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class Notebook:
    """One of TRL's environments, whose instances the reward reads."""

    def reset(self, answer):
        self.secret = int(answer)

    def note(self, text: str) -> str:
        """Write something down.

        Args:
            text: What to write.
        """
        return text


def reads_the_environment(completion_ids, environments):
    return [(sum(ids) + instance.secret) % 5 for ids, instance in zip(completion_ids, environments, strict=True)]


LIVE = {"environment_factory": Notebook, "tool_format": "text", "reward_funcs": [reads_the_environment]}
CASES = {
    "judge": lambda: {"reward_funcs": [judge]},
    "remote": lambda: {"reward_funcs": [judge, "length_penalty"], **REMOTE},
    "reuse": lambda: {"num_iterations": 2, "max_steps": 8},
    "two batches in a step": lambda: {"prompts_per_step": None, "generation_batch_size": 6, "completions_per_step": 12},
    "refills": lambda: {"dynamic_sampling": True, "reward_funcs": [mostly_flat], **REMOTE},
    "stateful reward": lambda: {"reward_funcs": [Counting()]},
    "episodes": lambda: EPISODES,
    "live environments": lambda: LIVE | {"model": tiny.make_model(max_position_embeddings=2048)},
}


@pytest.fixture
def train_in(model_dir, tokenizer, tmp_path):
    def train_in(folder, model=model_dir, **settings):
        trained(replace(ALGORITHM), model, tmp_path / folder, tokenizer=tokenizer, **SETTINGS | settings)
        return outcome(tmp_path / folder)

    return train_in


@pytest.mark.parametrize("case", CASES)
def test_a_resume_is_exact(train_in, tmp_path, case, caplog):
    whole = train_in("whole", **CASES[case]())
    assert train_in("resumed", resume_from_checkpoint=tmp_path / "whole/checkpoint-3", **CASES[case]()) == whole
    assert "incomplete" not in caplog.text


def test_a_judge_is_not_asked_again(train_in, tmp_path):
    asked = []

    async def judge(completion_ids, trainer_state):
        asked.append(trainer_state.global_step)
        return [sum(ids) % 7 for ids in completion_ids]

    settings = {"reward_funcs": [judge], "eval_fraction": 0, "eval_steps": None}
    train_in("whole", **settings)
    asked.clear()
    train_in("resumed", resume_from_checkpoint=tmp_path / "whole/checkpoint-3", **settings)
    assert asked == [5]


@pytest.mark.parametrize("settings", [{}, EPISODES], ids=["single turns", "episodes"])
def test_a_signal_waits_for_the_batch_in_the_background(train_in, tmp_path, monkeypatch, settings):
    settings = settings | REMOTE | {"eval_fraction": 0, "eval_steps": None}
    whole = train_in("whole", **settings)
    generate = Remote.generate
    steps_done = [0]
    signalled = threading.Event()

    def held_until_the_signal(*args):
        if steps_done[-1] == 1 and threading.current_thread() is not threading.main_thread():
            assert signalled.wait(30)
        return generate(*args)

    class Interrupts(Callback):
        def on_step(self, metrics):
            if metrics["step"] == 1:
                steps_done.append(1)
            if metrics["step"] == 2:
                os.kill(os.getpid(), signal.SIGTERM)
                signalled.set()

    def hold_from_the_second_sync(self):
        sync(self)
        if steps_done[-1]:
            monkeypatch.setattr(Remote, "generate", held_until_the_signal)

    sync = Remote.sync
    monkeypatch.setattr(Remote, "sync", hold_from_the_second_sync)
    with pytest.raises(KeyboardInterrupt, match="SIGTERM"):
        train_in("stopped", callbacks=[Interrupts()], **settings)
    assert steps_kept(tmp_path / "stopped") == [2]
    assert train_in("stopped", resume_from_checkpoint=True, **settings) == whole


def test_a_signal_does_not_wait_for_a_hung_judge(train_in, tmp_path):
    hangs = [False]

    async def judge(completion_ids, trainer_state):
        if hangs[0] and trainer_state.global_step == 3:
            await asyncio.sleep(1e6)
        return [sum(ids) % 7 for ids in completion_ids]

    class Interrupts(Callback):
        def on_step(self, metrics):
            if metrics["step"] == 2:
                os.kill(os.getpid(), signal.SIGTERM)

    whole = train_in("whole", reward_funcs=[judge])
    hangs[0] = True
    with pytest.raises(KeyboardInterrupt, match="SIGTERM"):
        train_in("stopped", reward_funcs=[judge], callbacks=[Interrupts()])
    hangs[0] = False
    assert train_in("stopped", resume_from_checkpoint=True, reward_funcs=[judge]) == whole


def test_a_reward_that_fails_for_all_of_one_ranks_rows_costs_no_batch(two_ranks, model_dir, tmp_path):
    def fails_for_one_row(completion_ids, answer):
        if 0 in map(int, answer):
            raise ValueError("No zeros.")
        return [sum(ids) % 5 for ids in completion_ids]

    def work(folder, **settings):
        settings |= SETTINGS | EPISODES | {"environment": Chatter, "reward_funcs": [fails_for_one_row]}
        settings |= {"eval_fraction": 0, "eval_steps": None, "save_steps": 2, "max_steps": 5, "shuffle_dataset": False}
        settings["dataset"] = [{"prompt": f"Say {n}.", "answer": n} for n in (1, 2, 3, 4, 5, 0, 6, 7, 8, 9)]
        return lambda: trained(replace(ALGORITHM), model_dir, tmp_path / folder, **settings) and None

    two_ranks(work("whole"))
    two_ranks(work("resumed", resume_from_checkpoint=tmp_path / "whole/checkpoint-2"))
    assert outcome(tmp_path / "whole")["metrics"][2]["rewards/fails_for_one_row/failures"] == 4
    assert outcome(tmp_path / "resumed") == outcome(tmp_path / "whole")


def test_samples_outlast_a_broken_judge(train_in, tmp_path):
    broken_from = [99]

    async def judge(completion_ids, trainer_state):
        if trainer_state.global_step >= broken_from[0]:
            return "nonsense"
        return [sum(ids) % 7 for ids in completion_ids]

    whole = train_in("whole", reward_funcs=[judge])
    broken_from[0] = 3
    with pytest.raises(UserError, match="not a list"):
        train_in("stopped", reward_funcs=[judge])
    assert steps_kept(tmp_path / "stopped") == [3]
    broken_from[0] = 99
    assert train_in("stopped", resume_from_checkpoint=True, reward_funcs=[judge]) == whole


def positions(run):
    return [(line["step"], line["position"]) for line in run["samples"][0]]


def test_a_batch_whose_episodes_failed_is_played_again(train_in, tmp_path, caplog):
    resets = itertools.count()
    working_resets = [24]  # of three batches

    class Breaks(Chatter):
        def reset(self, answer):
            if next(resets) >= working_resets[0]:
                raise OSError("The service is down.")
            return super().reset(answer)

    settings = EPISODES | {"environment": Breaks, "eval_fraction": 0, "eval_steps": None}
    with pytest.raises(UserError, match="The service is down"):
        train_in("run", **settings)
    assert "The batch for step 4 is incomplete" in caplog.text
    working_resets[0] = 10**6
    resumed = train_in("run", resume_from_checkpoint=True, **settings)
    assert positions(resumed) == positions(train_in("whole", **settings))


@pytest.mark.parametrize("change", [{"max_staleness": 0}, {"temperature": 0.7}, {"reward_funcs": [judge]}], ids=min)
def test_other_flags_lose_no_rows(train_in, tmp_path, caplog, change):
    whole = train_in("whole")
    resumed = train_in("resumed", resume_from_checkpoint=tmp_path / "whole/checkpoint-3", **change)
    assert "their rows are sampled again" in caplog.text
    assert [line["prompt"] for line in resumed["samples"][0]] == [line["prompt"] for line in whole["samples"][0]]
    assert {line["policy_version"] for line in resumed["samples"][0] if line["step"] == 4} == {3}


def test_a_checkpoint_moves_between_layouts(two_ranks, model_dir, tmp_path):
    def work(folder, **settings):
        settings = SETTINGS | EVERY_RANK | {"reward_funcs": [judge], "optim": "sgd"} | settings
        return lambda: trained(replace(ALGORITHM), model_dir, tmp_path / folder, **settings) and None

    two_ranks(work("two", sharding="fsdp2"))
    start = tmp_path / "two/checkpoint-3"
    two_ranks(work("two again", sharding="fsdp2", resume_from_checkpoint=start))
    assert outcome(tmp_path / "two again") == outcome(tmp_path / "two")

    work("one", resume_from_checkpoint=start)()
    logs = [plain.read_lines(tmp_path / folder / "completions.jsonl") for folder in ("one", "two")]
    assert logs[0] == logs[1]
    torch.testing.assert_close(weights_in(tmp_path / "one"), weights_in(tmp_path / "two"), rtol=0, atol=1e-5)
