"""A Sharder or a Rollout adds flags through its `options_class`."""

import sys
from dataclasses import dataclass
from types import ModuleType

import pytest
import yaml

from algos import DPO, GRPO, UserError, flag
from algos.config.command_line import parse
from examples.engine import SecondCopy
from rollout import RolloutOptions
from sharding import Ranks, SharderOptions, make_sharder
from sharding.backends.replicated import Replicated
from tests import tiny

SHARDER = "flagged_plug_ins:FlaggedSharder"
ROLLOUT = "flagged_plug_ins:FlaggedRollout"


@pytest.fixture
def seen(monkeypatch):
    """Installs the plug-ins' module, and returns the values of their flags as they were built."""
    seen = {}

    @dataclass(frozen=True, kw_only=True)
    class BucketOptions(SharderOptions):
        bucket_mb: int = flag(25, "The size of a gradient bucket", minimum=1)

    class FlaggedSharder(Replicated):
        options_class = BucketOptions

        def __init__(self, options, ranks):
            super().__init__(options, ranks)
            seen["bucket_mb"] = options.bucket_mb

    @dataclass(frozen=True, kw_only=True)
    class EngineOptions(RolloutOptions):
        engine_name: str = flag("first", "What to call the engine")

    class FlaggedRollout(SecondCopy):
        options_class = EngineOptions

        def __init__(self, setup):
            super().__init__(setup)
            seen["engine_name"] = setup.options.engine_name

    @dataclass(frozen=True, kw_only=True)
    class ClashingOptions(SharderOptions):
        learning_rate: float = flag(1.0, "Taken by the trainer")

    class ClashingSharder(Replicated):
        options_class = ClashingOptions

    class UnrelatedOptionsSharder(Replicated):
        options_class = dict

    module = ModuleType("flagged_plug_ins")
    for plug_in in (FlaggedSharder, FlaggedRollout, ClashingSharder, UnrelatedOptionsSharder):
        setattr(module, plug_in.__name__, plug_in)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return seen


def test_flags_reach_the_plug_ins_from_the_command_and_again_from_the_stored_config(seen, model_dir, jsonl, tmp_path):
    command = f"--model {model_dir} --dataset {jsonl(tiny.QUESTIONS)} --reward_funcs length_penalty --reward_workers 0"
    size = "--max_steps 1 --prompts_per_step 1 --num_generations 2 --max_completion_length 3 --write_report false"
    plug_ins = f"--bucket_mb 7 --sharding {SHARDER} --rollout {ROLLOUT} --engine-name second"
    GRPO.main(f"{command} {size} {plug_ins} --use_cpu --output_dir {tmp_path}/first".split())
    assert seen == {"bucket_mb": 7, "engine_name": "second"}

    seen.clear()
    GRPO.main(f"--config {tmp_path}/first/config.yaml --output_dir {tmp_path}/second".split())
    assert seen == {"bucket_mb": 7, "engine_name": "second"}


def test_train_takes_a_plug_ins_flag_and_checks_it(seen, run):
    run(DPO(), sharding=SHARDER, bucket_mb="3")
    assert seen == {"bucket_mb": 3}
    with pytest.raises(UserError, match="--bucket_mb must be at least 1"):
        run(DPO(), sharding=SHARDER, bucket_mb=0)


def test_a_plug_in_that_is_given_the_base_options_gets_its_own_defaults(seen):
    with Ranks(use_cpu=True) as ranks:
        assert make_sharder(SharderOptions(sharding=SHARDER, seed=5), ranks).options.seed == 5
    assert seen == {"bucket_mb": 25}


def test_help_lists_the_flags_of_the_plug_in_that_is_named(seen, capsys):
    with pytest.raises(SystemExit):
        parse(DPO, ["--sharding", SHARDER, "--help"])
    assert "--bucket_mb" in capsys.readouterr().out


def test_a_plug_ins_flag_is_unknown_without_it(seen):
    with pytest.raises(UserError, match="There is no setting 'bucket_mb'"):
        parse(DPO, ["--bucket_mb", "7"])


def test_a_config_outlives_its_plug_in_with_a_warning(seen, tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text(yaml.safe_dump({"sharding": SHARDER, "bucket_mb": 7}))
    with pytest.warns(UserWarning, match="bucket_mb has no effect"):
        assert parse(DPO, ["--config", str(config), "--sharding", "none"]) == {"sharding": "none"}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("ClashingSharder", "adds --learning_rate, which is a flag already"),
        ("UnrelatedOptionsSharder", "must be a subclass of SharderOptions"),
    ],
)
def test_faulty_options_are_refused(seen, name, message):
    with pytest.raises(UserError, match=message):
        parse(DPO, ["--sharding", f"flagged_plug_ins:{name}"])
