"""Retiring an agent. Its sessions stay as they are, and hosting the name again undoes it."""

from turnstream.api.listing.projection import Projection
from turnstream.engine.commands.decisions import gives_work_to_own_agent
from turnstream.engine.run.work import needs_agent
from turnstream.engine.state import State
from turnstream.protocol import commands as cmd
from turnstream.protocol.errors import CommandError
from turnstream.protocol.subjects import NAME
from turnstream.scheduling.agent_requests import ping
from turnstream.store import Store
from turnstream.store.format.versions import Unreadable
from turnstream.store.log.errors import Deleted, NotFound


class RetiredAgents:
    """Refuses work that no worker would ever take. A replica learns of a retirement within `RECHECK_MS`."""

    def __init__(self, store: Store) -> None:
        self._catalog, self._guards = store.catalog, store.guards

    async def check(self, state: State, command: cmd.Write) -> None:
        name = state.agent
        if not gives_work_to_own_agent(command) or command.request_id in state.requests:
            return
        if not await self._guards.registered(name) and await self._catalog.retired.get(name):
            raise CommandError(
                "unknown_agent",
                f"This session's agent, {name}, is retired. Host it again, or name another `agent` in the prompt.",
            )


async def check_can_retire(store: Store, name: str) -> None:
    catalog = store.catalog
    if not (NAME.fullmatch(name) and (await catalog.agents.get(name) or await catalog.retired.get(name))):
        known = ", ".join(sorted(await catalog.agents.keys())) or "none"
        raise CommandError("unknown_agent", f"There is no agent named {name[:80]!r}. The agents are: {known}.")
    if await ping(store.bus, store.names, name):
        raise _still_hosted(name)


async def sessions_that_need(store: Store, name: str) -> list[State]:
    """The sessions with a run, a summary or a shell command in progress that are this agent's, or that it runs in."""
    projection, found = Projection(store), []
    try:
        while not (rows := await projection.current()):
            pass  # Each try waits for some seconds.
        session_ids = sorted(rows.maybe_busy())
    finally:
        await projection.close()
    for session_id in session_ids:
        try:
            state = (await store.logs.current(session_id)).state
        except (NotFound, Deleted, Unreadable):  # One damaged session must not keep every agent from retiring.
            continue
        if needs_agent(state, name):
            found.append(state)
    return found


async def retire(store: Store, name: str) -> None:
    """Take the agent off the list, and remove its consumers. After a crash, doing it again finishes it."""
    if entry := await store.catalog.agents.get(name):
        await store.catalog.retired.put(name, entry.value)
        await store.catalog.agents.remove(entry)
        # A worker that has just started may have found the entry in place, and would not write it again.
        if await ping(store.bus, store.names, name):
            await store.catalog.agents.swap(name, entry.value, 0)
            raise _still_hosted(name)
    await store.queues.remove_agent(name)


def _still_hosted(name: str) -> CommandError:
    return CommandError(
        "busy", f"A worker still hosts the agent {name}. Take it out of the configuration, and restart the services."
    )
