"""Real launchers, and the settings that their configs and a DeepSpeed JSON stand for."""

import json
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import torch
import yaml
from accelerate import ParallelismConfig

from algos import DPO
from algos.config.command_line import parse
from algos.config.launcher import settings_for_launch
from algos.config.translation import as_mapping
from algos.trainer.batch_sizes import settle_batch_sizes
from sharding import UserError, parallelism_flags
from sharding.backends.registry import make_sharder
from sharding.backends.zero import engine_config
from sharding.distributed.ranks import Ranks
from sharding.options import SharderOptions
from tests import plain, tiny
from tests.ranks import LOOPBACK, free_port
from tests.sharding.layouts import Outcome

ROOT = Path(__file__).parents[2]
TRL_FLAGS = (
    "--learning_rate 5.0e-7 --num_train_epochs 1 --per_device_train_batch_size 2 --gradient_accumulation_steps 8 "
    "--gradient_checkpointing --logging_steps 25 --eval_strategy steps --eval_steps 50 --no_remove_unused_columns"
)


def launch(*commands):
    """Run the commands side by side, and return their outputs."""
    environment = os.environ | LOOPBACK | {"PYTHONPATH": str(ROOT)}
    options = {"env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    processes = [subprocess.Popen([sys.executable, "-m", *command.split()], **options) for command in commands]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.terminate()
    assert not any(process.returncode for process in processes), "\n".join(outputs)
    return outputs


@pytest.mark.parametrize(("config", "sharding", "sequence_size"), [("fsdp2", "fsdp2", 1), ("ulysses", "zero3", 2)])
def test_a_trl_command_under_accelerate_is_sharded(model_dir, tmp_path, jsonl, config, sharding, sequence_size):
    (tmp_path / "data").mkdir()
    jsonl(tiny.PAIRS * (6 // sequence_size), "data/train.jsonl")
    jsonl(tiny.PAIRS[:2], "data/test.jsonl")
    [output] = launch(
        f"accelerate.commands.launch --config_file {ROOT}/examples/configs/{config}.yaml --num_processes 2 "
        f"--main_process_ip 127.0.0.1 --main_process_port {free_port()} -m algos.dpo --dataset_name {tmp_path}/data "
        f"--model_name_or_path {model_dir} --output_dir {tmp_path}/out {TRL_FLAGS}"
    )
    assert output.count(f"Sharding: {sharding} on 2 rank(s).") == 1
    assert f"--prompts_per_step {32 // sequence_size}" in output
    assert yaml.safe_load((tmp_path / "out/config.yaml").read_text())["sequence_parallel_size"] == sequence_size
    assert "in bf16, with gradient checkpointing on" in output
    for model in ("the policy", "a frozen model"):
        assert f"A rank holds 50% of {model}" in output
    assert [row["step"] for row in plain.read_lines(tmp_path / "out/metrics.jsonl")] == [0, 1, 2, 2]


def test_the_zero3_config_is_the_launched_one_without_sequence_parallelism():
    zero3, ulysses = (yaml.safe_load((ROOT / f"examples/configs/{n}.yaml").read_text()) for n in ("zero3", "ulysses"))
    del ulysses["parallelism_config"]
    assert zero3 == ulysses


def test_two_nodes_give_one_processs_result(alone, model_dir, tmp_path, jsonl):
    expected = alone(DPO(), dataset=jsonl(tiny.PAIRS))
    agent = f"torch.distributed.run --nnodes 2 --nproc-per-node 1 --master-addr 127.0.0.1 --master-port {free_port()}"
    command = f"-m algos.dpo --config {expected.folder}/config.yaml --output_dir {tmp_path}/out"
    first, second = launch(*(f"{agent} --node-rank {node} {command}" for node in (0, 1)))
    assert "Sharding: fsdp2 on 2 rank(s), chosen automatically" in first
    assert "Sharding" not in second
    Outcome(tmp_path / "out", []).assert_same(expected)


@pytest.fixture
def launched(monkeypatch, tmp_path):
    """The settings of a run under these variables, and with this DeepSpeed JSON."""

    def launched(variables="", config=None, **flags):
        for name, value in (pair.split("=") for pair in f"WORLD_SIZE=2 {variables}".split()):
            monkeypatch.setenv(name, value)
        if config is not None:
            (tmp_path / "ds.json").write_text(config if isinstance(config, str) else json.dumps(config))
            flags["deepspeed"] = tmp_path / "ds.json"
        return settings_for_launch({"model_name_or_path": "m", "dataset_name": "d", **flags})

    return launched


FSDP, DEEPSPEED = "ACCELERATE_USE_FSDP=true FSDP_VERSION=2", "ACCELERATE_USE_DEEPSPEED=true"


def sizes(**given):
    """The variables that `accelerate launch` exports for a parallelism_config."""
    all_sizes = dict.fromkeys(["dp_replicate", "dp_shard", "tp", "cp", "sp"], 1) | given
    return " ".join(f"PARALLELISM_CONFIG_{name.upper()}_SIZE={size}" for name, size in all_sizes.items())


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", {"sharding": "auto"}),
        ("ACCELERATE_MIXED_PRECISION=no", {"sharding": "ddp", "bf16": None}),
        (
            f"{FSDP} FSDP_OFFLOAD_PARAMS=true FSDP_RESHARD_AFTER_FORWARD=false FSDP_ACTIVATION_CHECKPOINTING=true",
            {"sharding": "fsdp2", "cpu_offload": True, "reshard_after_forward": False, "gradient_checkpointing": True},
        ),
        (f"{FSDP} PARALLELISM_CONFIG_DP_REPLICATE_SIZE=2 PARALLELISM_CONFIG_DP_SHARD_SIZE=4", {"shard_group_size": 4}),
        (f"{FSDP} WORLD_SIZE=8 {sizes(sp=2)}", {"sequence_parallel_size": 2, "shard_group_size": None}),
        (f"{FSDP} WORLD_SIZE=8 {sizes(sp=2, dp_shard=4)}", {"sequence_parallel_size": 2, "shard_group_size": None}),
        (f"{FSDP} WORLD_SIZE=8 {sizes(sp=2, dp_shard=2, dp_replicate=2)}", {"shard_group_size": 4}),
        (
            f"{DEEPSPEED} WORLD_SIZE=4 {sizes(sp=2, dp_replicate=2)}",
            {"sharding": "zero2", "sequence_parallel_size": 2, "shard_group_size": None},
        ),
        (
            f"{DEEPSPEED} ACCELERATE_DEEPSPEED_ZERO_STAGE=1 ACCELERATE_GRADIENT_ACCUMULATION_STEPS=4 "
            "ACCELERATE_GRADIENT_CLIPPING=0.5",
            {"sharding": "zero1", "gradient_accumulation_steps": 4, "max_grad_norm": 0.5},
        ),
    ],
)
def test_accelerates_config_becomes_flags(launched, variables, expected):
    assert launched(variables).flag_values().items() >= expected.items()


def test_a_deepspeed_json_becomes_flags_and_the_engine_gets_the_rest(launched):
    zero = {"stage": 3, "reduce_bucket_size": 1234, "sub_group_size": "auto", "offload_param": {"device": "cpu"}}
    config = {
        "zero_optimization": zero,
        "bf16": {"enabled": True},
        "fp16": {"enabled": "auto"},
        "gradient_clipping": 0.3,
        "train_batch_size": 24,
        "train_micro_batch_size_per_gpu": 3,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "betas": [0.8, 0.9], "eps": "auto"}},
        "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_num_steps": 7, "total_num_steps": 70}},
    }
    settings = launched(config=config)
    expected = {"sharding": "zero3", "bf16": True, "max_grad_norm": 0.3, "gradient_accumulation_steps": 4}
    expected |= {"learning_rate": 1e-4, "adam_beta2": 0.9, "adam_epsilon": 1e-8, "warmup_steps": 7, "max_steps": 70}
    assert settings.flag_values().items() >= expected.items()
    engine = engine_config(3, settings.sharder)
    assert engine["zero_optimization"] == {key: value for key, value in zero.items() if value != "auto"}
    assert engine["gradient_clipping"] == 0.3
    assert not engine.keys() & {"optimizer", "scheduler", "bf16", "train_batch_size"}


