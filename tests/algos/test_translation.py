"""TRL's other spellings become our flags, a later layer wins, and all problems come in one error."""

import json
import os
import shlex
import warnings
from dataclasses import dataclass

import pytest
import yaml

from algos import DPO, GRPO, KTO, SFT, Evaluate, UserError, flag, train
from algos.config.command_line import parse
from algos.config.resolution import check_settings

pytestmark = pytest.mark.filterwarnings("ignore:TRL's settings")

SERVER = {"rollout": "vllm-server", "vllm_server_base_url": "http://127.0.0.1:8000"}


@pytest.fixture
def read(tmp_path):
    def read(flags="", file=None, algorithm=GRPO):
        arguments = shlex.split(flags)
        if file is not None:
            (tmp_path / "run.yaml").write_text(yaml.safe_dump(file))
            arguments += ["--config", str(tmp_path / "run.yaml")]
        return parse(algorithm, arguments)

    return read


def as_flags(settings):
    words = {name: value if isinstance(value, str) else json.dumps(value) for name, value in settings.items()}
    return " ".join(f"--{name} {shlex.quote(word)}" for name, word in words.items())


TRANSLATIONS = [
    ({"warmup_ratio": 0.1}, {"warmup_steps": 0.1}),
    ({"warmup_ratio": 0.1, "warmup_steps": 0}, {"warmup_steps": 0.1}),
    ({"warmup_ratio": 0.1, "warmup_steps": "5"}, {"warmup_steps": "5"}),
    ({"warmup_ratio": 0.0}, {}),
    ({"warmup_ratio": 0.1, "lr_scheduler_type": "constant"}, {"lr_scheduler_type": "constant"}),
    ({"torch_dtype": "bfloat16"}, {"save_dtype": "bfloat16", "bf16": True}),
    ({"dtype": "bfloat16", "bf16": "false"}, {"save_dtype": "bfloat16", "bf16": "false"}),
    ({"dtype": "float16"}, {"save_dtype": "float16"}),
    ({"dtype": "auto"}, {}),
    ({"model_init_kwargs": {"dtype": "float16"}}, {"save_dtype": "float16", "model_init_kwargs": None}),
    ({"use_vllm": True}, {"rollout": "vllm"}),
    ({"use_vllm": False, "vllm_mode": "server", "vllm_server_base_url": "http://a"}, {"rollout": "torch"}),
    ({"vllm_mode": "colocate"}, {}),
    ({"vllm_mode": "server", "vllm_server_host": "node-2"}, {}),
    ({"use_vllm": True, "vllm_mode": "colocate", "vllm_server_port": 9}, {"rollout": "vllm"}),
    ({"use_vllm": True, "vllm_mode": "server"}, SERVER),
    ({"use_vllm": True, "vllm_server_host": "0.0.0.0"}, SERVER),
    (
        {"use_vllm": True, "vllm_mode": "server", "vllm_server_host": "::1", "vllm_server_port": 81},
        SERVER | {"vllm_server_base_url": "http://[::1]:81"},
    ),
    ({"vllm_model_impl": "transformers"}, {"vllm_engine_kwargs": {"model_impl": "transformers"}}),
    ({"dataset_prompt_column": "007"}, {"prompt_column": "007"}),
    ({"evaluation_strategy": "epoch"}, {"eval_strategy": "epoch"}),
    ({"fsdp": "full_shard auto_wrap offload"}, {"sharding": "fsdp2", "cpu_offload": True}),
    (
        {"fsdp": True, "fsdp_config": {"fsdp_reshard_after_forward": False, "activation_checkpointing": True}},
        {"sharding": "fsdp2", "reshard_after_forward": False, "gradient_checkpointing": True},
    ),
    ({"train_sampling_strategy": "sequential"}, {}),
    ({"dataset_kwargs": {"add_special_tokens": False}}, {}),
    ({"top_k": -1, "min_p": None}, {"top_k": 0}),
    ({"reward_model_name_or_path": "a/b"}, {"reward_funcs": ["a/b"]}),
    ({"lora_target_modules": "q_proj,v_proj"}, {"lora_target_modules": ["q_proj", "v_proj"]}),
    ({"cosine_max_len": 9, "fp16": False, "use_liger_kernel": True, "disable_dropout": False}, {}),
]


