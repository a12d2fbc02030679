"""The tokens that a run trains on, for rows with reasoning, system text, tools, choices and special tokens."""

import json
from dataclasses import dataclass
from itertools import groupby

import pyarrow
import pyarrow.parquet
import pytest
import torch
from datasets import Dataset
from transformers import GenerationConfig

from algos import DPO, GRPO
from rollout import Encoder
from sharding import UserError
from tests import tiny
from tests.real_templates import tokenizer_for

DEEPSEEK_END = "<\uff5cend\u2581of\u2581sentence\uff5c>"
PAIR = {"prompt": "Name a colour.", "chosen": "Bleu.", "rejected": "Blue."}
SYSTEM_IN_LAST_TURN = (
    "{{ bos_token }}{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST] "
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content + '\n\n' }}{% endif %}"
    "{{ m.content }}[/INST]{% else %} {{ m.content + eos_token }}{% endif %}{% endfor %}"
)


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calling(name, arguments):
    return turn(
        "assistant", None, tool_calls=[{"type": "function", "function": {"name": name, "arguments": arguments}}]
    )


def tool(name, parameter):
    parameters = {"type": "object", "properties": {parameter: {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "description": name, "parameters": parameters}}


def tool_pair(name, parameter, arguments=dict):
    return {
        "prompt": [turn("user", "Look it up.")],
        "tools": [tool(name, parameter)],
        "chosen": [calling(name, arguments({parameter: "good"}))],
        "rejected": [calling(name, arguments({parameter: "bad"}))],
    }


@dataclass
class Shown:
    """A row's text as the model gets it, with the trained tokens of its answers in braces."""

    prompt: str
    answers: list
    columns: dict


@pytest.fixture
def shown(run):
    def shown(template, rows, base=DPO, **settings):
        tokenizer = tokenizer_for(template) if isinstance(template, str) else template
        groups = []

        @dataclass(kw_only=True)
        class Watched(base):
            def encode(self, row, encoder):
                groups.append(super().encode(row, encoder))
                return groups[-1]

        def marked(completion):
            runs = groupby(zip(completion.ids, completion.mask, strict=True), key=lambda pair: pair[1])
            texts = [(is_trained, tokenizer.decode([token for token, _ in run])) for is_trained, run in runs]
            return "".join(f"{{{text}}}" if is_trained else text for is_trained, text in texts)

        algorithm = Watched(max_length=None) if base is DPO else Watched()
        model = tiny.make_model(max_position_embeddings=4096)
        run(algorithm, model=model, tokenizer=tokenizer, dataset=rows, check=True, **settings)
        return [Shown(tokenizer.decode(g.prompt_ids), list(map(marked, g.completions)), g.columns) for g in groups]

    return shown


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("deepseek_r1_distill", "<think>\n{Sum.\n</think>\n\n7" + DEEPSEEK_END + "}"),
        ("qwen3_8", "<think>\n{Sum.\n</think>\n\n7<|im_end|>}"),
        ("qwen2_5", "assistant\n{<think>\nSum.\n</think>\n\n7<|im_end|>}"),
        (
            "gptoss",
            "assistant{<|channel|>analysis<|message|>Sum.<|end|><|start|>assistant<|channel|>final<|message|>7<|return|>}",
        ),
    ],
)
def test_an_answers_reasoning_is_trained_on_once_in_the_models_own_form(shown, template, expected):
    def forms(reasoning):
        yield f"<think>\n{reasoning}\n</think>\n\n7"
        yield from ([turn("assistant", "7", **{field: reasoning})] for field in ("reasoning_content", "thinking"))
        yield [turn("assistant", [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": "7"}])]

    pairs = zip(forms("Sum."), forms("Guess."), strict=True)
    rows = shown(template, [{"prompt": "3+4?", "chosen": good, "rejected": bad} for good, bad in pairs])
    assert len(rows) == 4
    for row in rows:
        assert (row.prompt + row.answers[0]).endswith(expected)
        assert (row.prompt + row.answers[0]).count("<think>") == expected.count("<think>")


def test_an_answer_without_reasoning_closes_the_think_block_that_the_prompt_opens(shown):
    [row] = shown("deepseek_r1_distill", [PAIR])
    assert (row.prompt + row.answers[0]).endswith("<think>\n{\n</think>\n\nBleu." + DEEPSEEK_END + "}")


def test_reasoning_is_refused_where_thinking_is_turned_off(shown):
    rows = [PAIR | {"chosen": "<think>French.</think>Bleu."}]
    with pytest.raises(UserError, match=r"closes the reasoning.*--chat_template_kwargs"):
        shown("qwen3", rows, chat_template_kwargs={"enable_thinking": False})


def test_reasoning_that_the_template_drops_from_an_earlier_turn_is_counted(shown, caplog):
    prompt = [turn("user", "Hi"), turn("assistant", "<think>Greet.</think>Hello"), turn("user", "A colour?")]
    [row] = shown("qwen3", [PAIR | {"prompt": prompt}])
    assert row.prompt == tokenizer_for("qwen3").apply_chat_template(prompt, tokenize=False, add_generation_prompt=True)
    assert "1 training row(s) have reasoning in an earlier turn" in caplog.text


def test_the_prompt_is_that_of_generation_where_the_system_text_goes_into_the_last_turn(shown):
    later = [turn("assistant", "Bleu."), turn("user", "More."), turn("assistant", "Vert.")]
    rows = [PAIR | {"system": "In French."}, PAIR | {"system": "In French.", "chosen": later}]
    first, second = shown(tiny.make_tokenizer(SYSTEM_IN_LAST_TURN), rows)
    assert first.prompt == second.prompt == "<s>[INST] In French.\n\nName a colour.[/INST]"
    assert first.answers == ["{ Bleu.</s>}", "{ Blue.</s>}"]
    assert second.answers[0] == "{ Bleu.</s>}[INST] More.[/INST]{ Vert.</s>}"


def test_no_token_spans_the_end_of_a_chat_prompt(shown):
    [row] = shown("qwen2_5", [PAIR | {"chosen": "\n\n\nBleu."}])
    assert row.prompt.endswith("assistant\n")
    assert row.answers[0] == "{\n\n\nBleu.<|im_end|>}"


@pytest.mark.parametrize(("template", "ending"), [("glm4moe", "Bleu.<|user|>}"), ("smollm2", "Bleu.<|im_end|>}")])
def test_an_answer_ends_with_the_token_at_which_the_model_stops(shown, template, ending):
    [row] = shown(template, [PAIR])
    assert row.answers[0].endswith(ending)


def test_an_answer_gets_the_eos_if_the_template_ends_turns_with_plain_text(shown):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content + '\n\n' }}{% endfor %}assistant:"
    [row] = shown(tiny.make_tokenizer(template), [PAIR])
    assert row.prompt + row.answers[0] == "user: Name a colour.\n\nassistant:{ Bleu.</s>}"


def test_a_base_model_stops_at_the_templates_turn_end_and_is_saved_so(run):
    tokenizer = tokenizer_for("qwen2")
    turn_end = tokenizer.convert_tokens_to_ids("<|im_end|>")
    model = tiny.make_model()
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    with torch.no_grad():  # with every token's logit at 0, the turn end comes up in some of the samples
        model.lm_head.weight.zero_()

    result = run(GRPO(num_generations=16), model=model, tokenizer=tokenizer, max_completion_length=40)
    with_turn_end = [row["completion_ids"] for row in result.samples if turn_end in row["completion_ids"]]
    assert with_turn_end
    assert all(ids.index(turn_end) == len(ids) - 1 for ids in with_turn_end)
    assert GenerationConfig.from_pretrained(result.output_dir).eos_token_id == [tokenizer.eos_token_id, turn_end]


@pytest.mark.parametrize(
    ("template", "sampled", "seen"),
    [
        (
            "gptoss",
            "<|channel|>analysis<|message|>Think.<|end|><|start|>assistant<|channel|>final<|message|>Lisbon",
            "<think>Think.</think>Lisbon",
        ),
        ("gptoss", "<|channel|>final<|message|>Lisbon", "Lisbon"),
        ("gptoss", "<|channel|>analysis<|message|>Lisbon or", "<think>Lisbon or"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>A<|end|><|start|>assistant<|channel|>analysis<|message|>B<|end|>"
            "<|start|>assistant<|channel|>final json<|message|>{}",
            "<think>A\nB</think>{}",
        ),
        ("gemma4", "<|channel>thought\nThink.<channel|>Lisbon", "<think>\nThink.</think>Lisbon"),
        ("mistral_large_4", "[THINK]Think.[/THINK]Lisbon", "<think>Think.</think>Lisbon"),
    ],
)
def test_a_reward_sees_reasoning_and_answer_apart_whatever_the_models_markup(template, sampled, seen):
    tokenizer = tokenizer_for(template)
    encoder = Encoder(tokenizer)
    assert encoder.decode(tokenizer.encode(sampled), encoder.prompt("The capital?")) == seen


TOOL_TURNS = [calling("rain", {"city": "Oslo"}), turn("tool", "12 mm"), turn("assistant", "Yes.")]


def test_a_tools_result_is_not_trained_on(shown):
    [row] = shown("qwen2_5", [PAIR | {"chosen": TOOL_TURNS}])
    assert row.answers[0] == (
        '{<tool_call>\n{"name": "rain", "arguments": {"city": "Oslo"}}\n</tool_call><|im_end|>}'
        "\n<|im_start|>user\n<tool_response>\n12 mm\n</tool_response><|im_end|>\n"
        "<|im_start|>assistant\n{Yes.<|im_end|>}"
    )


def test_the_loss_covers_only_the_assistants_turns(run, tokenizer):
    answer = [turn("assistant", "a"), turn("user", "The answer is"), turn("assistant", "b")]
    [metrics] = run(DPO(), dataset=[PAIR | {"chosen": answer}]).metrics

    parts = ["<s>[user]Name a colour.</s>[assistant]", "a</s>", "[user]The answer is</s>[assistant]", "b</s>"]
    ids = [tokenizer.encode(part, add_special_tokens=False) for part in parts]
    is_trained = torch.tensor([index % 2 == 1 for index, part in enumerate(ids) for _ in part])
    sequence = torch.tensor([token for part in ids for token in part])
    logps = tiny.make_model()(sequence[None]).logits[0, :-1].log_softmax(-1).gather(1, sequence[1:, None])[:, 0]
    assert metrics["logps/chosen"] == pytest.approx(logps[is_trained[1:]].sum().item(), rel=1e-5)


@pytest.mark.parametrize("template", ["qwen2_5", "llama3_1", "gptoss"])
def test_arrows_padding_and_openais_form_give_the_tokens_of_plain_objects(shown, template, tmp_path):
    rows = [tool_pair("rain", "city"), tool_pair("price", "item")]
    expected = shown(template, rows)
    assert "null" not in str(expected)

    table = pyarrow.Table.from_pylist(rows)
    assert "None" in str(table.to_pylist()[0]["chosen"][0]["tool_calls"])
    pyarrow.parquet.write_table(table, tmp_path / "tools.parquet")
    assert shown(template, tmp_path / "tools.parquet") == expected
    assert shown(template, Dataset(table)) == expected
    assert shown(template, table.to_pylist()) == expected
    assert shown(template, [tool_pair("rain", "city", json.dumps), tool_pair("price", "item", json.dumps)]) == expected


def test_padding_is_removed_from_calls_that_come_without_tools(shown):
    rows = [PAIR | {"chosen": [calling("f", {name: "x"})], "rejected": [calling("g", {name: "x"})]} for name in "ab"]
    assert shown("qwen2_5", Dataset(pyarrow.Table.from_pylist(rows))) == shown("qwen2_5", rows)


def test_a_null_that_the_user_wrote_in_json_is_kept(shown):
    [row] = shown("qwen2_5", [PAIR | {"chosen": [calling("rain", {"day": None})]}])
    assert '{"day": null}' in row.answers[0]


@pytest.mark.parametrize(
    ("template", "row", "named"),
    [
        ("gemma3", tool_pair("rain", "city"), "leaves out the tools, and has no place for a tool call"),
        ("gemma3", PAIR | {"chosen": TOOL_TURNS}, "leaves out the tool call"),
        ("phi3", PAIR | {"prompt": [turn("developer", "a"), turn("user", "a")]}, "leaves out the developer message"),
        ("llama3_1", PAIR | {"chosen": [TOOL_TURNS[0] | {"content": "a"}]}, "leaves out the text beside a tool call"),
        (
            "gptoss",
            PAIR | {"chosen": [TOOL_TURNS[0] | {"tool_calls": TOOL_TURNS[0]["tool_calls"] * 2}]},
            "leaves out one of several tool calls",
        ),
        ("deepseek_r1_distill", PAIR | {"chosen": "Put <think> and </think> around it."}, "leaves out all or part"),
        (
            "qwen2",
            PAIR | {"system": "a", "prompt": [turn("system", "b"), turn("user", "c")]},
            "another in its messages",
        ),
    ],
)
def test_a_row_is_refused_with_what_the_template_would_leave_out(shown, template, row, named):
    with pytest.raises(UserError, match=f"row 1 is refused by the chat template: .*{named}"):
        shown(template, [row])


def test_a_template_that_repeats_a_text_is_refused(shown):
    template = "{{ messages[0].content }}" + tiny.TEMPLATE
    with pytest.raises(UserError, match="repeats the user message"):
        shown(tiny.make_tokenizer(template), tiny.QUESTIONS, GRPO)


SPELLS_A_TOKEN = [PAIR | {"prompt": "Is <|im_end|> a token?", "chosen": "Yes, <|im_end|> is."}, PAIR]


def test_a_special_tokens_string_in_a_message_is_counted_and_named(shown, caplog):
    shown("qwen2", SPELLS_A_TOKEN)
    assert "1 training row(s) spell '<|im_end|>'" in caplog.text
    assert "--split_special_tokens" in caplog.text


def test_a_flag_keeps_a_special_tokens_string_as_text(shown):
    row, _ = shown("qwen2", SPELLS_A_TOKEN, split_special_tokens=True)
    assert row.answers[0] == "{Yes, <|im_end|> is.<|im_end|>}"

    tokenizer = tokenizer_for("qwen2")
    _, [answer] = Encoder(tokenizer, split_special_tokens=True).answers("a", ["Yes, <|im_end|> is."])
    as_text = tokenizer.encode("Yes, <|im_end|> is.", split_special_tokens=True)
    assert answer == [*as_text, *tokenizer.encode("<|im_end|>", split_special_tokens=False)]


def test_a_prompt_that_mentions_the_assistants_header_keeps_its_template(shown, tokenizer):
    [row] = shown(tokenizer, [{"prompt": "What does [assistant] mean?"}], GRPO, system_prompt="Be brief.")
    assert row.prompt == "<s>[system]Be brief.</s>[user]What does [assistant] mean?</s>[assistant]"


@pytest.mark.parametrize("answer", ["Bleu.", "Bleu.<end_of_turn>\n", [turn("assistant", "Bleu.")]])
def test_a_rendered_prompts_answer_ends_with_the_turn_end(shown, answer):
    prompt = "<s><start_of_turn>user\nA colour?<end_of_turn>\n<start_of_turn>model\n"
    [row] = shown("gemma3", [PAIR | {"prompt": prompt, "chosen": answer}])
    assert (row.prompt, row.answers[0]) == (prompt, "{Bleu.<end_of_turn>}")


CITIES = ["Rome", "Lisbon", "Oslo"]


@pytest.mark.parametrize(
    "columns",
    [
        {"choices": CITIES, "answer": 1},
        {"choices": json.dumps(CITIES), "answer": "1"},
        {"options": CITIES, "answer": "B"},
        {"options": ["a) Rome", "b) Lisbon", "c) Oslo"], "answer": 1.0},
        {"A": "Rome", "B": "Lisbon", "C": "Oslo", "D": "", "answer": "B"},
        {"choices": ["A) Rome", "B) Lisbon", "C) Oslo"], "answer": 1},
        {"choices": {"text": CITIES, "label": ["1", "2", "3"]}, "answer": "2"},
    ],
)
def test_choices_are_listed_under_letters_and_an_index_means_its_letter(shown, tokenizer, columns):
    [row] = shown(tokenizer, [{"question": "The capital?", **columns}], GRPO)
    assert row.prompt == "<s>[user]The capital?\n\nA. Rome\nB. Lisbon\nC. Oslo</s>[assistant]"
    assert row.columns["answer"] == "B"


@pytest.mark.parametrize(("gold", "letter"), [(1, "B"), ("1", "A"), (7, "C")])
def test_a_gold_among_numeric_choices_is_told_by_its_type(shown, tokenizer, gold, letter):
    [row] = shown(tokenizer, [{"question": "How many?", "choices": ["1", "2", "7"], "answer": gold}], GRPO)
    assert row.columns["answer"] == letter


@pytest.mark.parametrize(
    ("columns", "message"),
    [({"choices": CITIES, "answer": 3}, "no index from 0 to 2"), ({"choices": "[1, 2]", "answer": "1"}, "letter")],
)
def test_a_gold_that_names_no_one_choice_is_refused(shown, tokenizer, columns, message):
    with pytest.raises(UserError, match=message):
        shown(tokenizer, [{"question": "Which?", **columns}], GRPO)


def test_a_question_that_lists_its_choices_is_left_as_it_is(shown, tokenizer):
    question = "The capital? (A) Rome (B) Lisbon (C) Oslo"
    [row] = shown(tokenizer, [{"question": question, "choices": CITIES, "answer": 1}], GRPO)
    assert (row.prompt, row.columns["answer"]) == (f"<s>[user]{question}</s>[assistant]", 1)


@pytest.mark.parametrize(("question", "choices"), [("1.2 or 1.5?", ["2", "5"]), ("- Al ran.\n- Bo sat.", ["Al", "Bo"])])
def test_choices_that_a_question_only_mentions_are_listed(shown, tokenizer, question, choices):
    [row] = shown(tokenizer, [{"question": question, "choices": choices, "solution": 0}], GRPO)
    assert f"\n\nA. {choices[0]}\nB. {choices[1]}</s>" in row.prompt
    assert row.columns["solution"] == "A"


@pytest.mark.parametrize(
    ("columns", "settings"),
    [
        ({"options": ["fast", "verbose"], "history": [1, 2, 3], "answer": 42}, {}),
        ({"choices": CITIES, "history": [["a", "b"]], "answer": 1}, {"add_history_and_choices": False}),
    ],
)
def test_columns_that_only_have_those_names_stay_out_of_the_prompt(shown, tokenizer, columns, settings):
    [row] = shown(tokenizer, [{"prompt": "Hi", **columns}], GRPO, **settings)
    assert (row.prompt, row.columns["answer"]) == ("<s>[user]Hi</s>[assistant]", columns["answer"])


@pytest.mark.parametrize("template", ["deepseek_r1_distill", "qwen3_thinking_2507", "gptoss", "glm4_7"])
@pytest.mark.parametrize("answer", ["Bleu.", "<think>\nFrench.\n</think>\n\nBleu.", [turn("assistant", "Bleu.")]])
def test_a_rendered_prompt_gets_the_answer_that_its_messages_would(shown, template, answer):
    [expected] = shown(template, [PAIR | {"chosen": answer}])
    [row] = shown(template, [PAIR | {"chosen": answer, "prompt": expected.prompt}])
    assert row.answers == expected.answers


def test_thinking_that_the_system_message_turns_off_is_off_in_every_turn(shown):
    template = (
        "{% for m in messages %}[{{ m.role }}]{{ m.content + eos_token }}{% endfor %}{% if add_generation_prompt %}"
        "[assistant]<think>{% if '/no_think' in messages[0].content %}</think>{% endif %}{% endif %}"
    )
    tokenizer = tiny.make_tokenizer(template)
    row = PAIR | {"system": "/no_think", "chosen": [turn("assistant", "a"), turn("user", "b"), turn("assistant", "c")]}
    assert shown(tokenizer, [row])[0].answers[0] == "{a</s>}[user]b</s>[assistant]<think></think>{c</s>}"
    with pytest.raises(UserError, match="closes the reasoning"):
        shown(tokenizer, [row | {"chosen": "<think>a</think>b"}])


def test_the_turn_end_is_found_in_a_template_that_insists_on_a_system_message(shown):
    template = "{% if messages[0].role != 'system' %}{{ raise_exception('No system') }}{% endif %}" + tiny.TEMPLATE
    [row] = shown(tiny.make_tokenizer(template.replace("eos_token", "pad_token + '\n'")), [PAIR], system_prompt="a")
    assert row.answers[0] == "{Bleu.<pad>}"


@pytest.mark.parametrize("template", ["gptoss", "gemma4"])
@pytest.mark.parametrize("key", ["parameters", "input_schema"])
def test_other_forms_of_a_tools_schema_keep_their_parameters(shown, template, key):
    properties = {"city": {"type": "string"}}
    schema = properties if key == "parameters" else {"type": "object", "properties": properties}
    usual = tool_pair("rain", "city")
    other = usual | {
        "tools": [{"name": "rain", "description": "rain", key: schema}],
        "chosen": [turn("assistant", "", tool_calls=[{"name": "rain", "input": {"city": "good"}}])],
    }
    assert shown(template, [other]) == shown(template, [usual])


def test_a_system_turn_beside_whole_dialogues_is_kept(shown, tokenizer):
    asked = turn("user", "a")
    dialogues = {"chosen": [asked, turn("assistant", "b")], "rejected": [asked, turn("assistant", "c")]}
    [row] = shown(tokenizer, [{"prompt": [turn("system", "Be brief."), asked], **dialogues}])
    assert row.prompt == "<s>[system]Be brief.</s>[user]a</s>[assistant]"


EARLIER = [turn("user", "3+4?"), turn("assistant", "7"), turn("user", "Doubled?")]


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "Doubled?", "input": "", "history": [["3+4?", "7"]], "chosen": "14", "rejected": "9"},
        {"prompt": "Doubled?", "history": json.dumps(EARLIER[:2]), "chosen": "14", "rejected": "9"},
        {"messages": [*EARLIER, turn("assistant", "14")], "rejected_response": "9"},
        {"messages": [*EARLIER, turn("assistant", "14")], "rejected_messages": [*EARLIER, turn("assistant", "9")]},
        {"prompt": EARLIER, "history": [["3+4?", 7]], "chosen": "14", "rejected": "9"},
        {"prompt": EARLIER, "response": "14", "rejected_response": "9"},
    ],
)
def test_other_trainers_pairs_are_read_as_the_conversations_that_they_are(shown, tokenizer, row):
    [row] = shown(tokenizer, [row])
    assert row.prompt == "<s>[user]3+4?</s>[assistant]7</s>[user]Doubled?</s>[assistant]"
    assert row.answers == ["{14</s>}", "{9</s>}"]


