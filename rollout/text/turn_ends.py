"""Which tokens end the assistant's turn under a chat template. Sampling stops at them, and answers end with one."""

from __future__ import annotations

import re
from dataclasses import dataclass

from rollout.text.chat_template import (
    ANSWER,
    ARGUMENT,
    PROBE_ANSWER,
    PROBE_CALL,
    PROBE_QUESTION,
    PROBE_TOOLS,
    ChatTemplate,
    placeholder,
)
from rollout.text.template_text import after, any_of, between, common_prefix_length, shared_markup

_NEXT = placeholder("next")
_NEXT_QUESTION = {"role": "user", "content": _NEXT}
_TOOL_RESULT = {"role": "tool", "content": _NEXT, "name": "f", "tool_call_id": PROBE_CALL["tool_calls"][0]["id"]}


@dataclass(frozen=True)
class TurnEnds:
    """How a template ends the assistant's turns. Tokens are given by their text.

    Attributes:
        stop_tokens: All that end a turn, and the tokenizer's EOS.
        after_answer: The one that ends an answer. It is the EOS if the template has none, and None without an EOS.
        after_call: The one that ends a turn with tool calls.
        is_written: Whether the template writes it after the last turn. GLM's does not: the next header ends a turn.
        in_history: A token that takes its place once the conversation goes on, such as gpt-oss's `<|end|>`.
        closing_text: What closes a turn if no token does, such as `<|im_end|>` in a tokenizer without that token.
        surplus: Text after the last turn that is no part of it: the header of a template that always writes one.
        unwritten_call_closing: What the template writes before `after_call` for several calls, and forgets for one.
    """

    stop_tokens: frozenset[str]
    after_answer: str | None
    after_call: str | None
    is_written: bool
    in_history: str = ""
    closing_text: str = ""
    surplus: str = ""
    unwritten_call_closing: str | None = None


def find_turn_ends(template: ChatTemplate) -> TurnEnds:
    """Render a turn as the last one and as an earlier one, and see which added tokens follow it in both.

    Phi-3 writes `<|end|></s>` after the last turn and `<|end|><|user|>` after an earlier one, so `<|end|>` ends a turn.
    """
    added_tokens = [token.content for token in template.tokenizer.added_tokens_decoder.values()]
    tokens = any_of(token for token in added_tokens if token.strip())
    eos = template.tokenizer.eos_token

    as_last = after(template.probe([PROBE_QUESTION, PROBE_ANSWER]), ANSWER)
    going_on = template.probe([PROBE_QUESTION, PROBE_ANSWER, _NEXT_QUESTION], add_generation_prompt=True)
    as_earlier = between(going_on, ANSWER, _NEXT)
    last_tokens = tokens.findall(as_last)
    earlier_tokens = tokens.findall(as_earlier)
    shared_tokens = last_tokens[: common_prefix_length(last_tokens, earlier_tokens)]

    in_history = ""
    closing_text = ""
    surplus = ""
    if not last_tokens:
        after_answer = _leading_token(as_earlier, tokens) if not as_last.strip() else None
        after_answer = after_answer or eos
        if as_earlier and _always_writes_a_header(template):
            surplus = as_last.removeprefix(shared_markup(as_last, as_earlier))
        closing_text = as_last.removesuffix(surplus).strip()
    elif not shared_tokens:
        after_answer = last_tokens[0]
        in_history = _leading_token(as_earlier, tokens) or ""
    elif eos in shared_tokens:
        after_answer = eos
    elif _always_writes_a_header(template) or not as_last.rstrip().endswith(last_tokens[-1]):
        after_answer = shared_tokens[0]  # the later ones open another turn
    else:  # the earlier ones close a part of the turn, as Cohere's <|END_RESPONSE|> does
        after_answer = shared_tokens[-1]

    stop_tokens = {token for token in (eos, after_answer) if token}
    template = template.with_tools(PROBE_TOOLS)
    unwritten_call_closing = _find_unwritten_call_closing(template, any_of(stop_tokens))
    after_call = after_answer
    if unwritten_call_closing is None:
        after_call = _find_call_end(template, tokens, stop_tokens, is_written=bool(last_tokens)) or after_answer
    if after_call:
        stop_tokens.add(after_call)
    return TurnEnds(
        stop_tokens=frozenset(stop_tokens),
        after_answer=after_answer,
        after_call=after_call,
        is_written=bool(last_tokens),
        in_history=in_history,
        closing_text=closing_text,
        surplus=surplus,
        unwritten_call_closing=unwritten_call_closing,
    )


def _leading_token(text: str, tokens: re.Pattern[str]) -> str | None:
    match = tokens.match(text.lstrip())
    return match[0] if match else None


def _always_writes_a_header(template: ChatTemplate) -> bool:
    return template.probe([PROBE_QUESTION]) == template.probe([PROBE_QUESTION], add_generation_prompt=True)


def _find_unwritten_call_closing(template: ChatTemplate, stop_pattern: re.Pattern[str]) -> str | None:
    """DeepSeek-R1's template closes the turn only from its second call on. For most templates this is None."""
    two_calls = PROBE_CALL | {"tool_calls": PROBE_CALL["tool_calls"] * 2}
    after_one = after(template.probe([PROBE_QUESTION, PROBE_CALL]), ARGUMENT)
    after_two = template.probe([PROBE_QUESTION, two_calls]).rpartition(ARGUMENT)[2]
    stop = stop_pattern.search(after_two)
    if not after_one or not stop or stop_pattern.search(after_one) or not after_two.startswith(after_one):
        return None
    return after_two[len(after_one) : stop.start()]


def _find_call_end(
    template: ChatTemplate, tokens: re.Pattern[str], stop_tokens: set[str], is_written: bool
) -> str | None:
    """The token after which a tool's result comes, or None if that is one of `stop_tokens` or there is none."""
    as_last = after(template.probe([PROBE_QUESTION, PROBE_CALL]), ARGUMENT)
    going_on = template.probe([PROBE_QUESTION, PROBE_CALL, _TOOL_RESULT], add_generation_prompt=True)
    as_earlier = between(going_on, ARGUMENT, _NEXT)
    if not as_last or stop_tokens.intersection(tokens.findall(as_earlier)):
        return None

    stop = any_of(stop_tokens).search(as_last)
    call_length = stop.start() if stop else len(as_last)
    if stop or not is_written:  # Olmo's <|im_end|> in place of the EOS, or GLM's <|observation|>
        is_same_call = as_earlier.startswith(as_last[:call_length])
        return _leading_token(as_earlier[call_length:], tokens) if is_same_call else None
    last_tokens = tokens.findall(as_last)  # such as gpt-oss's <|call|>
    return last_tokens[-1] if last_tokens and as_last.rstrip().endswith(last_tokens[-1]) else None
