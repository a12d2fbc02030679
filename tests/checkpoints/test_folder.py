"""What is kept in output_dir, whatever happens to it."""

import json
import resource
import shutil
from contextlib import contextmanager
from dataclasses import dataclass

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from algos import DPO, RunError
from algos.export import main as export
from algos.outputs.checkpoints.manifest import Checkpoint
from sharding import UserError
from tests import plain, tiny
from tests.checkpoints.tools import outcome, steps_kept, trained, weights_in

IDS = torch.tensor([[1, 50, 60, 70]])


def doing(action, step):
    """A DPO, also by its name, that does something as this step begins."""

    def collect(self, now):
        if now.number == step:
            action()
        return now.rows

    return dataclass(kw_only=True)(type("DPO", (DPO,), {"collect": collect}))()


def test_a_checkpoint_is_json_and_safetensors_and_leaves_an_adapters_base_out(model_dir, tmp_path):
    trained(DPO(), model_dir, tmp_path, max_steps=2, lora_r=1)
    checkpoint = Checkpoint.open(tmp_path / "checkpoint-2")
    assert {path.suffix for path in checkpoint.folder.iterdir()} == {".json", ".safetensors", ".yaml", ".jinja"}
    assert all("lora_" in name for name in checkpoint.shapes)
    assert checkpoint.tensor_files[0].stat().st_size < plain.weights(tiny.make_model()).nbytes / 5


def test_the_limit_keeps_the_newest_and_the_best_also_after_a_resume(model_dir, tmp_path):
    @dataclass(kw_only=True)
    class BestAtThree(DPO):
        def evaluate(self, step):
            return {"loss": abs(step._progress.global_step - 3)}

    settings = {"save_steps": 1, "eval_steps": 1, "save_total_limit": 2, "lr_scheduler_type": "constant_with_warmup"}
    settings |= {"metric_for_best_model": "loss", "resume_from_checkpoint": True}
    trained(BestAtThree(), model_dir, tmp_path, max_steps=5, **settings)
    assert steps_kept(tmp_path) == [3, 5]
    elsewhere = settings | {"resume_from_checkpoint": tmp_path, "load_best_model_at_end": True}
    trained(BestAtThree(), model_dir, tmp_path / "elsewhere", **elsewhere)
    assert torch.equal(weights_in(tmp_path / "elsewhere"), weights_in(tmp_path / "checkpoint-3"))
    trained(BestAtThree(), model_dir, tmp_path, load_best_model_at_end=True, **settings)
    assert steps_kept(tmp_path) == [3, 7]
    assert torch.equal(weights_in(tmp_path), weights_in(tmp_path / "checkpoint-3"))
    with pytest.raises(UserError, match="must be one of: eval_loss"):
        trained(BestAtThree(), model_dir, tmp_path / "other", metric_for_best_model="lost")


@pytest.mark.parametrize("name", ["tensors-00000-000.safetensors", "state.json", "policy_zoo.json"])
def test_a_truncated_checkpoint_is_skipped_or_refused(model_dir, tmp_path, caplog, name):
    trained(DPO(), model_dir, tmp_path)
    expected, file = outcome(tmp_path), tmp_path / "checkpoint-6" / name
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(UserError, match=f"not a complete checkpoint: .*{name}"):
        trained(DPO(), model_dir, tmp_path, resume_from_checkpoint=file.parent)
    trained(DPO(), model_dir, tmp_path, resume_from_checkpoint=True)
    assert "Resuming after step 4" in caplog.text
    assert "checkpoint-6 is not a complete checkpoint" in caplog.text
    assert outcome(tmp_path) == expected
    assert Checkpoint.open(file.parent).step == 6


def test_a_newer_format_is_refused_and_never_skipped(model_dir, tmp_path):
    trained(DPO(), model_dir, tmp_path, max_steps=4)
    (tmp_path / "checkpoint-4/policy_zoo.json").write_text(json.dumps({"format_version": 3}))
    with pytest.raises(UserError, match=r"has format 3, and this policy-zoo reads up to 2\. Upgrade"):
        trained(DPO(), model_dir, tmp_path, resume_from_checkpoint=True)