@pytest.mark.parametrize(("given", "flags"), TRANSLATIONS, ids=[" ".join(given) for given, _ in TRANSLATIONS])
def test_a_spelling_means_the_same_in_a_file_and_in_a_command(read, given, flags):
    assert read(file=given) == flags
    assert read(as_flags(given)) == flags


def test_spellings_of_the_algorithms_that_do_not_sample(read):
    assert read("--max_seq_length 64", algorithm=SFT) == {"max_length": "64"}
    assert read("--train_sampling_strategy sequential", algorithm=SFT) == {"shuffle_dataset": False}
    assert read("--train_sampling_strategy sequential", algorithm=KTO) == {}
    with_sft = {"loss_type": ["simpo", "sft"], "loss_weights": [1, 0.5]}
    assert read("--loss_type simpo --cpo_alpha 0.5", algorithm=DPO) == with_sft
    assert read("--rpo_alpha 2", algorithm=DPO) == {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 2]}
    assert read("--dtype bfloat16", algorithm=Evaluate) == {"bf16": True}


def test_lists_on_the_command_line(read):
    assert read('--lora_target_modules "q_proj", "v_proj"') == {"lora_target_modules": ["q_proj", "v_proj"]}
    assert read("--lora_target_modules '.*[0-9]{1,2}.mlp'") == {"lora_target_modules": [".*[0-9]{1,2}.mlp"]}
    assert read("--eval_dataset a=x b=y --seed 1") == {"eval_dataset": ["a=x", "b=y"], "seed": "1"}
    assert read("--reward_funcs cosine --cosine_max_len 9")["reward_kwargs"] == {"cosine_max_len": 9}


def test_a_warm_up_over_the_whole_run_is_not_one_step(run):
    rates = [
        line["learning_rate"] for line in run(DPO(), warmup_ratio=1, lr_scheduler_type="linear", max_steps=4).metrics
    ]
    assert rates == [0, 0.25, 0.5, 0.75]


