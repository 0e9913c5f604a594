"""What a chat's session holds, read back only as far as one request needs. Nothing here changes the session."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple, Self

from turnstream.client.following.deltas import partial_in
from turnstream.gateway.access.written import WrittenInputs
from turnstream.gateway.adapters.caller import Caller
from turnstream.gateway.adapters.exchange import Exchange
from turnstream.gateway.adapters.from_user import (
    UserInput,
    present,
)
from turnstream.gateway.adapters.reading import Tail, Wanted, read_page, read_tail
from turnstream.gateway.adapters.transcript import Transcript
from turnstream.protocol.errors import CommandError
from turnstream.protocol.wire import JsonObject

MAX_CHAT_ID_CHARS = 200


class Page(NamedTuple):
    """Part of a chat, oldest first. If there may be more, `before` asks for the page that precedes it."""

    exchanges: list[Exchange]
    before: int | None


class ChatLog:
    def __init__(self, caller: Caller, chat_id: str, session_id: str | None) -> None:
        self._caller, self._user, self.id, self._session_id = caller, caller.user, chat_id, session_id
        self.transcript = Transcript()
        self._rewound_at = 0
        self._read_whole = False
        self._partial: JsonObject | None = None

    @classmethod
    async def open(cls, caller: Caller, chat_id: str) -> Self:
        """The chat, with its last run read. It has no session until its first message."""
        if not 0 < len(chat_id) <= MAX_CHAT_ID_CHARS:
            raise CommandError("invalid_request", f"A chat's id must have from 1 to {MAX_CHAT_ID_CHARS} characters.")
        query = present(key=caller.key_prefix + chat_id, tenant=caller.user.tenant)
        found = (await caller.client.request("list", query))["sessions"]
        own = [session["sessionId"] for session in found if session.get("tenant") == caller.user.tenant]
        chat = cls(caller, chat_id, own[0] if own else None)
        await chat.read(lambda *_: True)
        return chat

    @property
    def last(self) -> Exchange | None:
        return self.transcript.exchanges[-1] if self.transcript.exchanges else None

    async def read(self, wanted: Wanted) -> None:
        """Read the chat anew, back to the wanted input."""
        self.transcript, self._rewound_at = await self._read(wanted)

    async def page(self, before: int | None = None, *, with_partial: bool = False) -> Page:
        """The latest part of the chat, or the part that precedes another page.

        `with_partial` adds the text that the model is still writing, which the log does not have.
        """
        if not self._session_id:
            return Page([], None)
        through = min(self.transcript.seq, before - 1) if before else self.transcript.seq
        async with self._caller.read_slots.turn():
            tail = await read_page(self._caller.client, self._session_id, through)
        transcript = await self._transcript_of(tail, [], through)
        if with_partial and self._partial and not before:
            transcript.apply(self._partial)
        await self.add_ratings(transcript.exchanges)
        return Page(transcript.exchanges, tail.before)

    async def find(self, message_id: str) -> Exchange | None:
        if not (self.transcript.by_message(message_id) or self._read_whole):
            await self.read(lambda _, user_input: user_input.id == message_id)
            self._read_whole = not self.transcript.by_message(message_id)
        return self.transcript.by_message(message_id)

    async def has_another(self, user_input: UserInput) -> bool:
        """Whether a message with other content has this one's id."""
        known = await self.find(user_input.id) if self._session_id else None
        return bool(known and (await self._with_uploads(known)).digest != user_input.digest)

    async def find_input(self, input_id: str) -> Exchange | None:
        if not self.transcript.by_input(input_id):
            await self.read(lambda found_id, _: found_id == input_id)
        if exchange := self.transcript.by_input(input_id):
            await self.add_ratings([exchange])
        return exchange

    async def add_ratings(self, exchanges: list[Exchange]) -> None:
        """A rating may come long after its answer, in another page or in a part that a rewind has left behind."""
        ended = {one.id: one for one in exchanges if one.ending}
        after = min((one.user_input.seq or 0 for one in ended.values()), default=self.transcript.seq)
        while after < self.transcript.seq:
            async with self._caller.read_slots.turn():
                page = await self._send("get_events", {"after": after, "types": ["answer_rated"]})
            for event in page["events"]:
                if event.get("actor") == self._user.name and (exchange := ended.get(event.get("inputId"))):
                    exchange.rating = present(score=event["score"], comment=event.get("comment"))
            if page.get("next", after) <= after:
                return
            after = page["next"]

    async def _with_uploads(self, exchange: Exchange) -> UserInput:
        """The exchange's message as it was posted, with the bytes of the uploads that the log only names."""
        attachments = list(exchange.user_input.attachments)
        for place, one in enumerate(attachments):
            if one.path and not one.data:
                body = {"path": one.path, "seq": exchange.user_input.seq}
                file = await self._caller.client.request("read_file", body, self._session_id)
                attachments[place] = one._replace(data=file["data"])
        return replace(exchange.user_input, attachments=tuple(attachments))

    async def _read(self, wanted: Wanted) -> tuple[Transcript, int]:
        if not self._session_id:
            return Transcript(self._user.view, link_to=self._link_to), 0
        async with self._caller.read_slots.turn():
            state = await self._send("get_state", {})
            oldest = min(event["seq"] for event in (state, *state["pendingApprovals"], *state.get("waits", ())))
            tail = await read_tail(self._caller.client, self._session_id, state["seq"], wanted, oldest)
        transcript = await self._transcript_of(tail, state["inputIds"], state["seq"])
        transcript.seq, transcript.run_id = state["seq"], state.get("runId")
        self._partial = partial_in(state)
        return transcript, tail.rewound_at

    async def _transcript_of(self, tail: Tail, queued_ids: list[str], seq: int) -> Transcript:
        def ids_in(kind: str) -> set[str]:
            return {e["message"]["inputId"] for e in tail.events if e["type"] == kind and "inputId" in e["message"]}

        # An abort leaves inputs in the queue, so one may have been written before the tail begins.
        older = (ids_in("message_end") | set(queued_ids)) - ids_in("input_accepted")
        written = await self._written(older, seq)
        transcript = Transcript(self._user.view, written, self._caller.call_owners, self._link_to)
        for event in tail.events:
            transcript.apply(event)
        return transcript

    def _link_to(self, path: str, seq: int | None) -> str:
        assert self._session_id
        return self._caller.links.to(self._session_id, path, seq)

    async def _written(self, input_ids: Collection[str], seq: int) -> dict[str, JsonObject]:
        assert self._session_id
        return await WrittenInputs(self._caller.client, self._session_id).find(input_ids, seq)

    async def _catch_up(self) -> None:
        assert self._session_id
        async for event in self._caller.client.read_events(self._session_id, self.transcript.seq):
            self.transcript.apply(event)

    async def _send(self, command: str, body: JsonObject) -> JsonObject:
        return await self._caller.client.request(command, body, self._session_id, headers=self._caller.headers)
