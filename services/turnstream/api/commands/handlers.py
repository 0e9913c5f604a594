"""Which code answers which command, and the commands that write."""

import asyncio
from contextlib import suppress

from msgspec.structs import replace

from turnstream.agents.definition.policy import check_model
from turnstream.agents.documents.attachments import read_files
from turnstream.agents.tools.callers_output import check_output_schema
from turnstream.api.commands import guarding, waiting
from turnstream.api.commands.files import FileCommand, FileCommands
from turnstream.api.commands.inputs import has_input
from turnstream.api.commands.reading import SessionReader
from turnstream.api.commands.redaction import Redactor
from turnstream.api.commands.retirement import RetiredAgents
from turnstream.api.commands.uploads import decide_with_files
from turnstream.api.listing.paging import Pager
from turnstream.api.listing.projection import Projection
from turnstream.api.listing.sessions import list_sessions
from turnstream.api.upkeep.attendant import Attendant
from turnstream.bus.streams import StoreFull
from turnstream.engine.commands import decisions, memories
from turnstream.engine.fold.rules import month_of
from turnstream.engine.run import work
from turnstream.engine.state import State
from turnstream.engine.step import Step
from turnstream.engine.waiting import approvals, children
from turnstream.protocol import commands as cmd
from turnstream.protocol import replies
from turnstream.protocol.errors import CommandError
from turnstream.protocol.page_context import page_context_of
from turnstream.protocol.subjects import NAME
from turnstream.protocol.wire import JsonObject
from turnstream.scheduling import agent_requests
from turnstream.scheduling.claims import Claims
from turnstream.store import Store
from turnstream.store.format.versions import Damaged
from turnstream.store.lifecycle import create, damage, delete, rebuild
from turnstream.store.lifecycle.memories import open_memory
from turnstream.store.log.errors import Deleted, NotFound
from turnstream.store.log.session_log import SessionLog
from turnstream.store.tables.guards import Guard
from turnstream.store.tables.line import Recount

ERASE_WAIT_S = 2.0
"""How long a delete that was not asked to wait gives the erasure before it replies."""


