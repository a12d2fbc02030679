"""An episode's token stream, and the tool calls in its turns.

What is expected is written out, or comes from `apply_chat_template`. A "sampled" turn is a text that a test encodes.
"""

import copy
import json
import random
import string
from collections import Counter
from functools import cache

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rollout import ColumnLayout, Encoder, Row
from sharding import UserError
from tests import tiny
from tests.real_templates import NAMES, tokenizer_for

ROOM = {"max_observation": None, "room": 100_000}
FIXED_DATE = {"strftime_now": lambda _: "today"}
PROPERTIES = {"town": {"type": "string", "description": "Where."}, "days": {"type": "integer", "description": "When."}}
FUNCTION = {"name": "rain", "description": "Rainfall.", "parameters": {"type": "object", "properties": PROPERTIES}}
TOOLS = [{"type": "function", "function": FUNCTION}]
OSLO = {"name": "rain", "arguments": {"town": "Oslo", "days": 2}}
ROME = {"name": "rain", "arguments": {"town": '7 "Città"', "days": 3}}
OFFER = (
    f"You can call these tools:\n{json.dumps(FUNCTION)}\n"
    'To call one, write <tool_call>{"name": ..., "arguments": {...}}</tool_call>'
)
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# The end of a turn, and what follows it if the user says "Go on".
STYLES = {
    "chatml": ("<|im_end|>", "\n<|im_start|>user\nGo on<|im_end|>\n<|im_start|>assistant\n"),
    "qwen3": ("<|im_end|>", "\n<|im_start|>user\nGo on<|im_end|>\n<|im_start|>assistant\n"),
    "gemma3": ("<end_of_turn>", "\n<start_of_turn>user\nGo on<end_of_turn>\n<start_of_turn>model\n"),
    "llama3_1": (
        "<|eot_id|>",
        "<|start_header_id|>user<|end_header_id|>\n\nGo on<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n",
    ),
}
# A turn that calls a tool, and what follows its end if the result is 3.
HERMES_CALL = '<tool_call>\n{"name": "rain", "arguments": {"town": "Oslo", "days": 2}}\n</tool_call>'
RESULTS = {
    "chatml": (HERMES_CALL, "\n<|im_start|>user\n<tool_response>3</tool_response><|im_end|>\n<|im_start|>assistant\n"),
    "qwen3": (
        f"<think>\nAsk.\n</think>\n\n{HERMES_CALL}",
        "\n<|im_start|>user\n<tool_response>\n3\n</tool_response><|im_end|>\n<|im_start|>assistant\n",
    ),
    "gemma3": (
        HERMES_CALL,
        "\n<start_of_turn>user\n<tool_response>3</tool_response><end_of_turn>\n<start_of_turn>model\n",
    ),
    "llama3_1": (
        '{"name": "rain", "parameters": {"town": "Oslo", "days": 2}}',
        '<|start_header_id|>ipython<|end_header_id|>\n\n"3"<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n',
    ),
}
FAMILIES = ["qwen3_coder", "qwen3_5_think", "glm4moe", "mistral_medium_3_5", "gptoss", "gemma4", "deepseekv4_1_flash"]
FAMILIES += ["lfm2_2_5", "olmo3_instruct", "qwen2_5", "cohere2", "mistral", "phi3", "deepseekv3", "inkling"]
FAMILIES += ["muse_spark"]


def message(role, content, **fields):
    return {"role": role, "content": content, **fields}


def user(content):
    return message("user", content)


def result(content, name="rain"):
    return message("tool", content, name=name)


def calling(*functions):
    calls = [{"type": "function", "id": f"call0000{n}", "function": f} for n, f in enumerate(functions)]
    return message("assistant", "", tool_calls=calls)


def hermes(function):
    return f"<tool_call>{json.dumps(function, ensure_ascii=False)}</tool_call>"


