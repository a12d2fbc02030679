"""SFT: the tokens that it trains on, its updates beside TRL's and plain torch's, and the commands around it."""

import json
from itertools import groupby

import pytest
import torch
from datasets import Dataset
from transformers import AutoTokenizer

from algos import SFT, UserError
from algos.config.command_line import parse
from rollout import ColumnLayout, Completion, Encoder, Group, Row, completions_of, share_trained_prefixes
from tests import plain, tiny
from tests.algos.test_against_trl import RATE, STEPS, assert_same_run, in_trl, trl
from tests.real_templates import tokenizer_for


def turns(*texts, system=None):
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *messages] if system else messages


SYSTEM = "Reply in few words, and be exact about each sum."
EXCHANGES = [(pair["prompt"], pair["chosen"]) for pair in tiny.PAIRS[:4]]
CHATS = [{"messages": turns(question, answer, "Sure?", "yes", system=SYSTEM)} for question, answer in EXCHANGES]
ROWS = {
    "chats": CHATS,
    "split chats": [{"prompt": row["messages"][:4], "completion": row["messages"][4:]} for row in CHATS],
    "long answers": [{"prompt": row["messages"][:2], "completion": row["messages"][2:]} for row in CHATS],
    "completions": [{"prompt": question, "completion": f" {answer}"} for question, answer in EXCHANGES],
    "texts": [{"text": f"{SYSTEM} {question} {answer}"} for question, answer in EXCHANGES],
}
# tiny.TEMPLATE, with the marks that TRL needs.
MARKED_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}{{ eos_token }}{% endgeneration %}{% else %}{{ m.content }}{{ eos_token }}"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)


@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        ("chats", {}),
        ("chats", {"assistant_only_loss": True}),
        ("chats", {"loss_type": "dft"}),
        ("chats", {"max_length": 85}),
        ("chats", {"max_length": 60, "truncation_mode": "keep_end"}),
        ("long answers", {"max_length": 30, "truncation_mode": "keep_end", "assistant_only_loss": True}),
        ("split chats", {}),
        ("split chats", {"completion_only_loss": False}),
        ("split chats", {"completion_only_loss": False, "assistant_only_loss": True}),
        ("long answers", {}),
        ("long answers", {"assistant_only_loss": True}),
        ("completions", {}),
        ("completions", {"completion_only_loss": False}),
        ("texts", {}),
    ],
    ids=str,
)
def test_it_updates_as_trl_does(run, model_dir, tmp_path, rows, settings):
    ours = run(
        SFT(log_token_accuracy=rows == "chats", **settings),
        dataset=ROWS[rows],
        prompt_format="plain",
        prompts_per_step=4,
        max_steps=STEPS,
        learning_rate=RATE,
        max_tokens_per_microbatch=150,
    )
    config = trl.SFTConfig(**in_trl(tmp_path, per_device_train_batch_size=4, **settings))
    tokenizer = tiny.make_tokenizer(MARKED_TEMPLATE)
    trainer = trl.SFTTrainer(
        str(model_dir), args=config, train_dataset=Dataset.from_list(ROWS[rows]), processing_class=tokenizer
    )
    names = ["loss", "grad_norm", "entropy", "num_tokens"]
    assert_same_run(ours, trainer, [*names, "mean_token_accuracy"] if rows == "chats" else names)


def test_eos_token_ends_texts_as_in_trl_and_is_saved(run, tokenizer, model_dir, tmp_path, caplog):
    sizes = {"prompts_per_step": 4, "max_steps": STEPS, "learning_rate": RATE}
    ours = run(SFT(), dataset=ROWS["texts"], eos_token="<pad>", **sizes)
    config = trl.SFTConfig(**in_trl(tmp_path, per_device_train_batch_size=4, eos_token="<pad>"))
    trainer = trl.SFTTrainer(str(model_dir), args=config, train_dataset=Dataset.from_list(ROWS["texts"]))
    assert_same_run(ours, trainer, ["loss", "num_tokens"])

    folder = ours.output_dir
    assert AutoTokenizer.from_pretrained(folder).eos_token == "<pad>" != tokenizer.eos_token
    assert tiny.PAD in json.loads((folder / "generation_config.json").read_text())["eos_token_id"]
    with pytest.raises(UserError, match="'<end>' is not in the tokenizer's vocabulary"):
        run(SFT(), dataset=ROWS["texts"], eos_token="<end>")
    assert "ordinary token" not in caplog.text
    run(SFT(), dataset=ROWS["texts"], eos_token="e")
    assert "'e' is an ordinary token" in caplog.text


