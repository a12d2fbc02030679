"""A resume with other flags goes on, with a warning, wherever the stored state keeps its meaning."""

import json
from dataclasses import replace

import pytest
import xxhash
import yaml

from algos import DPO, GRPO, PPO, SFT
from sharding import UserError
from tests import plain, tiny
from tests.algos.test_generation_batches import ROWS, recording, trls_sizes
from tests.checkpoints.tools import outcome, trained

SAMPLING = GRPO(num_generations=2, max_completion_length=4)
PLAIN = {"eval_fraction": 0, "eval_steps": None, "max_steps": 4}


def resumed(first, second, model, folder, before=None, after=None, common=None):
    """Stops after step 2 of 4, and goes on in another folder. Returns the metrics of the steps."""
    common = PLAIN | (common or {})
    trained(first, model, folder / "first", **common | (before or {}))
    start = folder / "first/checkpoint-2"
    return trained(second, model, folder / "second", resume_from_checkpoint=start, **common | (after or {})).metrics


def test_a_longer_limit_takes_effect_at_once(model_dir, tmp_path, caplog):
    rows = resumed(SAMPLING, replace(SAMPLING, max_completion_length=12), model_dir, tmp_path)
    assert "goes on differently from its checkpoint, as --max_completion_length was 4 and is now 12" in caplog.text
    assert [row["completions/max_length"] > 4 for row in rows] == [False, False, True, True]
    assert outcome(tmp_path / "second")["metrics"][:2] == outcome(tmp_path / "first")["metrics"][:2]


@pytest.mark.parametrize(
    "settings", [{}, {"use_peft": True}, {"steps_per_generation": 3, "prompts_per_step": 2}], ids=str
)
@pytest.mark.parametrize("betas", [(0.0, 0.04), (0.04, 0.0)], ids=str)
def test_a_reference_can_come_or_go(model_dir, tmp_path, betas, settings):
    first, second = (replace(SAMPLING, beta=beta) for beta in betas)
    rows = resumed(first, second, model_dir, tmp_path, common=settings)
    assert ["kl" in row for row in rows] == [bool(betas[0])] * 2 + [bool(betas[1])] * 2
    if betas[1]:
        assert rows[2]["kl"] > 0  # from the policy as training began, and not as it was resumed


def test_an_adapters_base_is_still_checked_when_the_reference_goes(model_dir, saved_model, tmp_path):
    trained(replace(SAMPLING, beta=0.1), model_dir, tmp_path, use_peft=True, ref_model=saved_model(seed=2), **PLAIN)
    again = PLAIN | {"use_peft": True, "resume_from_checkpoint": True, "max_steps": 5}
    with pytest.raises(UserError, match="is not the one that"):
        trained(SAMPLING, saved_model(seed=1), tmp_path, **again)
    assert len(trained(SAMPLING, model_dir, tmp_path, **again).metrics) == 5


@pytest.mark.parametrize("given_at", ["before", "after"])
def test_an_adapters_reference_cannot_be_swapped(model_dir, saved_model, tmp_path, given_at):
    with_another = {given_at: {"ref_model": saved_model(seed=2)}}
    with pytest.raises(UserError, match="is not the one that"):
        resumed(DPO(), DPO(), model_dir, tmp_path, common={"use_peft": True, "max_steps": 2}, **with_another)


@pytest.mark.filterwarnings("ignore:lora_dropout")
def test_the_same_adapter_may_be_described_in_another_way(model_dir, tmp_path):
    before = {"peft_config": {"r": 4, "use_rslora": True, "lora_dropout": 0.1}}
    resumed(DPO(), DPO(), model_dir, tmp_path, before=before, after={"lora_r": 4, "use_rslora": True})
    assert outcome(tmp_path / "second") == outcome(tmp_path / "first")


def no_signal(completions):
    return [0.0] * len(completions)


def every_other_prompt(prompts, completion_ids):
    return [ids[0] * (len(str(prompt)) % 2) for prompt, ids in zip(prompts, completion_ids, strict=True)]