@contextmanager
def files_limited():
    """A function after which no file can grow beyond 100 kB."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        yield lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("full", ["checkpoint", "log"])
def test_a_full_disk_is_named_and_leaves_the_last_checkpoint_whole(model_dir, tmp_path, full):
    folder, log = tmp_path / "run", tmp_path / "run/metrics.jsonl"

    def fill_the_log():
        log.rename(tmp_path / "log")
        log.symlink_to("/dev/full")

    with files_limited() as limit, pytest.raises(RunError, match=r"Cannot write to .*(too large|No space).*Make room"):
        trained(doing(limit if full == "checkpoint" else fill_the_log, 3), model_dir, folder, save_total_limit=1)
    assert sorted(path.name for path in folder.iterdir() if path.is_dir()) == ["checkpoint-2"]
    if full == "log":
        (tmp_path / "log").replace(log)
    trained(DPO(), model_dir, folder, resume_from_checkpoint=True)
    trained(DPO(), model_dir, tmp_path / "whole")
    assert outcome(folder) == outcome(tmp_path / "whole")


def test_a_disk_that_is_full_in_one_rank_ends_both_in_order(two_ranks, model_dir, tmp_path):
    def work():
        with files_limited() as limit:
            trained(doing(limit if torch.distributed.get_rank() else list, 3), model_dir, tmp_path)

    for error in two_ranks.outcomes(work):
        assert isinstance(error, RunError), error
        assert "too large" in str(error)
    assert steps_kept(tmp_path) == [2]


def test_running_out_of_memory_names_the_settings_and_saves(model_dir, tmp_path):
    with pytest.raises(RunError, match=r"(?s)Out of memory.*--max_tokens_per_microbatch"):
        trained(doing(lambda: torch.empty(1 << 60, dtype=torch.uint8), 4), model_dir, tmp_path)
    assert steps_kept(tmp_path) == [2, 3]


@pytest.mark.parametrize("flag", ["overwrite_output_dir", "resume_from_checkpoint"])
def test_a_folder_that_is_in_use_is_refused(model_dir, tmp_path, flag):
    def intrude():
        with pytest.raises(UserError, match="Another run is using"):
            trained(DPO(), model_dir, tmp_path, **{flag: True})

    assert len(trained(doing(intrude, 3), model_dir, tmp_path).metrics) == 12


def test_a_resume_never_replaces_other_work_unasked(model_dir, tmp_path):
    trained(DPO(), model_dir, tmp_path / "saved")
    with pytest.raises(UserError, match=r"would replace .*checkpoint-6"):
        trained(DPO(), model_dir, tmp_path / "saved", resume_from_checkpoint=tmp_path / "saved/checkpoint-2")
    trained(DPO(), model_dir, tmp_path / "finished", save_steps=0)
    for start in (True, tmp_path / "saved"):
        with pytest.raises(UserError, match="holds an earlier run"):
            trained(DPO(), model_dir, tmp_path / "finished", resume_from_checkpoint=start)
    shutil.copytree(tmp_path / "saved/checkpoint-2", tmp_path / "finished/checkpoint-2")
    with pytest.raises(UserError, match="beside another run's"):
        trained(DPO(), model_dir, None, resume_from_checkpoint=tmp_path / "finished/checkpoint-2")
    with pytest.raises(UserError, match="holds a run of 7 steps"):
        trained(DPO(), model_dir, tmp_path / "saved", resume_from_checkpoint=True, max_steps=6)
    (tmp_path / "saved/model.safetensors.bak").touch()
    trained(DPO(), model_dir, tmp_path / "saved", resume_from_checkpoint=True)
    assert (tmp_path / "saved/model.safetensors.bak").exists()
    with pytest.raises(UserError, match="is a checkpoint"):
        trained(DPO(), tmp_path / "saved/checkpoint-2", tmp_path / "new")


def test_nodes_that_do_not_share_the_folder_are_told_before_training(two_ranks, model_dir, tmp_path):
    def work(**settings):
        with pytest.MonkeyPatch.context() as patch:
            (own := tmp_path / str(torch.distributed.get_rank())).mkdir(exist_ok=True)
            patch.chdir(own)
            return len(trained(DPO(), model_dir, "run", max_steps=2, **settings).metrics)

    assert all("Not every node sees run" in str(error) for error in two_ranks.outcomes(work))
    assert two_ranks(lambda: work(save_steps=0)) == [4, 4]


@pytest.mark.parametrize(
    ("kind", "overrides", "targets"),
    [
        ("llama", {"tie_word_embeddings": True}, None),
        ("mixtral", {}, None),
        ("gemma3", {}, None),
        ("llama", {}, ["all-linear"]),
        ("llama", {"tie_word_embeddings": True}, ["q_proj", "embed_tokens", "lm_head"]),
    ],
)
def test_export_gives_the_final_model(saved_model, tmp_path, kind, overrides, targets):
    trained(DPO(), saved_model(kind, **overrides), tmp_path / "run", max_steps=4, lora_target_modules=targets)
    expected = AutoModelForCausalLM.from_pretrained(tmp_path / "run")(IDS).logits
    for name, flags in (("as it is", []), ("merged", ["--merge"])):
        export([str(tmp_path / "run"), str(tmp_path / name), *flags])
        assert (tmp_path / name / "adapter_config.json").exists() == bool(targets and not flags)
        model = AutoModelForCausalLM.from_pretrained(tmp_path / name)
        torch.testing.assert_close(model(IDS).logits, expected, rtol=0, atol=1e-4 if targets and flags else 0)
        assert model.generation_config.eos_token_id == tiny.END_TOKENS or (targets and not flags)
        assert AutoTokenizer.from_pretrained(tmp_path / name).chat_template == tiny.TEMPLATE
    with pytest.raises(SystemExit, match="2"):
        export([str(tmp_path / "run"), str(tmp_path / "merged")])