def sequence_loss(model, sequences):
    return -torch.cat([plain.logps(model, ids[:1], ids[1:]) for ids in sequences]).mean()


@pytest.mark.parametrize("path", ["auto", "plain"])
def test_rows_with_different_shared_starts_give_the_plain_gradient(run, tokenizer, path):
    other = "Answer at length, and show all of your working."
    texts = [f"{SYSTEM} a", f"{other} b", f"{SYSTEM} a", "short", f"{other} cd", f"{SYSTEM} a and more"]
    found = run(SFT(), dataset=[{"text": text} for text in texts], prompts_per_step=6, logprob_path=path)
    sequences = [[*tokenizer.encode(text), tiny.EOS] for text in texts]
    found.assert_update(lambda model: sequence_loss(model, sequences))
    assert found.metrics[0]["num_tokens"] == sum(map(len, sequences))


@pytest.mark.parametrize(("assistant_only_loss", "times"), [(True, 1), (False, 2)])
def test_a_system_prompt_is_not_computed_for_each_row(run, tokenizer, assistant_only_loss, times):
    model = tiny.make_model()
    inputs = []
    model.get_input_embeddings().register_forward_hook(
        lambda _, ids, output: inputs.append(ids[0].flatten().tolist()) if output.requires_grad else None
    )
    run(SFT(assistant_only_loss=assistant_only_loss), model=model, dataset=CHATS, prompts_per_step=4)
    assert sum(tokenizer.decode(ids).count(SYSTEM) for ids in inputs) == times


def test_a_prefix_is_shared_only_as_far_as_the_masks_agree():
    ids = list(range(3, 43))
    masks = [[index != 5 for index in range(40)], [index not in (5, 20) for index in range(40)]]
    whole, rest = completions_of(share_trained_prefixes([Group([1], [Completion(ids, mask)]) for mask in masks]))
    assert whole.token_data["count"] == [2] * 5 + [0] + [2] * 14 + [1] * 20
    assert (rest.ids, rest.token_data["count"]) == (ids[20:], [0] + [1] * 19)


def encoded(columns, tokenizer, system_prompt=None, **flags):
    """The row's text with its trained tokens in braces, and its notes."""
    row = Row("line 1", columns, ColumnLayout.find(columns))
    group = SFT(**flags).encode(row, Encoder(tokenizer, system_prompt=system_prompt).for_row(row))
    [completion] = group.completions
    text = tokenizer.decode(group.prompt_ids)
    for is_trained, pairs in groupby(zip(completion.ids, completion.mask, strict=True), key=lambda pair: pair[1]):
        part = tokenizer.decode([token for token, _ in pairs])
        text += f"{{{part}}}" if is_trained else part
    return text, " ".join(row.notes)


ANSWERED = "<s>[user]Q</s>[assistant]{A</s>}"
THROUGHOUT = "<s>{[user]Q</s>[assistant]A</s>}"
ASSISTANT_ONLY = {"assistant_only_loss": True}