def test_a_flag_overrides_the_launch_config_with_a_warning(launched):
    with pytest.warns(UserWarning, match="--max_grad_norm 2.0 overrides the launch config's 0.3"):
        settings = launched(config={"gradient_clipping": 0.3, "zero_optimization": {"stage": 2}}, max_grad_norm="2")
    assert settings.sharder.max_grad_norm == 2


def test_context_parallelism_becomes_ulysses_with_a_warning(launched):
    with pytest.warns(UserWarning, match="cp_size is read as --sequence_parallel_size 2"):
        settings = launched(f"{FSDP} WORLD_SIZE=8 {sizes(cp=2, dp_shard=2, dp_replicate=2)}").sharder
    assert (settings.sequence_parallel_size, settings.shard_group_size) == (2, 4)


def test_the_flag_overrides_the_launchers_sequence_parallel_size(launched):
    with pytest.warns(UserWarning, match="--sequence_parallel_size 1 overrides the launch config's 2"):
        assert launched(f"{FSDP} {sizes(sp=2)}", sequence_parallel_size="1").sharder.sequence_parallel_size == 1


def test_the_engine_does_not_get_the_jsons_sequence_parallelism(launched):
    config = {
        "zero_optimization": {"stage": 1},
        "sequence_parallel_size": 4,
        "data_parallel_size": 2,
        "compile": {"deepcompile": True, "passes": ["autosp"]},
    }
    settings = launched(f"WORLD_SIZE=8 {sizes()}", config).sharder
    assert settings.sequence_parallel_size == 4
    assert not engine_config(1, settings).keys() & {"sequence_parallel_size", "data_parallel_size", "compile"}


