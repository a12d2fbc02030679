"""`--check` with `--num_gpus` and `--gpu_memory`: what it refuses, what it suggests, and that a run agrees with it."""

import json
import re
import shlex
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from transformers import AutoConfig

from algos import DPO, GRPO, SFT, Evaluate, UserError
from algos.config.command_line import parse
from algos.config.resolution import check_settings
from algos.setup import api, memory_report, preflight
from algos.setup.memory_hardware import Hardware
from algos.setup.memory_planner import USABLE_SHARE, GpuRoom, MemoryPlan
from algos.setup.memory_search import FlagSearch
from benchmarks import memory_estimate_error, memory_table
from tests import tiny

DOCS = Path(__file__).parents[2] / "docs/memory.md"


@pytest.fixture(scope="module")
def llama_8b(tmp_path_factory, tokenizer):
    """A config and a tokenizer, with no weights."""
    folder = tmp_path_factory.mktemp("8b")
    config = memory_table.MODELS["8B"]
    type(config)(**config.to_dict() | {"max_position_embeddings": 1 << 22}).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def command(algorithm, flags):
    """Run with `flags` as they are typed, and return the run's MemoryBudget."""
    plans = []

    def noted(plan):
        plans.append(plan)
        return plan

    make_plan = preflight.Plan
    with patch.object(preflight, "Plan", lambda **fields: noted(make_plan(**fields))):
        api.run(*check_settings(algorithm, parse(algorithm, shlex.split(flags))))
    return plans[0].budget


@pytest.fixture
def check(llama_8b, jsonl, capsys, monkeypatch, tmp_path):
    """Returns the budget, the output, and the lines to paste by their titles."""
    monkeypatch.chdir(tmp_path)
    data = {
        GRPO: f"--dataset {jsonl(tiny.QUESTIONS, 'sums.jsonl')} --reward_funcs accuracy --reward_workers 0",
        DPO: f"--dataset {jsonl(tiny.PAIRS, 'pairs.jsonl')}",
    }
    data[Evaluate] = data[GRPO]
    data[SFT] = f"--dataset {jsonl([{'text': 'xz' * 30_000}] * 2, 'texts.jsonl')} --max_seq_length 128000"

    def check(flags, algorithm=GRPO):
        budget = command(algorithm, f"--model {llama_8b} {data[algorithm]} --check {flags}")
        output = capsys.readouterr().out
        return budget, output, dict(re.findall(r"^(.*)\. A rank takes .*\n    (--.*)", output, re.MULTILINE))

    return check


def paste(check, flags, algorithm=GRPO, title="The cheapest flags that fit"):
    """Add the line under `title` to `flags`, which must give the promised plan. Returns the line and both budgets."""
    given, output, offers = check(flags, algorithm)
    [(title, line)] = [(name, line) for name, line in offers.items() if name.startswith(title)]
    pasted, pasted_output, _ = check(f"{flags} {line}", algorithm)
    assert "It fits:" in pasted_output
    assert f"{title}. A rank takes {pasted.planner.estimate(pasted.plan).peak / 1e9:.1f} GB" in output
    return line, given, pasted


def test_one_process_plans_for_eight_gpus(check):
    budget, output, _ = check("--num_gpus 8 --sequence_parallel_size 4 --shard_group_size 4")
    assert "for each of 8 GPU(s) of 80 GB, in bf16 with --sharding fsdp2" in output
    assert re.search(r"weights +8.03 GB\n +optimizer +16.06 GB\n +gradients +8.03 GB", output)
    assert "It fits" in output
    assert budget.layout.on_gpu


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num_gpus 8 --sequence_parallel_size 3", "does not divide the 8 rank.*Give one of 1, 2, 4, 8"),
        ("--num_gpus 64 --sequence_parallel_size 64", "32 attention head.*Give one of 1, 2, 4, 8, 16, 32"),
        ("--num_gpus 6 --shard_group_size 4", "Give one of 1, 2, 3, 6"),
        ("--num_gpus 2 --sharding none", "has 2 ranks"),
        ("--num_gpus 6 --rollout vllm --vllm_tensor_parallel_size 4", "does not divide the 6 rank"),
        ("--num_gpus 2 --check false", "starts no ranks"),
        ("--gpu_memory 0", "above 0"),
        ("""--num_gpus 8 --parallelism_config '{"sp_size": 2, "dp_shard_size": 2}'""", "is for 4 ranks"),
    ],
)
def test_flags_are_checked_against_the_planned_ranks(check, flags, message):
    with pytest.raises(UserError, match=message):
        check(flags)