@pytest.mark.parametrize(
    ("columns", "flags", "expected", "note"),
    [
        ({"prompt": "Q", "completion": "A"}, {}, ANSWERED, ""),
        ({"Question": "Q", "Answer": "A"}, {}, ANSWERED, ""),
        ({"question": "Q", "answer": 7}, {}, ANSWERED.replace("A", "7"), ""),
        ({"problem": "Q", "solution": "A", "answer": "1"}, {}, ANSWERED, "'solution', and not on 'answer'"),
        ({"instruction": "Q", "input": "I", "output": "A"}, {}, ANSWERED.replace("Q", "Q\n\nI"), ""),
        ({"prompt": "Q", "completion": "B", "reply": "A"}, {"completion_column": "reply"}, ANSWERED, ""),
        ({"chosen": turns("Q", "A"), "rejected": turns("Q", "B")}, {"completion_column": "chosen"}, ANSWERED, ""),
        ({"prompt": "Q", "messages": turns("Q", "A")}, {}, THROUGHOUT, ""),
        ({"prompt": None, "completion": None, "messages": json.dumps(turns("Q", "A"))}, {}, THROUGHOUT, ""),
        ({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]}, {}, THROUGHOUT, ""),
        ({"chat": turns("Q", "A")}, {"dataset_text_field": "chat"} | ASSISTANT_ONLY, ANSWERED, ""),
        ({"messages": turns("Q", "A", "Bye")}, {}, THROUGHOUT, "after the assistant's last"),
        ({"messages": [*turns("Q"), {"role": "assistant", "content": "A", "weight": 0}]}, {}, THROUGHOUT, "weight"),
        ({"text": "T"}, {}, "<s>{T</s>}", ""),
        ({"body": "T", "text": "U"}, {"dataset_text_field": "body"}, "<s>{T</s>}", ""),
        ({"instruction": "Q", "output": "A", "text": "T"}, {}, "<s>{T</s>}", "'text', and not on 'output'"),
        ({"prompt": "Q", "completion": "A"}, {"system_prompt": "S"}, ANSWERED.replace("<s>", "<s>[system]S</s>"), ""),
        ({"text": "T"}, {"system_prompt": "S"}, "<s>{S\n\nT</s>}", ""),
        (
            {"prompt": turns("Q", "A"), "completion": "B"},
            {"completion_only_loss": False} | ASSISTANT_ONLY,
            ANSWERED.replace("A", "AB"),
            "",
        ),
    ],
)
def test_each_form_of_row_trains_on_the_right_tokens(tokenizer, columns, flags, expected, note):
    text, notes = encoded(columns, tokenizer, **flags)
    assert text == expected
    assert note in notes if note else not notes


def test_tool_calls_are_trained_on_and_their_results_are_not():
    function = {"name": "rain", "description": "Forecasts.", "parameters": {"type": "object", "properties": {}}}
    call = {"type": "function", "function": {"name": "rain", "arguments": {"city": "Oslo"}}}
    messages = [
        *turns("Rain?"),
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "12 mm"},
        {"role": "assistant", "content": "Yes."},
    ]
    columns = {"messages": messages, "tools": [{"type": "function", "function": function}]}
    text, _ = encoded(columns, tokenizer_for("qwen2_5"), **ASSISTANT_ONLY)
    prompt, _, answer = text.partition("<|im_start|>assistant\n")
    assert "Forecasts." in prompt
    assert answer == (
        '{<tool_call>\n{"name": "rain", "arguments": {"city": "Oslo"}}\n</tool_call><|im_end|>}\n<|im_start|>user\n'
        "<tool_response>\n12 mm\n</tool_response><|im_end|>\n<|im_start|>assistant\n{Yes.<|im_end|>}"
    )


@pytest.mark.parametrize(
    ("columns", "flags", "message"),
    [
        ({"prompt": "Q", "chosen": "A"}, {}, "prompt, chosen. Name them with --prompt_column and --completion_column"),
        ({"prompt": "Q", "completion": " "}, {}, "has no 'completion', or it is empty"),
        ({"prompt": "Q", "completion": "A"}, {"completion_column": "reply"}, "has no 'reply'"),
        ({"x": "Q", "y": "A b"}, {"completion_column": "y"}, "Name it with --prompt_column"),
        ({"messages": turns("Q")}, {}, "has no turn of the assistant's"),
        ({"messages": turns("Q", "")}, {}, "has an empty answer"),
        ({"messages": turns("Q", "A")}, {"completion_only_loss": True}, "Use --assistant_only_loss"),
        ({"text": "T"}, ASSISTANT_ONLY, "--assistant_only_loss finds no answer"),
    ],
)
def test_a_row_that_cannot_be_read_is_refused_with_a_remedy(tokenizer, columns, flags, message):
    with pytest.raises(UserError, match=message):
        encoded(columns, tokenizer, **flags)


def test_cut_and_dropped_rows_are_counted(run, caplog):
    rows = [
        {"messages": turns(*texts)}
        for texts in [("Q", "A"), ("Q", "A" * 40), ("Q" * 40, "A"), ("Q", "A", "Q" * 40, "B")]
    ]
    found = run(SFT(max_length=30, **ASSISTANT_ONLY), dataset=rows)
    log = caplog.text
    assert "dropped 1 because nothing to train on is within --max_length 30" in log
    assert "2 answers in the training rows were cut" in log
    short = len(tiny.make_tokenizer().apply_chat_template(turns("Q", "A"))["input_ids"])
    assert found.metrics[0]["num_tokens"] == 30 + 2 * short  # the last row ends with its last trained token


