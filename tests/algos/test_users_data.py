"""Files and rewards as users have them, through the whole run and through --check."""

import json
import math
import re

import pytest
from transformers import AutoTokenizer

from algos import DPO, GRPO
from sharding import Sharder, UserError
from tests import tiny

BROKEN = (
    '{"prompt": "a", "answer": "2"}\n{"prompt": "b", "answer": \n{"prompt": null}\n{"prompt": "c", "answer": "8"}\n'
)


@pytest.fixture
def seen_by_reward(run, tmp_path):
    """What a reward gets for each row of this file."""

    def seen_by_reward(name, content, **settings):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        seen = []

        def spy(prompts, answer):
            seen.extend(list(zip(prompts, answer, strict=True))[::2])
            return [0] * len(prompts)

        run(GRPO(num_generations=2), dataset=tmp_path / name, reward_funcs=[spy], prompts_per_step=9, **settings)
        return seen

    return seen_by_reward


@pytest.fixture
def checked(model_dir, tmp_path, capsys, monkeypatch):
    """What --check prints. It may neither load weights nor write."""
    monkeypatch.setattr(Sharder, "load_policy", None)

    def checked(algorithm, dataset, *flags):
        common = ["--model", model_dir, "--dataset", dataset, "--output_dir", tmp_path / "out", "--check"]
        algorithm.main(list(map(str, [*common, *flags])))
        assert not (tmp_path / "out").exists()
        return capsys.readouterr().out

    return checked


def test_a_spreadsheets_export_reaches_the_reward_as_text(seen_by_reward, caplog):
    text = (
        'Sums;\r\n;\r\n Question ;Answer\r\nAfter 006?;007\r\n"A café; the bill?";1.50\r\n;\r\nCode?;NA\r\nNone?;\r\n'
    )
    expected = [("After 006?", "007"), ("A café; the bill?", "1.50"), ("Code?", "NA"), ("None?", "")]
    assert seen_by_reward("a.csv", text.encode("utf-8-sig")) == expected
    assert "Prompts come from the column 'Question'." in caplog.text


def test_mixed_answers_keep_their_types(seen_by_reward):
    answers = [18, "007", "2024-01-05", None, 1.5, {"a": [1, "1"]}]
    seen = seen_by_reward("a.jsonl", "".join(json.dumps({"prompt": "q", "answer": x}) + "\n" for x in answers))
    assert [repr(answer) for _, answer in seen] == list(map(repr, answers))


def test_bad_rows_are_all_named_or_dropped_and_counted(seen_by_reward, model_dir, tmp_path, capsys, caplog):
    assert seen_by_reward("a.jsonl", BROKEN, skip_bad_rows=True) == [("a", "2"), ("c", "8")]
    assert "Of 4 training rows, dropped 2 because they are bad" in caplog.text
    with pytest.raises(SystemExit) as exit_, pytest.MonkeyPatch.context() as patch:
        patch.setattr(Sharder, "load_policy", None)
        GRPO.main(f"--model {model_dir} --dataset {tmp_path}/a.jsonl --reward_funcs accuracy".split())
    assert exit_.value.code == 2
    assert re.search(r"(?s)line 2 is not valid JSON.*line 3 has no 'prompt'.*--skip_bad_rows", capsys.readouterr().err)


def test_a_blank_gold_is_a_bad_row_for_accuracy(run):
    with pytest.raises(UserError, match="row 2 has no `answer` or `solution`"):
        run(
            GRPO(),
            dataset=[{"prompt": "a", "Solution": 0}, {"prompt": "b", "Solution": " "}],
            reward_funcs=["accuracy"],
        )


def test_pair_columns_are_found_in_any_case(checked, tmp_path):
    (tmp_path / "a.csv").write_text(
        "Prompt,Chosen,Rejected\nA prime?,Five.,Six.\nA fruit?,Fig.,Fig.\nA month?,May.,Red.\n"
    )
    output = checked(DPO, tmp_path / "a.csv", "--prompts_per_step", 1)
    assert "3 rows read, 2 kept" in output
    assert "Dropped 1 because chosen and rejected are identical" in output
    assert "'<s>[user]A prime?</s>[assistant]'\n  Answer 1: '[[Five.</s>]]'" in output
    assert "Steps: 6, of 1 rows each" in output
    assert re.search(r"Prompt tokens: min \d+, p50 \d+, p90 \d+, p99 \d+, max \d+", output)


def test_sharegpt_pairs_train_as_the_plain_ones_do(run, tmp_path):
    rows = [
        {"conversations": [{"from": "human", "value": row["prompt"]}]}
        | {name: {"from": "gpt", "value": row[side]} for name, side in (("good", "chosen"), ("bad", "rejected"))}
        for row in tiny.PAIRS
    ]
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=1))
    found = run(DPO(chosen_column="good", rejected_column="bad"), dataset=tmp_path / "a.json")
    assert found.weights.equal(run(DPO()).weights)


def test_long_prompts_are_dropped_and_counted(run, caplog):
    run(GRPO(), max_prompt_length=30)
    assert re.search(
        r"Of 6 training rows, dropped \d because the prompt is longer than --max_prompt_length", caplog.text
    )
    with pytest.raises(UserError, match="No training rows are left"):
        run(GRPO(), max_prompt_length=2)


