"""Reading the tool calls in a sampled turn, with transformers' response parsing."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from rollout.text.call_formats import CALL_FORMATS, HERMES, PYTHON_SOURCE, Fields
from rollout.text.chat_template import PROBE_QUESTION, TemplateRefusal
from rollout.text.conversation import ConversationRenderer
from rollout.text.json_values import is_too_deep
from rollout.text.reasoning import THINK_END, THINK_START
from rollout.text.template_text import any_of
from rollout.text.tools import ToolCall, Tools, as_tool_calls, in_openai_form

_PARSE_ERRORS = (ValueError, LookupError, TypeError, SyntaxError, OverflowError, RecursionError, MemoryError)
_PROBE_FUNCTION = {"name": "f", "arguments": {"text": "a b", "count": 3, "sizes": [1, 2]}}
_PROBE_PROPERTIES = {
    "text": {"type": "string", "description": "A text."},
    "count": {"type": "integer", "description": "A number."},
    "sizes": {"type": "array", "items": {"type": "integer"}, "description": "A list."},
}
_PROBE_TOOL = in_openai_form({"name": "f", "parameters": {"type": "object", "properties": _PROBE_PROPERTIES}})


class ParsedCalls(NamedTuple):
    """What a turn says, apart from its reasoning.

    Attributes:
        content: The text beside the calls, and then the text of the malformed ones.
        calls: Those that are well formed, in transformers' form.
        malformed: For each of the others, an error text for the model.
    """

    content: str
    calls: list[ToolCall]
    malformed: list[str]


class CallParser:
    """Parses a turn in two passes, so that a malformed call does not cost the others.

    The first pass only finds the calls, and ignores any in the reasoning. The second parses each on its own.

    Args:
        tokenizer: A Hugging Face tokenizer.
        fields: Those of a response template. `tool_calls` is one of them.
    """

    def __init__(self, tokenizer: Any, fields: Fields) -> None:
        self._tokenizer = tokenizer
        call_field = fields["tool_calls"]
        self._call_template = _response_template({"tool_calls": call_field})
        self._is_python = PYTHON_SOURCE in call_field.get("transform", ())
        closing = call_field.get("close", [])
        self._closings = [closing] if isinstance(closing, str) else closing
        self._needs_closing = call_field.get("content") != "json"  # JSON shows by itself that it has been cut off

        as_text = {name: _as_text(field) for name, field in fields.items()}
        as_text["tool_calls"]["open_pattern"] = f"(?P<opening>{_opening_pattern(call_field)})"
        as_text["tool_calls"]["transform"] = ["{opening}", "{content}"]
        as_text["tool_calls"].pop("open", None)
        self._turn_template = _response_template(as_text)

    def __call__(self, text: str, tools: Tools, finished: bool) -> ParsedCalls:
        """The calls in `text`, which has all special tokens but the end token. It raises for no text.

        Args:
            text: The turn, with any start that the generation prompt has written.
            tools: Their schemas say which type each argument has.
            finished: Whether the model has ended the turn itself.
        """
        regions = self._tokenizer.parse_response(text, self._turn_template, prefix="")
        contents = ["".join(regions.get("content", [])).strip()]
        calls: list[ToolCall] = []
        malformed = []
        found = regions.get("tool_calls", [])
        for number, (opening, body) in enumerate(found, 1):
            is_cut_off = not finished and number == len(found) and text.endswith(opening + body)
            try:
                if is_cut_off and self._needs_closing:
                    raise ValueError("it is cut off")
                calls += self._parse_call(opening + body, tools)
            except _PARSE_ERRORS as error:
                malformed.append(f"Error: the tool call is malformed: {_reason(error)}.")
                closing = next((end for end in self._closings if opening + body + end in text), "")
                contents.append((opening + body + closing).strip())
        return ParsedCalls("\n".join(filter(None, contents)), calls, malformed)

    def _parse_call(self, text: str, tools: Tools) -> list[ToolCall]:
        """The calls in one region of a turn. Some formats have a list of them there."""
        schemas = [in_openai_form(tool) for tool in tools]
        parsed = self._tokenizer.parse_response(text, self._call_template, prefix="", tools=schemas).get("tool_calls")
        if parsed and self._call_template["fields"]["tool_calls"].get("repeats"):
            parsed = parsed[0]
        if is_too_deep(parsed):
            raise RecursionError
        if self._is_python and parsed:
            parsed = list(_python_calls(str(parsed[PYTHON_SOURCE])))
        written = parsed if isinstance(parsed, list) else [parsed]
        calls = as_tool_calls([call for call in written if isinstance(call, dict)])
        if not calls or len(calls) < len(written) or not all(call["function"]["name"] for call in calls):
            raise ValueError("it names no tool")
        if not all(isinstance(call["function"]["arguments"], dict) for call in calls):
            raise ValueError("its arguments are not an object")
        try:  # they go into logs and checkpoints, which cannot hold a NaN, a set, or half of a UTF-16 pair
            return json.loads(
                json.dumps(list(map(_without_extras, calls)), ensure_ascii=False, allow_nan=False).encode()
            )
        except (ValueError, TypeError):
            raise ValueError("it has a value that JSON cannot hold") from None


def find_call_parser(renderer: ConversationRenderer) -> CallParser | None:
    """The first parser that reads back a call as `renderer` writes it, or None. The tokenizer's own comes first."""
    renderer = renderer.with_tools([_PROBE_TOOL])
    call = {"type": "function", "function": _PROBE_FUNCTION, "id": "call00001"}
    try:
        prompt = renderer.prompt([PROBE_QUESTION])
        [turn] = renderer.answer([PROBE_QUESTION], prompt, [{"role": "assistant", "content": "", "tool_calls": [call]}])
    except TemplateRefusal:
        return None
    text = renderer.format.split_prefill(prompt)[1] + renderer.stop_pattern.sub("", turn.text)

    for fields in _candidates(renderer):
        try:
            parser = CallParser(renderer.template.tokenizer, fields)
            calls = parser(text, [_PROBE_TOOL], finished=True).calls
        except _PARSE_ERRORS:  # a tokenizer's own template may be faulty
            continue
        if [call["function"] for call in calls] == [_PROBE_FUNCTION]:
            return parser
    return None