def test_a_text_far_beyond_the_context_is_cut_and_not_dropped(run):
    assert run(SFT(max_length=50), dataset=[{"text": "yes no " * 50_000}]).metrics[0]["num_tokens"] == 50


@pytest.mark.parametrize("rows", ["chats", "texts"])
def test_held_out_rows_are_evaluated_and_reported(run, tokenizer, rows):
    found = run(SFT(), dataset=ROWS[rows], eval_fraction=0.5, write_report=True)
    if rows == "texts":
        sequences = [[*tokenizer.encode(row["text"]), tiny.EOS] for row in ROWS[rows]]
    else:
        sequences = [tokenizer.apply_chat_template(row["messages"])["input_ids"] for row in CHATS]
    model = tiny.make_model()
    losses = {(a, b): sequence_loss(model, [sequences[a], sequences[b]]).item() for b in range(4) for a in range(b)}
    before, step, _ = found.metrics
    [held_out] = [pair for pair, loss in losses.items() if loss == pytest.approx(before["eval_loss"], rel=1e-5)]
    assert step["loss"] == pytest.approx(losses[tuple(sorted({0, 1, 2, 3} - set(held_out)))], rel=1e-5)
    assert f"{before['eval_loss']:.4g}" in (found.output_dir / "report.html").read_text()


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_a_resume_is_bit_exact(run, model_dir, lora):
    settings = {"model": model_dir, "dataset": CHATS, "max_steps": 3, "optim": "adamw_torch", "learning_rate": 0.01}
    settings |= {"use_peft": lora, "shuffle_dataset": True}
    whole = run(SFT(), save_steps=1, **settings)
    resumed = run(SFT(), resume_from_checkpoint=whole.output_dir / "checkpoint-1", **settings)
    name = "adapter_model.safetensors" if lora else "model.safetensors"
    assert (resumed.output_dir / name).read_bytes() == (whole.output_dir / name).read_bytes()
    assert plain.without_timings(resumed.metrics[-1]) == plain.without_timings(whole.metrics[-1])


@pytest.mark.parametrize(
    ("flags", "shown"),
    [
        ([], "The first row, as the model sees it: '<s>[[[user]Q</s>[assistant]A</s>]]'"),
        (["--assistant_only_loss"], "sees it: '<s>[user]Q</s>[assistant]'\n  Answer 1: '[[A</s>]]'"),
    ],
)
def test_check_shows_the_trained_tokens(model_dir, jsonl, tmp_path, capsys, flags, shown):
    rows = jsonl([{"messages": turns("Q", "A")}])
    files = ["--model", model_dir, "--dataset", rows, "--eval_dataset", rows, "--output_dir", tmp_path / "out"]
    best = ["--log_token_accuracy", "--metric_for_best_model", "mean_token_accuracy"]
    SFT.main([*map(str, files), *best, "--check", *flags])
    assert shown in capsys.readouterr().out


def test_packing_is_accepted_with_a_word_on_the_steps_size():
    with pytest.warns(UserWarning, match="raise --prompts_per_step"):
        assert SFT(**parse(SFT, ["--packing", "--loss_type", "chunked_nll"])).loss_type == "nll"


def test_a_subclass_with_its_own_loss_sees_every_rows_tokens(run):
    class Own(SFT):
        def loss(self, batch):
            return {"loss": batch.token_mean(-batch.logps)}

    rows = [{"text": "q" * 40 + str(number)} for number in range(3)]
    own, built_in = (run(algorithm, dataset=rows) for algorithm in (Own(), SFT()))
    assert own.metrics[0]["loss"] == pytest.approx(built_in.metrics[0]["loss"], rel=1e-5)


def test_a_prompt_is_held_out_in_all_its_forms(run):
    seen = {}

    class Watched(SFT):
        def collect(self, step):
            texts = {row.prompt if isinstance(row.prompt, str) else row.prompt[0]["content"] for row in step.rows}
            seen["training" if step.number else "held out"] = texts
            return super().collect(step)

    answers = [{"prompt": f"q{number}", "completion": "a"} for number in range(10)]
    conversations = [
        {"messages": [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": "b"}]}
        for row in answers
    ]
    mixture = [{"path": answers}, {"path": conversations}]
    run(Watched(), dataset=None, datasets=mixture, eval_fraction=0.3, prompts_per_step=20)
    assert len(seen["held out"]) == 3
    assert not seen["held out"] & seen["training"]
