"""Tool calls and tool schemas, in the forms that data sets have them in."""

from __future__ import annotations

from typing import Any

from rollout.text.json_values import parse_cell, parsed_if_json, strings_in

ToolCall = dict[str, Any]
Tools = list[Any]  # JSON schemas, or Python functions

_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")  # OpenAI's, Anthropic's and MCP's


def as_tool_calls(value: Any) -> list[ToolCall]:
    """One call or several, or their JSON, as a list of `{"type": "function", "function": {"name", "arguments"}}`.

    That is the form of transformers, in which `arguments` is an object. Raises ValueError with what is wrong.
    """
    if isinstance(value, str):
        value = parse_cell(value)
    calls = value if isinstance(value, list | tuple) else [value]
    calls = [parsed_if_json(call) for call in calls]
    return [_normalize_call(call) for call in calls if any(strings_in(call))]  # one of only nulls is padding


def function_of(tool_or_call: dict[str, Any]) -> dict[str, Any]:
    """The part with the name. OpenAI's form nests it under `function`, and the bare form does not."""
    function = tool_or_call.get("function")
    return function if isinstance(function, dict) else tool_or_call


def parameters_of(tool: dict[str, Any]) -> dict[str, Any]:
    """The schema of each of the parameters of `tool`, by name. xLAM's form has no `properties` around them."""
    schema = function_of(tool).get(_schema_key(tool))
    if not isinstance(schema, dict):
        return {}
    if isinstance(schema.get("properties"), dict):
        return schema["properties"]
    return schema if all(isinstance(value, dict) for value in schema.values()) else {}


def with_parameters(tool: dict[str, Any], parameters: dict[str, Any]) -> dict[str, Any]:
    """The function of `tool`, with `parameters` where it has its own."""
    function = function_of(tool)
    schema = function[_schema_key(tool)]
    is_bare = parameters_of(tool) is schema
    return function | {_schema_key(tool): parameters if is_bare else schema | {"properties": parameters}}


def in_openai_form(tool: Any) -> Any:
    """`tool` nested under `function`, with a description and a JSON schema, which some templates require."""
    if not isinstance(tool, dict):
        return tool
    function = dict(function_of(tool))
    schema = function.pop(_schema_key(tool), None) or {}
    if schema and parameters_of(tool) is schema:
        schema = {"type": "object", "properties": schema}
    completed = {"name": function.get("name"), "description": ""} | function | {"parameters": schema}
    return {"type": "function", "function": completed}


def merged_tools(tools: Tools | None, more: Tools) -> Tools:
    """`tools` and then `more`, which replace any of the same name."""
    if not more:
        return tools or []
    names = [function_of(tool).get("name") for tool in more if isinstance(tool, dict)]
    others = [tool for tool in tools or [] if not isinstance(tool, dict) or function_of(tool).get("name") not in names]
    return [*others, *more]


def has_null_parameter(tools: Any) -> bool:
    """Whether a parameter's schema is null. No schema is written so: these tools have been through Arrow."""
    if not isinstance(tools, list):
        return False
    return any(None in parameters_of(tool).values() for tool in tools if isinstance(tool, dict))


def _schema_key(tool: dict[str, Any]) -> str:
    return next((key for key in _SCHEMA_KEYS if key in function_of(tool)), _SCHEMA_KEYS[0])


def _normalize_call(call: Any) -> ToolCall:
    function = function_of(call) if isinstance(call, dict) else {}
    if not isinstance(function.get("name"), str):
        raise ValueError('each tool call needs a "name"')
    names_for_arguments = [key for key in _ARGUMENT_KEYS if function.get(key) is not None]
    # OpenAI's form has the arguments as a JSON string. One that is malformed stays text, as a rejected answer may be.
    arguments = parsed_if_json(function[names_for_arguments[0]]) if names_for_arguments else {}
    if arguments == "":
        arguments = {}

    normalized = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    already_read = ("type", "function", "name", *_ARGUMENT_KEYS)
    return normalized | {key: value for key, value in call.items() if key not in already_read and value is not None}