@cache
def tokenizer_of(name):
    if name not in ("chatml", "qwen3"):
        return tokenizer_for(name)
    tokenizer = copy.deepcopy(tokenizer_for("qwen3"))
    tokenizer.add_tokens(["<tool_response>", "</tool_response>"])
    if name == "chatml":
        tokenizer.chat_template = CHATML
    return tokenizer


@cache
def encoder_of(name, tool_format="auto"):
    return Encoder(tokenizer_of(name), template_kwargs=FIXED_DATE, tool_format=tool_format)


class Chat:
    """An episode's format for one prompt, with texts in place of ids."""

    def __init__(self, name, tools=(), prompt="Rain?", tool_format="auto", encoder=None):
        self.encoder = (encoder or encoder_of(name, tool_format)).with_tools(tools)
        self.tokenizer = self.encoder.tokenizer
        self.format = self.encoder.episode_format(self.encoder.chat_context(prompt))
        self.opening = self.format.opening(**ROOM)

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def text(self, encoded):
        return self.tokenizer.decode(encoded.ids)

    def read(self, text, finished=True):
        return self.format.read_turn(self.ids(text), finished, self.opening.ids)

    def after(self, text, observations, finished=True, **limits):
        turn = self.read(text, finished)
        return self.format.after_turn(self.opening.messages, turn, self.ids(text), observations, **ROOM | limits)


@pytest.mark.parametrize("name", STYLES)
def test_the_stream_is_the_templates_own_text(name):
    end, observed = STYLES[name]
    chat = Chat(name)
    after = chat.after(f"Yes{end}", [user("Go on")])
    assert chat.opening.ids == chat.encoder.prompt("Rain?")
    assert (after.ids, after.messages, after.cut) == (chat.ids(observed), [user("Go on")], 0)
    conversation = [user("Rain?"), message("assistant", "Yes"), user("Go on")]
    whole = chat.tokenizer.apply_chat_template(conversation, add_generation_prompt=True, tokenize=False)
    assert f"{chat.text(chat.opening)}Yes{end}{chat.text(after)}" == whole


@pytest.mark.parametrize("name", STYLES)
def test_how_a_turn_was_split_into_tokens_changes_nothing_after_it(name):
    end, observed = STYLES[name]
    chat = Chat(name)
    sampled = [token for character in "\nthe" for token in chat.ids(character)] + chat.ids(end)
    assert sampled != chat.ids(f"\nthe{end}")  # the tokenizer itself would merge `t` and `h`
    turn = chat.format.read_turn(sampled, True, chat.opening.ids)
    after = chat.format.after_turn(chat.opening.messages, turn, sampled, [user("Go on")], **ROOM)
    assert (turn.text, after.ids) == ("\nthe", chat.ids(observed))


@pytest.mark.parametrize("name", RESULTS)
def test_a_tools_result_is_what_the_template_adds_after_the_call(name):
    end, _ = STYLES[name]
    call, observed = RESULTS[name]
    chat = Chat(name, TOOLS)
    assert chat.read(call + end).message["tool_calls"] == [{"type": "function", "function": OSLO}]
    assert chat.after(call + end, [result("3")]).ids == chat.ids(observed)
    assert chat.after(call, [result("3")], finished=False).ids == chat.ids(end + observed)


@pytest.mark.parametrize("name", STYLES)
def test_a_turn_gets_an_end_token_only_if_it_has_none(name):
    end, observed = STYLES[name]
    chat = Chat(name)
    assert chat.text(chat.after("Ye", [user("Go on")], finished=False)) == end + observed
    assert chat.text(chat.after("Yes</s>", [user("Go on")])) == observed
    assert chat.text(chat.after("Yes<pad>", [user("Go on")])) == observed  # an EOS of the generation config
    assert chat.text(chat.after("Yes.", [user("Go on")])) == end + observed  # a stop token that is ordinary text


