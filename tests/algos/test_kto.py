"""KTO's rows, its baseline, and its updates beside TRL's."""

import warnings

import pytest
import torch
from datasets import Dataset

from algos import KTO, UserError
from tests import plain, tiny
from tests.algos.test_against_trl import RATE, STEPS, assert_same_run, in_trl

pytestmark = pytest.mark.filterwarnings("ignore:.*rows are desirable")

ROWS = [
    {"prompt": pair["prompt"], "completion": pair["rejected" if n % 3 else "chosen"], "label": n % 3 == 0}
    for n, pair in enumerate(tiny.PAIRS)
]
METRICS = ["loss", "rewards/chosen", "rewards/rejected", "rewards/margins", "logps/chosen", "logps/rejected"]


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    """A reference under which these answers are less likely than under the policy, so that z is above 0."""
    model = tiny.make_model()
    with torch.no_grad():
        model.lm_head.weight *= 1.1
    folder = tmp_path_factory.mktemp("reference")
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "settings",
    [
        {"desirable_weight": 1.7, "undesirable_weight": 0.6, "beta": 0.3},
        {"max_length": 30},
        {"loss_type": "apo_zero_unpaired"},
    ],
    ids=str,
)
def test_kto_updates_as_trl_does(run, model_dir, other_model, tmp_path, settings):
    trl = pytest.importorskip("trl")
    config = trl.KTOConfig(**in_trl(tmp_path, per_device_train_batch_size=6, **settings))
    reference = type(tiny.make_model()).from_pretrained(other_model)
    trainer = trl.KTOTrainer(str(model_dir), reference, args=config, train_dataset=Dataset.from_list(ROWS))
    ours = run(
        KTO(**settings),
        dataset=Dataset.from_list(ROWS).shuffle(seed=config.seed),  # TRL's order
        ref_model=other_model,
        prompt_format="plain",
        prompts_per_step=6,
        max_steps=STEPS,
        learning_rate=RATE,
        max_tokens_per_microbatch=60,
    )
    has_baseline = "loss_type" not in settings
    assert ours.metrics[0]["kl"] > 0.1 if has_baseline else "kl" not in ours.metrics[0]
    assert_same_run(ours, trainer, [*METRICS, "grad_norm", "entropy", *(["kl"] if has_baseline else [])])


def test_held_out_pairs_are_evaluated_as_in_trl(run, model_dir, other_model, tmp_path):
    trl = pytest.importorskip("trl")
    pairs = Dataset.from_list(tiny.PAIRS)
    config = trl.KTOConfig(**in_trl(tmp_path, per_device_train_batch_size=12, per_device_eval_batch_size=12))
    reference = type(tiny.make_model()).from_pretrained(other_model)
    theirs = trl.KTOTrainer(str(model_dir), reference, args=config, train_dataset=pairs, eval_dataset=pairs).evaluate()
    ours = run(KTO(), eval_dataset=pairs, ref_model=other_model, prompt_format="plain", eval_chunk_size=5).metrics[0]
    assert ours["eval_kl"] > 0.1
    for name in [*METRICS, "kl"]:
        assert ours[f"eval_{name}"] == pytest.approx(theirs[f"eval_{name}"], rel=1e-4, abs=1e-4), name


def test_a_mismatched_answer_is_cut_to_the_models_context(run, tokenizer):
    rows = [
        {"prompt": "7" * 25, "completion": "1", "label": True},
        {"prompt": "8", "completion": "2" * 25, "label": False},
    ]
    policy, reference = (tiny.make_model("gpt2", max_position_embeddings=32) for _ in range(2))
    with torch.no_grad():
        reference.transformer.ln_f.weight *= 2
    first, second = (tokenizer.encode(row["prompt"]) for row in rows)
    short, long = (tokenizer.encode(row["completion"] + "</s>", add_special_tokens=False) for row in rows)
    with torch.no_grad():
        log_ratios = [
            (plain.logps(policy, prompt, answer) - plain.logps(reference, prompt, answer)).sum()
            for prompt, answer in [(first, long[: 32 - len(first)]), (second, short)]
        ]
    assert sum(log_ratios) > 0.1
    found = run(KTO(max_length=None), model=policy, ref_model=reference, dataset=rows, prompt_format="plain")
    assert found.metrics[0]["kl"] == pytest.approx(float(sum(log_ratios)) / 2, rel=1e-4)