@pytest.mark.parametrize(
    ("row", "settings", "expected"),
    [
        ({"prompt": "q"}, {}, "<s>[system]Be brief</s>[user]q</s>[assistant]"),
        ({"prompt": "q", "system": "Mine"}, {}, "<s>[system]Mine</s>[user]q</s>[assistant]"),
        (
            {"prompt": [{"role": "system", "content": "Mine"}, {"role": "user", "content": "q"}]},
            {},
            "<s>[system]Mine</s>[user]q</s>[assistant]",
        ),
        ({"prompt": "q"}, {"prompt_format": "plain"}, "<s>Be brief\n\nq"),
    ],
)
def test_the_system_prompt_and_the_rewards_form(run, tokenizer, row, settings, expected):
    def form(completions):
        return [isinstance(completion, type(row["prompt"])) for completion in completions]

    [sample, *_] = run(GRPO(), dataset=[row], system_prompt="Be brief", reward_funcs=[form], **settings).samples
    assert (tokenizer.decode(sample["prompt_ids"]), sample["reward"]) == (expected, 1)


def test_a_rows_tools_and_variables_reach_the_template(run, tokenizer):
    row = {"prompt": "q", "tools": '[{"name": "add"}]', "chat_template_kwargs": {"mood": "glad"}}
    template = "{{ tools[0].name if tools }} {{ mood }} {{ messages[0].content }}"
    [sample, *_] = run(GRPO(), dataset=[row], chat_template=template).samples
    assert tokenizer.decode(sample["prompt_ids"]) == "add glad q"


@pytest.mark.parametrize("special", [False, True])
def test_a_template_that_opens_the_think_tag(run, tmp_path, special):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=special)
    closing, model = tokenizer.convert_tokens_to_ids("</think>"), tiny.make_model("phi", vocab_size=len(tokenizer))
    model.lm_head.weight.data.zero_()
    model.lm_head.bias.data.fill_(-1e4)[[closing, 70]] = 0.0
    (tmp_path / "t.jinja").write_text(tiny.TEMPLATE + "{% if thinking and add_generation_prompt %}<think>\n{% endif %}")
    settings = {"chat_template": tmp_path / "t.jinja", "chat_template_kwargs": '{"thinking": true}'}
    found = run(
        GRPO(), model=model, tokenizer=tokenizer, reward_funcs=["think_format"], max_completion_length=2, **settings
    )
    assert {(s["completion_ids"] == [closing, 70], s["reward"]) for s in found.samples} == {(True, 1), (False, 0)}
    assert "thinking" in AutoTokenizer.from_pretrained(found.output_dir).chat_template
    assert tokenizer.chat_template == tiny.TEMPLATE


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"chat_template": "absent.jinja"}, "is no file"),
        ({"chat_template": "{{ messages"}, "chat template fails"),
        ({"chat_template": "{{ messages[-1].content }}", "system_prompt": "Be brief"}, "leaves the system prompt out"),
        ({"chat_template_kwargs": "thinking=true"}, "a JSON object"),
    ],
)
def test_a_template_that_cannot_work_is_refused(run, settings, message):
    with pytest.raises(UserError, match=message):
        run(GRPO(), **settings)


def test_a_missing_reward_and_what_a_function_logs(run):
    def mine(completions, trainer_state, log_metric, log_extra):
        log_metric("done", trainer_state.global_step)
        log_extra("size", list(map(len, completions)))
        return [None, 1, 0] * 3

    found = run(GRPO(num_generations=3), reward_funcs=[mine], max_steps=2, learning_rate=0.01)
    assert [s["advantage"] for s in found.samples[:3]] == pytest.approx([0, math.sqrt(0.5), -math.sqrt(0.5)], abs=1e-3)
    assert [(row["done"], row["rewards/mine/failures"]) for row in found.metrics] == [(0, 0), (1, 0)]
    assert all(sample["extras"] == {"size": len(sample["completion"])} for sample in found.samples)


@pytest.mark.parametrize(
    ("value", "settings", "cause"),
    [
        (None, {}, "No reward function gave a score"),
        (0, {"top_k": 1}, "Raise --temperature"),
        (0, {"max_completion_length": 1}, "Raise --max_completion_length"),
        (0, {"max_completion_length": 30}, "too hard or too easy"),
    ],
)
def test_a_run_that_learns_nothing_says_why(run, caplog, value, settings, cause):
    run(GRPO(), max_steps=2, learning_rate=0.01)
    assert "Nothing is being learned" not in caplog.text
    run(GRPO(), reward_funcs=[tiny.listed_reward(value)], max_steps=3, **settings)
    assert caplog.text.count("Nothing is being learned:") == 1
    assert cause in caplog.text


def test_check_tries_each_reward(checked, jsonl, tmp_path):
    (tmp_path / "mine.py").write_text("def blind(completions):\n    return [1] * len(completions)\n")
    output = checked(GRPO, jsonl(tiny.QUESTIONS), "--reward_funcs", "accuracy", f"{tmp_path}/mine.py:blind")
    assert "accuracy, on 6 rows: 1 for gold answers, 0 for a wrong one." in output
    assert re.findall(r"Warning: (\w+) gives both the same score", output) == ["blind"]


def test_check_estimates_memory(checked, jsonl, tmp_path, tokenizer):
    sizes = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "vocab_size": 32000}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 128}
    tiny.make_config(**sizes, **heads).save_pretrained(tmp_path / "7b")  # 6,738,415,616 weights
    tokenizer.save_pretrained(tmp_path / "7b")
    flags = (DPO, jsonl(tiny.PAIRS), "--model", tmp_path / "7b")
    full = " ".join(checked(*flags).split())
    assert "weights 26.95 GB reference 26.95 GB optimizer 53.91 GB gradients 26.95 GB" in full
    lora = " ".join(checked(*flags, "--use_peft").split())
    assert "weights 27.11 GB optimizer 0.32 GB gradients 0.16 GB" in lora
