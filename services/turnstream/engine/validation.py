"""Checks on a command that need no state."""

import binascii
from base64 import b64decode
from datetime import datetime

from turnstream.protocol import commands as cmd
from turnstream.protocol import limits
from turnstream.protocol.errors import CommandError
from turnstream.protocol.messages import IMAGE_TYPES, File, ImageContent
from turnstream.protocol.page_context import page_context_of
from turnstream.protocol.wire import encode

_SECONDS_NOT_MS = range(10**9, 10**10)

_TEXT_LIMITS = {
    "message": limits.MAX_TEXT_CHARS,
    "instructions": limits.MAX_INSTRUCTIONS_CHARS,
    "command": 100_000,
    "args": 100_000,
    "custom_instructions": 100_000,
    "reason": 10_000,
    "comment": 10_000,
    "search": limits.MAX_NAME_CHARS,
} | dict.fromkeys(
    ("name", "key", "tenant", "actor", "request_id", "model", "custom_type", "id", "timer_id", "cron", "timezone"),
    limits.MAX_NAME_CHARS,
)


def validate(command: cmd.Command) -> None:
    for field, wire_name in zip(command.__struct_fields__, command.__struct_encode_fields__, strict=True):
        value = getattr(command, field)
        if isinstance(value, str) and field in _TEXT_LIMITS:
            _within(f"`{wire_name}`", len(value), _TEXT_LIMITS[field], "characters")
        elif value and field == "metadata":
            shown = page_context_of(value) if isinstance(command, cmd.Prompt) else None
            shown_bytes = len(encode(shown)) if shown else 0
            _within("The page's `context`", shown_bytes, limits.MAX_PAGE_CONTEXT_BYTES, "bytes")
            _within("`metadata`", len(encode(value)) - shown_bytes, limits.MAX_METADATA_BYTES, "bytes")
    if isinstance(command, cmd.Prompt | cmd.Steer | cmd.FollowUp):
        if not command.message.strip() and not (command.images or command.files):
            raise _invalid("The `message` is empty. Send some text, an image or a file.")
        _within("`images`", len(command.images or ()), limits.MAX_IMAGES, "images")
        for image in command.images or ():
            validate_image(image)
        validate_files(command.files or [], limits.MAX_UPLOADS_BYTES)
    if isinstance(command, cmd.Prompt | cmd.ResumePending) and command.agent and command.guest:
        raise _invalid("Give `agent` or `guest`, not both.")
    if isinstance(command, cmd.Prompt) and command.streaming_behavior and needs_own_run(command):
        raise _invalid(
            "`agent`, `guest`, `model`, `thinkingLevel`, `outputSchema` and `instructions` hold for one run, so "
            "they cannot go with `streamingBehavior`. Leave out one or the other."
        )
    if isinstance(command, cmd.Approve) and command.args is not None and not command.allow:
        raise _invalid("`args` go with `allow: true`. Leave them out to deny the call.")
    if isinstance(command, cmd.Prompt) and command.tools:
        _validate_client_tools(command.tools)
    if isinstance(command, cmd.Prompt) and command.output_schema:
        _within("`outputSchema`", len(encode(command.output_schema)), limits.MAX_OUTPUT_SCHEMA_BYTES, "bytes")
    if isinstance(command, cmd.Create) and command.messages:
        _within("`messages`", len(command.messages), limits.MAX_IMPORTED_MESSAGES, "messages")
    if isinstance(command, cmd.ListSessions) and command.updated_after is not None:
        unix_ms(command.updated_after, "updatedAfter")
    if isinstance(command, cmd.Resolve):
        _validate_result(command)
    if isinstance(command, cmd.Schedule):
        _validate_timer(command)
    if isinstance(command, cmd.Bash) and "\0" in command.command:
        raise _invalid("The `command` holds a NUL character, which no shell takes. Remove it.")


