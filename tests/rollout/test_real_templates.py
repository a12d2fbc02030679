"""The three rules of tokenizing a conversation, over every chat template that TRL ships.

What is expected comes from `apply_chat_template` and from the words in the rows, never from the Encoder's own probes.
"""

import json
import re
from contextlib import suppress
from functools import cache
from itertools import groupby

import pytest

from rollout import Encoder, end_tokens
from sharding import UserError
from tests import tiny
from tests.real_templates import NAMES, tokenizer_for


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(*cities, **fields):
    function = [{"name": "rain_gauge", "arguments": {"town": city}} for city in cities]
    calls = [{"type": "function", "id": f"call0000{n}", "function": f} for n, f in enumerate(function)]
    return turn("assistant", "", tool_calls=calls, **fields)


def result(text, number=0):
    return turn("tool", text, name="rain_gauge", tool_call_id=f"call0000{number}")


# Words that start with MINE are the assistant's in the answer. Those with THEIRS are anyone else's, or the prompt's.
SYSTEM, QUESTION = turn("system", "THEIRS_system"), turn("user", "THEIRS_question")
ANSWER = turn("assistant", "MINE_answer")
PARAMETERS = {"type": "object", "properties": {"town": {"type": "string", "description": "Where."}}}
TOOLS = [
    {"type": "function", "function": {"name": "rain_gauge", "description": "THEIRS_tool", "parameters": PARAMETERS}}
]
ROWS = {
    "plain": ([QUESTION], [ANSWER], None),
    "system": ([SYSTEM, QUESTION], [ANSWER], None),
    "multi-turn prompt": ([QUESTION, turn("assistant", "THEIRS_earlier"), turn("user", "THEIRS_next")], [ANSWER], None),
    "multi-turn answer": ([QUESTION], [turn("assistant", "MINE_first"), turn("user", "THEIRS_next"), ANSWER], None),
    "reasoning in tags": ([QUESTION], [turn("assistant", "<think>\nMINE_reasoning\n</think>\n\nMINE_answer")], None),
    "reasoning in a field": ([QUESTION], [ANSWER | {"reasoning_content": "MINE_reasoning"}], None),
    "tool call": ([QUESTION], [call("MINE_city")], TOOLS),
    "tool result in the answer": ([QUESTION], [call("MINE_city"), result("THEIRS_result"), ANSWER], TOOLS),
    "tool result in the prompt": ([QUESTION, call("THEIRS_city"), result("THEIRS_result")], [ANSWER], TOOLS),
    "parallel calls": (
        [QUESTION],
        [call("MINE_city", "MINE_town"), result("THEIRS_result"), result("THEIRS_other", 1), ANSWER],
        TOOLS,
    ),
    "call without a schema": ([QUESTION], [call("MINE_city"), result("THEIRS_result"), ANSWER], None),
}
THINKING_ON = {"enable_thinking": True, "thinking": True}
FIXED_DATE = {"strftime_now": lambda _: "today"}


def as_blocks(messages):
    return [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]


def as_deepseek_has_calls(messages):
    def with_json_arguments(call):
        return call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}

    return [
        message | {"content": None, "tool_calls": [with_json_arguments(call) for call in message["tool_calls"]]}
        if "tool_calls" in message
        else message
        for message in messages
    ]


def rendered_in_full(name, messages, tools, variables, **options):
    """The template's own text, if it shows each word of the row in one of the forms that templates read."""
    for form in (list, as_blocks, as_deepseek_has_calls):
        with suppress(Exception):
            text = tokenizer_for(name).apply_chat_template(
                form(messages), tools=tools, tokenize=False, **variables, **options
            )
            if all(text.count(word) == 1 for word in words_in([messages, tools])):
                return text
    return None


def words_in(value):
    return re.findall(r"(?:MINE|THEIRS)_[a-z]+", json.dumps(value))


