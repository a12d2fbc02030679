"""A resumed run is the unbroken one."""

import json
import os
import random
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from algos import DPO, GRPO
from sharding import UserError
from tests import plain, tiny
from tests.checkpoints.kills import CASES, survives
from tests.checkpoints.tools import ALGORITHMS, MOVING, outcome, steps_kept, trained, weights_in
from tests.ranks import Pool
from tests.sharding.layouts import deepspeed_json

ROOT = Path(__file__).parents[2]
REUSING = ALGORITHMS["grpo"]


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_a_resume_after_kill_9_is_exact(case, model_dir, tmp_path):
    kind = ["any", "save"][(CASES.index(case) + 1) // 2 % 2]
    [(in_save, same)] = survives(case, str(model_dir), tmp_path, [kind], seed=0)
    assert same
    assert in_save or kind == "any"


def assert_resumes(algorithm, model, tmp_path, step=4, **settings):
    trained(algorithm, model, tmp_path / "whole", **settings)
    start = tmp_path / f"whole/checkpoint-{step}"
    result = trained(algorithm, model, tmp_path / "resumed", resume_from_checkpoint=start, **settings)
    assert outcome(tmp_path / "resumed") == outcome(tmp_path / "whole")
    assert result.metrics == plain.read_lines(tmp_path / "resumed/metrics.jsonl")
    assert steps_kept(tmp_path / "resumed") == [6]


@pytest.mark.parametrize("settings", [{}, MOVING, MOVING | {"use_peft": True}, {"optim": "sgd"}], ids=str)
def test_amid_reused_samples_and_with_a_moving_reference(model_dir, tmp_path, settings):
    assert_resumes(REUSING, model_dir, tmp_path, **settings)


@pytest.mark.parametrize("settings", [MOVING | {"offload_frozen_models": True}, {"use_peft": True}], ids=str)
def test_a_resume_in_bf16_is_exact(model_dir, tmp_path, settings):
    assert_resumes(REUSING, model_dir, tmp_path, bf16=True, **settings)


def test_precomputed_log_probs_and_a_trained_adapter_come_from_the_start(model_dir, tmp_path):
    config = LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False)
    get_peft_model(AutoModelForCausalLM.from_pretrained(model_dir), config).save_pretrained(tmp_path / "adapter")
    assert_resumes(DPO(precompute_ref_log_probs=True), tmp_path / "adapter", tmp_path)


def test_a_template_that_prints_the_time_keeps_the_runs(model_dir, tmp_path):
    assert_resumes(DPO(), model_dir, tmp_path, chat_template="{{ strftime_now('%S %f') }}" + tiny.TEMPLATE)


def test_a_signal_does_not_wait_for_a_hung_reward(model_dir, tmp_path):
    def hangs(completion_ids, trainer_state):
        if trainer_state.global_step == 1:
            os.kill(os.getppid(), signal.SIGTERM)
            time.sleep(1e6)
        return [len(ids) for ids in completion_ids]

    with pytest.raises(KeyboardInterrupt, match="SIGTERM"):
        trained(ALGORITHMS["remax"], model_dir, tmp_path, reward_funcs=[hangs], reward_timeout=1e5)
    assert steps_kept(tmp_path) == [1]


def test_a_resume_with_qlora_is_exact(saved_model, tmp_path):
    assert_resumes(DPO(), saved_model(hidden_size=64, intermediate_size=128), tmp_path, load_in_4bit=True)


def test_a_batch_that_was_sampled_ahead_is_kept(model_dir, tmp_path, monkeypatch):
    monkeypatch.setattr("examples.engine.SecondCopy.remote", True)
    assert_resumes(ALGORITHMS["remax"], model_dir, tmp_path, rollout="examples.engine:SecondCopy", max_staleness=1)


def test_rewards_that_draw_random_numbers_and_extra_rows(model_dir, tmp_path):
    def noisy(completions):
        return [round((random.random() + np.random.rand() + torch.rand(()).item()) / 4) for _ in completions]

    assert_resumes(replace(REUSING, num_iterations=1, dynamic_sampling=True), model_dir, tmp_path, reward_funcs=[noisy])


def layout(folder, sharding):
    """Small groups for ZeRO-3, so that there are several."""
    if not sharding.startswith("zero"):
        return {"sharding": sharding}
    path = Path(deepspeed_json(folder, int(sharding[-1])))
    path.write_text(
        json.dumps({"zero_optimization": json.loads(path.read_text())["zero_optimization"] | {"sub_group_size": 5000}})
    )
    return {"sharding": sharding, "deepspeed": str(path)}