def test_split_batches_counts_the_rows_of_all_ranks(read, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    file = {"per_device_train_batch_size": 8, "accelerator_config": {"split_batches": True}}
    assert read(file=file) == {"per_device_train_batch_size": 2}


MIXTURE = {"dataset_mixture": {"datasets": [{"id": "org/a"}]}}
OVERRIDES = [
    ({"warmup_ratio": 0.1}, "--warmup_steps 0", {"warmup_steps": "0"}),
    ({"warmup_steps": 5}, "--warmup_ratio 0.2", {"warmup_steps": 0.2}),
    ({"torch_dtype": "bfloat16"}, "--dtype float32", {}),
    ({"save_dtype": "float32"}, "--torch_dtype float16", {"save_dtype": "float16"}),
    ({"use_vllm": True, "vllm_mode": "server", "vllm_server_port": 1}, "--rollout torch", {"rollout": "torch"}),
    ({"rollout": "auto"}, "--use_vllm false", {"rollout": "torch"}),
    ({"use_vllm": True, "vllm_server_base_url": "u"}, "--use_vllm false", {"rollout": "torch"}),
    ({"sharding": "ddp", "cpu_offload": False}, "--fsdp offload", {"sharding": "fsdp2", "cpu_offload": True}),
    ({"use_vllm": True}, "--vllm_mode server", SERVER),
    ({"use_vllm": True, "vllm_mode": "colocate"}, "--vllm_server_base_url u", {"vllm_server_base_url": "u"}),
    (SERVER | {"vllm_server_base_url": "http://old"}, "--vllm_server_port 8000", SERVER),
    ({"dataset_prompt_column": "a"}, "--prompt_column b", {"prompt_column": "b"}),
    ({"model_name_or_path": "a", "model_revision": "v2"}, "--model b", {"model_name_or_path": "b"}),
    ({"model": "a", "model_revision": "v2"}, "--model a", {"model_name_or_path": "a", "model_revision": "v2"}),
    ({"per_device_train_batch_size": 4}, "--prompts_per_step 2", {"prompts_per_step": "2"}),
    (
        {"gradient_accumulation_steps": 2, "steps_per_generation": 8},
        "--prompts_per_step 1",
        {"prompts_per_step": "1", "steps_per_generation": 4},
    ),
    ({"generation_batch_size": 16}, "--steps_per_generation 2", {"steps_per_generation": "2"}),
    ({"lr_scheduler_type": "a", "lr_scheduler_kwargs": {"b": 1}}, "--lr_scheduler_type c", {"lr_scheduler_type": "c"}),
    ({"generation_kwargs": {"top_k": 1, "stop": "a"}}, "--top_k 0", {"generation_kwargs": {"stop": "a"}, "top_k": "0"}),
    ({"lora_r": 1, "lora_alpha": 2}, """--peft_config '{"r": 4}'""", {"lora_alpha": 2, "peft_config": '{"r": 4}'}),
    ({"test_split_size": 100}, "--eval_fraction 0.1", {"eval_fraction": "0.1"}),
    ({"fsdp": "full_shard offload"}, "--sharding zero3", {"sharding": "zero3"}),
    ({"neftune_noise_alpha": 5}, "--neftune_noise_alpha none", {}),
    (MIXTURE, "--dataset b", {"dataset_name": "b"}),
    ({"dataset_mixer": {"org/a": 1}, "dataset_splits": ["train_prefs"]}, "--dataset b", {"dataset_name": "b"}),
    ({"dataset_name": "b"}, as_flags(MIXTURE), {"datasets": [{"path": "org/a", "weight": 1}], "mixture_seed": 0}),
]


@pytest.mark.parametrize(("file", "flags", "values"), OVERRIDES, ids=[flags[:30] for _, flags, _ in OVERRIDES])
def test_the_command_overrides_the_file_across_spellings(read, file, flags, values):
    assert read(flags, file) == values


@pytest.mark.parametrize(
    ("file", "flags"),
    [
        ({"save_dtype": "bfloat16"}, "--torch_dtype float32"),
        ({"warmup_steps": 5}, "--warmup_ratio 0.0"),
        ({"rollout": "vllm"}, "--use_vllm false"),
        ({"vllm_server_base_url": "u"}, "--use_vllm false"),
        ({"shuffle_dataset": False}, "--train_sampling_strategy random"),
        ({"eval_dataset": "e", "eval_fraction": "0"}, "--eval_fraction 0"),
    ],
)
def test_a_value_that_asks_for_nothing_leaves_our_flags_as_in_the_first_release(read, file, flags):
    assert read(flags, file) == file
    assert read(f"{as_flags(file)} {flags}").keys() == file.keys()


def test_no_rule_for_trls_settings_touches_the_flags_of_a_users_algorithm(read):
    @dataclass(kw_only=True)
    class Own(SFT):
        packing: bool = flag(False, "Its own")
        top_k: int = flag(5, "Its own")
        min_p: float | None = flag(0.1, "Its own")
        dtype: str = flag("", "Its own")
        warmup_ratio: float = flag(0.0, "Its own")
        model_revision: str = flag("", "Its own")
        model_init_kwargs: str = flag("", "Its own")
        lora_dropout: float = flag(0.0, "Its own")
        callbacks: str = flag("", "Its own")
        env: str = flag("", "Its own")

    file = {"top_k": -1, "min_p": None, "model_revision": "v2", "model_init_kwargs": "text", "lora_dropout": 0.5}
    file |= {"save_dtype": "float16", "warmup_steps": 3, "model_name_or_path": "a", "dataset_name": "d"}
    file["packing"] = True
    flags = {"dtype": "int8", "warmup_ratio": "7", "callbacks": "mine", "env": "chess", "model_name_or_path": "b"}
    with warnings.catch_warnings(action="error"):
        values = read(as_flags(flags), file, Own)
    assert values == file | flags
    algorithm, settings = check_settings(Own, values | {"packing": False})
    assert (algorithm.callbacks, settings.run.callbacks, settings.run.model_revision) == ("mine", None, None)


COUNTED = {"dataset_mixture": MIXTURE["dataset_mixture"] | {"test_split_size": 2000}, "eval_strategy": "epoch"}
SHARED_OUT = COUNTED | {"dataset_mixture": MIXTURE["dataset_mixture"] | {"test_split_size": 0.5}}


@pytest.mark.parametrize(
    ("file", "flags", "strategy", "size"),
    [
        (COUNTED, "", "no", None),
        (COUNTED, "--test_split_size 2", "epoch", "2"),
        (COUNTED, "--eval_fraction 0.1", "epoch", None),
        (COUNTED, "--dataset org/large", "epoch", 2000),
        (SHARED_OUT, "", "epoch", 0.5),
        (SHARED_OUT, "--test_split_size 0", "no", None),
        ({"dataset_name": "org/a", "eval_strategy": "steps", "eval_steps": 100}, "", "no", None),
        ({"dataset_name": "org/a", "eval_strategy": "steps"}, "--eval_steps 1", "steps", None),
        (None, "--eval_steps 500 --per_device_train_batch_size 4", "no", None),
        (None, "--eval_steps 500", None, None),
    ],
)
def test_a_recipe_does_not_ask_one_file_for_a_test_split(read, jsonl, file, flags, strategy, size):
    values = read(f"--dataset {jsonl([])} {flags}", file, DPO)
    assert (values.get("eval_strategy"), values.get("test_split_size")) == (strategy, size)


def test_the_best_model_has_the_lowest_loss_by_default_unless_that_is_on_samples(read):
    assert read("--load_best_model_at_end", algorithm=SFT)["metric_for_best_model"] == "loss"
    assert "metric_for_best_model" not in read("--load_best_model_at_end")


def test_packing_dropout_and_the_launchers_keys_are_in_the_block_and_nowhere_else(read):
    file = {"packing": True, "use_peft": True, "lora_dropout": 0.05, "num_processes": 7}
    with pytest.warns(UserWarning) as caught:
        check_settings(SFT, read("--model m --dataset d", file, SFT))
    [block] = caught
    named = [line.partition(" has no effect")[0].strip() for line in str(block.message).splitlines()[1:]]
    assert named == ["packing", "lora_dropout 0.05", "num_processes 7"]


def test_one_block_says_what_was_translated_and_ignored(read):
    file = {"torch_dtype": "bfloat16", "warmup_ratio": 0.1, "vllm_mode": "colocate", "use_liger_kernel": True}
    with pytest.warns(UserWarning) as caught:
        read("--dataset_prompt_column problem --do_train --no_disable_dropout --fp16 false --seed 1", file)
    assert [str(warning.message).splitlines()[1:] for warning in caught] == [
        [
            "  dataset_prompt_column -> --prompt_column problem",
            "  dtype bfloat16 -> --save_dtype bfloat16 --bf16 true (the weights train in float32)",
            "  warmup_ratio 0.1 -> --warmup_steps 0.1 (a share of the run)",
            "  vllm_mode colocate has no effect: as in TRL, it needs use_vllm",
            "  disable_dropout false has no effect: dropout stays off",
            "  These have no effect here: do_train, use_liger_kernel",
        ]
    ]


def test_env_sets_variables_and_shows_only_their_names(read, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "")
    with pytest.warns(UserWarning, match="env sets JUDGE_KEY$"):
        assert read(file={"env": {"JUDGE_KEY": "secret"}}) == {}
    assert os.environ["JUDGE_KEY"] == "secret"


def test_our_own_flags_and_the_other_ranks_say_nothing(read, monkeypatch):
    with warnings.catch_warnings(action="error"):
        read("--model m --warmup_steps 3 --rollout vllm --lora_target_modules q_proj v_proj")
        monkeypatch.setenv("RANK", "1")
        read("--warmup_ratio 0.1")


FAULTS = {
    "num_generatons": (4, "Did you mean num_generations?"),
    "wibble": (1, "no setting 'wibble'"),
    "load_in_8bit": (True, "Use --load_in_4bit"),
    "neftune_noise_alpha": (5, "--neftune_noise_alpha is not a setting"),
    "warmup_ratio": (2, "--warmup_ratio must be a number from 0 to 1"),
    "vllm_mode": ("remote", "one of colocate, server"),
    "temperature": (0, "--temperature must be above 0"),
    "top_p": (3, "--top_p must be at most 1"),
    "learning_rate": ("fast", "--learning_rate must be a number"),
    "seed": (-1, "--seed must be at least 0"),
    "load_best_model_at_end": (True, "needs --metric_for_best_model"),
    "max_steps": (0, "--max_steps must be at least 1"),
    "sharding": ("zero4", "no Sharder 'zero4'"),
    "callbacks": ("stop", "file.py:Class"),
}


@pytest.mark.parametrize("way", ["command", "file", "python"])
def test_every_problem_is_reported_at_once(read, way):
    faulty = {name: value for name, (value, _) in FAULTS.items()} | {"model": "m", "dataset": "d"}
    with pytest.raises(UserError) as error:
        if way == "python":
            train(GRPO(), **faulty)
        else:
            read(as_flags(faulty)) if way == "command" else read(file=faulty)
    heading, *lines = str(error.value).splitlines()
    assert heading == f"The settings have {len(FAULTS) + 1} problems:"
    for message in ["needs --reward_funcs", *(message for _, message in FAULTS.values())]:
        assert sum(message in line for line in lines) == 1, message


def test_bad_values_alone_are_reported_at_once_too(read):
    with pytest.raises(UserError, match=r"(?s)3 problems.*--beta.*--dataset_name is missing.*--max_steps"):
        check_settings(DPO, read("--model m --beta -1 --max_steps soon", algorithm=DPO))


def test_a_fault_is_not_followed_by_those_that_come_of_it(read):
    with pytest.raises(UserError, match=r"^--loss_type must be one of [^\n]*$"):
        check_settings(DPO, read("--model m --dataset d --loss_type a b --loss_weights 1 2", algorithm=DPO))


def test_unknown_rewards_are_among_the_problems(read):
    with pytest.raises(UserError, match=r"(?s)3 problems.*--beta.*'acuracy'.*'code' is not built in"):
        check_settings(GRPO, read("--model m --dataset d --beta -1 --reward_funcs acuracy format code"))


def test_missing_packages_are_among_the_problems(read, monkeypatch):
    for module in ("algos.config.resolution", "algos.report.trackers"):
        monkeypatch.setattr(f"{module}.find_spec", lambda name: None)
    values = read("--model m --dataset d --reward_funcs accuracy --use_vllm --report_to wandb")
    with pytest.raises(UserError, match=r"(?s)2 problems.*pip install wandb.*needs vLLM"):
        check_settings(GRPO, values)


def test_words_that_argparse_cannot_read_are_among_the_problems(read):
    with pytest.raises(UserError) as error:
        read("stray --model m --dataset d --seed --beta --wibble 1 2 --max_steps soon", algorithm=DPO)
    for message in ["5 problems", "'stray'", "--seed: expected", "--beta: expected", "'wibble'", "--max_steps must"]:
        assert message in str(error.value)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--use_vllm maybe", "true or false"),
        ("--use_vllm --vllm_server_port 70000", "from 1 to 65,535"),
        ("--use_vllm --vllm_server_host user:secret@host/path", "only a host's name"),
        ("--dtype int8", "one of auto, float32"),
        ("--dtype float16 --torch_dtype bfloat16", "given twice"),
        ("--fsdp everything", "takes true or any of"),
        ("--fsdp --fsdp_config absent.json", "must be a JSON object"),
        ("--optim sgd --optim_args momentum=0.9", "no momentum"),
        ("--max_seq_length 9", "no setting 'max_seq_length'"),
    ],
)
def test_a_bad_value_of_one_of_trls_settings_is_named(read, flags, message):
    with pytest.raises(UserError, match=message) as error:
        read(flags)
    assert "secret" not in str(error.value)