def _candidates(renderer: ConversationRenderer) -> Iterator[Fields]:
    template = renderer.template
    own_template = getattr(template.tokenizer, "response_template", None)
    if isinstance(own_template, dict) and not template.writes_tools_as_text:
        yield own_template.get("fields", {})

    reasoning_start = renderer.format.reasoning_start.strip() or THINK_START
    reasoning_end = renderer.format.reasoning_end.strip() or THINK_END
    around_calls: Fields = {"reasoning": {"open": reasoning_start, "close": reasoning_end}, "content": {}}
    for fields in [HERMES] if template.writes_tools_as_text else CALL_FORMATS:
        yield around_calls | fields


def _response_template(fields: Fields) -> dict[str, Any]:
    return {"start_anchor_pattern": r"\A", "fields": fields}  # a turn is parsed without its prompt


def _as_text(field: dict[str, Any]) -> dict[str, Any]:
    """A field with the same bounds as `field`, whose value is the list of its regions' texts."""
    bounds = {key: value for key, value in field.items() if key.startswith(("open", "close"))}
    return bounds | {"repeats": True, "content_args": {"strip": False}, "transform": "{content}"}


def _opening_pattern(field: dict[str, Any]) -> str:
    if "open_pattern" in field:
        return field["open_pattern"]
    return any_of([field["open"]] if isinstance(field["open"], str) else field["open"]).pattern


def _python_calls(source: str) -> Iterator[dict[str, Any]]:
    """The calls in a text such as `[f(x=1), g()]`, or with one on each line. Only literals are read: nothing is run."""
    for statement in ast.parse(source).body:
        value = statement.value if isinstance(statement, ast.Expr) else None
        for call in value.elts if isinstance(value, ast.List | ast.Tuple) else [value]:
            if not isinstance(call, ast.Call) or call.args or not all(keyword.arg for keyword in call.keywords):
                raise ValueError("it is not of the form name(argument=value)")
            yield {
                "name": ast.unparse(call.func),
                "arguments": {keyword.arg: _literal(keyword.value) for keyword in call.keywords},
            }


def _literal(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(node)
    except ValueError:  # whose message has an address in it
        return json.loads(ast.unparse(node))  # true, false or null


def _without_extras(call: ToolCall) -> ToolCall:
    """`call` without any further keys that the model has made up."""
    has_id = isinstance(call.get("id"), str)
    return {"type": "function", "function": call["function"]} | ({"id": call["id"]} if has_id else {})


def _reason(error: BaseException) -> str:
    """What was wrong with a call, in a few words that are the same on every run."""
    cause = error.__cause__ or error
    if isinstance(cause, json.JSONDecodeError):
        return f"it is not valid JSON ({re.sub(' at$', '', cause.msg)})"
    if isinstance(error, LookupError):
        return "it names no tool"
    if isinstance(error, RecursionError | MemoryError):
        return "it is nested too deeply"
    if isinstance(error, SyntaxError | OverflowError):
        return "it is not valid Python"
    return str(error).partition("\n")[0].rstrip(".")