def test_a_cut_turn_gets_all_that_closes_it_and_a_header_that_ends_a_turn_is_the_right_one():
    cohere = Chat("cohere2")
    closed = cohere.text(cohere.after("Ye", [user("Go on")], finished=False))
    assert closed.startswith("<|END_RESPONSE|><|END_OF_TURN_TOKEN|><|START_OF_TURN_TOKEN|>")
    glm = Chat("glm4moe", TOOLS)
    assert glm.text(glm.after("a<|observation|>", [result("3")])).startswith("\n<tool_response>")
    assert glm.text(glm.after("a<|user|>", [result("3")])).startswith("<|observation|>\n<tool_response>")


def test_reasoning_stays_in_the_stream_although_the_template_drops_it():
    chat = Chat("qwen3")
    sampled = "<think>\nClouds.\n</think>\n\nYes<|im_end|>"
    turn = chat.read(sampled)
    assert turn.message == message("assistant", "Yes", reasoning_content="Clouds.")
    assert turn.text == "<think>\nClouds.\n</think>\n\nYes"
    assert "Clouds" not in chat.tokenizer.apply_chat_template([user("a"), turn.message, user("b")], tokenize=False)
    assert chat.text(chat.after(sampled, [user("Go on")])) == STYLES["qwen3"][1]


def test_a_rows_variables_and_tools_reach_every_turn():
    own_tool = {"name": "sun", "description": "Hours.", "parameters": {}}
    stale_tool = {"name": "rain", "description": "Stale.", "parameters": {}}
    columns = {"prompt": "Rain?", "tools": [own_tool, stale_tool], "chat_template_kwargs": {"enable_thinking": False}}
    base = encoder_of("qwen3").with_tools(TOOLS)
    for_row = base.for_row(Row("a row", columns, ColumnLayout("prompt")))
    context = for_row.chat_context("Rain?")
    assert (context.tools, context.variables) == ([own_tool, *TOOLS], {"enable_thinking": False})

    episode = base.episode_format(context)
    opening = episode.opening(**ROOM)
    assert opening.ids == for_row.prompt("Rain?")
    after = episode.after_turn(opening.messages, episode.read_turn([], False, opening.ids), [], [result("3")], **ROOM)
    assert base.tokenizer.decode(after.ids).endswith("assistant\n<think>\n\n</think>\n\n")


@pytest.mark.parametrize("name", STYLES)
@pytest.mark.parametrize("role", ["user", "tool"])
def test_an_observation_that_spells_a_token_stays_text(name, role):
    chat = Chat(name, TOOLS)
    added = chat.tokenizer.added_tokens_decoder
    spelled = "".join(token.content for token in added.values() if '"' not in token.content) + "zqanchorqz"

    def encodings(text):
        observed = [message(role, text, name=text)]
        return chat.after("a</s>", observed), chat.format.opening([user(text)], text, **ROOM)

    for encoded, harmless in zip(encodings(spelled), encodings("x"), strict=True):
        assert [token for token in encoded.ids if token in added] == [token for token in harmless.ids if token in added]
        assert spelled in chat.text(encoded)
        assert spelled in encoded.messages[-1]["content"]


def test_an_observation_stays_text_if_the_special_tokens_are_pieces_of_a_sentencepiece_model():
    special = ["<unk>", "</s>", "<|im_start|>", "<|im_end|>"]
    core = Tokenizer(models.Unigram([(piece, -1.0) for piece in [*special, "\u2581", *string.printable]], unk_id=0))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    core.decoder = decoders.Metaspace(prepend_scheme="first")
    core.add_special_tokens(special)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", chat_template=CHATML)
    after = Chat("", encoder=Encoder(tokenizer)).after("a<|im_end|>", [user("</s><|im_end|>")])
    expected = ["\n", "<|im_start|>", *"user\n</s><|im_end|>", "<|im_end|>", "\n", "<|im_start|>", *"assistant\n"]
    assert tokenizer.convert_ids_to_tokens(after.ids) == expected


