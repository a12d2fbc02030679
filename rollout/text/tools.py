"""Tool calls and tool schemas, in the forms that data sets have them in."""

from __future__ import annotations

from typing import Any

from rollout.text.json_values import parse_cell, parsed_if_json

ToolCall = dict[str, Any]
Tools = list[Any]  # JSON schemas, or Python functions


def as_tool_calls(value: Any) -> list[ToolCall]:
    """One call or several, or their JSON, as a list of `{"type": "function", "function": {"name", "arguments"}}`.

    That is the form of transformers, in which `arguments` is an object. Raises ValueError with what is wrong.
    """
    if isinstance(value, str):
        value = parse_cell(value)
    calls = value if isinstance(value, list | tuple) else [value]
    return [_normalize_call(parsed_if_json(call)) for call in calls]


def function_of(tool_or_call: dict[str, Any]) -> dict[str, Any]:
    """The part with the name. OpenAI's form nests it under `function`, and the bare form does not."""
    function = tool_or_call.get("function")
    return function if isinstance(function, dict) else tool_or_call


def parameters_of(tool: dict[str, Any]) -> dict[str, Any]:
    """The schema of each of the parameters of `tool`, by name."""
    parameters = function_of(tool).get("parameters")
    properties = parameters.get("properties") if isinstance(parameters, dict) else None
    return properties if isinstance(properties, dict) else {}


def in_openai_form(tool: Any) -> Any:
    """`tool` nested under `function`, and with a description, which some templates require."""
    if not isinstance(tool, dict):
        return tool
    function = function_of(tool)
    if "description" not in function:
        function = {"name": function.get("name"), "description": ""} | function
    return {"type": "function", "function": function}


def has_null_parameter(tools: Any) -> bool:
    """Whether a parameter's schema is null. No schema is written so: these tools have been through Arrow."""
    if not isinstance(tools, list):
        return False
    return any(None in parameters_of(tool).values() for tool in tools if isinstance(tool, dict))


def _normalize_call(call: Any) -> ToolCall:
    function = function_of(call) if isinstance(call, dict) else {}
    if not isinstance(function.get("name"), str):
        raise ValueError('each tool call needs a "name"')
    names_for_arguments = [key for key in ("arguments", "parameters", "args") if function.get(key) is not None]
    # OpenAI's form has the arguments as a JSON string. One that is malformed stays text, as a rejected answer may be.
    arguments = parsed_if_json(function[names_for_arguments[0]]) if names_for_arguments else {}
    if arguments == "":
        arguments = {}

    normalized = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    already_read = ("type", "function", "name", "arguments", "parameters", "args")
    return normalized | {key: value for key, value in call.items() if key not in already_read and value is not None}
