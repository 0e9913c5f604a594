"""What a user sends, whatever the protocol: a message, or the reply to something that the agent asked."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import msgspec

from turnstream.gateway.access.links import is_link
from turnstream.protocol.errors import CommandError
from turnstream.protocol.limits import MAX_IMAGE_BYTES
from turnstream.protocol.messages import IMAGE_TYPES
from turnstream.protocol.page_context import without_page_context
from turnstream.protocol.wire import JsonObject, Wire, clip, encode

LinkTo = Callable[[str, int | None], str]
"""The link to the file at this path of the chat's session: as it is, or as it was at a seq."""


class Attachment(NamedTuple):
    """An image or a file, with `data` in base64. An output or a large upload has a `link`, and no `data`."""

    mime_type: str
    data: str
    name: str | None = None
    path: str | None = None
    link: str | None = None

    @classmethod
    def from_url(cls, url: str, mime_type: str | None, name: str | None) -> "Attachment":
        if is_link(url):
            return cls(mime_type or "", "", name, link=url)
        head, _, data = url.partition(",")
        if not (head.startswith("data:") and head.endswith(";base64")):
            raise no_fetching()
        return cls(mime_type or head.removeprefix("data:").partition(";")[0], data, name)

    @property
    def url(self) -> str:
        return self.link or f"data:{self.mime_type};base64,{self.data}"

    @property
    def is_image(self) -> bool:
        """Anything else goes as a file, as do a large image and SVG. The service finds out what it is."""
        return self.mime_type in IMAGE_TYPES and len(self.data) * 3 // 4 <= MAX_IMAGE_BYTES


@dataclass(frozen=True)
class UserInput:
    """A user's message. The log keeps the `id` that the front end gave it in the message's metadata.

    `attempt` tells apart the requests that ask for an answer to the same message. `regenerated` is whether this one
    replaced an earlier answer.
    """

    id: str
    text: str
    attachments: tuple[Attachment, ...] = ()
    attempt: str | None = None
    regenerated: bool = False
    page_context: tuple[JsonObject, ...] = ()
    stored_digest: str | None = None  # Of what `before_log` makes of the message.
    seq: int | None = field(default=None, compare=False)  # A point at which its uploads had been logged.

    @classmethod
    def from_log(
        cls, message: JsonObject, accepted_at: int | None = None, link_to: LinkTo | None = None
    ) -> "UserInput":
        text, images = split_content(message["content"])
        text = without_page_context(text, message.get("metadata"))
        logged = message.get("files", ())
        files = [_attachment(file, link_to) for file in logged if not _is_copy(file, images)]
        seq = accepted_at and accepted_at + len(logged)  # Their events follow the input's own.
        ours = marks_of(message)
        message_id = str(ours.get("id", message["inputId"]))
        return cls(message_id, text, (*images, *files), ours.get("attempt"), ours.get("regenerated") is True, seq=seq)

    def filled_from(self, logged: "UserInput") -> "UserInput":
        """A page that has loaded its chat from us has no bytes for a large upload, and posts it back so."""
        stored = [one for one in logged.attachments if one.path]
        attachments = list(self.attachments)
        for place, one in enumerate(attachments):
            if found := next((file for file in stored if file.name == (one.name or "file")), None):
                stored.remove(found)
                attachments[place] = one if one.data else found
        return replace(self, attachments=tuple(attachments))

    @cached_property
    def digest(self) -> str:
        """A digest of the content alone. It is the same for the message as posted, and as the log gives it back."""
        return self.stored_digest or digest_of(
            self.text.strip(), sorted(attachment.data for attachment in self.attachments)
        )

    def fields(self) -> JsonObject:
        """As the fields of `prompt`."""
        attached = self.attachments
        if any(one.link and not one.data for one in attached):
            raise no_fetching()
        images = [{"type": "image", "data": a.data, "mimeType": a.mime_type} for a in attached if a.is_image]
        files = [
            {"data": a.data, "mimeType": a.mime_type, "name": a.name or "file"} for a in attached if not a.is_image
        ]
        ours = present(id=self.id, attempt=self.attempt, regenerated=self.regenerated or None)
        ours |= present(context=list(self.page_context) or None)
        return present(message=self.text, images=images or None, files=files or None, metadata={"frontEnd": ours})


class Decision(NamedTuple):
    """The reply to an approval. `args` replace the call's."""

    approval_id: str
    approved: bool
    reason: str | None = None
    args: JsonObject | None = None

    @classmethod
    def from_json(cls, approval_id: str, payload: object) -> "Decision":
        try:
            posted = msgspec.convert(payload, _PostedDecision)
        except msgspec.ValidationError as error:
            problem = clip(str(error), 300)
            raise CommandError(
                "invalid_request", f'{problem}. Answer an approval with {{"approved": true}} or false.'
            ) from None
        return cls(approval_id, posted.approved, posted.reason, posted.edited_args)


class _PostedDecision(Wire, frozen=True, kw_only=True):
    approved: bool
    reason: str | None = None
    edited_args: JsonObject | None = None


class Output(NamedTuple):
    """The reply to a question, or the result of a tool that the front end ran. `value` is any JSON."""

    wait_id: str
    value: object
    is_error: bool = False
    images: tuple[Attachment, ...] = ()


def as_approve(decision: Decision) -> tuple[str, JsonObject]:
    args = decision.args if decision.approved else None
    return "approve", present(
        approvalId=decision.approval_id, allow=decision.approved, reason=decision.reason, args=args
    )


def as_resolve(output: Output) -> tuple[str, JsonObject]:
    text, details = (
        (output.value, None) if isinstance(output.value, str) else (encode(output.value).decode(), output.value)
    )
    images = [{"type": "image", "data": image.data, "mimeType": image.mime_type} for image in output.images]
    content = [{"type": "text", "text": text}, *images] if text and images else images or text
    return "resolve", present(waitId=output.wait_id, content=content, details=details, isError=output.is_error)


def _is_copy(file: JsonObject, images: tuple[Attachment, ...]) -> bool:
    """A workspace saves each image as a file too. The user attached it once."""
    sizes = [len(image.data.rstrip("=")) * 3 // 4 for image in images if image.mime_type == file["mimeType"]]
    return not file["data"] and file.get("size") in sizes


def _attachment(file: JsonObject, link_to: LinkTo | None) -> Attachment:
    link = link_to(file["path"], None) if link_to and "path" in file and not file["data"] else None
    return Attachment(file["mimeType"], file["data"], file.get("name"), file.get("path"), link)


def no_fetching() -> CommandError:
    return CommandError("invalid_request", "The gateway fetches no URL. Send the file's own bytes, in base64.")


def marks_of(message: JsonObject) -> JsonObject:
    """What `UserInput.fields` put in a logged message's metadata. It is empty for a message from anywhere else."""
    marks = message.get("metadata", {}).get("frontEnd")
    return marks if isinstance(marks, dict) else {}


def split_content(content: list[JsonObject]) -> tuple[str, tuple[Attachment, ...]]:
    """The text and the images of a logged message or result."""
    text = "".join(block["text"] for block in content if block["type"] == "text")
    return text, tuple(Attachment(block["mimeType"], block["data"]) for block in content if block["type"] == "image")


def digest_of(*values: object) -> str:
    return hashlib.sha256(encode(values)).hexdigest()[:32]


def present(**fields: object) -> JsonObject:
    """These fields without those that are None, since the front ends refuse `null` for an optional field."""
    return {name: value for name, value in fields.items() if value is not None}
