"""Callbacks, trackers, the model card and the Hub."""

import json
import os
import re
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock, create_autospec

import pytest
from huggingface_hub import HfApi, ModelCard

from algos import DPO, GRPO, Callback, RunError, UserError
from algos.report import hub, model_card, trackers
from tests import plain, tiny
from tests.sharding.layouts import job


class Notes(Callback):
    def __init__(self, last=None):
        self.seen, self.last = [], last

    def on_step(self, metrics):
        self.seen.append(f"step {metrics['step']}")
        return metrics.pop("step") == self.last  # which must not reach the run's own row

    def on_evaluate(self, metrics):
        self.seen.append(f"evaluate {metrics['step']}")

    def on_save(self, checkpoint):
        self.seen.append(checkpoint.name if (checkpoint / "policy_zoo.json").exists() else "a partial checkpoint")

    def on_end(self, output_dir):
        self.seen.append("end" if (output_dir / "model.safetensors").exists() else "no model")


def test_a_callback_sees_each_event_and_can_end_the_run(run):
    notes = Notes(last=3)
    run(DPO(), callbacks=[notes], max_steps=9, save_steps=2, eval_dataset=tiny.PAIRS[:2], learning_rate=0.01)
    last_events = ["step 3", "evaluate 3", "checkpoint-3", "end"]
    assert notes.seen == ["evaluate 0", "step 1", "step 2", "checkpoint-2", *last_events]
    with pytest.raises(UserError, match=r"algos\.Callback"):
        run(DPO(), callbacks=[print])


def test_all_ranks_end_when_the_first_ranks_callback_says(two_ranks, model_dir, tmp_path):
    def work():
        notes, settings = Notes(last=2), {"sharding": "fsdp2", "write_report": True, "report_to": "tensorboard"}
        job(GRPO(), model_dir, tmp_path / "run", callbacks=[notes], **settings)()
        return notes.seen

    assert two_ranks(work) == [["step 1", "step 2", "checkpoint-2", "end"], []]
    assert len(plain.read_lines(tmp_path / "run/final_completions.jsonl")) == 8
    assert len(list(tmp_path.glob("run/tensorboard/events*"))) == 1