def test_samples_that_were_skipped_can_count_after_a_resume(model_dir, tmp_path):
    """Their advantage is 0. Compared with the moved weights, they would look like those of a faulty sampler."""
    common = {"prompts_per_step": 1, "steps_per_generation": 4, "learning_rate": 0.05, "warmup_steps": 0}
    common["reward_funcs"] = [every_other_prompt]
    rows = resumed(SAMPLING, replace(SAMPLING, beta=0.1), model_dir, tmp_path, common=common)
    assert max(row["sampling/sampling_logp_difference/max"] for row in rows[2:]) < 1e-4


def test_rows_that_were_drawn_as_replacements_do_not_shorten_the_run(model_dir, tmp_path):
    refilling = replace(SAMPLING, dynamic_sampling=True)
    common = {"dataset": ROWS, "max_steps": -1, "num_train_epochs": 1, "prompts_per_step": 2}
    common["reward_funcs"] = [no_signal]
    rows = resumed(refilling, replace(refilling, temperature=0.9), model_dir, tmp_path, common=common)
    whole = outcome(tmp_path / "first")["metrics"]
    assert [row["learning_rate"] for row in rows] == [row["learning_rate"] for row in whole]


def test_a_mixture_cannot_change_its_order_along_with_the_length_limit(model_dir, tmp_path):
    path = tmp_path / "pairs.jsonl"
    path.write_text("\n".join(map(json.dumps, tiny.PAIRS)))
    common = {"dataset": None, "datasets": [{"path": str(path)}], "mixture_seed": 0, "max_steps": 2}
    with pytest.raises(UserError, match="data set has changed"):
        resumed(DPO(), DPO(max_length=200), model_dir, tmp_path, after={"mixture_seed": 1}, common=common)


