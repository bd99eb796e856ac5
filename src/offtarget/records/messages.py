"""Chat messages as other tools save them, brought to the one form that chat templates read."""

import json
from collections.abc import Mapping
from typing import Any

from offtarget.errors import OfftargetError

Message = dict[str, Any]
# The names that servers and templates give to reasoning that is kept apart from the content.
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_TEXT_PARTS = ("text", "input_text", "output_text")


def plain_message(place: str, message: Any) -> Message:
    """A message whose content is text, and whose tool calls have their arguments as objects.

    Its other fields stay, except empty ones: Parquet gives each message the fields of all others.
    """
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise OfftargetError(f"{place}: a chat message needs a role and a content")
    # pandas holds a list as an array.
    fields = {k: v.tolist() if hasattr(v, "tolist") else v for k, v in message.items()}
    content = fields.pop("content", None)
    fields = {name: value for name, value in fields.items() if value not in (None, "", [])}
    for name in REASONING_FIELDS:
        if not isinstance(fields.get(name, ""), str):
            raise OfftargetError(f"{place}: {name!r} must be text")
    if "tool_calls" in fields:
        fields["tool_calls"] = _tool_calls(place, fields["tool_calls"])
        content = content or ""
    return {"role": message["role"], "content": _text(place, content)} | fields


def _text(place: str, content: Any) -> str:
    if isinstance(content, str):
        return content
    if content is None:
        raise OfftargetError(f"{place}: the field 'content' is missing")
    if not isinstance(content, list | tuple):
        raise OfftargetError(f"{place}: 'content' must be text, or a list of text parts")
    for part in content:
        kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
        if kind not in _TEXT_PARTS or not isinstance(part.get("text"), str):
            raise OfftargetError(
                f"{place}: its content has a part of type {kind!r}: "
                'give only parts like {"type": "text", "text": "..."}'
            )
    return "".join(part["text"] for part in content)


def _tool_calls(place: str, calls: Any) -> list[dict[str, Any]]:
    """OpenAI's API writes arguments as JSON text, which most templates would quote again."""
    if not isinstance(calls, list | tuple) or not all(isinstance(c, Mapping) for c in calls):
        raise OfftargetError(f"{place}: 'tool_calls' must be a list of objects")
    plain = []
    for call in calls:
        function = call.get("function")
        if isinstance(function, Mapping) and isinstance(function.get("arguments"), str):
            try:
                arguments = json.loads(function["arguments"] or "{}")
            except ValueError as error:
                raise OfftargetError(f"{place}: a tool call's arguments are not JSON") from error
            call = {**call, "function": {**function, "arguments": arguments}}
        plain.append(dict(call))
    return plain