@pytest.mark.parametrize(
    ("layouts", "lora"),
    [(("fsdp2", "none", "zero3"), False), (("zero3", "zero2", "fsdp2"), True), (("zero1", "ddp", "zero2"), False)],
    ids=str,
)
def test_one_run_over_three_layouts(two_ranks, saved_model, tmp_path, layouts, lora):
    model, settings = (
        saved_model(hidden_size=33, vocab_size=321, num_attention_heads=1, num_key_value_heads=1),
        MOVING | {"use_peft": lora},
    )
    trained(REUSING, model, tmp_path / "whole", **settings)
    for sharding, start in zip(layouts, (None, 2, 4), strict=True):
        own = settings | layout(tmp_path, sharding) | {"overwrite_output_dir": True}
        own["resume_from_checkpoint"] = start and tmp_path / f"broken/checkpoint-{start}"

        def work(own=own):
            trained(REUSING, model, tmp_path / "broken", **own)

        work() if sharding == "none" else two_ranks(work)
    found, expected = outcome(tmp_path / "broken"), outcome(tmp_path / "whole")
    assert found["samples"] == expected["samples"]
    assert [row["step"] for row in found["metrics"]] == [row["step"] for row in expected["metrics"]]
    torch.testing.assert_close(found["weights"], expected["weights"], rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("sharding", "offload"), [("fsdp2", False), ("zero2", True), ("zero3", False), ("zero3", True)]
)
def test_on_its_own_layout_a_sharded_run_is_bit_identical(two_ranks, model_dir, tmp_path, sharding, offload):
    settings = layout(tmp_path, sharding) | MOVING | {"cpu_offload": offload, "max_steps": 4}
    two_ranks(lambda: trained(DPO(), model_dir, tmp_path / "whole", **settings).metrics)
    start = tmp_path / "whole/checkpoint-2"
    two_ranks(lambda: trained(DPO(), model_dir, tmp_path / "resumed", resume_from_checkpoint=start, **settings).metrics)
    assert outcome(tmp_path / "resumed") == outcome(tmp_path / "whole")
    first, second = (path.stat().st_size for path in start.glob("tensors-*"))
    assert first == pytest.approx(second, rel=0.2)
    assert first + second == pytest.approx(4 * plain.weights(tiny.make_model()).nbytes, rel=0.05)


def test_a_mesh_writes_each_piece_once(model_dir, tmp_path, tmp_path_factory):
    with closing(Pool(4, tmp_path_factory)) as four:
        four(lambda: trained(DPO(), model_dir, tmp_path / "mesh", max_steps=3, shard_group_size=2).metrics)
    start = tmp_path / "mesh/checkpoint-2"
    trained(DPO(), model_dir, tmp_path / "alone", max_steps=3, resume_from_checkpoint=start)
    torch.testing.assert_close(weights_in(tmp_path / "alone"), weights_in(tmp_path / "mesh"), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("algorithm", "settings", "message"),
    [
        (GRPO(max_completion_length=4), {}, "the algorithm was DPO and is now GRPO"),
        (DPO(), {"optim": "sgd"}, "--optim was adamw and is now sgd, so the optimizer"),
        (DPO(), {"dataset": tiny.PAIRS[::-1]}, "the data set has changed"),
        (DPO(), {"system_prompt": "Be brief"}, "the data set has changed"),
        (DPO(), {"seed": 1, "data_seed": 3}, "--seed was 42 and is now 1 and --data_seed was None"),
        (DPO(), {"max_steps": 1}, "Raise --max_steps"),
        (DPO(), {"use_peft": True}, "is of another model"),
        (DPO(), {"ref_model": tiny.make_model(seed=1)}, "is not the one that"),
    ],
)
def test_another_run_is_named_and_refused_and_nothing_is_changed(model_dir, tmp_path, algorithm, settings, message):
    trained(DPO(), model_dir, tmp_path, max_steps=3)
    before = outcome(tmp_path), (tmp_path / "config.yaml").read_text()
    with pytest.raises(UserError, match=message):
        trained(algorithm, model_dir, tmp_path, resume_from_checkpoint=True, **settings)
    assert (outcome(tmp_path), (tmp_path / "config.yaml").read_text()) == before


