"""What another agent sends."""

from base64 import b64decode, b64encode
from contextlib import suppress
from typing import Any

import msgspec
from a2a.types import a2a_pb2 as a2a
from a2a.utils.errors import ContentTypeNotSupportedError, InvalidParamsError
from google.protobuf.json_format import MessageToDict

from turnstream.agents.documents.readable import OFFICE_TYPES, is_plain_text
from turnstream.gateway.adapters.caller import Caller
from turnstream.gateway.adapters.exchange import Call
from turnstream.gateway.adapters.from_user import Attachment, Decision, UserInput
from turnstream.protocol.messages import IMAGE_TYPES, PDF
from turnstream.protocol.wire import JsonObject

INPUT_MODES = ("text/plain", "application/json", PDF, *IMAGE_TYPES, *OFFICE_TYPES.values())


def user_input_in(message: a2a.Message) -> UserInput:
    """Data parts reach the model as JSON text."""
    if message.role != a2a.ROLE_USER:
        raise InvalidParamsError("The message's role must be ROLE_USER.")
    texts, attachments = [], []
    for part in message.parts:
        match part.WhichOneof("content"):
            case "text":
                texts.append(part.text)
            case "data":
                texts.append(msgspec.json.encode(_data(part), order="sorted").decode())
            case "raw":
                attachments.append(Attachment(part.media_type, b64encode(part.raw).decode(), part.filename or None))
            case "url":
                attachments.append(Attachment.from_url(part.url, part.media_type, part.filename or None))
    return UserInput(message.message_id, "\n".join(texts), tuple(attachments))


async def check_media(user_input: UserInput, caller: Caller) -> None:
    """An agent with a workspace takes any file."""
    if any(map(_is_other_media, user_input.attachments)):
        hosted = (await caller.client.request("agents"))["agents"]
        if not any(agent["name"] == caller.agent and agent.get("workspace") for agent in hosted):
            raise ContentTypeNotSupportedError(f"A file's mediaType must be one of {', '.join(INPUT_MODES)}.")


def _is_other_media(file: Attachment) -> bool:
    """A2A has an error of its own for these. Any other file is left to the service, which goes by its content."""
    if file.mime_type.startswith(("audio/", "video/", "image/")) and not file.is_image:
        with suppress(ValueError):  # It is not base64, as the service will say.
            return not is_plain_text(b64decode(file.data))
    return False


def verdicts_in(message: a2a.Message) -> list[JsonObject]:
    """The data parts that answer approvals."""
    values = [_data(part) for part in message.parts if part.HasField("data")]
    return [value for value in values if isinstance(value, dict) and "approved" in value]


def decisions(verdicts: list[JsonObject], asking: list[Call]) -> list[Decision]:
    """A verdict with no `approvalId` is for each open approval that no other verdict names."""
    found = []
    open_ids = [call.wait.id for call in asking if call.wait and call.asks == "approval"]
    for approval_id in open_ids:
        named = [verdict for verdict in verdicts if verdict.get("approvalId") == approval_id]
        general = [verdict for verdict in verdicts if "approvalId" not in verdict]
        if not named and len(open_ids) > 1 and any("editedArgs" in verdict for verdict in general):
            raise InvalidParamsError("Several approvals are open, so `editedArgs` needs an `approvalId`.")
        if named or general:
            found.append(Decision.from_json(approval_id, (named or general)[0]))
    return found


def _data(part: a2a.Part) -> Any:
    return _whole_numbers(MessageToDict(part.data))


def _whole_numbers(value: Any) -> Any:
    """Protobuf has only floats, and a tool that takes an integer should get 17 and not 17.0."""
    if isinstance(value, dict):
        return {key: _whole_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_whole_numbers(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53 else value