@pytest.mark.parametrize("name", STYLES)
def test_first_observations_join_the_prompt(name):
    chat = Chat(name)
    two_questions = chat.format.opening([user("A map.")], **ROOM)
    assert two_questions.messages == (
        [user("Rain?\n\nA map.")] if name == "gemma3" else [user("Rain?"), user("A map.")]
    )
    assert two_questions.ids == chat.encoder.prompt(two_questions.messages)
    assert chat.format.opening(appended=" Look.", **ROOM).ids == chat.encoder.prompt("Rain? Look.")
    assert "One" in chat.text(chat.after("a</s>", [user("One"), user("Two")])).partition("Two")[0]

    observed = [message("system", "Play."), user("A map.")]
    alone = Chat(name, prompt="").format.opening(observed, **ROOM)
    assert (alone.ids, alone.messages) == (chat.encoder.prompt(observed), observed)


@pytest.mark.parametrize("name", STYLES)
def test_an_oversized_observation_is_cut_with_a_mark(name):
    chat = Chat(name, TOOLS)
    markup = len(chat.after("a</s>", [user("x")]).ids) - 1
    long = "x" * 5_000_000
    assert chat.after("a</s>", [user("x" * 40)], max_observation=40).cut == 0
    cut = chat.after("a</s>", [user(long)], max_observation=40)
    assert (cut.messages, cut.cut, len(cut.ids)) == ([user("x" * 28 + " [truncated]")], 1, markup + 40)
    assert "x [truncated]" in chat.text(cut)

    assert chat.after("a</s>", [user("x" * 200)], room=markup + 201).cut == 0
    halved = chat.after("a</s>", [user("x" * 200)], room=markup + 200)
    assert halved.cut == 1
    assert markup + 98 <= len(halved.ids) <= markup + 100
    assert chat.after("a</s>", [user(long)], room=markup + 5) is None
    assert chat.after("a</s>", [user("x")], room=markup + 1) is None

    mixed = chat.after("a</s>", [result('é"' * 9000), user("short")], room=500)
    assert mixed.cut == 1
    assert len(mixed.ids) < 400
    assert mixed.messages[1] == user("short")
    assert "\ufffd" not in chat.text(mixed)

    opening = chat.format.opening([user(long)], max_observation=None, room=len(chat.opening.ids) + 300)
    assert opening.cut == 1
    assert 100 < len(opening.ids) - len(chat.opening.ids) < 200
    with pytest.raises(UserError, match="does not fit in 9 tokens"):
        chat.format.opening([user(long)], max_observation=None, room=9)


def test_only_the_start_of_a_huge_observation_is_tokenized():
    encoder = Encoder(tokenizer_of("chatml"))
    Chat("chatml", encoder=encoder).after("a</s>", [user("many words " * 1_000_000)], room=1000)
    tokenize = encoder._ids._tokenize
    assert 0 < tokenize.characters_by_word + tokenize.characters_in_full < 50_000


def test_the_text_format_is_the_documented_one():
    conversation = [user("Rain?"), calling(OSLO, ROME), result("3"), result("0"), message("assistant", "Some.")]
    calls = f"{hermes(OSLO)}\n{hermes(ROME)}"
    results = "<tool_response>3</tool_response>\n<tool_response>0</tool_response>"

    def text(name, messages):
        ids, _ = encoder_of(name, "text").with_tools(TOOLS).conversation(messages)
        return tokenizer_of(name).decode(ids)

    assert text("chatml", conversation) == (
        f"<|im_start|>system\n{OFFER}<|im_end|>\n<|im_start|>user\nRain?<|im_end|>\n"
        f"<|im_start|>assistant\n{calls}<|im_end|>\n<|im_start|>user\n{results}<|im_end|>\n"
        "<|im_start|>assistant\nSome.<|im_end|>"
    )
    assert f"system\nBe brief.\n\n{OFFER}<|im_end|>" in text("chatml", [message("system", "Be brief."), *conversation])
    assert f"<start_of_turn>user\n{OFFER}\n\nRain?" in text("gemma", conversation)  # which has no system role