def test_batch_sizes_count_the_planned_ranks(check, tmp_path):
    (tmp_path / "zero.json").write_text(json.dumps({"train_batch_size": 32, "zero_optimization": {"stage": 2}}))
    budget, _, offers = check("--num_gpus 8 --gpu_memory 40 --deepspeed zero.json", DPO)
    assert budget.settings.training.prompts_per_step == 32
    assert "--sharding zero3" in offers["The cheapest flags that fit"]


@pytest.mark.parametrize(
    ("algorithm", "flags", "expected", "absent"),
    [
        (DPO, "--num_gpus 8 --sharding ddp --activation_offloading", "size 8 --activation_offloading false", "cpu_"),
        (GRPO, "--num_gpus 8 --max_completion_length 200000", "--activation_offloading true", "sequence_parallel"),
        (GRPO, "--num_gpus 8 --rollout vllm --max_completion_length 100000", "--vllm_enable_sleep_mode true", "offl"),
        (DPO, "--gpu_memory 16 --load_in_4bit", "--gradient_checkpointing", "--sharding"),
        (DPO, "--num_gpus 8 --ulysses_sequence_parallel_size 2", "--sequence_parallel_size 1", "--sharding"),
        (GRPO, "--num_gpus 8 --gpu_memory 40 --max_completion_length 16000", "generation false", "cpu_"),
        (Evaluate, "--num_gpus 2 --gpu_memory 24", "--gather_for_generation false", "checkpointing"),
    ],
)
def test_the_pasted_line_fits_with_the_memory_that_was_promised(check, algorithm, flags, expected, absent):
    line, _, _ = paste(check, flags, algorithm)
    assert expected in line
    assert absent not in line


