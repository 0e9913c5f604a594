"""The messages of the AI SDK, LangChain, Pydantic AI and the Responses API, as plain chat messages."""

from collections.abc import Iterator

from turnstream.engine.commands.imported.fields import Unusable, as_text, object_in, objects_in, parts_of, text_in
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
        case {"kind": "request" | "response"} if isinstance(message, dict):
            return list(_from_pydantic_ai(message))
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


def _from_pydantic_ai(message: JsonObject) -> Iterator[JsonObject]:
    if message["kind"] == "response":
        content = list(map(_pydantic_ai_block, objects_in(message, "parts")))
        yield {"role": "assistant", "content": content, "model": message.get("model_name")}
        return
    for part in objects_in(message, "parts"):
        match kind := part.get("part_kind"), given := part.get("content"):
            case "system-prompt" | "user-prompt", _:
                content = list(map(_pydantic_ai_item, given)) if isinstance(given, list) else parts_of(given)
                yield {"role": "user" if kind == "user-prompt" else "system", "content": content}
            case "retry-prompt" | "retry-feedback", _ if not part.get("tool_name"):
                yield {"role": "user", "content": as_text(given)}
            case "tool-return" | "retry-prompt", _:
                failed = kind == "retry-prompt" or part.get("outcome") not in (None, "success")
                items = given if isinstance(given, list) else [given]
                has_files = any(isinstance(one, dict) and one.get("kind") == "binary" for one in items)
                content = list(map(_pydantic_ai_item, items)) if has_files else parts_of(as_text(given))
                yield {"role": "tool", "tool_call_id": part.get("tool_call_id"), "content": content, "is_error": failed}
            case str(name), _ if name.startswith("instruction-") or name.endswith("-delta"):
                continue  # These record the old agent's own settings, and are no part of the conversation.
            case _:
                yield {"role": "user", "content": [part | {"type": kind}]}


def _pydantic_ai_block(part: JsonObject) -> JsonObject:
    match kind := part.get("part_kind"):
        case "text" | "thinking":
            return {"type": kind, "text": part.get("content")}
        case "builtin-tool-call" | "builtin-tool-return":
            shown = {name: part.get(name) for name in ("tool_name", "args", "content")}
            return {"type": "server_tool_call" if kind == "builtin-tool-call" else "server_tool_result"} | shown
    return part | {"type": kind, "id": part.get("tool_call_id"), "name": part.get("tool_name")}


def _pydantic_ai_item(item: object) -> JsonObject:
    match item:
        case {"kind": "binary", "data": str(data)} if isinstance(item, dict):  # Pydantic writes URL-safe base64.
            return item | {"type": "file", "data": data.replace("-", "+").replace("_", "/")}
        case {"kind": str(), "url": url}:
            return {"type": "file", "url": url}
        case {"kind": "text-content" | "cache-point"} if isinstance(item, dict):
            return {"type": "text", "text": item.get("content")}
    return {"type": "text", "text": as_text(item)}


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