@pytest.mark.parametrize(
    ("variables", "config", "flags"),
    [("", {"sequence_parallel_size": 4}, {}), (sizes(sp=4), {}, {}), ("", {}, {"sequence_parallel_size": 4})],
)
def test_the_ranks_of_a_sequence_count_once_in_a_batch_size(launched, variables, config, flags):
    config = config | {"train_batch_size": 12, "train_micro_batch_size_per_gpu": 3}
    training = launched(f"WORLD_SIZE=8 {variables}", config, **flags).training
    assert training.gradient_accumulation_steps == 2
    assert settle_batch_sizes(training, DPO(), 8, sequence_parallel_size=4).prompts_per_step == 12


@pytest.fixture
def recipe(launched, tmp_path):
    """The flags that a recipe and a command stand for, on 8 ranks."""

    def recipe(keys, command="", variables=""):
        launched(f"WORLD_SIZE=8 {variables}")
        (tmp_path / "recipe.yaml").write_text(json.dumps(keys))
        return parse(DPO, ["--config", str(tmp_path / "recipe.yaml"), *command.split()])

    return recipe


HYBRID = {"parallelism_config": {"sp_size": 2, "dp_shard_size": 2, "dp_replicate_size": 2, "sp_backend": "deepspeed"}}
SPLIT_BATCHES = {"per_device_train_batch_size": 8, "accelerator_config": {"split_batches": True}}


