"""The events of a session's files. No event holds a file's content."""

from typing import ClassVar

from turnstream.protocol.events.base import LoggedEvent
from turnstream.protocol.files import CUSTOMERS_FOLDERS
from turnstream.protocol.views import View, only, shown_by
from turnstream.protocol.wire import JsonObject


def _if_customers(event: JsonObject, view: View) -> JsonObject | None:
    is_customers = event["path"].startswith(CUSTOMERS_FOLDERS)
    return only("path hash size mimeType toolCallId actor")(event, view) if is_customers else None


@shown_by(_if_customers)
class FileWritten(LoggedEvent, frozen=True, kw_only=True, tag="file_written"):
    """A file has new content, whose SHA-256 is `hash`. With `toolCallId`, that call wrote it."""

    since_format: ClassVar[int] = 3

    path: str
    hash: str
    size: int
    mime_type: str
    tool_call_id: str | None = None
    actor: str | None = None


@shown_by(_if_customers)
class FileDeleted(LoggedEvent, frozen=True, kw_only=True, tag="file_deleted"):
    """A file is gone. `hash`, `size` and `mimeType` are those of its last version."""

    since_format: ClassVar[int] = 3

    path: str
    hash: str
    size: int
    mime_type: str
    tool_call_id: str | None = None
    actor: str | None = None


AnyFileEvent = FileWritten | FileDeleted
