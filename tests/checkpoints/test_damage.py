"""Damage that leaves a file's size as it was, and logs that have lost lines."""

import json
import shutil
from contextlib import chdir
from pathlib import Path

import pytest

from algos import DPO, GRPO
from algos.export import export
from sharding import UserError
from tests import tiny
from tests.checkpoints.tools import ALGORITHMS, outcome, steps_kept, trained

TENSORS = "tensors-00000-000.safetensors"
REMAX = ALGORITHMS["remax"]


def flip_a_bit(path, position=None):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if position is None else position] ^= 1
    path.write_bytes(content)


def zero_4_kb(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(4096))


@pytest.fixture(scope="module")
def finished(model_dir, tmp_path_factory):
    """Seven steps, with checkpoints at 2, 4 and 6."""
    return trained(REMAX, model_dir, tmp_path_factory.mktemp("finished")).output_dir


@pytest.fixture
def folder(finished, tmp_path):
    """That run, stopped before it saved its model."""
    return shutil.copytree(finished, tmp_path / "run", ignore=shutil.ignore_patterns("model.safetensors"))


def test_a_flipped_bit_in_any_file_is_refused_by_resume_and_export(model_dir, folder, tmp_path):
    checkpoint = folder / "checkpoint-6"
    for path in sorted(checkpoint.iterdir(), key=lambda path: path.name != TENSORS):
        flip_a_bit(path)
        with pytest.raises(UserError, match=f"checkpoint-6 is not a complete checkpoint: .*{path.name}"):
            export(checkpoint, tmp_path / "exported")
        with pytest.raises(UserError, match=f"checkpoint-6 is not a complete checkpoint: .*{path.name}"):
            trained(REMAX, model_dir, folder, resume_from_checkpoint=checkpoint)
        flip_a_bit(path)


@pytest.mark.parametrize("key", ["format_version", "step", "manifest_checksum"])
def test_a_flipped_bit_in_the_manifest_is_damage_too(folder, tmp_path, key):
    manifest = folder / "checkpoint-6/policy_zoo.json"
    flip_a_bit(manifest, manifest.read_text().index(f'"{key}": ') + len(f'"{key}": '))
    with pytest.raises(UserError, match=r"not a complete checkpoint: its policy_zoo\.json"):
        export(manifest.parent, tmp_path / "exported")


@pytest.mark.parametrize("damage", [flip_a_bit, zero_4_kb])
def test_a_damaged_newest_checkpoint_is_skipped_with_a_warning(model_dir, finished, folder, caplog, capsys, damage):
    damage(folder / "checkpoint-6" / TENSORS)
    export(folder, folder.with_name("exported"))
    assert "Step 4 is in" in capsys.readouterr().out
    assert f"checkpoint-6 is not a complete checkpoint: {TENSORS} is damaged" in caplog.text

    caplog.clear()
    trained(REMAX, model_dir, folder, resume_from_checkpoint=True)
    [warning] = [record for record in caplog.records if "checkpoint-6 is not" in record.message]
    assert warning.levelname == "WARNING"
    assert outcome(folder) == outcome(finished)


def test_a_damaged_checkpoint_does_not_push_out_the_good_ones(model_dir, folder):
    flip_a_bit(folder / "checkpoint-6" / TENSORS)
    trained(REMAX, model_dir, folder, resume_from_checkpoint=True, save_steps=5, save_total_limit=1)
    assert steps_kept(folder) == [5, 6]


def test_a_damaged_best_checkpoint_does_not_become_the_final_model(model_dir, tmp_path, caplog):
    # The loss falls, so the highest is that of an early step.
    settings = {"metric_for_best_model": "loss", "greater_is_better": True, "max_steps": 4, "learning_rate": 1e-2}
    settings |= {"eval_fraction": 0, "eval_dataset": tiny.PAIRS}
    trained(DPO(), model_dir, tmp_path, **settings)
    last = outcome(tmp_path)["weights"]
    flip_a_bit(tmp_path / "checkpoint-2" / TENSORS)
    trained(DPO(), model_dir, tmp_path, resume_from_checkpoint=True, load_best_model_at_end=True, **settings)
    assert outcome(tmp_path)["weights"] == last
    assert "The final model is the last one, and not the best" in caplog.text