def test_a_model_object_has_to_be_the_one_that_the_run_began_with(tokenizer, tmp_path):
    model, settings = tiny.make_model(), {"tokenizer": tokenizer, "resume_from_checkpoint": True}
    trained(DPO(), model, tmp_path, **settings)
    with pytest.raises(UserError, match="trained in place"):
        trained(DPO(), model, tmp_path, **settings)
    trained(DPO(), fresh := tiny.make_model(), tmp_path, **settings)
    assert torch.equal(plain.weights(fresh), plain.weights(model))


def test_a_run_can_be_made_longer_with_a_warning(model_dir, tmp_path, caplog):
    trained(DPO(), model_dir, tmp_path, max_steps=2)
    found = trained(DPO(), model_dir, None, max_steps=3, resume_from_checkpoint=tmp_path)
    assert [row["step"] for row in found.metrics if "loss" in row] == [1, 2, 3]
    assert "--max_steps was 2 and is now 3" in caplog.text


@dataclass(kw_only=True)
class Signalled(GRPO):
    """The last rank gets the signal in STOP_WITH during the fifth step, amid reused samples."""

    def loss(self, batch):
        self.calls = getattr(self, "calls", 0) + 1
        is_last = int(os.environ.get("RANK", 0)) + 1 == int(os.environ.get("WORLD_SIZE", 1))
        if self.calls == 5 and is_last and "STOP_WITH" in os.environ:
            os.kill(os.getpid(), int(os.environ.pop("STOP_WITH")))
        return super().loss(batch)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_in_one_rank_saves_on_all(two_ranks, model_dir, tmp_path, number):
    algorithm = Signalled(**vars(REUSING))

    def work(folder, stop=None):
        os.environ.update({"STOP_WITH": str(stop)} if stop and os.environ["RANK"] == "1" else {})
        try:
            trained(replace(algorithm), model_dir, tmp_path / folder, save_steps=0, resume_from_checkpoint=True)
        except KeyboardInterrupt as error:
            return str(error)

    assert two_ranks(lambda: work("broken", int(number))) == [f"Stopped by {number.name}."] * 2
    assert steps_kept(tmp_path / "broken") == [5]
    assert two_ranks(lambda: work("broken")) == two_ranks(lambda: work("whole")) == [None, None]
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "whole")


def test_the_command_that_sigterm_prints_resumes(model_dir, tmp_path, jsonl):
    (tmp_path / "mine.py").write_text(
        "import os, pathlib\nfrom tests.tiny import spread_reward\n"
        "def score(completion_ids, trainer_state):\n"
        "    if trainer_state.global_step == 2 and (flag := pathlib.Path('stop')).exists():\n"
        "        flag.unlink()\n        os.kill(os.getpid(), 15)\n"
        "    return spread_reward(completion_ids)\n"
    )
    flags = [
        "--model",
        str(model_dir),
        "--dataset",
        str(jsonl(tiny.QUESTIONS)),
        "--reward_funcs",
        f"{tmp_path}/mine.py:score",
    ]
    flags += shlex.split("--reward_workers 0 --max_steps 4 --max_completion_length 5 --learning_rate 1e-3 --use_cpu")
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}, "text": True}
    (tmp_path / "stop").touch()
    command = [sys.executable, "-m", "algos.grpo", *flags, "--output_dir", "my run; $x"]
    stopped = subprocess.run(command, capture_output=True, **options)
    assert (stopped.returncode, steps_kept(tmp_path / "my run; $x")) == (143, [2])
    assert "Traceback" not in stopped.stderr
    subprocess.run(shlex.split(stopped.stderr.splitlines()[-1]), check=True, **options)
    GRPO.main([*flags, "--output_dir", str(tmp_path / "whole")])
    assert outcome(tmp_path / "my run; $x") == outcome(tmp_path / "whole")


def test_the_format_1_fixture_resumes_and_exports(tmp_path, monkeypatch):
    """Two FSDP2 ranks wrote it amid reused samples, with a moving reference. It is never to be made again."""
    shutil.copytree(Path(__file__).with_name("format_1"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    assert not torch.equal(weights_in(tmp_path / "run/checkpoint-2"), weights_in(tmp_path / "model"))
    GRPO.main(["--config", "run/config.yaml", "--resume_from_checkpoint"])
    torch.testing.assert_close(weights_in(tmp_path / "run"), weights_in(tmp_path / "expected"), rtol=0, atol=1e-5)
    assert [row["step"] for row in plain.read_lines(tmp_path / "run/metrics.jsonl")] == [1, 2, 3, 4]
