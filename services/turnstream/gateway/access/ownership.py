"""A session token changes only its own inputs and timers, and answers only the waits that are meant for a page.

Who wrote an input, and the kind of a wait, never change. So they can be checked before the command is sent.
"""

from contextlib import aclosing

from turnstream.client import Client
from turnstream.engine.run.inputs import QUEUE_TEXT_CHARS
from turnstream.gateway.access import files
from turnstream.gateway.access.door import Door
from turnstream.gateway.access.files import Send
from turnstream.gateway.access.tokens import Grant
from turnstream.gateway.access.written import WrittenInputs, newest_first
from turnstream.protocol.errors import CommandError
from turnstream.protocol.wire import JsonObject, clip

_RECENT_EVENTS = 2_000
"""How far back to look for what is no longer open, as when a command is sent again after its reply was lost."""


class Ownership:
    """For one command of a session token. A field of the wrong type is left for the api service to refuse."""

    def __init__(self, client: Client, session_id: str, grant: Grant) -> None:
        self._client, self._session_id, self._grant = client, session_id, grant

    async def send(self, command: str, body: JsonObject, send: Send) -> JsonObject:
        match command, body:
            case "clear_queue", {"inputIds": input_ids} if not isinstance(input_ids, list | None):
                pass
            case "clear_queue", _:
                return await self._clear(body, send)
            case "edit_input" | "run_input", {"inputId": str(input_id)}:
                await self._own_inputs(await self._state(), [input_id])
            case "schedule" | "unschedule", {"timerId": str(timer_id)}:
                timers = (await self._state()).get("timers", ())
                if any(timer["timerId"] == timer_id and not self._grant.owns(timer) for timer in timers):
                    raise CommandError("forbidden", "This timer is someone else's. Use another `timerId`.")
            case "resolve", {"waitId": str(wait_id)} if "jobs" not in self._grant.permissions["resolve"]:
                if (await self._wait(wait_id))["kind"] not in ("question", "client"):
                    remedy = "Use the main token, or one that allows `resolve.jobs`."
                    raise CommandError("forbidden", f"The token answers only questions and a page's tools. {remedy}")
            case "read_file" | "write_file" | "delete_file", {"path": str(path)}:
                files.check_path(self._grant, command, path)
            case "list_files", _:
                return await files.list_files(self._grant, body, send)
            case "get_blob", {"ref": str(ref)}:
                files.check_ref(self._grant, ref)
        return await send(body)

    async def _clear(self, body: JsonObject, send: Send) -> JsonObject:
        state = await self._state()
        if (named := body.get("inputIds")) is not None:
            own = await self._own_inputs(state, list(map(str, named)))
        else:
            queued = await WrittenInputs(self._client, self._session_id).find(state["inputIds"], state["seq"])
            own = {one: queued[one] for one in state["inputIds"] if self._grant.owns(queued.get(one, {}))}
            if not own:
                return {"steering": [], "followUp": []}
        reply = await send(body | {"inputIds": list(own) if named is None else named})
        # The reply has the texts as the hooks left them, in the order of the queues.
        in_order = [one for one in state["inputIds"] if one in own] or list(own)
        door, steers = Door(self._client, self._session_id, self._grant.view), len(reply["steering"])
        texts = [clip(door.text_of(own[one]), QUEUE_TEXT_CHARS // len(own)) for one in in_order]
        return {"steering": texts[:steers], "followUp": texts[steers:]}

    async def _own_inputs(self, state: JsonObject, input_ids: list[str]) -> dict[str, JsonObject]:
        after = 0 if set(input_ids) <= set(state["inputIds"]) else max(state["seq"] - _RECENT_EVENTS, 0)
        found = await WrittenInputs(self._client, self._session_id).find(input_ids, state["seq"], after)
        for input_id in input_ids:
            if input_id not in found:
                raise CommandError("conflict", f"The input {input_id[:80]!r} is not queued. get_state lists those.")
            if not self._grant.owns(found[input_id]):
                raise CommandError("forbidden", "This input is someone else's. A token changes only its own.")
        return {input_id: found[input_id] for input_id in input_ids}

    async def _wait(self, wait_id: str) -> JsonObject:
        """Refuses a wait that is not in the log, since the api service would take a job's result ahead of its wait."""
        state = await self._state()
        for wait in state.get("waits", ()):
            if wait["waitId"] == wait_id:
                return dict(wait)
        after = max(state["seq"] - _RECENT_EVENTS, 0)
        async with aclosing(newest_first(self._client, self._session_id, ["wait_started"], state["seq"], after)) as old:
            async for wait in old:
                if wait["waitId"] == wait_id:
                    return wait
        raise CommandError("not_found", f"No wait {wait_id[:80]!r} is open. get_state lists those that are.")

    async def _state(self) -> JsonObject:
        return await self._client.request("get_state", {}, self._session_id)