class Handlers:
    def __init__(self, store: Store, claims: Claims) -> None:
        self._store, self._claims, self._transfers = store, claims, store.transfers
        self._reader, self._retired = SessionReader(store, claims), RetiredAgents(store)
        self._files = FileCommands(store)
        self.projection = Projection(store)
        self._pager = Pager(store, self.projection)
        self.attendant = Attendant(store, lambda session_id, command: self.handle(session_id, command, None))
        self._redactor = Redactor(store, claims, self.attendant)

    async def handle(self, session_id: str, command: cmd.Command, traceparent: str | None) -> object:
        store = self._store
        match command:
            case cmd.Create():
                host = await self._agent(command.agent)
                command, history = await guarding.new_session(store, command, host)
                history.files = await read_files(history.files)
                return await create.create(store, command, host, history)
            case cmd.OpenMemory():
                decisions.check_head(State(), command)
                return await open_memory(store, command.name, command.tenant)
            case cmd.ListSessions():
                return await list_sessions(store, self._pager, command)
            case cmd.ListAgents():
                return replies.AgentList(agents=await self._agents())
            case cmd.SetTenant():
                decisions.check_head(State(), command)
                await store.tenants.set_limits(
                    command.tenant,
                    command.request_id,
                    max_runs=command.max_runs,
                    monthly_cost=command.monthly_cost,
                    max_bytes=command.max_bytes,
                )
                store.queues.line.announce(Recount(work.tenant_id(command.tenant)))
                return await store.tenants.report(command.tenant, month_of(store.clock()))
            case cmd.GetTenant():
                return await store.tenants.report(command.tenant, command.month or month_of(store.clock()))
            case _ if isinstance(command, FileCommand):
                return await self._files.handle(session_id, command)
            case cmd.Fork():
                return await damage.fork(store, session_id, command)
            case cmd.Redact():
                return await self._redactor.redact(session_id, command)
            case cmd.Delete():
                return await self._delete(session_id, command)
            case cmd.Approve() | cmd.Resolve():
                return await self._answer_wait(await store.logs.current(session_id), command)
            case cmd.Write():
                return await self._write(await store.logs.cached(session_id), command, traceparent)
            case cmd.PutBlob():
                if session_id != cmd.NEW_SESSION:
                    await store.logs.cached(session_id)
                sealed = not command.ref and await store.guards.any_before_log()
                return await self._transfers.upload(
                    session_id, command.ref, command.offset, command.data, sealed=sealed
                )
            case cmd.GetCommands() | cmd.ExecuteCommand():
                state = (await store.logs.current(session_id)).state
                question = agent_requests.Question(session_id, state.metadata or {}, tenant=state.tenant)
                if isinstance(command, cmd.ExecuteCommand):
                    question = replace(question, name=command.name, args=command.args)
                return await agent_requests.ask(store.bus, store.names, state.agent, question)
        return await self._reader.read(session_id, command)

    async def _write(self, log: SessionLog, command: cmd.Write, traceparent: str | None = None) -> object:
        memories.check_command(log.state, command)
        await self._retired.check(log.state, command)
        guard = await guarding.guard_for(self._store, log.state, command)
        command = await guarding.as_stored(guard, command)
        facts = await self._facts(log, command, traceparent)
        if not (isinstance(command, cmd.Waitable) and command.wait):
            return await self._decide(log, command, facts, guard)
        async with log.watched():
            reply = await self._decide(log, command, facts, guard)
            outcome = await waiting.outcome(self._claims, log, command, reply) if "seq" in reply else reply
        await self._store.spend.count(log.state)  # So that the caller's next `get_tenant` has it.
        return outcome

    async def _answer_wait(self, log: SessionLog, command: cmd.Approve | cmd.Resolve) -> object:
        if not (routed := children.route(log.state, command)):
            return await self._write(log, command)
        decisions.check_head(log.state, command)
        child_id, passed_on = routed
        if isinstance(passed_on, cmd.Write):  # The parent will show how the wait ended.
            passed_on = await guarding.as_stored(await self._store.guards.of(log.state), passed_on)
        await self.handle(child_id, passed_on, None)
        await self.attendant.look_up_child(log, child_id)
        return replies.Done(seq=log.state.seq)

    async def _decide(self, log: SessionLog, command: cmd.Write, facts: decisions.Facts, guard: Guard) -> JsonObject:
        def decide(step: Step) -> tuple[bool, JsonObject]:
            guarding.admit(step, guard)
            return command.request_id in step.state.requests, decisions.decide(step, command, facts)

        if isinstance(command, cmd.Prompt | cmd.Steer | cmd.FollowUp) and (command.files or command.images):
            repeated, reply = await decide_with_files(self._store, log, command, facts, guard)
        else:
            repeated, reply = await log.commit(decide)
        # The first attempt may have died between its commit and its work item.
        if repeated or isinstance(command, cmd.ResumePending):
            for item in work.unclaimed(log.state):
                await self._store.queues.add(log.session_id, item, unless_queued=True)
        await waiting.reap_stopping(self._claims, log)
        return reply

    async def _facts(self, log: SessionLog, command: cmd.Write, traceparent: str | None) -> decisions.Facts:
        match command:
            case cmd.Prompt() | cmd.ResumePending():
                if isinstance(command, cmd.Prompt) and command.output_schema is not None:
                    await check_output_schema(command.output_schema)
                guest = await self._agent(command.agent) if command.agent is not None else None
                if command.model:
                    check_model(command.model, guest or await self._host(log))
                if isinstance(command, cmd.ResumePending):
                    await log.refresh()
                    await self._claims.reap(log, "turn")
                elif command.tools or page_context_of(command.metadata):
                    return decisions.Facts(host=guest or await self._host(log), traceparent=traceparent)
            case cmd.SetAgent():
                await self._agent(command.agent)
                # Before the commit, so that no crash hides the session. `list` passes over an entry of another agent.
                await self._store.index.add(replace(log.state, agent=command.agent))
            case cmd.SetModel() if command.model:
                check_model(command.model, await self._host(log))
            case cmd.Approve(allow=True):
                await self._check_can_run(log.state, command)
            case cmd.Approve() | cmd.Resolve():
                entry = await self._store.catalog.agents.get(work.worker_agent(log.state))
                return decisions.Facts(host=entry.value if entry else None)
            case cmd.Rate():
                await log.refresh()
                return decisions.Facts(has_input=await has_input(log, command.input_id))
            case cmd.Rewind():
                await log.refresh()
                return decisions.Facts(past=await log.state_at(command.seq))
            case cmd.Bash() | cmd.SetThinkingLevel() | cmd.Close() | cmd.Delete():
                return decisions.Facts(host=await self._host(log))
        return decisions.Facts(traceparent=traceparent)

    async def _check_can_run(self, state: State, command: cmd.Approve) -> None:
        if not (call := approvals.to_check(state, command)):
            return
        try:
            await agent_requests.check_arguments(self._store.bus, self._store.names, work.worker_agent(state), *call)
        except CommandError as error:
            if command.args is not None:
                raise
            remedy = "Deny it, or approve it with `args` that fit."
            raise CommandError(error.code, f"This call can no longer run. {error.message}\n{remedy}") from None

    async def _delete(self, session_id: str, command: cmd.Delete) -> replies.Done:
        store = self._store
        log = store.logs.handle(session_id)
        with store.bus.continuity.unbroken():  # A restore would bring back the run and the children that were ended.
            with suppress(Deleted):
                with suppress(Damaged, StoreFull):  # Then it cannot be wound down, and is deleted as it stands.
                    await log.refresh()
                    await self._write_and_wind_down(log, command)
                    # A child that is still owed is made, so that its tombstone keeps a slower process from making it.
                    await self.attendant.deliver_effects(log)
                await self._delete_children(log, command)
            tombstone = await delete.delete(store, log)
        if parent := log.state.spawned_by:
            await store.queues.add(parent.session_id, work.Due("wait", at_ms=work.AT_ONCE))
        erasure = store.background(delete.erase(store, tombstone))
        await (asyncio.shield(erasure) if command.wait else asyncio.wait([erasure], timeout=ERASE_WAIT_S))
        for fork_id in await store.index.forks(session_id) if command.include_forks else ():
            if await store.catalog.locations.get(fork_id):
                await self._delete(fork_id, cmd.Delete(include_forks=True, wait=command.wait))
        return replies.Done(seq=tombstone.seq)

    async def _delete_children(self, log: SessionLog, command: cmd.Delete) -> None:
        """Sub-agents are deleted before their parent, since only its log names them."""
        for child_id in await damage.children_of(self._store, log):
            try:
                await self._delete(child_id, cmd.Delete(include_forks=command.include_forks, wait=command.wait))
            except NotFound:
                await rebuild.check_absent(self._store, child_id)

    async def _write_and_wind_down(self, log: SessionLog, command: cmd.Delete) -> None:
        """Close the session first. A worker that is slow to stop is fenced off by the deletion itself."""
        async with log.watched():
            guard = await self._store.guards.of(log.state)
            reply = await self._decide(log, command, await self._facts(log, command, None), guard)
            with suppress(TimeoutError):
                async with asyncio.timeout(waiting.HOOK_WAIT_S):
                    await waiting.outcome(self._claims, log, command, reply)

    async def _host(self, log: SessionLog) -> replies.AgentInfo | None:
        entry = await self._store.catalog.agents.get(log.state.agent)
        return entry.value if entry else None

    async def _agent(self, name: str) -> replies.AgentInfo:
        if NAME.fullmatch(name) and (entry := await self._store.catalog.agents.get(name)):
            return entry.value
        hosted = ", ".join([entry.key async for entry in self._store.catalog.agents.scan()]) or "none yet"
        raise CommandError("unknown_agent", f"No agent named {name[:80]!r} is hosted. The hosted agents are: {hosted}.")

    async def _agents(self) -> list[replies.AgentInfo]:
        store = self._store
        infos = {entry.key: entry.value async for entry in store.catalog.agents.scan()}
        names = sorted(infos)
        answers = await asyncio.gather(*(agent_requests.ping(store.bus, store.names, name) for name in names))
        return [
            replace(infos[name], online=bool(answer), tools_left_out=answer.tools_left_out if answer else None)
            for name, answer in zip(names, answers, strict=True)
        ]
