"""One execution of one tool call: its hooks, its approval, and the context that the tool is given."""

import asyncio
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from time import monotonic
from typing import Any, TypeVar

import msgspec

from turnstream.agents import Block, HookContext, as_reply
from turnstream.agents.calling.starting import ClaimedContext
from turnstream.agents.files.access import FileAccess
from turnstream.agents.hosting.screening import Blocked, Screen
from turnstream.agents.tools.results import error_reply, plain_json
from turnstream.engine.commands import decisions
from turnstream.engine.fold import fingerprint, run_of
from turnstream.engine.policy import Policy
from turnstream.engine.run import calls, files, found_tools, nested, work
from turnstream.engine.run.files import Changes
from turnstream.engine.state import Call, EndedCall
from turnstream.engine.step import Step
from turnstream.engine.validation import validate
from turnstream.engine.waiting import approvals, attempts, children, waits
from turnstream.engine.waiting.child_files import NOTHING_GIVEN, Given
from turnstream.folders.files import FolderFiles
from turnstream.protocol import events as ev
from turnstream.protocol.commands import AppendEntry, Schedule, Unschedule
from turnstream.protocol.errors import CommandError
from turnstream.protocol.files import Files, no_workspace
from turnstream.protocol.messages import ToolCall, ToolResult
from turnstream.protocol.tools import Defer, Tool, ToolReply, ToolRequest
from turnstream.protocol.wire import JsonObject, clip, encode, valid_text
from turnstream.scheduling.claims import LaneClaim
from turnstream.secrecy import SECRETS
from turnstream.store.tables.guards import Guard
from turnstream.telemetry import spans
from turnstream.turns.memory import CallMemory
from turnstream.turns.prepare import OfferedTools
from turnstream.turns.replay import Parked, Replay, TakeIn
from turnstream.turns.runtime import AgentRuntime
from turnstream.turns.workspace import CallWorkspace

T = TypeVar("T")

_WITHHELD = "The result was withheld, since it did not pass the before_log hook. The tool may have run."