@cache
def outcome(name, kind):
    """Check the rules for one template and one kind of row. It is "passes", or the message with which it is refused."""
    prompt, answer, tools = ROWS[kind]
    tokenizer = tokenizer_for(name)
    variables = FIXED_DATE | (THINKING_ON if "reasoning" in kind else {})
    encoder = encoder_for(name, "reasoning" in kind, bool(tools))
    try:
        prompt_ids, [completion] = encoder.completions(prompt, [answer])
    except UserError as refusal:
        return str(refusal)

    generation_prompt = rendered_in_full(name, prompt, tools, variables, add_generation_prompt=True)
    assert prompt_ids == tokenizer.encode(generation_prompt, add_special_tokens=False) == encoder.prompt(prompt)

    text = tokenizer.decode(prompt_ids + completion.ids)
    assert {word: text.count(word) for word in words_in(ROWS[kind])} == dict.fromkeys(words_in(ROWS[kind]), 1)
    runs = groupby(zip(completion.ids, completion.mask, strict=True), key=lambda pair: pair[1])
    trained_turns = [[token for token, _ in run] for is_trained, run in runs if is_trained]
    trained_text = "".join(map(tokenizer.decode, trained_turns))
    assert sorted(words_in(trained_text)) == sorted(word for word in words_in(answer) if word.startswith("MINE"))

    stops = stop_ids_of(name)
    assert len(trained_turns) == sum(message["role"] == "assistant" for message in answer)
    for ids in trained_turns:
        assert [token in stops for token in ids] == [False] * (len(ids) - 1) + [True]

    if "reasoning" in kind:  # it is in one block, and a reward would see it apart from the answer
        seen = encoder.decode(completion.ids[:-1], prompt_ids)
        assert re.fullmatch(r"\s*<think>\s*MINE_reasoning\s*</think>\s*MINE_answer\s*", seen)
    return "passes"


@cache
def encoder_for(name, thinks, has_tools):
    variables = FIXED_DATE | (THINKING_ON if thinks else {}) | ({"tools": TOOLS} if has_tools else {})
    return Encoder(tokenizer_for(name), template_kwargs=variables)


@cache
def stop_ids_of(name):
    return end_tokens(tokenizer_for(name), model_without_end_tokens())


@cache
def model_without_end_tokens():
    model = tiny.make_model()
    model.generation_config.eos_token_id = None
    return model


def can_express(name, kind):
    """Whether the template itself shows all of the row. Any template can hold reasoning, as text at the least."""
    prompt, answer, tools = ROWS[kind]
    return "reasoning" in kind or rendered_in_full(name, prompt + answer, tools, FIXED_DATE) is not None


def test_trl_ships_the_templates_of_all_the_main_families():
    families = ("qwen", "llama", "gemma", "mistral", "deepseek", "glm", "phi", "gptoss")
    assert len(NAMES) > 100
    assert all(any(name.startswith(family) for name in NAMES) for family in families)


@pytest.mark.parametrize("name", NAMES)
def test_a_template_meets_the_rules_on_every_row_that_it_can_express_and_refuses_the_others(name):
    refusals = {kind: outcome(name, kind) for kind in ROWS if outcome(name, kind) != "passes"}
    assert {kind: message for kind, message in refusals.items() if can_express(name, kind)} == {}


@pytest.mark.parametrize(
    ("name", "stops"),
    [
        ("qwen3", {"<|im_end|>"}),
        ("llama3_1_v2", {"<|eot_id|>"}),  # which writes a header after the last turn too
        ("gemma3", {"<end_of_turn>"}),
        ("gemma4", {"<turn|>", "<|tool_response>"}),
        ("mistral", set()),
        ("deepseek_r1_distill", {"<\uff5cend\u2581of\u2581sentence\uff5c>"}),
        ("glm4moe", {"<|user|>", "<|observation|>"}),
        ("phi3", {"<|end|>"}),
        ("gptoss", {"<|return|>", "<|call|>"}),  # and not <|end|>, which also closes the reasoning
        ("cohere2", {"<|END_OF_TURN_TOKEN|>"}),
    ],
)
def test_sampling_stops_at_the_tokens_that_end_a_turn(name, stops):
    assert set(tokenizer_for(name).convert_ids_to_tokens(list(stop_ids_of(name)))) == {"</s>", *stops}


@pytest.mark.parametrize("name", NAMES)
def test_a_rendered_prompt_is_told_from_one_that_mentions_or_quotes_the_markup(name):
    encoder = encoder_for(name, False, False)
    rendered = tokenizer_for(name).decode(encoder.prompt([QUESTION]))
    header = rendered.partition("THEIRS_question")[2]
    assert encoder.is_rendered(rendered)
    assert not encoder.is_rendered(f"What does {header} mean?")
    assert not encoder.is_rendered(f"Explain this markup: {header}")
    assert not encoder.is_rendered(f"Explain this log: {rendered} Be brief.")


if __name__ == "__main__":  # the table in docs/chat-templates.md
    for kind in ROWS:
        passing = sum(outcome(name, kind) == "passes" for name in NAMES)
        print(f"| {kind} | {passing} | {len(NAMES) - passing} |")
    print(sum(all(outcome(name, kind) == "passes" for kind in ROWS) for name in NAMES), "pass on every kind")