@pytest.mark.parametrize(
    ("recipe", "flags"),
    [
        ("fsdp: full_shard offload", "--num_gpus 2 --gpu_memory 24"),
        ("fsdp: no_shard\nparallelism_config: {dp_replicate_size: 8}", "--num_gpus 8"),
        ("deepspeed: zero.json", "--num_gpus 8"),
    ],
)
def test_a_line_keeps_what_it_needs_of_a_recipe(check, tmp_path, recipe, flags):
    sizes = {"train_batch_size": 8, "train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 2}
    sizes |= {"sequence_parallel_size": 2, "data_parallel_size": 4}
    (tmp_path / "zero.json").write_text(json.dumps(sizes | {"zero_optimization": {"stage": 3}}))
    (tmp_path / "recipe.yaml").write_text(recipe)
    _, given, pasted = paste(check, f"--config recipe.yaml {flags}", SFT)
    assert pasted.settings.training == given.settings.training


def test_trls_settings_count_the_planned_ranks(check):
    flags = """--fsdp hybrid_shard --per_device_train_batch_size 32 --accelerator_config '{"split_batches": true}'"""
    _, given, pasted = paste(check, f"--num_gpus 16 --sequence_parallel_size 2 {flags}", DPO)
    assert given.settings.sharder.shard_group_size == 8
    assert given.settings.training.prompts_per_step == pasted.settings.training.prompts_per_step == 32


@pytest.mark.parametrize(
    ("algorithm", "flags"),
    [
        (SFT, "--gpu_memory 11"),
        (GRPO, """--gpu_memory 12 --generation_kwargs '{"max_new_tokens": 100000}'"""),
    ],
)
def test_the_line_for_shorter_sequences_has_their_length(check, algorithm, flags):
    paste(check, flags, algorithm, "Sequences of up to")


def test_when_nothing_fits_it_says_what_would(check):
    flags = (
        "--num_gpus 4 --rollout vllm-server --vllm_server_base_url http://127.0.0.1:9 --per_device_train_batch_size 16 "
    )
    flags += """--max_completion_length 2000000 --parallelism_config '{"sp_size": 2, "dp_shard_size": 2}'"""
    given, output, offers = check(flags)
    assert "No flags fit this run" in output
    more_gpus, shorter = offers
    assert more_gpus == "It fits on 8 such GPUs"
    pasted, pasted_output, _ = check(f"{flags} {offers[more_gpus]}")
    assert "It fits:" in pasted_output
    assert pasted.settings.training == given.settings.training  # although TRL's batch size counts ranks

    length = int(re.search(r"completions of ([\d,]+)", shorter)[1].replace(",", ""))
    assert "It fits:" in check(f"{flags} {offers[shorter]}")[1]
    assert "No flags fit" in check(f"{flags} {offers[shorter]} --max_completion_length {length + 64}")[1]


def test_what_changes_the_result_is_offered_last_and_labelled(check):
    _, _, offers = check("--gpu_memory 8", DPO)
    line = offers["LoRA fits, but changes the result"]
    assert "It fits:" in check(f"--gpu_memory 8 {line}", DPO)[1]


def test_an_engine_that_cannot_hold_the_model_does_not_fit(check):
    _, output, offers = check("--num_gpus 8 --gpu_memory 16 --rollout vllm")
    assert "the engine's 4.8 GB cannot hold its 16.1 GB of weights" in output
    assert not offers


def test_an_engine_needs_the_cache_of_one_sequence_and_its_flags_choose_it(check):
    line, given, _ = paste(check, "--num_gpus 8 --vllm_gpu_memory_utilization 0.3 --max_completion_length 100000")
    assert given.engine.cache == pytest.approx(13.1e9, rel=0.01)
    assert "--rollout vllm --vllm_gpu_memory_utilization 0.41" in line


def test_the_output_says_what_the_plan_assumes(check):
    _, output, _ = check("--num_gpus 8")
    assert "The plan is for --rollout torch. vLLM draws other samples" in output
    assert "a plug-in Sharder may still refuse these flags" in output


def test_reward_models_are_counted(check, llama_8b, tokenizer, tmp_path):
    classifier = {"architectures": ["LlamaForSequenceClassification"], "num_labels": 1}
    config = AutoConfig.from_pretrained(llama_8b, **classifier)
    config.save_pretrained(tmp_path / "judge")
    tokenizer.save_pretrained(tmp_path / "judge")
    line, given, _ = paste(check, "--gpu_memory 36 --use_peft --reward_funcs judge")
    assert given.planner.estimate(given.plan).reference == pytest.approx(15.0e9, rel=0.01)
    assert "--offload_frozen_models true" in line


def test_advice_names_the_remedies_for_a_long_sequence_where_they_apply(check):
    advice = check("--num_gpus 8 --sequence_parallel_size 2")[0].advice()
    assert "--activation_offloading true\n  --sequence_parallel_size 4 (it was 2)" in advice
    advice = check("--num_gpus 8 --logprob_path plain --activation_offloading --load_in_4bit")[0].advice()
    assert "--sharding fsdp2" in advice
    assert "sequence_parallel" not in advice
    assert "activation_offloading" not in advice


def run_as_if_on_gpus(gpu_bytes, flags):
    """Real ranks and a real Sharder, which train on the CPU. Only the plan is told of GPUs."""

    def gpus(_, ranks):
        return Hardware(ranks=ranks.size, device=torch.device("cuda"), gpu_bytes=gpu_bytes)

    with patch.object(Hardware, "of", gpus):
        budget = command(SFT, flags)
    assert type(budget.sharder) is budget.layout.kind
    estimate = budget.planner.estimate(budget.plan)
    return budget.plan, estimate, budget.room.holds(estimate)


def test_a_run_on_two_ranks_takes_a_suggestion_and_plans_the_same(two_ranks, saved_model, jsonl, tmp_path):
    model = saved_model(num_hidden_layers=3, max_position_embeddings=2048)
    given = f"--model {model} --dataset {jsonl([{'text': 'xz' * 620}] * 2)} --max_steps 1 --use_cpu --bf16 false"
    given += " --max_length 2048"
    given += f" --sharding ddp --output_dir {tmp_path / 'run'} --overwrite_output_dir --write_report false --num_gpus 2"
    budget = command(SFT, f"{given} --check")
    search = budget.search()
    found = search.cheapest()
    suggestions = {}
    while found:  # on ever smaller GPUs
        suggestions.setdefault(str(found.flags), (search.room.gpu_bytes, found))
        search = replace(search, room=GpuRoom(0.999 * found.estimate.peak / USABLE_SHARE))
        found = search.cheapest()
    cheapest, *_, dearest = suggestions.values()
    assert list(dearest[1].flags) == ["sharding", "activation_offloading", "sequence_parallel_size", "cpu_offload"]

    for gpu_bytes, found in (cheapest, dearest):
        _, line = memory_report._Suggestions(budget, budget.settings.training)._offer("", found)
        outcomes = two_ranks(partial(run_as_if_on_gpus, gpu_bytes, f"{given} {line}"))
        assert outcomes == [(found.plan, found.estimate, True)] * 2


def test_a_remedy_is_taken_only_if_no_cheaper_ones_fit():
    def flags_for(tokens):
        planner = memory_table.planner_for("8B", "Full", 8, memory_table.one_sequence(tokens))
        search = FlagSearch(planner=planner, room=GpuRoom(80e9), sequence_parallel_sizes=lambda _: [1, 2, 4, 8])
        found = search.cheapest()
        return found.plan.checkpointing, *(f"{name} {value}" for name, value in found.flags.items())

    assert flags_for(4000) == (False,)
    assert flags_for(100_000) == (True,)
    assert flags_for(300_000) == (True, "activation_offloading True")
    assert flags_for(600_000) == (True, "activation_offloading True", "sequence_parallel_size 2")
    assert flags_for(3_000_000)[2:] == ("sequence_parallel_size 8", "cpu_offload True")


def test_a_pair_is_counted_whole_and_a_split_group_with_its_kept_prompt():
    work = memory_estimate_error.workload(prompt_tokens=8000, completions=2, completion_tokens=4000)
    planner = memory_table.planner_for("8B", "LoRA", 1, work)
    split = planner.estimate(MemoryPlan(12_000, True, 1))
    whole = replace(planner, workload=replace(work, whole_groups=True)).estimate(MemoryPlan(1024, True, 1))
    assert whole == planner.estimate(MemoryPlan(16_000, True, 1))
    alone = replace(planner, workload=replace(work, group_size=1)).estimate(MemoryPlan(12_000, True, 1))
    assert split.activations - alone.activations == pytest.approx(8000 * 32 * 2 * 1024 * (2 + 4), rel=0.01)


def test_the_docs_tables_are_the_calculated_ones():
    for table in memory_table.tables():
        assert table in DOCS.read_text(), "Paste the output of python -m benchmarks.memory_table."


def assert_close(found):
    assert 0.9 < found.estimated / found.measured < 1.2
    assert found.measured_on_host <= found.estimated_on_host <= 1.2 * found.measured_on_host


@pytest.mark.parametrize("name", ["Checkpointing, tiled, offloaded", "A kept prompt"])
def test_the_estimate_has_the_bytes_of_the_activations(name):
    assert_close(memory_estimate_error.compare(memory_estimate_error.ONE_RANK[name]))


def test_the_estimate_has_the_bytes_of_a_sequence_parallel_rank(two_ranks):
    case = memory_estimate_error.TWO_RANKS["2 sequence-parallel ranks"]
    assert_close(two_ranks(partial(memory_estimate_error.compare, case))[0])
