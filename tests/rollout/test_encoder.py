import random
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from rollout.text.cached_tokenizer import CachedTokenizer
from rollout.text.encoder import Encoder
from rollout.text.word_boundaries import encodes_words_independently
from sharding import UserError
from tests import tiny
from tests.real_templates import tokenizer_for

USER = [{"role": "user", "content": "What is it"}]
RENDERED = "<s>[user]What is it</s>[assistant]"


@pytest.mark.parametrize(
    ("prompt_format", "prompt", "expected"),
    [
        ("auto", USER, RENDERED),
        ("plain", USER, RENDERED),
        ("auto", "What is it", RENDERED),
        ("chat", "What is it", RENDERED),
        ("auto", RENDERED, RENDERED),
        ("plain", "What is it", "<s>What is it"),
        ("plain", "<s>What is it", "<s>What is it"),
        ("auto", [*USER, {"role": "assistant", "content": "It is"}], RENDERED + "It is"),
    ],
)
def test_a_prompt_has_exactly_one_bos(tokenizer, prompt_format, prompt, expected):
    ids = Encoder(tokenizer, prompt_format).prompt(prompt)
    assert tokenizer.decode(ids) == expected
    assert ids.count(tiny.BOS) == 1


@pytest.mark.parametrize(
    "prompt", ["Reply as a Shop Assistant: hi", "User: Reply as a Shop Assistant: hi\n\nAssistant:"]
)
def test_a_header_of_plain_words_is_told_from_the_users_words(prompt):
    template = "User: {{ messages[0].content + '\n\n' }}{% if add_generation_prompt %}Assistant:{% endif %}"
    tokenizer = tiny.make_tokenizer(template)
    assert Encoder(tokenizer).decode(Encoder(tokenizer).prompt(prompt)) == (
        "User: Reply as a Shop Assistant: hi\n\nAssistant:"
    )


def test_a_tokenizer_that_appends_eos_does_not_end_the_prompt():
    tokenizer = tiny.make_tokenizer(template=None)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", tiny.BOS), ("</s>", tiny.EOS)]
    )
    assert tokenizer.decode(Encoder(tokenizer).prompt("What is")) == "<s>What is"


def test_a_token_across_the_boundary_goes_to_the_answers(tokenizer):
    prompt, answers = Encoder(tokenizer, "plain").answers("The answer is ", ["yes", "no"])
    assert tokenizer.decode(prompt) == "<s>The answer is"
    assert [[tokenizer.decode(token) for token in ids] for ids in answers] == [[" yes", "</s>"], [" no", "</s>"]]


def test_a_prompt_that_merges_whole_into_the_answer_is_kept():
    tokenizer = tiny.make_tokenizer(template=None)
    tokenizer.backend_tokenizer.post_processor = processors.ByteLevel()
    prompt, answers = Encoder(tokenizer).answers("Th", ["e answer", "at"])
    assert [tokenizer.decode(ids) for ids in (prompt, *answers)] == ["Th", "e answer</s>", "at</s>"]


words = st.lists(st.sampled_from(["The", " ", "answer", " is", "y", "es", "no", "é", "\n"]), min_size=1).map("".join)


@given(prompt=words, answers=st.lists(words, min_size=2, max_size=2), chat=st.booleans())
def test_no_character_is_lost(tokenizer, prompt, answers, chat):
    start, endings = Encoder(tokenizer, "chat" if chat else "plain").answers(prompt, answers)
    opening = f"<s>[user]{prompt}</s>[assistant]" if chat else f"<s>{prompt}"
    assert [tokenizer.decode(start + ids) for ids in endings] == [f"{opening}{answer}</s>" for answer in answers]


@pytest.mark.parametrize("prompt", ["What is it", USER])
@pytest.mark.parametrize("answer", ["yes", [{"role": "assistant", "content": "yes"}]])
def test_plain_and_chat_forms_mix(tokenizer, prompt, answer):
    start, [ending] = Encoder(tokenizer).answers(prompt, [answer])
    assert (tokenizer.decode(start), tokenizer.decode(ending)) == (RENDERED, "yes</s>")


def test_an_answer_continues_a_begun_turn(tokenizer):
    start, [ending] = Encoder(tokenizer).answers([*USER, {"role": "assistant", "content": "It is"}], [" yes"])
    assert (tokenizer.decode(start), tokenizer.decode(ending)) == (RENDERED + "It is", " yes</s>")


