"""The door to a customer: each event and reply for a session token passes through `Door`, which applies its view.

`protocol/views.py` says what is shown, and `refusals` does the same for errors. The front ends'
`Transcript` applies the same view.
"""

from collections.abc import Iterator

from turnstream.client import Client
from turnstream.engine.run.inputs import PREVIEW_CHARS
from turnstream.gateway.access.written import WrittenInputs
from turnstream.protocol.commands import REPLIES
from turnstream.protocol.views import View
from turnstream.protocol.wire import JsonObject, clip

_QUEUES = ("steering", "followUp")
_LEFT_OUT = "…"


class Door:
    """For one request or stream. It must be given a stream's logged events in order, by `event` or by `inputs.see`."""

    def __init__(self, client: Client, session_id: str, view: View) -> None:
        self._client, self.session_id, self.view = client, session_id, view
        self.inputs = WrittenInputs(client, session_id)

    async def event(self, event: JsonObject) -> JsonObject | None:
        return event if self.view.kind == "full" else self.view.event(await self._event_as_written(event))

    async def reply(self, command: str, reply: JsonObject) -> JsonObject:
        if command == "get_events":
            # No view can be applied to the chunks of a large event.
            events = await self._client._requester.whole_page(reply["events"], self.session_id)
            reply = reply | {"events": events}
        if self.view.kind == "full":
            return reply
        if command == "get_events":
            reply |= {"events": [await self._event_as_written(event) for event in events]}
        elif command == "get_messages" and reply["messages"]:
            reply = await self._as_written(reply, reply["messages"][-1]["seq"])
        elif command == "get_state":
            reply = await self._as_written(reply, reply["seq"])
        return self.view.reply(REPLIES[command], reply)

    def text_of(self, message: JsonObject | None) -> str:
        """What the view shows of a written input, in a queue."""
        shown = self.view.message(message) if message else None
        return "".join(block.get("text", "") for block in shown["content"]) if shown else ""

    async def _event_as_written(self, event: JsonObject) -> JsonObject:
        if "seq" not in event or event["type"] == "message_imported":
            return event
        self.inputs.see(event)
        return await self._as_written(event, event["seq"])

    async def _as_written(self, fields: JsonObject, seq: int) -> JsonObject:
        """An event or a reply, with each input in it as it was written. One that cannot be found has no content."""
        texts = [text for queue in _QUEUES for text in fields.get(queue, ())]
        queued = dict(zip(fields["inputIds"], texts, strict=True)) if texts else {}
        wanted = [*_input_ids(fields), *(input_id for input_id, text in queued.items() if text != _LEFT_OUT)]
        if not wanted:
            return fields
        written, changed = await self.inputs.find(wanted, seq), dict(fields)

        def restored(message: JsonObject) -> JsonObject:
            if message["role"] != "user":
                return message
            kept = {name: message[name] for name in ("role", "timestamp", "inputId", "seq") if name in message}
            return written.get(message["inputId"], {"content": []}) | kept

        if isinstance(fields.get("message"), dict):
            changed["message"] = restored(fields["message"])
        if "messages" in fields:
            changed["messages"] = list(map(restored, fields["messages"]))
        if queued:
            # The log has only the beginnings and ends of a long queue's texts, and so has this.
            shown = [
                text if text == _LEFT_OUT else clip(self.text_of(written.get(one)), max(len(text), PREVIEW_CHARS))
                for one, text in queued.items()
            ]
            steers = len(fields["steering"])
            changed |= {"steering": shown[:steers], "followUp": shown[steers:]}
        return changed


def _input_ids(fields: JsonObject) -> Iterator[str]:
    for message in fields.get("messages", [fields.get("message")]):
        if isinstance(message, dict) and message["role"] == "user":
            yield message["inputId"]