@pytest.mark.filterwarnings("ignore:TRL's settings")
@pytest.mark.parametrize(
    ("keys", "command", "variables", "expected"),
    [
        (HYBRID, "", "", {"sequence_parallel_size": 2, "shard_group_size": 4}),
        (HYBRID, "", DEEPSPEED, {"sequence_parallel_size": 2}),
        (HYBRID, "--sharding ddp", "", {"sharding": "ddp", "sequence_parallel_size": 2}),
        (HYBRID, "--sequence_parallel_size 4", "", {"sequence_parallel_size": "4", "shard_group_size": 4}),
        ({"parallelism_config": {"parallelism_config_cp_size": 4}}, "", "", {"sequence_parallel_size": 4}),
        ({"parallelism_config": {"dp_shard_size": 8}}, "", "", {}),
        ({"sequence_parallel_size": 2}, '--parallelism_config {"sp_size":4}', "", {"sequence_parallel_size": 4}),
        ({"ulysses_sequence_parallel_size": 4}, "", "", {"sequence_parallel_size": 4}),
        (SPLIT_BATCHES, "", sizes(sp=4), {"per_device_train_batch_size": 4}),
    ],
)
def test_a_recipes_parallelism_becomes_flags(recipe, keys, command, variables, expected):
    assert recipe(keys, command, variables) == expected


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"tp_size": 2}, "Tensor parallelism is not supported"),
        ({"sp_size": 2, "dp_shard_size": 2}, "is for 4 ranks"),
        ({"sp": 2}, "no field 'sp'"),
        ({"sp_size": 1.5}, "whole number"),
    ],
)
def test_a_recipes_parallelism_that_cannot_be_met_is_refused(recipe, config, message):
    with pytest.raises(UserError, match=message):
        recipe({"parallelism_config": config})


def test_every_field_of_accelerates_own_object_is_read():
    config = ParallelismConfig(sp_size=2, dp_shard_size=2, dp_replicate_size=2)
    flags = parallelism_flags(as_mapping("parallelism_config", config), 8, is_fsdp=True)
    assert flags == {"sequence_parallel_size": 2, "shard_group_size": 4}


def test_stage_0_is_ddp(launched):
    settings = launched(config={"gradient_clipping": 0.3, "zero_optimization": {"stage": 0}}).sharder
    assert (settings.sharding, settings.deepspeed, settings.max_grad_norm) == ("ddp", None, 0.3)


def test_sequence_parallelism_from_a_json_keeps_the_gradients_scale(on_ranks, alone, tmp_path):
    config = {"zero_optimization": {"stage": 2}, "sequence_parallel_size": 2, "data_parallel_size": 1}
    (tmp_path / "ds.json").write_text(json.dumps(config))
    sgd = {"optim": "sgd", "learning_rate": 0.01, "max_grad_norm": 0}
    found = on_ranks(DPO(), deepspeed=tmp_path / "ds.json", **sgd)
    assert yaml.safe_load((found.folder / "config.yaml").read_text())["sequence_parallel_size"] == 2
    found.assert_same(alone(DPO(), **sgd), within=1e-6)


def test_the_example_json_trains(same_as_alone):
    found = same_as_alone(DPO(), deepspeed=ROOT / "examples/configs/zero3.json")
    assert [rank["optimizer"] for rank in found.held] == pytest.approx([0.5, 0.5], abs=0.01)