def unix_ms(time: int | datetime, field: str) -> int:
    time_ms = round(time.timestamp() * 1000) if isinstance(time, datetime) else time
    if time_ms in _SECONDS_NOT_MS:
        raise _invalid(f"`{field}` seems to be in seconds. Give Unix milliseconds.")
    return time_ms


def directs(command: cmd.Prompt | cmd.ResumePending) -> bool:
    return bool(command.agent or command.guest or command.model or command.thinking_level)


def needs_own_run(command: cmd.Prompt) -> bool:
    return directs(command) or command.output_schema is not None or bool(command.instructions)


def _validate_client_tools(tools: list[cmd.ClientTool]) -> None:
    _within("`tools`", len(tools), limits.MAX_CLIENT_TOOLS, "tools")
    _within("`tools`", len(encode(tools)), limits.MAX_CLIENT_TOOLS_BYTES, "bytes")
    if len({tool.name for tool in tools}) < len(tools):
        raise _invalid("Two of the `tools` have the same name. Rename one.")
    if odd := next((tool for tool in tools if tool.schema.get("type", "object") != "object"), None):
        raise _invalid(
            f'The `schema` of the tool {odd.name} must have "type": "object", with a property for each argument.'
        )


def _validate_result(command: cmd.Resolve) -> None:
    _within("The result", len(encode([command.content, command.details])), limits.MAX_RESULT_BYTES, "bytes")
    images = (
        [] if isinstance(command.content, str) else [one for one in command.content if isinstance(one, ImageContent)]
    )
    _within("`content`", len(images), limits.MAX_IMAGES, "images")
    for image in images:
        validate_image(image)


def _validate_timer(command: cmd.Schedule) -> None:
    if [command.at, command.after_s, command.cron].count(None) != 2:
        raise _invalid("Give exactly one of `at`, `afterS` and `cron`.")
    if command.timezone and command.cron is None:
        raise _invalid("`timezone` goes with `cron`. Leave it out, or give `at` with its offset.")
    if not command.message.strip():
        raise _invalid("The `message` is empty. Give the text that the agent is to get when the timer fires.")
    _within("A timer's `message`", len(command.message), limits.MAX_TIMER_CHARS, "characters")


def validate_files(files: list[File], max_bytes: int = limits.MAX_FILES_BYTES) -> None:
    _within("`files`", len(files), limits.MAX_FILES, "files")
    _within("`files`", sum(map(_checked_size, files)), max_bytes, "bytes")


def _checked_size(file: File) -> int:
    _within("A file's `name`", len(file.name), limits.MAX_NAME_CHARS, "characters")
    if not file.name.strip():
        raise _invalid("A file's `name` is empty. Give the name by which the model is to know it.")
    if not (data := _decoded(file.data)):
        raise _invalid(f"The `data` of {file.name!r} must be base64, not empty, with no line breaks or `data:` prefix.")
    if file.is_pdf and b"%PDF-" not in data[: 1_024 + len("%PDF-")]:
        raise _invalid(f"The file {file.name!r} is not a PDF. Check its `data` and its `mimeType`.")
    return len(data)


def _decoded(data: str) -> bytes:
    """Empty if it is not base64."""
    try:
        return b64decode(data, validate=True)
    except (binascii.Error, ValueError):
        return b""


def validate_image(image: ImageContent) -> None:
    if image.mime_type not in IMAGE_TYPES:
        raise _invalid(f"An image's `mimeType` must be one of {', '.join(IMAGE_TYPES)}. Convert it.")
    if not (size := len(_decoded(image.data))):
        raise _invalid("An image's `data` must be base64, with no line breaks and no `data:` prefix.")
    _within("An image", size, limits.MAX_IMAGE_BYTES, "bytes")


def _within(what: str, size: int, limit: int, unit: str) -> None:
    if size > limit:
        raise CommandError("too_large", f"{what} has {size:,} {unit}; the limit is {limit:,}. Send less.")


def _invalid(message: str) -> CommandError:
    return CommandError("invalid_request", message)
