"""The messages of the AI SDK, LangChain and the Responses API, as chat messages with a `role` and `content`."""

from collections.abc import Iterator

from turnstream.engine.imported.fields import Unusable, as_text, object_in, objects_in, text_in
from turnstream.protocol.wire import JsonObject

_LANGCHAIN_ROLES = {"human": "user", "ai": "assistant", "system": "system", "tool": "tool", "function": "function"}


def chat_messages(message: object) -> list[JsonObject]:
    match message:
        case {"role": _, "parts": [_, *_]} | {"role": _, "toolInvocations": [_, *_]} if isinstance(message, dict):
            return list(_from_ui_message(message))
        case {"role": _, "experimental_attachments": [_, *_]} if isinstance(message, dict):
            return list(_from_ui_message(message))
        case {"role": _} if isinstance(message, dict):
            return [message]
        case {"lc": 1, "kwargs": dict(fields)} | {"type": str(), "data": dict(fields)}:
            return [_from_langchain(fields)]
        case {"type": str(kind)} if isinstance(message, dict):
            if _langchain_role(kind):
                return [_from_langchain(message)]
            # Any other is an item of the Responses API, and is read as a block of the side that wrote it.
            return [{"role": "tool" if kind.endswith("_call_output") else "assistant", "content": [message]}]
    raise Unusable("It must be an object with a `role` or a `type`")


def _langchain_role(kind: str) -> str | None:
    return _LANGCHAIN_ROLES.get(kind.lower().removesuffix("messagechunk"))


def _from_langchain(fields: JsonObject) -> JsonObject:
    extra = object_in(fields, "additional_kwargs") if fields.get("additional_kwargs") else {}
    calls = [*objects_in(fields, "tool_calls"), *objects_in(fields, "invalid_tool_calls")]
    role = fields.get("role") or _langchain_role(text_in(fields, "type"))
    return extra | fields | {"role": role, "tool_calls": calls or extra.get("tool_calls")}


def _from_ui_message(message: JsonObject) -> Iterator[JsonObject]:
    """One UIMessage holds all the steps of a run, and each call's part holds its result too."""
    content: list[JsonObject] = []
    results: list[JsonObject] = []
    for part in _ui_parts(message):
        kind = text_in(part, "type")
        if kind == "tool-invocation" and "toolInvocation" in part:
            part, kind = object_in(part, "toolInvocation"), "dynamic-tool"
        is_call = kind == "dynamic-tool" or kind.startswith("tool-")
        if kind in ("step-start", "steering-message") or (results and kind == "text"):
            yield from _ui_step(message, content, results)
            content, results = [], []
        if is_call:
            name = text_in(part, "toolName") if kind == "dynamic-tool" else kind.removeprefix("tool-")
            content.append(part | {"type": "tool-call", "toolName": name})
            results += _ui_result(part)
        elif kind == "steering-message":
            yield {"role": "user", "content": objects_in(part, "parts")}
        elif kind != "step-start":
            content.append(part)
    yield from _ui_step(message, content, results)


def _ui_parts(message: JsonObject) -> list[JsonObject]:
    """Up to version 4, `parts` were optional, and a user's files lay beside them."""
    files = [{"type": "file"} | one for one in objects_in(message, "experimental_attachments")]
    if parts := objects_in(message, "parts"):
        return files + parts
    calls = [{"type": "dynamic-tool"} | one for one in objects_in(message, "toolInvocations")]
    return [*files, {"type": "text", "text": message.get("content")}, *calls]


def _ui_step(message: JsonObject, content: list[JsonObject], results: list[JsonObject]) -> list[JsonObject]:
    return [{"role": message["role"], "content": content}, *results]


def _ui_result(part: JsonObject) -> list[JsonObject]:
    """Nothing for a call that had yet to end, or to be approved."""
    match part.get("state"):
        case "output-available" | "result" if not part.get("preliminary"):
            text, failed = as_text(part.get("output", part.get("result"))), False
        case "output-error":
            text, failed = text_in(part, "errorText", default="The call failed."), True
        case "output-denied":
            approval = object_in(part, "approval") if part.get("approval") else {}
            text, failed = f"Not run: it was denied. {text_in(approval, 'reason', default='')}".strip(), True
        case _:
            return []
    return [{"role": "tool", "tool_call_id": part.get("toolCallId"), "content": text, "is_error": failed}]