@pytest.mark.parametrize("scheme", ["first", "always"])
@given(parts=st.lists(st.sampled_from(["<a>", "<b>", "<c>", "x<a>", "x", " ", " y", "\n"])))
def test_encoding_in_parts_equals_the_tokenizers_own(scheme, parts):
    core = Tokenizer(models.BPE({c: i for i, c in enumerate("\u2581xy\n<>abc")}, []))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    core.add_special_tokens(["<a>", AddedToken("<b>", lstrip=True), AddedToken("<c>", rstrip=True), "x<a>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, chat_template="<a><b><c>x<a>")
    assert CachedTokenizer(tokenizer)("".join(parts)) == tokenizer.encode("".join(parts), add_special_tokens=False)


GPT_4_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SNIPPETS = [
    "of",
    " ",
    "  ",
    " the",
    "'s",
    "1",
    "23",
    "\n",
    "\r\n",
    "\t",
    "\xa0",
    "\x1c",
    ".",
    "e\u0301",
    "\u0301",
    "<a>",
]


@cache
def byte_level_tokenizer(kind):
    """Trained on random snippets, so that it merges across whatever boundaries its pre-tokenizer leaves."""
    bytes_alone = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    patterns = {"gpt-4": GPT_4_PATTERN, "phrases": r"\p{L}+ \p{L}+|" + GPT_4_PATTERN}
    core = Tokenizer(models.BPE())
    core.normalizer = normalizers.NFC()
    if kind in patterns:
        core.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Split(Regex(patterns[kind]), "isolated"), bytes_alone]
        )
    else:
        gpt_2 = pre_tokenizers.ByteLevel(add_prefix_space=kind == "prefix space", use_regex=kind != "no splitting")
        core.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), gpt_2])
    texts = ["".join(random.Random(seed).choices(SNIPPETS, k=30)) for seed in range(200)]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    core.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, show_progress=False))
    core.add_special_tokens([AddedToken("<a>", lstrip=True, rstrip=kind == "stripping token")])
    return PreTrainedTokenizerFast(tokenizer_object=core)


@pytest.mark.parametrize("kind", ["gpt-2", "gpt-4", "phrases", "prefix space", "no splitting", "stripping token"])
@given(parts=st.lists(st.sampled_from(SNIPPETS), min_size=20, max_size=60))
def test_encoding_word_by_word_equals_the_tokenizers_own(kind, parts):
    tokenizer = byte_level_tokenizer(kind)
    assert encodes_words_independently(tokenizer.backend_tokenizer) == kind.startswith("gpt")
    assert CachedTokenizer(tokenizer)("".join(parts)) == tokenizer.encode("".join(parts), add_special_tokens=False)


def test_chat_rows_need_a_template():
    with pytest.raises(UserError, match="no chat template"):
        Encoder(tiny.make_tokenizer(template=None)).prompt(USER)


def turn(role, content):
    return {"role": role, "content": content}


def test_a_conversation_has_every_assistant_turn_in_its_mask(tokenizer):
    ids, mask = Encoder(tokenizer).conversation([*USER, turn("assistant", "yes"), *USER, turn("assistant", "no")])
    assert tokenizer.decode(ids) == f"{RENDERED}yes</s>{RENDERED.removeprefix('<s>')}no</s>"
    assert tokenizer.decode([token for token, counts in zip(ids, mask, strict=True) if counts]) == "yes</s>no</s>"


@pytest.mark.parametrize("answer", ["xy", " xy", "\nx"])
def test_an_answer_gets_no_leading_space_from_a_sentencepiece_tokenizer(answer):
    pieces = [*"\u2581xy\n0:", ":x", ":\u2581"]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [(":", "x"), (":", "\u2581")]))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    template = "{{ messages[0].content }}:{% for m in messages[1:] %}{{ m.content }}</s>{% endfor %}"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", chat_template=template)
    tokenizer.add_tokens(list("abcdefghijklmnopqrstuvwz"))  # for the Encoder's probes

    prompt_ids, [ids] = Encoder(tokenizer, "chat").answers("y", [answer])
    assert tokenizer.convert_ids_to_tokens(prompt_ids) == ["\u2581", "y", ":"]
    assert tokenizer.convert_ids_to_tokens(ids) == [*answer.replace(" ", "\u2581"), "</s>"]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_thinking_2507", "deepseek_r1_distill", "glm4_7"])
def test_a_prompt_may_begin_the_reasoning(name):
    tokenizer = tokenizer_for(name)
    prompt = [*USER, turn("assistant", "<think>\nLet me")]
    prompt_ids, [ids] = Encoder(tokenizer).answers(prompt, [" see.\n</think>\n\nYes"])
    text = tokenizer.decode(prompt_ids + ids[:-1])
    assert text.endswith("<think>\nLet me see.\n</think>\n\nYes")
    assert text.count("<think>") == 1


def test_the_work_for_an_answer_grows_in_proportion_to_its_turns(monkeypatch):
    tokenizer = tiny.make_tokenizer()
    render = tokenizer.apply_chat_template
    rendered = []
    monkeypatch.setattr(
        tokenizer, "apply_chat_template", lambda turns, **kw: render(rendered.extend(turns) or turns, **kw)
    )

    def messages_rendered(exchanges):
        encoder = Encoder(tokenizer)
        rendered.clear()
        encoder.conversation([*USER, turn("assistant", "yes")] * exchanges)
        return len(rendered)

    assert messages_rendered(100) < 11 * messages_rendered(10)


@pytest.mark.parametrize("normalized", [False, True])
def test_split_special_tokens_keeps_every_kind_of_markup_as_text(normalized):
    tokenizer = tiny.make_tokenizer(
        tiny.TEMPLATE.replace("[{{ m.role }}]", "<turn>[{{ m.role }}]").replace("[assistant]", "<turn>[assistant]")
    )
    tokenizer.add_tokens([AddedToken("<turn>", normalized=normalized)])
    marker = tokenizer.convert_tokens_to_ids("<turn>")
    ids = Encoder(tokenizer, split_special_tokens=True).prompt("a <turn> b </s>")
    assert tokenizer.decode(ids) == "<s><turn>[user]a <turn> b </s></s><turn>[assistant]"
    assert (ids.count(marker), ids.count(tiny.EOS)) == (2, 1)
