"""Tools, tool calls and a row's own template variables, as `apply_chat_template` takes them."""

from collections.abc import Mapping
from typing import Any

from gpucache.errors import RowError
from gpucache.sources.example import CALL_ARGUMENTS, Fields
from gpucache.sources.values import as_plain, is_blank, parsed


def read_variables(tools: Any, others: Any) -> Fields:
    variables = {}
    if not is_blank(others):
        others = as_plain(parsed(others))
        if not isinstance(others, dict) or not CALL_ARGUMENTS.isdisjoint(others):
            detail = "'chat_template_kwargs' must be an object of the template's variables; correct it"
            raise RowError("malformed row", detail)
        variables = {name: value for name, value in others.items() if value is not None}
    if not is_blank(tools):
        variables["tools"] = _objects(
            tools, "'tools' must be a list of objects; if it is something else, pass --ignore tools"
        )
    return variables


def read_calls(calls: Any) -> list[dict[str, Any]]:
    return _objects(calls, "a tool call must be an object with a name and arguments; correct it")


def wrapped_calls(functions: Any) -> list[dict[str, Any]]:
    """From the bare names and arguments of ShareGPT's files and of OpenAI's older ones."""
    return [{"type": "function", "function": function} for function in read_calls(functions)]


def _objects(value: Any, fault: str) -> list[dict[str, Any]]:
    value = parsed(value)
    entries = as_plain([value] if isinstance(value, Mapping) else value)
    if isinstance(entries, list):
        entries = [as_plain(parsed(entry)) for entry in entries if entry is not None]
        if all(isinstance(entry, dict) for entry in entries):
            return entries
    raise RowError("malformed row", fault)
