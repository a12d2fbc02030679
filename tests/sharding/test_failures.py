"""An error in one rank ends all of them, with the first cause."""

import os
import random
from dataclasses import dataclass

import pytest

from algos import DPO, GRPO
from sharding import UserError
from sharding.errors import RankError
from tests import tiny
from tests.sharding.layouts import SPLIT, job


@pytest.fixture
def errors(two_ranks, model_dir, tmp_path):
    """What each rank ends with."""

    def errors(algorithm, **settings):
        return two_ranks.outcomes(job(algorithm, model_dir, tmp_path / "out", **settings))

    return errors


@pytest.mark.parametrize("sharding", SPLIT)
def test_a_reward_that_keeps_failing_in_one_rank_stops_both_with_a_checkpoint(errors, tmp_path, sharding):
    def reward(completion_ids, trainer_state):
        if trainer_state.global_step == 2 and os.environ["RANK"] == "1":  # which has two of the three rows
            raise KeyError("my own bug")
        return tiny.spread_reward(completion_ids)

    settings = {"reward_funcs": [reward], "reward_retry_seconds": 0, "sharding": sharding, "prompts_per_step": 3}
    for error in errors(GRPO(num_generations=2), **settings):
        assert isinstance(error, UserError)
        assert "my own bug" in str(error)
    assert (tmp_path / "out/checkpoint-2").exists()


def test_a_rank_that_waits_in_a_collective_is_ended(two_ranks, model_dir, tmp_path):
    @dataclass(kw_only=True)
    class Faulty(DPO):
        def loss(self, batch):
            return super().loss(batch) if os.environ["RANK"] == "0" else 1 / 0

    work = job(Faulty(), model_dir, tmp_path / "out", sharding="fsdp2")

    def logged():
        import sys

        sys.stderr = open(tmp_path / f"rank{os.environ['RANK']}.log", "w")  # noqa: SIM115
        work()

    first, second = two_ranks.outcomes(logged)
    two_ranks.close()
    assert (type(first), first.args, type(second)) == (ChildProcessError, (1,), ZeroDivisionError)
    assert "Rank 1 failed first" in (log := (tmp_path / "rank0.log").read_text())
    assert "ZeroDivisionError" in log


@pytest.mark.parametrize(
    "broken", ["sharding.state.save_pretrained.save_file", "sharding.backends.fsdp2._FSDP2Placement.whole"]
)
def test_a_save_that_fails_in_the_first_rank_leaves_no_rank_waiting(two_ranks, model_dir, tmp_path, broken):
    work = job(GRPO(num_generations=2), model_dir, tmp_path / "out", sharding="fsdp2", max_steps=1)

    def failing():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("sharding.state.save_pretrained.FILE_BYTES", 50_000)
            if os.environ["RANK"] == "0":
                patch.setattr(broken, lambda *_, **__: 1 / 0)
            work()

    first, second = two_ranks.outcomes(failing)
    assert (type(first), type(second)) == (ZeroDivisionError, RankError if "save_file" in broken else ChildProcessError)


def test_ranks_with_different_rows_are_refused(two_ranks, model_dir, tmp_path):
    def work():
        job(DPO(), model_dir, tmp_path / "out", dataset=tiny.PAIRS[int(os.environ["RANK"]) :: 2])()

    for error in two_ranks.outcomes(work):
        assert isinstance(error, UserError)
        assert "different data" in str(error)


def test_an_algorithm_that_draws_without_a_seed_is_refused(errors):
    @dataclass(kw_only=True)
    class Unseeded(DPO):
        def collect(self, step):
            return random.Random(os.environ["RANK"]).sample(step.rows, 3)

    assert all("needs a seed" in str(error) for error in errors(Unseeded()))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sharding": "none"}, "this launch has 2 ranks"),
        ({"sharding": "fsdp2", "shard_group_size": 3}, "does not divide the 2 rank(s). Give one of 1, 2"),
        ({"sharding": "ddp", "cpu_offload": True}, "use fsdp2 or zero1"),
        ({"sharding": "zero3", "shard_group_size": 2}, "use fsdp2"),
    ],
)
def test_a_layout_that_cannot_be_had_is_refused_before_anything_is_written(errors, tmp_path, settings, message):
    assert all(isinstance(error, UserError) and message in str(error) for error in errors(DPO(), **settings))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("module", "package", "settings"),
    [
        ("backends.zero", "deepspeed", {"sharding": "zero3"}),
        ("backends.registry", "bitsandbytes", {"load_in_4bit": True}),
    ],
)
def test_a_missing_extra_is_named(run, monkeypatch, module, package, settings):
    monkeypatch.setattr(f"sharding.{module}.find_spec", lambda _: None)
    with pytest.raises(UserError, match=rf"pip install '\.\[{package}\]'"):
        run(DPO(), **settings)