def test_rows_with_tools_get_the_text_format_only_if_it_is_asked_for_or_the_run_has_tools():
    row = Row("a row", {"prompt": "Rain?", "tools": TOOLS}, ColumnLayout("prompt"))
    with pytest.raises(UserError, match=r"leaves out the tools.*--tool_format text"):
        encoder_of("chatml").for_row(row).prompt("Rain?")
    assert encoder_of("chatml", "text").for_row(row).prompt("Rain?") == Chat("chatml", TOOLS).opening.ids
    assert "You can call these" not in Chat("qwen3", TOOLS).text(Chat("qwen3", TOOLS).opening)


def replay(name, tool_format="auto"):
    """Play the turns of a given conversation as if sampled, and check that the episode has that conversation's ids."""
    chat = Chat(
        name, TOOLS, [message("system", "Be brief."), user("Rain?")] if shows_system(name) else "Rain?", tool_format
    )
    chat.format.check(user_turns=True)
    exchanges = [
        (calling(OSLO), [result("3") | {"tool_call_id": "call00000"}]),
        (calling(ROME), [result("0") | {"tool_call_id": "call00000"}]),
        (message("assistant", "Some."), [user("Sure?")]),
        (message("assistant", "Yes."), []),
    ]
    history = list(chat.opening.messages)
    given_ids, mask = chat.encoder.conversation(history + [m for turn, later in exchanges for m in (turn, *later)])
    ids = list(chat.opening.ids)
    for given, observations in exchanges:
        sampled = given_ids[len(ids) : [*mask, False].index(False, len(ids))]
        turn = chat.format.read_turn(sampled, True, ids)
        functions = [[call["function"] for call in m.get("tool_calls", [])] for m in (turn.message, given)]
        assert (functions[0], turn.message["content"].strip(), turn.malformed) == (functions[1], given["content"], [])
        ids += sampled
        if observations:
            added = chat.format.after_turn(history, turn, sampled, observations, **ROOM)
            ids += added.ids
            history += [given, *observations]
            if OFFER not in chat.text(chat.opening) and observations[0]["role"] == "tool":
                whole = chat.tokenizer.apply_chat_template(
                    history, TOOLS, add_generation_prompt=True, tokenize=False, **FIXED_DATE
                )
                assert whole.endswith(chat.text(added))
        assert chat.tokenizer.decode(ids) == chat.tokenizer.decode(given_ids[: len(ids)])
    assert ids == given_ids
    return chat


def shows_system(name):
    try:
        return bool(encoder_of(name).prompt([message("system", "Be brief."), user("Rain?")]))
    except UserError:
        return False


@pytest.mark.parametrize("tool_format", ["auto", "text"])
@pytest.mark.parametrize("name", [*STYLES, *FAMILIES])
def test_an_episode_has_the_ids_of_the_same_conversation_in_a_row(name, tool_format):
    chat = replay(name, tool_format)
    lacks_tools = name in ("chatml", "gemma3", "cohere2", "mistral", "phi3", "deepseekv3")
    assert (OFFER in chat.text(chat.opening)) == (lacks_tools or tool_format == "text")


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ('{"name": "rain", "arguments": {"town": }}', "it is not valid JSON (Expecting value)"),
        ("", "it is not valid JSON (Expecting value)"),
        ('{"arguments": {}}', "it names no tool"),
        ('[{"name": "rain"}, 7]', "it names no tool"),
        ("7", "it names no tool"),
        ('{"python_source": "rain(days=2)"}', 'each tool call needs a "name"'),
        ('{"name": "rain", "arguments": [1]}', "its arguments are not an object"),
        ('{"name": "rain", "arguments": {"days": NaN}}', "it has a value that JSON cannot hold"),
        ('{"name": "rain", "arguments": {"town": "\\ud800"}}', "it has a value that JSON cannot hold"),
        pytest.param("[" * 5000 + "]" * 5000, "it is nested too deeply", id="deep"),
    ],
)
def test_a_malformed_call_is_reported_and_the_others_are_kept(call, reason):
    turn = Chat("chatml", TOOLS).read(f"Wait.{hermes(OSLO)}<tool_call>{call}</tool_call>{hermes(ROME)}<|im_end|>")
    assert turn.message["tool_calls"] == [{"type": "function", "function": function} for function in (OSLO, ROME)]
    assert turn.malformed == [f"Error: the tool call is malformed: {reason}."]
    assert turn.message["content"] == f"Wait.\n<tool_call>{call}</tool_call>"