@pytest.mark.parametrize(
    ("variables", "config", "message"),
    [
        ("ACCELERATE_USE_FSDP=true FSDP_VERSION=1", None, "FSDP1 is not supported"),
        ("ACCELERATE_USE_FSDP=true", None, "fsdp_version: 2"),
        ("ACCELERATE_MIXED_PRECISION=fp16", None, "mixed_precision: bf16"),
        (f"{DEEPSPEED} {sizes(sp=2, dp_shard=2)}", None, r"for 4 ranks \(dp_shard_size 2 x sp_size 2\), but this .* 2"),
        (f"{FSDP} {sizes(sp=2, cp=2)}", None, "both a cp_size and an sp_size"),
        (f"{FSDP} {sizes(sp=0)}", None, "sp_size must be a whole number"),
        (f"{DEEPSPEED} {sizes(sp=2)}", {"sequence_parallel_size": 4}, "contradicts the size 2"),
        ("", {"sequence_parallel_size": 2, "data_parallel_size": 2}, "is 4, but this launch has 2 ranks"),
        ("", {"sequence_parallel_size": True}, "sequence_parallel_size must be a whole number"),
        ("", {"tensor_parallel": {"autotp_size": 2}}, "no tensor parallelism"),
        ("", {"scheduler": {"type": "WarmupCosineLR", "params": {"cos_min_ratio": 0.1}}}, "ends at 0"),
        (f"{FSDP} PARALLELISM_CONFIG_TP_SIZE=2", None, "Tensor parallelism is not supported"),
        ("ACCELERATE_USE_MEGATRON_LM=true", None, "Megatron-LM is not supported"),
        ("", "{", "Cannot read the DeepSpeed config"),
        ("", "[]", "not a JSON object"),
        ("", {"zero_optimization": {"stage": 4}}, "no ZeRO stage 4"),
        ("", {"fp16": {"enabled": True}}, "Use bf16"),
        ("", {"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}, "Offload to cpu"),
        ("", {"optimizer": {"type": "Lamb"}}, "optimizer Lamb is not supported"),
        ("", {"train_batch_size": 7}, "train_batch_size 7"),
    ],
)
def test_what_cannot_be_met_is_refused(launched, variables, config, message):
    with pytest.raises(UserError, match=message):
        launched(variables, config)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["ddp", "fsdp2", "zero1", "zero2", "zero3"])
def test_a_sharder_on_every_gpu_of_the_node(name, model_dir, tmp_path, jsonl):
    """The conformance check in float32, and then a GPU's defaults, with and without offload."""
    if torch.cuda.device_count() < 2:
        pytest.skip("tests/gpu has the Sharders on one GPU")
    if name.startswith("zero"):
        pytest.importorskip("deepspeed")

    def on_gpus(command):
        torchrun = f"torch.distributed.run --master-addr 127.0.0.1 --master-port {free_port()} --nproc-per-node gpu"
        subprocess.run([sys.executable, "-m", *f"{torchrun} -m {command}".split()], check=True)

    on_gpus(f"sharding.conformance {name}")
    for offload in {False, name != "ddp"}:
        on_gpus(
            f"algos.dpo --model {model_dir} --dataset {jsonl(tiny.PAIRS)} --output_dir {tmp_path}/{offload} "
            f"--sharding {name} --cpu_offload {offload} --learning_rate 1e-3"
        )
        losses = [row["loss"] for row in plain.read_lines(tmp_path / f"{offload}/metrics.jsonl")]
        assert losses[-1] < losses[0] == pytest.approx(0.6931, abs=1e-3)


@pytest.mark.parametrize("name", ["fsdp2", "zero3"])
def test_the_timeout_reaches_the_groups_that_a_sharder_makes(two_ranks, name):
    def work():
        options = SharderOptions(sharding=name, shard_group_size=1 if name == "fsdp2" else None)
        with Ranks(timeout=77) as ranks, closing(make_sharder(options, ranks)) as sharder:
            if name == "fsdp2":
                groups = sharder.mesh.get_all_groups()
            else:
                groups = [sharder.deepspeed.utils.groups._get_data_parallel_group()]
            return {group._get_backend(ranks.device).options._timeout.total_seconds() for group in groups}

    assert two_ranks(work) == [{77}] * 2


def test_zeros_buckets_follow_the_model_unless_the_json_sets_them(two_ranks, model_dir, tmp_path):
    (tmp_path / "own.json").write_text(json.dumps({"zero_optimization": {"stage": 3, "prefetch_bucket_size": 123}}))

    def work():
        options = SharderOptions(sharding="zero3", deepspeed=str(tmp_path / "own.json"))
        with Ranks() as ranks, closing(make_sharder(options, ranks)) as sharder:
            sharder.load_policy(str(model_dir))
            engine = sharder.engine
            return (
                engine.zero_reduce_bucket_size(),
                engine.zero_max_live_parameters(),
                engine.zero_prefetch_bucket_size(),
            )

    layer = sum(weight.numel() for weight in tiny.make_model().model.layers[0].parameters())
    assert two_ranks(work) == [(layer, 2 * layer, 123)] * 2
