"""One user's chat, for the length of one request: the commands that all three protocols send, and following an answer.

Nothing is kept between requests. Each command's `requestId` is derived from the request and the log, so a request that
is sent twice, to any two replicas, takes effect once.
"""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Literal

from turnstream.gateway.access.refusals import screened_refusals
from turnstream.gateway.access.tokens import VIA_TOKEN
from turnstream.gateway.adapters.caller import checked_prompt
from turnstream.gateway.adapters.chat_log import ChatLog
from turnstream.gateway.adapters.exchange import Exchange
from turnstream.gateway.adapters.from_user import (
    Decision,
    Output,
    UserInput,
    as_approve,
    as_resolve,
    digest_of,
    marks_of,
    present,
)
from turnstream.gateway.streams.watching import watch
from turnstream.protocol.errors import CommandError
from turnstream.protocol.wire import JsonObject

Redo = Literal["edit", "regenerate"]


class Chat(ChatLog):
    def waits_for_user(self, exchange: Exchange) -> bool:
        """An approval that this user cannot answer is someone else's to decide."""
        is_anothers = not self._user.may_approve and any(call.asks == "approval" for call in exchange.asking)
        return exchange.is_paused() and not is_anothers

    def reachable(self, exchanges: list[Exchange]) -> list[Exchange]:
        """The exchanges that the agent can get to by itself: none that is queued behind a wait for the user."""
        blocker = self._blocker()
        return [one for one in exchanges if not (one.queued and blocker and self.waits_for_user(blocker))]

    async def rate(self, input_id: str, score: float, comment: str | None) -> None:
        if not self._session_id:
            raise CommandError("not_found", "This user has no such chat. Check its id.")
        await self._send("rate", present(inputId=input_id, score=score, comment=comment, actor=self._user.name))

    async def say(
        self,
        user_input: UserInput,
        tools: Sequence[JsonObject] = (),
        redo: Redo | None = None,
        *,
        keep_approvals: bool = False,
    ) -> Exchange:
        """The exchange of this message, which begins now unless the log has it.

        With `redo` the chat first goes back to just before the message. Otherwise an answer that waits for the user
        is stopped, or with `keep_approvals`, the message is refused if that answer waits for an approval.
        """
        blocked = self._blocker() is not None
        known = await self.find(user_input.id) if redo or blocked else self.transcript.by_message(user_input.id)
        logged = await self._with_uploads(known) if known else None
        user_input = user_input.filled_from(logged) if logged else user_input
        user_input = await self._caller.with_stored_digest(user_input, self.id, self._session_id)
        prompt = self._prompt(replace(user_input, regenerated=redo == "regenerate"), tools)
        if (
            known
            and logged
            and logged.digest == user_input.digest
            and (redo != "regenerate" or _is_same_attempt(known, user_input))
        ):
            return known
        if redo and known:
            self._rewound_at = await self._take_back(known)
        elif (blocker := self._blocker()) and not any(call.asks == "question" for call in blocker.asking):
            if keep_approvals and any(call.asks == "approval" for call in blocker.asking):
                raise CommandError("busy", "The last answer waits for an approval. Answer or cancel that first.")
            await self._make_way(blocker)
        await self._create()
        request_id = digest_of(user_input.id, user_input.digest, self._rewound_at if redo else 0)
        try:
            input_id = (await self._send("prompt", prompt | {"requestId": request_id}))["inputId"]
        except CommandError as error:
            if error.code != "conflict":
                raise
            input_id = ""  # The message was sent before, with other tools or in another attempt.
        await (self.read(lambda *_: True) if redo else self._catch_up())
        self._read_whole = False
        if exchange := self.transcript.by_input(input_id) or await self.find(user_input.id):
            return exchange
        raise CommandError("conflict", "This message was sent before, and has since been replaced. Give it a new id.")

    async def steer(self, user_input: UserInput) -> None:
        """Add a message to the answer in progress."""
        prompt = self._prompt(user_input, ()) | {
            "streamingBehavior": "steer",
            "requestId": digest_of("steer", user_input.id),
        }
        prompt["metadata"] = {VIA_TOKEN: True}  # With its usual marks, the message would begin an exchange of its own.
        await self._send("prompt", prompt)
        await self._catch_up()

    async def reply(self, replies: Sequence[Decision | Output]) -> None:
        """Send those of the replies that the log is waiting for. Any other is old or forged, and is ignored."""
        kinds = {call.wait.id: call.asks for call in self.transcript.asking if call.wait}
        decisions = [one for one in replies if isinstance(one, Decision) and kinds.get(one.approval_id) == "approval"]
        outputs = [
            one for one in replies if isinstance(one, Output) and kinds.get(one.wait_id) in ("client", "question")
        ]
        if decisions:
            self.check_may_approve()
        for command, body in [*map(as_approve, decisions), *map(as_resolve, outputs)]:
            try:
                await self._send(command, body | present(actor=self._user.name))
            except CommandError as error:
                if error.code != "conflict":  # Someone else was first, and the stream shows what they decided.
                    raise
        if decisions or outputs:
            await self._catch_up()

    def check_may_approve(self) -> None:
        if not self._user.may_approve:
            raise CommandError("forbidden", 'The token cannot answer approvals. Mint one with "approve" in `allow`.')

    async def bind(self, message_id: str, wait_ids: list[str]) -> bool:
        """Tie a message that names no wait to those that are open. False if an earlier copy was tied to others."""
        entry = {"customType": "frontEndReply", "data": {"id": message_id, "waitIds": wait_ids}}
        try:
            await self._send("append_entry", entry | {"requestId": digest_of("bind", message_id)})
        except CommandError as error:
            if error.code != "conflict":
                raise
            return False
        return True

    async def retry(self, attempt: str) -> None:
        """Go on with the last answer, if it failed."""
        try:
            await self._send("retry", {"requestId": digest_of("retry", attempt)})
        except CommandError as error:
            if error.code != "conflict":
                raise
        await self._catch_up()

    async def stop(self) -> None:
        """Stop what is in progress, and drop the user's queued messages."""
        if self._session_id:
            await self._abort_and_clear()

    async def stop_run(self) -> None:
        """Stop the run that was in progress when the chat was read. Queued messages are answered next."""
        await self._send("abort", present(runId=self.transcript.run_id, queue="continue", wait=True))
        await self._catch_up()

    async def withdraw(self, exchange: Exchange) -> None:
        """Take a queued message out of its queue."""
        if not await self._own([exchange.id], self.transcript.seq):
            raise _not_own()
        await self._send("clear_queue", {"inputIds": [exchange.id]})
        await self._catch_up()

    async def _abort_and_clear(self, run_id: str | None = None) -> None:
        """What the backend, a timer or a sub-agent has queued stays, and joins the next run."""
        state = await self._send("get_state", {})
        own = await self._own(state["inputIds"], state["seq"])
        only_own = len(own) == len(state["inputIds"])
        await self._send("abort", present(runId=run_id, queue="clear" if only_own else "keep", wait=True))
        if own and not only_own and (left := set(own) & set((await self._send("get_state", {}))["inputIds"])):
            await self._send("clear_queue", {"inputIds": sorted(left)})

    async def _own(self, input_ids: list[str], seq: int) -> list[str]:
        if self._user.name is None:
            return input_ids
        written = await self._written(input_ids, seq)
        return [
            one for one, message in written.items() if marks_of(message) or VIA_TOKEN in message.get("metadata", {})
        ]

    async def follow(
        self, exchange: Exchange, *, make_way: bool = False, beside_other_waits: bool = True
    ) -> AsyncGenerator[None, None]:
        """Yield now, whenever the exchange may have changed, and when it is time for a heartbeat.

        It ends when the exchange has ended or is paused. With `make_way`, an earlier answer that comes to wait for the
        user is stopped, since the user has moved on and would never see it.
        """
        assert self._session_id
        transcript = self.transcript
        transcript.exchanges = [one for one in transcript.exchanges if one is exchange or not one.ending]

        def is_over() -> bool:
            return bool(exchange.ending) or exchange.is_paused(beside_other_waits=beside_other_waits)

        yield
        if is_over():
            return
        # The channel is shared with the main token's watchers, so its refusals have not been screened.
        with self._caller.channels.join(self._session_id, transcript.seq) as mailbox, screened_refusals({}):
            async with aclosing(watch(mailbox, transcript.seq)) as batches:
                async for frames in batches:
                    for frame in frames:
                        transcript.apply(frame.event)
                    if is_over() and not exchange.ending:
                        await self._catch_up()  # The rest of the same commit may ask for more, or end the pause.
                    if exchange.queued:
                        await self._unblock(make_way)
                    yield
                    if is_over():
                        return
        raise cut_off()

    async def _unblock(self, make_way: bool) -> None:
        if make_way and (blocker := self._blocker()):
            await self._make_way(blocker)
        elif not self.transcript.run_id:
            state = await self._send("get_state", {})
            if state["status"] == "idle" and state["inputIds"]:
                raise CommandError("conflict", "The chat was stopped. This message is answered after the next one.")

    def _blocker(self) -> Exchange | None:
        current = self.transcript.current
        return current if current and current.is_paused() else None

    async def _make_way(self, blocker: Exchange) -> None:
        if self.waits_for_user(blocker):
            await self.stop_run()

    async def _take_back(self, exchange: Exchange) -> int:
        """Rewind to just before the exchange, and return the seq of the rewind."""
        if exchange.boundary is None:
            raise CommandError(
                "not_a_boundary",
                "This message joined an answer in progress, so the chat cannot go back to it. "
                "Go back to the message before it, or send a new one.",
            )
        if self._user.name is not None:
            actor = (await self._written([exchange.id], exchange.boundary + 1)).get(exchange.id, {}).get("actor")
            if not exchange.spoken or actor not in (None, self._user.name):
                raise _not_own()
        if self.transcript.run_id:
            await self._abort_and_clear(self.transcript.run_id)
        done = await self._send("rewind", {"seq": exchange.boundary, "requestId": digest_of("rewind", exchange.id)})
        return int(done["seq"])

    def _prompt(self, user_input: UserInput, tools: Sequence[JsonObject]) -> JsonObject:
        """The body of `prompt`. It is checked here, before any answer is stopped or taken back for a bad message."""
        prompt = user_input.fields() | present(tools=list(tools) or None, streamingBehavior="followUp")
        checked_prompt(prompt)
        return prompt

    async def _create(self) -> None:
        if not self._session_id:
            caller, metadata = self._caller, present(user=self._user.name, chat=self.id)
            body = present(agent=caller.agent, key=caller.key_prefix + self.id, tenant=self._user.tenant)
            self._session_id = (await caller.client.request("create", body | {"metadata": metadata}))["sessionId"]


def cut_off() -> CommandError:
    return CommandError(
        "unavailable", "The gateway could not go on, or the token expired. The answer goes on, so reconnect to get it."
    )


def _not_own() -> CommandError:
    return CommandError("forbidden", "This message is someone else's. A token changes only its own.")


def _is_same_attempt(known: Exchange, user_input: UserInput) -> bool:
    """Two requests to regenerate may look the same. They are then one for as long as the first is being answered."""
    if user_input.attempt:
        return user_input.attempt == known.user_input.attempt
    return known.user_input.regenerated and not known.ending and not known.is_paused()
