"""The ways in which families of models write a tool call, as fields of transformers' response templates.

They are for tokenizers that bring no `response_template`. `call_parser.py` takes the first that reads back what the
chat template has written, so a model is never recognized by its name.
"""

from __future__ import annotations

from typing import Any

Fields = dict[str, dict[str, Any]]

PYTHON_SOURCE = "python_source"  # the key under which a format hands over calls in Python's syntax, for `ast` to read

_JSON_CALL = {"content": "json"}
_NAMED_CALL = {"transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}}
_PYTHON_CALLS = {"transform": {PYTHON_SOURCE: "{content}"}}
_TOOL_CALL_TAGS = {"open": "<tool_call>", "close": "</tool_call>"}
_DSML = "\uff5cDSML\uff5c ?"


def _tagged_arguments(pattern: str) -> dict[str, Any]:
    """Each argument is in tags of its own, as text. transformers casts it to the type that the tool's schema has."""
    return _NAMED_CALL | {"content": "xml-inline", "content_args": {"tag_pattern": pattern}}


# A name in an opening pattern is optional, so that a call without one is found, and reported as malformed.
HERMES: Fields = {"tool_calls": _TOOL_CALL_TAGS | _JSON_CALL}  # also Qwen2.5's, Qwen3's, and the text format

_QWEN3_CODER: Fields = {
    "tool_calls": {"open_pattern": r"<tool_call>(?:\s*<function=(?P<name>[^<>\n]+)>)?", "close": "</tool_call>"}
    | _tagged_arguments(r"<parameter=(?P<key>[^<>\n]+)>\n?(?P<value>.*?)\n?</parameter>")
}
_GLM: Fields = {
    "tool_calls": {"open_pattern": r"<tool_call>\s*(?P<name>[\w.-]+)?", "close": "</tool_call>"}
    | _tagged_arguments(r"<arg_key>(?P<key>[^<>]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>")
}
_LLAMA_3: Fields = {  # the whole turn is the call, with no tag to tell it from an answer in JSON
    "tool_calls": {"open_pattern": r'\A\s*(?:<\|python_tag\|>\s*)?(?=\{\s*"(?:name|type)".*"(?:parameters|arguments)")'}
    | _JSON_CALL
}
_MISTRAL: Fields = {
    "tool_calls": {
        "open_pattern": r"\[TOOL_CALLS\](?:\s*(?P<name>[\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\])?",
        "close_pattern": r"(?=\[TOOL_CALLS\])",
        "content": "json",
    }
    | _NAMED_CALL
}
_MISTRAL_LIST: Fields = {"tool_calls": {"open": "[TOOL_CALLS]"} | _JSON_CALL}
_GPT_OSS: Fields = {
    "reasoning": {"open": "<|channel|>analysis<|message|>", "close": "<|end|>"},
    "content": {"open_pattern": r"<\|channel\|>(?:final|commentary)<\|message\|>", "close": "<|end|>"},
    "tool_calls": {
        "open_pattern": r"to=functions\.(?P<name>[\w.-]+).*?<\|message\|>",
        "close": "<|end|>",
        "content": "json",
    }
    | _NAMED_CALL,
}
_GEMMA_4: Fields = {
    "tool_calls": {
        "open_pattern": r"<\|tool_call>(?:call:(?P<name>[\w.-]+))?",
        "close": "<tool_call|>",
        "content": "json",
        "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
    }
    | _NAMED_CALL
}
_DEEPSEEK_V4: Fields = {
    "markup": {"open_pattern": rf"</?{_DSML}\w*calls(?=>)", "close": ">"},
    "tool_calls": {
        "open_pattern": rf'<{_DSML}invoke(?: name="(?P<name>[^"]+)">)?',
        "close_pattern": rf"</{_DSML}invoke>",
    }
    | _tagged_arguments(rf'<{_DSML}parameter name="(?P<key>[^"]+)"[^<>]*>(?P<value>.*?)</{_DSML}parameter>'),
}
_MUSE: Fields = {
    "reasoning": {"open": "to=self<|message|>", "close": "<|eom|>"},
    "content": {"open_pattern": r"to=(?:user|commentary)<\|message\|>", "close": "<|eom|>"},
    "tool_calls": {"open_pattern": r'<atem:invoke(?: name="(?P<name>[^"]+)">)?', "close": "</atem:invoke>"}
    | _tagged_arguments(r'<atem:parameter name="(?P<key>[^"]+)">(?P<value>.*?)</atem:parameter>'),
}
_INKLING: Fields = {
    "reasoning": {"open": "<|content_thinking|>", "close": "<|end_message|>"},
    "content": {"open": "<|content_text|>", "close": "<|end_message|>"},
    "tool_calls": {"open": "<|content_invoke_tool_json|>", "close": "<|end_message|>"} | _JSON_CALL,
}
_LFM_2: Fields = {"tool_calls": {"open": "<|tool_call_start|>", "close": "<|tool_call_end|>"} | _PYTHON_CALLS}
_OLMO_3: Fields = {"tool_calls": {"open": "<function_calls>", "close": "</function_calls>"} | _PYTHON_CALLS}

CALL_FORMATS = (
    HERMES,
    _QWEN3_CODER,
    _GLM,
    _LLAMA_3,
    _MISTRAL,
    _MISTRAL_LIST,
    _GPT_OSS,
    _GEMMA_4,
    _DEEPSEEK_V4,
    _MUSE,
    _INKLING,
    _LFM_2,
    _OLMO_3,
)