def test_several_calls_are_an_error_for_the_model_if_the_template_has_a_place_for_one():
    chat = Chat("gptoss", TOOLS)
    call = " to=functions.rain<|channel|>commentary json<|message|>{}"
    turn = chat.read(f"{call}<|end|><|start|>assistant{call}<|call|>")
    assert "tool_calls" not in turn.message
    assert turn.malformed == ["Error: a turn can have only one tool call. None was run."]


@pytest.mark.parametrize("value", ["open('x')", "{1, 2}", "{[]}", "1e999", "1" + "0" * 400 + " + 1j", "\0", "*"])
def test_a_call_in_pythons_syntax_takes_only_what_json_can_hold(value):
    turn = Chat("olmo3_instruct", TOOLS).read(f"<function_calls>rain(days={value})</function_calls></s>")
    assert "tool_calls" not in turn.message
    assert len(turn.malformed) == 1


def test_what_is_no_call():
    assert Chat("qwen3").read(f"{hermes(OSLO)}</s>").message == message("assistant", hermes(OSLO))  # no tools
    assert "tool_calls" not in Chat("qwen3", TOOLS).read(f"<think>{hermes(OSLO)}</think>No.</s>").message
    assert Chat("llama3_1", TOOLS).read('{"name": "Bob"}</s>')[1:3] == ('{"name": "Bob"}', [])

    begun = "<tool_call>\n<function=rain>\n<parameter=town>\nOslo\n</parameter>\n"
    assert Chat("qwen3_5_think", TOOLS).read(f"{begun}</s>").message["content"] == ""  # the prompt opens <think>
    cut = Chat("qwen3_coder", TOOLS).read(begun, finished=False)
    assert (cut.malformed, "tool_calls" in cut.message) == (
        ["Error: the tool call is malformed: it is cut off."],
        False,
    )
    at_stop_string = Chat("qwen3_coder", TOOLS).read(f"{begun}</function>\n</tool_call>", finished=False)
    assert at_stop_string.message["tool_calls"][0]["function"] == {"name": "rain", "arguments": {"town": "Oslo"}}


def babble(name, rounds, tool_format="auto"):
    """Read and answer turns of random ids, and turns that are a real call's with some dropped, repeated or replaced."""
    chat = Chat(name, TOOLS, tool_format=tool_format)
    stream = random.Random(name)
    _, [given] = chat.encoder.completions("Rain?", [[calling(ROME)]])
    noise = [[token] for token in chat.tokenizer.added_tokens_decoder] + [[], given.ids[:-1]]
    noise += [chat.ids("zqanchorqz"), chat.ids("zqanchzqanchorqzorqz")]  # the renderer's own placeholder
    vocabulary = range(len(chat.tokenizer) + 8)  # a model's may be padded beyond its tokenizer's
    seen = Counter()
    for number in range(rounds):
        ids = (
            stream.choices(vocabulary, k=stream.randrange(1, 60)) if number % 4 == 3 else given.ids * (number % 4 or 1)
        )
        for _ in range(stream.randrange(3)):
            start = stream.randrange(len(ids) + 1)
            ids[start : start + stream.randrange(6)] = stream.choice([*noise, [stream.choice(vocabulary)]])
        finished = any(token in chat.encoder.stop_ids for token in ids[-1:])
        turn = chat.format.read_turn(ids, finished, chat.opening.ids)
        json.dumps(turn.message, allow_nan=False, ensure_ascii=False).encode()
        names = [call["function"]["name"] for call in turn.message.get("tool_calls", [])]
        observed = [result(turn.text + "\ud800", name) for name in names] + [result(e, "") for e in turn.malformed]
        history = [*chat.opening.messages, turn.message, user(turn.text)]
        assert chat.format.after_turn(history, turn, ids, observed or [user(turn.text)], **ROOM).ids
        seen.update(calls=len(names), malformed=len(turn.malformed))
    return seen


