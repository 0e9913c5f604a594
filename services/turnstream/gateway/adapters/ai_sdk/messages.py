"""Exchanges as the UIMessages that `useChat` begins with."""

from collections.abc import Collection
from contextlib import suppress

import msgspec

from turnstream.gateway.adapters.exchange import Call, Exchange, Result, Step
from turnstream.gateway.adapters.from_user import Attachment, UserInput, present
from turnstream.protocol.wire import JsonObject

STALE: JsonObject = {"type": "data-stale", "id": "stale", "data": True}
"""Marks a copy of an answer that has more to come, or that holds withdrawn text. Resuming the stream replaces it."""

_NOT_COMPLETED: dict[str | None, str] = {"failed": "failed", "aborted": "stopped", "cleared": "stopped"}


def ui_messages(exchanges: list[Exchange], version: float, stale_ids: Collection[str] = ()) -> list[JsonObject]:
    messages = []
    for exchange in exchanges:
        if exchange.spoken:
            messages.append({"id": exchange.user_input.id, "role": "user", "parts": user_parts(exchange.user_input)})
        parts = [part for step in exchange.shown_steps for part in _step_parts(exchange, step, version)]
        parts += [_file_part(output.file) for output in exchange.closing_outputs]
        parts += [STALE] if exchange.id in stale_ids else ending_parts(exchange)
        if parts:
            messages.append({"id": exchange.answer_id, "role": "assistant", "parts": parts})
    return messages


def user_parts(user_input: UserInput) -> list[JsonObject]:
    return [
        *map(_file_part, user_input.attachments),
        *([{"type": "text", "text": user_input.text}] if user_input.text else []),
    ]


def ending_parts(exchange: Exchange) -> list[JsonObject]:
    """How the answer ended. Unlike a finish reason or an error, these stay with the message, also after a reload."""
    ending = exchange.ending or {}
    data = {"output": ending["output"]} if "output" in ending else {}
    data |= present(
        rating=exchange.rating,
        error=exchange.error if exchange.outcome == "failed" and not exchange.incomplete else None,
        incomplete=exchange.incomplete or _NOT_COMPLETED.get(exchange.outcome),
    )
    return [{"type": f"data-{name}", "id": name, "data": value} for name, value in data.items()]


def source_parts(step: Step) -> list[JsonObject]:
    sources = dict.fromkeys((one.get("url"), one.get("title")) for one in step.citations)
    return [
        {"sourceId": f"{step.id}-source-{number}"}
        | (
            present(type="source-url", url=url, title=title)
            if url
            else {"type": "source-document", "mediaType": "text/plain", "title": title or "Document"}
        )
        for number, (url, title) in enumerate(sources)
    ]


def output_of(result: Result) -> object:
    """A tool that returns an object or a list has it logged as JSON text, and a page wants the value."""
    if result.images:
        return user_parts(UserInput("", result.text, result.images))
    if result.value is None and result.text.startswith(("{", "[")):
        with suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.decode(result.text)
    return result.text if result.value is None else result.value


def error_of(result: Result) -> str:
    return result.text or "The call failed."


def begins_ui_step(exchange: Exchange, step: Step) -> bool:
    """The SDK's helpers look at the last step alone, so sub-agents' calls that wait together must share one."""
    at = next(at for at, other in enumerate(exchange.steps) if other is step)
    return not (step.relayed and at and exchange.steps[at - 1].relayed)


def _step_parts(exchange: Exchange, step: Step, version: float) -> list[JsonObject]:
    if step.steer:
        return [{"type": "steering-message", "id": step.steer.id, "parts": user_parts(step.steer)}] * (version >= 7.1)
    parts: list[JsonObject] = []
    for block in step.blocks:
        if isinstance(block, Call):
            parts += [_tool_part(block)] if block.done else []
        elif block.text:
            parts.append({"type": "text" if block.kind == "text" else "reasoning", "text": block.text, "state": "done"})
    parts += source_parts(step) if step.state == "done" else []
    parts += [_file_part(file) for call in step.calls for file in exchange.files_of(call)]
    return [{"type": "step-start"}, *parts] if parts and begins_ui_step(exchange, step) else parts


def _tool_part(call: Call) -> JsonObject:
    part: JsonObject = {
        "type": f"tool-{call.name}",
        "toolCallId": call.id,
        "input": call.args,
        "state": "input-available",
    }
    part |= {"providerExecuted": call.asks not in ("client", "question")}
    approval, result = call.approval, call.result
    if approval and not approval.decision:
        return part | {"state": "approval-requested", "approval": present(id=approval.id, requestReason=approval.why)}
    if approval and approval.refused:
        denial = present(id=approval.id, approved=False, reason=approval.explanation)
        return part | {"state": "output-denied", "approval": denial}
    if result and result.is_error:
        return part | {"state": "output-error", "errorText": error_of(result)}
    return part | {"state": "output-available", "output": output_of(result)} if result else part


def _file_part(file: Attachment) -> JsonObject:
    return present(type="file", mediaType=file.mime_type, url=file.url, filename=file.name)