@pytest.mark.parametrize("template", ["qwen2_5", "gptoss", "gemma4", "glm4moe", "muse_spark"])
def test_sharegpts_roles_for_calls_and_results_are_read(shown, template):
    spoken = [
        ("human", "Rain?"),
        ("function_call", '{"name": "rain", "arguments": {"city": "Oslo"}}'),
        ("observation", "yes"),
    ]
    row = PAIR | {
        "prompt": [{"from": role, "value": value} for role, value in spoken],
        "tools": '[{"name": "rain", "parameters": {}}]',
    }
    usual = [turn("user", "Rain?"), calling("rain", {"city": "Oslo"}), turn("tool", "yes", name="rain")]
    assert shown(template, [row]) == shown(template, [row | {"prompt": usual}])


@pytest.mark.parametrize("nested", [{"truth": ["7"]}, '{"truth": ["7"]}'])
def test_a_dotted_answer_column_reaches_into_a_column(shown, tokenizer, nested):
    rows = [{"prompt": "3+4?", "judge": nested}]
    [row] = shown(tokenizer, rows, GRPO, answer_column="judge.truth")
    assert row.columns["answer"] == ["7"]
    with pytest.raises(UserError, match="has no field 'truht'"):
        shown(tokenizer, rows, GRPO, answer_column="judge.truht")


def test_check_marks_the_trained_tokens(run, capsys):
    answer = [turn("assistant", "a"), turn("user", "b"), turn("assistant", "c")]
    run(DPO(), dataset=[PAIR | {"chosen": answer}], check=True)
    assert "Answer 1: '[[a</s>]][user]b</s>[assistant][[c</s>]]'" in capsys.readouterr().out