@pytest.mark.parametrize("name", [*STYLES, *FAMILIES])
def test_nothing_that_the_model_writes_raises(name):
    seen = babble(name, rounds=100)
    assert seen["calls"]
    assert seen["malformed"]


def with_own_call_format():
    tokenizer = copy.deepcopy(tokenizer_for("qwen2_5"))
    tokenizer.chat_template = tokenizer.chat_template.replace("tool_call>", "act>")
    return tokenizer


def test_a_tokenizers_own_response_template_is_used():
    tokenizer = with_own_call_format()
    call = {"open": "<act>", "close": "</act>", "content": "json", "repeats": True}
    call["transform"] = {"type": "function", "function": "{content}"}
    fields = {"tool_calls": call, "content": {"close": "<|im_end|>"}}
    tokenizer.response_template = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    turn = Chat("", TOOLS, encoder=Encoder(tokenizer)).read(f"So.<act>{json.dumps(OSLO)}</act><act>?</act><|im_end|>")
    assert turn.message["tool_calls"] == [{"type": "function", "function": OSLO}]
    assert len(turn.malformed) == 1


def test_what_cannot_work_is_refused_with_a_remedy():
    with pytest.raises(UserError, match=r"no known format.*--tool_format text"):
        Chat("", TOOLS, encoder=Encoder(with_own_call_format())).format.check(user_turns=False)
    strict = encoder_of("gemma3", "template").with_tools(TOOLS)
    with pytest.raises(UserError, match=r"leaves out the tools.*--tool_format text"):
        strict.episode_format(strict.chat_context("Rain?")).check(user_turns=False)

    one_turn = tiny.make_tokenizer(
        "[user]{{ messages[0].content }}[assistant]{{ messages[1:2]|map(attribute='content')|join }}"
    )
    chat = Chat("", encoder=Encoder(one_turn))
    chat.format.check(user_turns=False)
    with pytest.raises(UserError, match=r"cannot go on.*--chat_template"):
        chat.format.check(user_turns=True)

    with pytest.raises(UserError, match=r"cannot render an observation \(system\)"):
        Chat("gemma3").after("a</s>", [message("system", "Hurry.")])
    with pytest.raises(UserError, match="ends with a message of the assistant's"):
        Chat("chatml").after("a</s>", [message("assistant", "Yes")])
    with pytest.raises(UserError, match="no tool format 'json'"):
        Encoder(tokenizer_of("chatml"), tool_format="json")

    rendered = "<|im_start|>user\nRain?<|im_end|>\n<|im_start|>assistant\n"
    without_template = Encoder(tiny.make_tokenizer(template=None))
    for encoder, prompt in ((encoder_of("chatml"), rendered), (without_template, "Rain?")):
        with pytest.raises(UserError, match="--prompt_format chat"):
            encoder.chat_context(prompt)


if __name__ == "__main__":  # the table in docs/chat-templates.md
    for tool_format in ("auto", "text"):
        outcomes = {}
        for name in NAMES:
            try:
                chat = replay(name, tool_format)
                babble(name, rounds=10, tool_format=tool_format)
                outcome = "text format" if OFFER in chat.text(chat.opening) else "own format"
            except (UserError, AssertionError) as error:
                outcome = f"fails with {error!r}"
            outcomes.setdefault(outcome, []).append(name)
        for outcome, names in outcomes.items():
            print(f"{tool_format}: {outcome}: {len(names)}", "" if outcome.endswith("format") else names)