def test_tensorboards_own_reader_reads_the_events(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    settings = {"max_steps": 5, "logging_steps": 2, "eval_dataset": tiny.PAIRS[:2], "learning_rate": 0.01}
    found = run(DPO(), report_to="tensorboard", **settings)
    events = EventAccumulator(str(found.output_dir / "tensorboard")).Reload()
    for tag, name, steps in (("train/loss", "loss", (2, 4, 5)), ("eval/loss", "eval_loss", (0, 5))):
        expected = {row["step"]: row[name] for row in found.metrics if name in row and row["step"] in steps}
        assert {event.step: event.value for event in events.Scalars(tag)} == pytest.approx(expected)


READ_BACK = """
import json, mlflow, sys
from trackio.sqlite_storage import SQLiteStorage
from algos import DPO, train
result = train(DPO(), model=sys.argv[1], dataset=sys.argv[2], output_dir="run", max_steps=1, use_cpu=True,
               report_to=["wandb", "trackio", "mlflow"], project="tests", run_name="one", write_report=False,
               hub_token=sys.argv[3])
[run] = mlflow.search_runs(experiment_names=["tests"], output_format="list")
[row] = SQLiteStorage.get_logs("tests", "one")
print(json.dumps([result.metrics[0]["loss"], run.data.metrics["train/loss"], row["train/loss"]]))
"""


def test_the_other_trackers_on_the_local_disk(model_dir, tmp_path, jsonl):
    local = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "true"}
    local |= {f"WANDB_{name}_DIR": str(tmp_path) for name in ("CACHE", "CONFIG", "DATA")}
    local |= {"TRACKIO_DIR": str(tmp_path / "trackio"), "MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri()}
    local |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_ALLOW_FILE_STORE": "true"}
    command = [sys.executable, "-c", READ_BACK, model_dir, jsonl(tiny.PAIRS), "hf_secret"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | local, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == pytest.approx([0.6931] * 3, abs=1e-3)
    [stored] = tmp_path.glob("run/wandb/offline-*/*.wandb")
    assert b"train/loss" in stored.read_bytes()
    assert b"HIDDEN" in stored.read_bytes()  # it has recorded the command line
    assert [path for path in tmp_path.rglob("*") if path.is_file() and b"hf_secret" in path.read_bytes()] == []


def test_trackio_is_given_its_space(run, monkeypatch):
    import trackio

    monkeypatch.setattr(trackio, "init", create_autospec(trackio.init))  # it sends nothing
    monkeypatch.setattr(trackio, "config", MagicMock())
    run(
        DPO(), report_to="trackio", run_name="a", trackio_space_id="b/c", trackio_bucket_id="b/d", hub_private_repo=True
    )
    trackio.init.assert_called_once_with(project="policy-zoo", name="a", space_id="b/c", bucket_id="b/d", private=True)


@pytest.mark.parametrize("token", ["hf_se\ncret", 12345, ["hf_secret"]])
def test_a_malformed_token_is_not_quoted(run, token):
    with pytest.raises(UserError, match="--hub_token must be") as raised:
        run(DPO(), hub_token=token)
    assert not re.search("cret|12345", str(raised.value))


def test_a_missing_tracker_is_named_first_and_one_that_fails_costs_a_warning(run, monkeypatch, caplog):
    def down(*_, **__):
        raise ConnectionError("down")

    monkeypatch.setattr("accelerate.tracking.TensorBoardTracker.log", down)
    assert len(run(DPO(), report_to="tensorboard", max_steps=3, logging_steps=1, learning_rate=0.01).metrics) == 3
    assert caplog.text.count("tensorboard has missed") == 1
    monkeypatch.setattr(trackers, "find_spec", lambda _: None)
    with pytest.raises(UserError, match="pip install wandb"):
        run(DPO(), report_to="wandb", model="absent/model")


def test_the_card_is_valid_and_holds_no_local_path(run, model_dir, jsonl, tmp_path):
    folder = run(DPO(beta=0.3), model=model_dir, dataset=jsonl(tiny.PAIRS), lora_r=2, max_steps=2).output_dir
    card = ModelCard.load(folder / "README.md")
    assert (card.data.tags, card.data.library_name, card.data.base_model) == (["policy-zoo", "dpo"], "peft", None)
    assert "beta: 0.3" in card.text
    assert "Preference accuracy" in card.text
    assert str(tmp_path.parent) not in card.content
    assert [model_card._hub_id(name) for name in ("Qwen/Qwen3-0.6B", "<in memory>", "a`b")] == [
        "Qwen/Qwen3-0.6B",
        None,
        None,
    ]


@pytest.fixture
def client(monkeypatch):
    """It has the real client's signatures, and sends nothing."""
    client = create_autospec(HfApi, instance=True)
    client.create_repo.return_value = SimpleNamespace(repo_id="me/mine")
    monkeypatch.setattr(hub, "HfApi", lambda token: client)
    return client


def test_a_push_sends_the_model_and_the_card_alone(run, client):
    folder = run(GRPO(), push_to_hub=True, hub_model_id="mine", hub_private_repo=True, save_steps=1).output_dir
    client.create_repo.assert_called_once_with("mine", private=True, exist_ok=True)
    sent = client.upload_folder.call_args.kwargs
    assert (sent["repo_id"], sent["folder_path"]) == ("me/mine", folder)
    kept = {path.name for path in folder.iterdir() if path.name[0] != "."} - set(sent["allow_patterns"])
    assert kept == {"checkpoint-1", "completions.jsonl", "config.yaml", "metrics.jsonl"}


def test_a_missing_login_shows_before_training_and_a_failed_push_loses_nothing(run, client, tmp_path):
    client.upload_folder.side_effect = OSError("503")
    with pytest.raises(RunError, match="hf upload"):
        run(DPO(), push_to_hub=True, output_dir=tmp_path / "late")
    assert (tmp_path / "late/model.safetensors").exists()
    client.create_repo.side_effect = OSError("401")
    with pytest.raises(UserError, match="hf auth login"):
        run(DPO(), push_to_hub=True, output_dir=tmp_path / "early")
    assert not (tmp_path / "early").exists()


def test_nothing_is_published_that_the_user_did_not_mean(run, client, tmp_path):
    (tmp_path / "README.md").write_text("my notes")
    run(DPO(), push_to_hub=True, output_dir=tmp_path)
    assert "README.md" not in client.upload_folder.call_args.kwargs["allow_patterns"]
    client.repo_info.return_value = SimpleNamespace(private=False)
    with pytest.raises(UserError, match="exists and is public"):
        run(DPO(), push_to_hub=True, hub_private_repo=True)


def test_the_card_describes_the_best_model_if_that_is_the_final_one(run):
    settings = {"max_steps": 3, "eval_steps": 1, "eval_dataset": tiny.PAIRS[:3], "learning_rate": 0.01}
    found = run(DPO(), metric_for_best_model="loss", greater_is_better=True, load_best_model_at_end=True, **settings)
    card = (found.output_dir / "README.md").read_text()
    assert "for 1 steps" in card
    assert "steps 0 and 1" in card