class Execution(ClaimedContext):
    def __init__(
        self,
        claim: LaneClaim,
        runtime: AgentRuntime,
        tools: OfferedTools,
        call: Call,
        caller: "Execution | None" = None,
    ) -> None:
        state, run = claim.log.state, run_of(claim.log.state)
        request = ToolRequest(
            session_id=state.session_id,
            run_id=run.id,
            tool_call_id=call.id,
            args=call.args,
            idempotency_key=call.idempotency_key,
            metadata=deepcopy(state.metadata or {}),
            wait_id=waits.id_for(call),
            tenant=state.tenant,
        )
        super().__init__(request)
        self._claim, self._runtime, self._tools, self._call = claim, runtime, tools, call
        self._hooks, self.deps = runtime.hosted.hooks, tools.deps
        self._run_at_start, self._batch_key, self._over = run, run.batch_key, False
        self._recall: nested.Recall | None = None
        self.replay: Replay | None = None
        self._entries = self._commands = 0
        self._ran_with: JsonObject | None = None
        self._unconfirmed: CommandError | None = None
        self._nesting, self._screening = asyncio.Lock(), asyncio.Lock()
        self.workspace: CallWorkspace | None = None
        if runtime.hosted.agent.workspace:
            callers = caller.workspace if caller else None
            memory = None
            if tools.memory:
                memory = CallMemory(runtime.store, tools.memory, claim.log, call, self._check_running, self._commit)
            self.workspace = CallWorkspace(
                runtime.store, claim.log, claim.holder, self._check_running, callers, runtime.hosted.skills, memory
            )

    @property
    def files(self) -> Files:
        if not self.workspace:
            raise no_workspace()
        return FolderFiles(self.workspace.watched)

    def _file_access(self) -> FileAccess:
        if not self.workspace:
            raise no_workspace()
        tokens = run_of(self._claim.log.state).whole_result_tokens or self._policy.result_limit
        return FileAccess(self.workspace.folder, tokens, self._tools.images, self._screen.upload)

    def settle(self) -> None:
        """Call this once the outcome is logged."""
        if self.workspace:
            self.workspace.settle()

    def _file_changes(self, step: Step) -> Changes:
        return self.workspace.changes_for(step) if self.workspace else files.NO_CHANGES

    def _check_running(self) -> None:
        if self._over or not self._claim.held:
            raise work.Superseded

    async def perform(self) -> TakeIn:
        call, began_at = self._call, monotonic()
        stage = attempts.stage_of(call)
        if stage == "result":
            assert call.resolution
            self._ran_with = call.args if call.ended_wait_id else None
            reply = await self._screen.resolution(self._shown(call.args), call.resolution)
            # The words of a denial are put into a sentence of ours, and have passed already.
            is_ours = call.resolution.source == "denial" and "user_prompt_submit" not in self._hooks.names
            return self._ending(reply if is_ours else await self._as_stored(reply, call.resolution), began_at)
        if stage == "wait":
            return lambda step: waits.start(step, call.id, "result", call.args, Defer(), self._policy)
        args, outcome = await self._execute()
        if isinstance(outcome, Parked):
            return partial(self._park, delivered=outcome.delivered)
        has_to_wait = isinstance(outcome, approvals.Request) or outcome.defer
        if has_to_wait and not nested.may_wait(run_of(self._claim.log.state), call):
            outcome = error_reply(nested.cannot_wait(call, for_approval=isinstance(outcome, approvals.Request)))
        if isinstance(outcome, approvals.Request):
            return lambda step: approvals.ask(step, call.id, args, outcome)
        if not outcome.defer:
            return self._ending(outcome, began_at)
        try:
            return self._waiting(args, outcome.defer, await self._files_for_child(args))
        except CommandError as error:
            if error.code == "unavailable":
                raise
            return self._ending(error_reply(f"Not run. {error.message}"), began_at)

    async def _files_for_child(self, args: JsonObject) -> Given:
        tool = self._tools.by_name[self._call.name]
        if not (self.workspace and tool.wait_kind == "agent" and args.get("files")):
            return NOTHING_GIVEN
        if "files" not in tool.spec.schema["properties"]:
            raise CommandError("invalid_request", "That agent cannot take `files`. Put what it needs in its task.")
        return await self.workspace.for_child(args["files"])

    def _park(self, step: Step, delivered: int) -> None:
        self._file_changes(step)  # They are dropped, since the tool makes them again.
        nested.park(step, self._call.id, delivered)

    @property
    def _policy(self) -> Policy:
        return self._runtime.choices.for_run(self._claim.log.state).policy

    def _waiting(self, args: JsonObject, defer: Defer, given: Given) -> TakeIn:
        call, kind, policy = self._call, self._tools.by_name[self._call.name].wait_kind, self._policy

        def wait(step: Step) -> None:
            files.hold(step, call.id, self._file_changes(step))
            if kind == "agent":
                children.spawn(step, call.id, args, policy, self.traceparent, given)
            else:
                waits.start(step, call.id, kind, args, defer, policy)

        return wait

    def _ending(self, reply: ToolReply, began_at: float) -> TakeIn:
        duration_ms = round((monotonic() - began_at) * 1000)

        def end(step: Step) -> None:
            nested.note_form(step, self._call.id, self._value_form)
            calls.end(
                step, self._call.id, reply.result, reply.is_error, duration_ms, self._ran_with, self._file_changes(step)
            )
            found_tools.record(step, self._call.id, self._found_tools)

        return end

    async def _execute(self) -> tuple[JsonObject, ToolReply | approvals.Request | Parked]:
        """The arguments and the outcome, as they may be logged."""
        args, outcome = await self._attempt()
        if isinstance(outcome, Parked) or not (guard := await self._guard()).before_log:
            return args, outcome
        try:  # `pre_tool_use` may have put in something that it looked up, which only the tool is to get.
            args = await guard.value(args, "input", besides=self._call.args)
        except CommandError:
            self._ran_with = None
            return self._call.args, error_reply(_WITHHELD)
        self._ran_with = None if self._ran_with is None else args
        if isinstance(outcome, ToolReply):
            return args, await self._as_stored(outcome)
        return args, outcome._replace(reason=outcome.reason and await guard.error(outcome.reason))

    async def _guard(self) -> Guard:
        return await self._runtime.store.guards.of(self._claim.log.state, as_worker=True)

    async def _as_stored(self, reply: ToolReply, besides: object = None) -> ToolReply:
        try:
            return await (await self._guard()).value(reply, "error" if reply.is_error else "result", besides)
        except CommandError:
            return error_reply(_WITHHELD)

    async def _attempt(self) -> tuple[JsonObject, ToolReply | approvals.Request | Parked]:
        call, tool = self._call, self._tools.by_name.get(self._call.name)
        args, verdict = await self._before_hooks()
        if isinstance(verdict, ToolReply):
            return args, await self._screen.result(self._shown(args), verdict)
        fault = await self._tools.check(call.name, args)
        if obstacle := attempts.admit(call, args, verdict, tool.spec if tool else None, lambda *_: fault):
            return args, error_reply(obstacle) if isinstance(obstacle, str) else obstacle
        assert tool
        if tool.spec.at_most_once and (refusal := await self._commit(lambda step: calls.begin_once(step, call.id))):
            return args, error_reply(refusal)
        try:
            await self._claim.confirm()
            with spans.executing_tool(self._claim.log.state, call) as span:
                self.traceparent, self._ran_with = span.traceparent, args
                reply = await self._invoke(tool, args)
                if isinstance(reply, ToolReply) and reply.is_error:
                    span.fail("tool_error")
        finally:
            self._over = True
        # A lost claim or an unreachable store comes back as the tool's error reply. Neither must be logged as one.
        work.check_claim(self._claim.log.state, self._claim.lane, self._claim.holder)
        if self._unconfirmed:
            raise self._unconfirmed
        if isinstance(reply, Parked) or reply.defer:
            return args, reply
        has_read_files = self.workspace and self.workspace.watched.needs_screening
        screened = await self._screen.from_files(reply) if has_read_files else reply
        screened = await self._screen.result(self._shown(args), screened)
        if self._value_form == "details" and screened.result.content != reply.result.content:
            self._value_form = None  # What a hook has taken out of the text must not reach a script as data.
        return args, screened

    async def _invoke(self, tool: Tool, args: JsonObject) -> ToolReply | Parked:
        if not (tool.durable or self._call.durable):
            return await tool.invoke(deepcopy(args), self)
        try:
            args = await self.as_logged(args)  # The next execution will have only these.
        except CommandError:
            return error_reply("Not run: the arguments did not pass the before_log hook.")
        self.replay = Replay(self._claim, self._call, args, self._commit, self._nested_execution, self._runtime.slots)
        if self.workspace:
            self.workspace.pin(self._call, self.replay)
        return await self.replay.run(tool.invoke(deepcopy(args), self), tool.spec.timeout_s)

    async def _before_hooks(self) -> tuple[JsonObject, str | approvals.Request | ToolReply | None]:
        args, stage = self._call.args, attempts.stage_of(self._call)
        if stage == "checks":
            return args, None
        if stage == "edit":
            try:
                args = await self._screen.json(args, JsonObject, "arguments")
            except Blocked:
                return args, "a hook refused the approver's arguments."
        args, verdict = await self._hooks.pre_tool_use(self._hook_context, self._shown(args))
        if isinstance(verdict, Block):
            return args, verdict.reason
        if isinstance(verdict, ToolReply):
            return args, verdict
        return args, approvals.Request(verdict.reason, verdict.timeout_s) if verdict else None

    def _shown(self, args: JsonObject) -> ToolCall:
        return ToolCall(id=self._call.id, name=self._call.name, arguments=args)

    @property
    def _hook_context(self) -> HookContext:
        return HookContext._of(self._claim.log.state, self._tools.deps)

    @property
    def _screen(self) -> Screen:
        return Screen(self._hooks, self._hook_context, self._claim.log.clock())

    def _may_start(self) -> bool:
        return not self._over and self._claim.is_fresh

    async def _confirm_claim(self) -> None:
        try:
            await self._claim.confirm()
        except CommandError as error:
            self._unconfirmed = error
            raise
        if self._over:
            raise work.Superseded

    async def progress(self, update: str | ToolResult) -> None:
        call, log = self._call, self._claim.log
        try:
            shown = await (await self._guard()).value(as_reply(update).result, "result")
        except CommandError:
            return  # Watchers may miss any update.
        event = ev.ToolExecutionUpdate(
            session_id=self.session_id,
            time=log.clock(),
            run_id=self.run_id,
            after=log.state.seq,
            tool_call_id=call.id,
            tool_name=call.name,
            args=call.args,
            partial_result=shown,
            parent_tool_call_id=call.parent,
        )
        if len(encode(event)) > (max_bytes := self._runtime.store.bus.max_bytes):
            shortened = as_reply(clip(event.partial_result.text, max_bytes // 8)).result
            event = msgspec.structs.replace(event, args={}, partial_result=shortened)
        if not self._over and self._claim.held:
            log.announce_live(event)
        await asyncio.sleep(0)  # A tool that reports in a tight loop must still let its reports out.

    async def call(self, name: str, /, **args: Any) -> ToolReply:
        name, args = valid_text(name), await self.as_logged(plain_json(args))
        ended = await (self.replay.ask(name, args) if self.replay else self._call_now(name, args))
        if isinstance(ended, str):
            return error_reply(ended)
        self.take_files(ended)
        result = deepcopy(ended.result)  # The tool may change what it is given, and this is part of the state.
        return ToolReply(content=result.content, details=result.details, is_error=ended.is_error)

    async def as_logged(self, args: JsonObject) -> JsonObject:
        """Arguments as the log would have them, which is how a replay must ask for them. Raises CommandError."""
        async with self._screening:  # So that calls keep the order in which they were made.
            args = await (await self._guard()).value(args, "input", self._call.args)
        return SECRETS.remove(args) if SECRETS.may_be_in(encode(args)) else args

    @property
    def started_at(self) -> int:
        """When the log has the call begin, in Unix ms."""
        return self._call.started_at

    def give_up(self, error: CommandError) -> None:
        """The store is away, which is no result of the call. Another execution will make it."""
        self._unconfirmed = error

    def take_files(self, ended: EndedCall) -> None:
        """From now on, show the tool what this call of its own has done to files."""
        if self.workspace:
            self.workspace.own.take_logged(ended.changed_files)

    async def _call_now(self, name: str, args: JsonObject) -> EndedCall | str:
        """The call of a tool that is not durable, or why it was not made."""
        async with self._nesting:
            self._recall = self._recall or nested.Recall(self._run_at_start, self._call)
            call: Call | EndedCall | str | None = self._recall.take(name, args)
            if call is None:
                call = await self._commit(partial(nested.start, caller_id=self._call.id, name=name, args=args))
        if not isinstance(call, Call):
            return call
        execution = self._nested_execution(call)
        take_in = await execution.perform()

        def end(step: Step) -> EndedCall | None:
            take_in(step)
            return nested.ending_of(step.run, self._call.id, call.id)

        ended = await self._commit(end)
        execution.settle()
        return ended or "Stopped: the calling tool ended first."

    def _nested_execution(self, call: Call) -> "Execution":
        return Execution(self._claim, self._runtime, self._tools, call, self)

    async def append_entry(self, custom_type: str, data: Any) -> None:
        checked = msgspec.convert(plain_json({"customType": custom_type, "data": data}), AppendEntry)
        validate(checked)
        checked = await (await self._guard()).value(checked, "result")
        entry = ev.CustomEntry(custom_type=checked.custom_type, data=checked.data)
        position, self._entries = self._entries, self._entries + 1
        await self._commit(lambda step: calls.append_entry(step, self._call.id, position, entry))

    async def _send_command(self, command: Schedule | Unschedule) -> JsonObject:
        # With this id, a tool that runs again after a crash does not set a timer again that has fired meanwhile.
        self._commands += 1
        fields = plain_json(msgspec.to_builtins(await (await self._guard()).value(command, "input")))
        fields["requestId"] = f"{self.wait_id}.{self._commands}.{fingerprint(fields)}"
        try:
            validate(checked := msgspec.convert(fields, type(command)))
        except msgspec.ValidationError as error:
            raise CommandError("invalid_request", f"{error}.") from None
        return await self._commit(lambda step: decisions.decide(step, checked, decisions.Facts(by_tool=True)))

    async def _commit(self, decide: Callable[[Step], T]) -> T:
        """A tool that outlives its call, in a thread or by ignoring its cancellation, writes nothing."""

        def while_current(step: Step) -> T:
            run = step.state.run
            if self._over or not run or run.batch_key != self._batch_key or run.phase != "answered":
                raise work.Superseded
            return decide(step)

        return await self._claim.commit_shielded(while_current)