def test_each_ranks_file_has_a_checksum(two_ranks, model_dir, tmp_path):
    two_ranks(lambda: trained(DPO(), model_dir, tmp_path, max_steps=2).metrics)
    flip_a_bit(tmp_path / "checkpoint-2/tensors-00001-000.safetensors")

    def resume():
        with pytest.raises(UserError, match=r"tensors-00001-000.safetensors is damaged"):
            trained(DPO(), model_dir, tmp_path, resume_from_checkpoint=tmp_path / "checkpoint-2")

    two_ranks(resume)


def cut_within_step(path, step):
    content = path.read_bytes()
    path.write_bytes(content[: content.index(b'{"step": %d,' % step) + 20])


def change_a_digit(path, step):
    content = path.read_bytes()
    flip_a_bit(path, content.index(b'"reward": 0.', content.index(b'{"step": %d,' % step)) + len(b'"reward": 0.'))


def renumber(path, step):
    path.write_bytes(path.read_bytes().replace(b'{"step": %d,' % step, b'{"step": 9,', 1))


def drop_last_line_of_step(path, step):
    lines = path.read_bytes().splitlines(keepends=True)
    lines.remove([line for line in lines if json.loads(line)["step"] == step][-1])
    path.write_bytes(b"".join(lines))


@pytest.mark.parametrize(
    ("name", "damage", "lost"),
    [
        ("metrics.jsonl", lambda path: cut_within_step(path, 3), "steps 3 to 6"),
        ("metrics.jsonl", Path.unlink, "steps 0 to 6"),
        ("metrics.jsonl", lambda path: renumber(path, 1), "step 1"),
        ("metrics.jsonl", lambda path: drop_last_line_of_step(path, 2), "step 2"),  # its evaluation
        ("completions.jsonl", lambda path: cut_within_step(path, 5), "steps 5 to 6"),
        ("completions.jsonl", lambda path: [change_a_digit(path, step) for step in (2, 4)], "steps 2, 4"),
    ],
    ids=["cut", "gone", "renumbered", "no evaluation", "samples cut", "digits"],
)
def test_a_log_that_has_lost_lines_gives_a_warning_with_their_steps(model_dir, folder, caplog, name, damage, lost):
    damage(folder / name)
    trained(REMAX, model_dir, folder, resume_from_checkpoint=True)
    [warning] = [record for record in caplog.records if "truncated or damaged" in record.message]
    assert warning.levelname == "WARNING"
    assert f"{name} is truncated or damaged: it has lost lines of {lost}." in warning.message


def test_a_log_that_is_cut_after_the_checkpoint_has_lost_nothing(model_dir, finished, folder, caplog):
    for name in ("metrics.jsonl", "completions.jsonl"):
        cut_within_step(folder / name, 7)
    for _ in range(2):
        trained(REMAX, model_dir, folder, resume_from_checkpoint=True, save_steps=1)
    assert "damaged" not in caplog.text
    assert outcome(folder) == outcome(finished)


@pytest.mark.parametrize("is_cut", [False, True])
def test_format_1_opens_without_checksums_and_goes_on_in_format_2(tmp_path, caplog, is_cut):
    shutil.copytree(Path(__file__).with_name("format_1"), tmp_path, dirs_exist_ok=True)
    if is_cut:
        cut_within_step(tmp_path / "run/metrics.jsonl", 2)
        cut_within_step(tmp_path / "run/completions.jsonl", 1)
    with chdir(tmp_path):
        GRPO.main(["--config", "run/config.yaml", "--resume_from_checkpoint", "--save_steps", "2"])
    assert "Resuming after step 2" in caplog.text
    assert ("metrics.jsonl is truncated or damaged: it has lost lines of step 2." in caplog.text) == is_cut
    assert ("completions.jsonl is truncated or damaged: it has lost lines of step 1." in caplog.text) == is_cut
    for step, version in ((2, 1), (4, 2)):
        checkpoint = tmp_path / f"run/checkpoint-{step}"
        assert json.loads((checkpoint / "policy_zoo.json").read_text())["format_version"] == version
        export(checkpoint, tmp_path / f"exported-{step}")