def test_a_pair_is_two_rows_which_are_held_out_together(run, capsys):
    run(KTO(), eval_fraction=0.34, check=True, metric_for_best_model="rewards/margins")
    printed = capsys.readouterr().out
    assert "6 rows read, 6 kept, which make 12." in printed
    assert "8 rows to train on, 4 to evaluate on." in printed


def test_labels_in_a_table_train_as_booleans_do(run, tmp_path):
    spellings = ["TRUE", "false", "0", "1", " False", "FALSE"]
    lines = [f"{row['prompt']},{row['completion']},{label}" for row, label in zip(ROWS, spellings, strict=True)]
    (tmp_path / "rows.csv").write_text("\n".join(["Prompt,Reply,Good", *lines]))
    found = run(KTO(completion_column="reply", label_column="good"), dataset=tmp_path / "rows.csv", prompts_per_step=6)
    assert torch.equal(found.weights, run(KTO(), dataset=ROWS, prompts_per_step=6).weights)


@pytest.mark.parametrize("label", [None, "", "maybe", 2, -1, 0.5, [True]])
def test_any_other_label_is_a_bad_row(run, label):
    with pytest.raises(UserError, match="row 2 needs true, false, 1 or 0 as its 'label'"):
        run(KTO(), dataset=[ROWS[0], ROWS[1] | {"label": label}], check=True)


def test_an_answer_without_a_prompt_is_refused(run):
    with pytest.raises(UserError, match="row 1 has no prompt"):
        run(KTO(), dataset=[{"completion": "The answer is yes", "label": True}], check=True)


def test_a_step_with_one_kind_of_label_logs_nothing_of_the_other(run):
    with pytest.warns(UserWarning, match="step of one row"):
        desirable, undesirable = run(KTO(), dataset=ROWS, prompts_per_step=1, max_steps=2).metrics
    assert desirable.keys() & set(METRICS) == {"loss", "rewards/chosen", "logps/chosen"}
    assert undesirable.keys() & set(METRICS) == {"loss", "rewards/rejected", "logps/rejected"}


def test_unbalanced_labels_get_a_warning_unless_the_weights_make_up_for_them(run):
    with pytest.warns(UserWarning, match=r"2 rows are desirable and 4 are not. .* from 2 to 2\.67"):
        run(KTO(), dataset=ROWS, check=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*rows are desirable")
        run(KTO(desirable_weight=2.67), dataset=ROWS, check=True)
        run(KTO(undesirable_weight=0.5), dataset=ROWS, check=True)


def test_the_reference_is_precomputed_only_for_the_loss_without_a_baseline(run):
    with pytest.raises(UserError, match="Drop --precompute_ref_log_probs"):
        KTO(precompute_ref_log_probs=True)
    algorithm = KTO(loss_type="apo_zero_unpaired")
    found, expected = (run(algorithm, max_steps=2, precompute_ref_log_probs=value) for value in (True, False))
    assert plain.relative_error(found.weights, expected.weights) < 1e-4


def test_a_changed_label_refuses_a_resume(run):
    first = run(KTO(), dataset=ROWS, save_steps=1, max_steps=2).output_dir
    flipped = [ROWS[0] | {"label": False}, *ROWS[1:]]
    with pytest.raises(UserError, match="data set has changed"):
        run(KTO(), dataset=flipped, max_steps=2, resume_from_checkpoint=first / "checkpoint-1")