def test_other_batch_sizes_finish_the_epochs_with_each_row_once(model_dir, tmp_path, monkeypatch):
    steps = recording(GRPO, monkeypatch)
    settings = PLAIN | {"dataset": ROWS, "max_steps": -1, "num_train_epochs": 2, "save_steps": 1}
    trained(SAMPLING, model_dir, tmp_path / "small", **settings | {"prompts_per_step": 1})
    rows_in_order = [step[0][0] for step in steps]
    steps.clear()

    settings |= {"prompts_per_step": 3, "save_strategy": "epoch"}
    start = tmp_path / "small/checkpoint-2"
    rows = trained(SAMPLING, model_dir, tmp_path / "large", resume_from_checkpoint=start, **settings).metrics
    assert [len(step) // 2 for step in steps] == [3, 2, 3, 3, 1]
    assert [prompt for step in steps for prompt, _ in step[::2]] == rows_in_order[2:]
    assert (rows[3]["epoch"], rows[-1]["epoch"]) == (1, 2)

    trained(SAMPLING, model_dir, tmp_path / "again", resume_from_checkpoint=tmp_path / "large/checkpoint-4", **settings)
    assert outcome(tmp_path / "again") == outcome(tmp_path / "large")


@pytest.mark.parametrize(
    ("change", "sampled_steps"),
    [({"temperature": 0.5}, {1, 3}), ({"num_iterations": 1}, {1, 3, 4}), ({"epsilon": 0.1}, {1, 4})],
    ids=str,
)
def test_a_half_used_batch_is_kept_only_if_it_still_fits(model_dir, tmp_path, caplog, change, sampled_steps):
    reusing = replace(SAMPLING, num_iterations=3)
    resumed(reusing, replace(reusing, **change), model_dir, tmp_path)
    assert {row["step"] for row in plain.read_lines(tmp_path / "second/completions.jsonl")} == sampled_steps
    assert ("half-used batch" in caplog.text) == (3 in sampled_steps)


@pytest.mark.parametrize(
    ("first", "second", "after"),
    [
        (DPO(), DPO(beta=0.3, loss_type=["sigmoid", "sft"]), {}),
        (DPO(), DPO(loss_type=["simpo"]), {}),
        (DPO(max_length=90), DPO(max_length=90, truncation_mode="keep_end"), {}),
        (DPO(max_length=60), DPO(max_length=200), {}),
        (DPO(), DPO(), {"seed": 1, "lr_scheduler_type": "polynomial", "lr_scheduler_kwargs": {"power": 2}}),
    ],
)
def test_other_changes_warn(model_dir, tmp_path, caplog, first, second, after):
    long_answers = [row | {"chosen": "xq" * 40} for row in tiny.PAIRS]
    common = {"dataset": long_answers, "prompt_format": "plain", "data_seed": 0}
    rows = resumed(first, second, model_dir, tmp_path, after=after, common=common)
    assert len(rows) == 4
    assert "goes on differently" in caplog.text
    assert outcome(tmp_path / "second")["weights"] != outcome(tmp_path / "first")["weights"]


@pytest.mark.parametrize(
    ("first", "second", "common", "after", "message"),
    [
        (DPO(), DPO(), {"use_peft": True}, {"use_rslora": True}, "would make another model"),
        (DPO(), DPO(), {}, {"seed": 1}, "would point at other rows"),
        (
            SFT(max_length=200),
            SFT(),
            {"dataset": [{"text": "a b"}, {"text": "c d"}]},
            {"dataset": [{"text": "c d"}, {"text": "a b"}]},
            "data set has changed",
        ),
        (SAMPLING, replace(SAMPLING, beta=0.1), {"sync_ref_model": True}, {}, "holds no reference"),
        (DPO(loss_type=["simpo"]), DPO(), {"sync_ref_model": True}, {}, "holds no reference"),
        (
            PPO(max_completion_length=4),
            PPO(max_completion_length=4, value_model=tiny.make_model()),
            {},
            {},
            "--value_model was None",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:--ref_model and")
def test_a_change_that_spoils_the_state_is_refused(model_dir, tmp_path, first, second, common, after, message):
    with pytest.raises(UserError, match=message):
        resumed(first, second, model_dir, tmp_path, after=after, common=common | {"max_steps": 2})


def as_an_earlier_release_wrote_it(checkpoint, newer_flags):
    config = yaml.safe_load((checkpoint / "config.yaml").read_text())
    content = yaml.safe_dump({name: value for name, value in config.items() if name not in newer_flags}).encode()
    (checkpoint / "config.yaml").write_bytes(content)
    manifest = json.loads((checkpoint / "policy_zoo.json").read_text())
    for key in ("prompts", "start_without_reference", "manifest_checksum"):
        del manifest[key]
    manifest["files"]["config.yaml"] = len(content)
    manifest["checksums"]["config.yaml"] = xxhash.xxh3_128_hexdigest(content)
    manifest["manifest_checksum"] = xxhash.xxh3_128_hexdigest(json.dumps(manifest).encode())
    (checkpoint / "policy_zoo.json").write_text(json.dumps(manifest))


def test_a_flag_that_a_checkpoint_lacks_had_its_default(model_dir, tmp_path, caplog):
    """That run kept an epoch's last rows, which a new one with its command would not."""
    settings = PLAIN | trls_sizes(4, 2, prompts_per_step=None, use_peft=True)
    trained(SAMPLING, model_dir, tmp_path / "whole", dataloader_drop_last=False, **settings)
    start = tmp_path / "whole/checkpoint-2"
    as_an_earlier_release_wrote_it(start, {"dataloader_drop_last", "use_rslora", "use_adaptive_entropy", "data_seed"})
    trained(SAMPLING, model_dir, tmp_path / "resumed", resume_from_checkpoint=start, **settings)
    assert outcome(tmp_path / "resumed") == outcome(tmp_path / "whole")
    assert "goes on differently" not in caplog.text
    with pytest.raises(UserError, match="--use_rslora was None and is now True"):
        trained(SAMPLING, model_dir, tmp_path / "scaled", resume_from_checkpoint=start, use_rslora=True, **settings)
