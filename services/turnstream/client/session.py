"""A session, from any process. All its state is in the services."""

from collections.abc import AsyncGenerator, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack, cast, overload

from turnstream.client.fields import as_command_block, direction_fields, input_fields, prompt_fields
from turnstream.client.files import RemoteFolder
from turnstream.client.following.follower import follow
from turnstream.client.following.partial import typed_events
from turnstream.client.requests import Reply, Requester
from turnstream.client.runs import Run
from turnstream.client.serving.hosting import Guest
from turnstream.client.values import UNTYPED, CancellationToken, Input, OutputT, RunControls, RunResult, SessionView
from turnstream.folders.files import FolderFiles
from turnstream.protocol import commands, replies
from turnstream.protocol.errors import CommandError
from turnstream.protocol.events import AnyEvent, AnyLoggedEvent, CompactionResult, Queue, SessionPoint, typed_event
from turnstream.protocol.files import Files
from turnstream.protocol.messages import Content, Message, ThinkingLevel
from turnstream.protocol.wire import JsonObject

if TYPE_CHECKING:
    from typing_extensions import TypeForm


class WriteOptions(TypedDict, total=False):
    """What every write takes. Give a `request_id` to make it idempotent across restarts of the caller too."""

    request_id: str | None
    expected_seq: int | None


class ScheduleOptions(commands.TimerOptions, WriteOptions, total=False):
    pass


class Session:
    """Get one from `Client.create_session` or `Client.open_session`. A refused command raises `CommandError`."""

    def __init__(self, requester: Requester, session_id: str, *, created: bool = False) -> None:
        self._requester = requester
        self._id = session_id
        self.created = created
        """Whether the call that gave this object made the session. False if it found or opened one."""
        self.files: Files = FolderFiles(RemoteFolder(requester, session_id))
        """The session's files. Writing one needs an agent with a `workspace`."""

    @property
    def id(self) -> str:
        return self._id

    def __repr__(self) -> str:
        return f"<Session {self.id}>"

    async def run(
        self,
        input: str | Input,
        *,
        agent: str | Guest[OutputT] | None = None,
        output_type: "TypeForm[OutputT]" = UNTYPED,
        controls: RunControls | None = None,
        cancel: CancellationToken | None = None,
        tools: Sequence[commands.ClientTool] = (),
        **options: Unpack[WriteOptions],
    ) -> RunResult[OutputT]:
        """Run until the session is idle again, or raise `RunFailed` or `RunCancelled`.

        With `output_type`, the answer is data of that type, in the result's `output`.
        Cancelling the calling task leaves the run going. Only `cancel` or `abort` stops it.
        """
        prompt = commands.Prompt(**prompt_fields(input, controls, tools), **options)
        result = await Run(self._requester, self.id, prompt, agent, cancel, output_type).result()
        assert result is not None
        return result

    def stream(
        self,
        input: str | Input,
        *,
        agent: str | Guest[Any] | None = None,
        output_type: "TypeForm[Any]" = UNTYPED,
        controls: RunControls | None = None,
        cancel: CancellationToken | None = None,
        tools: Sequence[commands.ClientTool] = (),
        **options: Unpack[WriteOptions],
    ) -> AsyncGenerator[AnyEvent, None]:
        """Start a run and yield its events, up to the `agent_settled` that tells its outcome."""
        prompt = commands.Prompt(**prompt_fields(input, controls, tools), **options)
        return Run(self._requester, self.id, prompt, agent, cancel, output_type).events()

    async def resume_pending(
        self,
        *,
        agent: str | Guest[OutputT] | None = None,
        output_type: "TypeForm[OutputT]" = UNTYPED,
        controls: RunControls | None = None,
        cancel: CancellationToken | None = None,
        **options: Unpack[WriteOptions],
    ) -> RunResult[OutputT] | None:
        """Continue the incomplete run as `run` would. None if there is none. The run keeps the schema that it has."""
        resume = commands.ResumePending(**direction_fields(controls), **options)
        return await Run(self._requester, self.id, resume, agent, cancel, output_type).result()

    def watch(self, after: int = 0) -> AsyncGenerator[AnyEvent, None]:
        """The logged events past `after`, then every event as it happens, until the session is deleted."""
        return typed_events(self._requester, self.id, follow(self._requester, self.id, after))

    @overload
    async def prompt(
        self,
        input: str | Input,
        *,
        streaming_behavior: Queue | None = None,
        agent: str | None = None,
        controls: RunControls | None = None,
        tools: Sequence[commands.ClientTool] = (),
        wait: Literal[False] = False,
        **options: Unpack[WriteOptions],
    ) -> replies.Accepted: ...

    @overload
    async def prompt(
        self,
        input: str | Input,
        *,
        streaming_behavior: Queue | None = None,
        agent: str | None = None,
        controls: RunControls | None = None,
        tools: Sequence[commands.ClientTool] = (),
        wait: Literal[True],
        **options: Unpack[WriteOptions],
    ) -> replies.Finished: ...

    async def prompt(
        self,
        input: str | Input,
        *,
        streaming_behavior: Queue | None = None,
        agent: str | None = None,
        controls: RunControls | None = None,
        tools: Sequence[commands.ClientTool] = (),
        wait: bool = False,
        **options: Unpack[WriteOptions],
    ) -> replies.Accepted | replies.Finished:
        """Return once the input is logged, or with `wait`, once it has an outcome."""
        prompt = commands.Prompt(
            **prompt_fields(input, controls, tools),
            streaming_behavior=streaming_behavior,
            agent=agent,
            wait=wait,
            **options,
        )
        return await self._send(prompt, replies.Finished) if wait else await self._send(prompt, replies.Accepted)

    @overload
    async def retry(self, *, wait: Literal[False] = False, **options: Unpack[WriteOptions]) -> replies.Accepted: ...

    @overload
    async def retry(self, *, wait: Literal[True], **options: Unpack[WriteOptions]) -> replies.Finished: ...

    async def retry(
        self, *, wait: bool = False, **options: Unpack[WriteOptions]
    ) -> replies.Accepted | replies.Finished:
        """Go on with the last run, which failed, from where it stopped. Returns as `prompt` does."""
        retry = commands.Retry(wait=wait, **options)
        return await self._send(retry, replies.Finished) if wait else await self._send(retry, replies.Accepted)

    def input(self) -> "InputQueue":
        return InputQueue(self)

    async def steer(self, input: str | Input, **options: Unpack[WriteOptions]) -> replies.Queued:
        """Queue a message for the next model call."""
        return await self._send(commands.Steer(**input_fields(input), **options), replies.Queued)

    async def follow_up(self, input: str | Input, **options: Unpack[WriteOptions]) -> replies.Queued:
        """Queue a message for when the agent would otherwise stop."""
        return await self._send(commands.FollowUp(**input_fields(input), **options), replies.Queued)

    async def clear_queue(
        self, *, input_ids: list[str] | None = None, **options: Unpack[WriteOptions]
    ) -> replies.Cleared:
        return await self._send(commands.ClearQueue(input_ids=input_ids, **options), replies.Cleared)

    async def edit_input(
        self, input_id: str, message: str, *, actor: str | None = None, **options: Unpack[WriteOptions]
    ) -> None:
        """Replace the text of a queued input."""
        await self._write(commands.EditInput(input_id=input_id, message=message, actor=actor, **options))

    async def rate(
        self,
        input_id: str,
        score: float,
        *,
        comment: str | None = None,
        actor: str | None = None,
        **options: Unpack[WriteOptions],
    ) -> None:
        """Rate the answer to an input, from -1 (bad) to 1 (good)."""
        await self._write(commands.Rate(input_id=input_id, score=score, comment=comment, actor=actor, **options))

    async def run_input(self, input_id: str, **options: Unpack[WriteOptions]) -> replies.Accepted:
        """Start a run with an input that was left in a queue, and return once that is logged."""
        return await self._send(commands.RunInput(input_id=input_id, **options), replies.Accepted)

    async def abort(
        self, *, run_id: str | None = None, queue: commands.AbortQueue = "keep", **options: Unpack[WriteOptions]
    ) -> None:
        """Stop what is in progress, or only `run_id`, and wait until it has settled."""
        await self._write(commands.Abort(run_id=run_id, queue=queue, wait=True, **options))

    async def abort_retry(self, **options: Unpack[WriteOptions]) -> None:
        await self._write(commands.AbortRetry(**options))

    async def approve(
        self,
        approval_id: str,
        allow: bool,
        *,
        actor: str | None = None,
        reason: str | None = None,
        args: JsonObject | None = None,
        **options: Unpack[WriteOptions],
    ) -> None:
        """Allow or deny a call. `args` replace the call's own."""
        await self._write(
            commands.Approve(approval_id=approval_id, allow=allow, actor=actor, reason=reason, args=args, **options)
        )

    async def resolve(
        self,
        wait_id: str,
        content: str | Sequence[Content],
        *,
        details: Any = None,
        is_error: bool = False,
        actor: str | None = None,
        **options: Unpack[WriteOptions],
    ) -> None:
        """Give a waiting call its result. The model reads `content`; `details` is for programs."""
        blocks = content if isinstance(content, str) else [as_command_block(block) for block in content]
        await self._write(
            commands.Resolve(
                wait_id=wait_id, content=blocks, details=details, is_error=is_error, actor=actor, **options
            )
        )

    async def schedule(self, timer_id: str, message: str, **options: Unpack[ScheduleOptions]) -> replies.Scheduled:
        """Have the session prompted with `message`: `at` a time, `after_s` seconds, or at each tick of `cron`."""
        return await self._send(commands.Schedule(timer_id=timer_id, message=message, **options), replies.Scheduled)

    async def unschedule(self, timer_id: str, **options: Unpack[WriteOptions]) -> None:
        await self._write(commands.Unschedule(timer_id=timer_id, **options))

    async def bash(
        self,
        command: str,
        *,
        id: str | None = None,
        exclude_from_context: bool = False,
        **options: Unpack[WriteOptions],
    ) -> replies.BashResult:
        """Run a shell command on the agent's worker. `id` marks its `bash_execution_update` events."""
        bash = commands.Bash(command=command, id=id, exclude_from_context=exclude_from_context, wait=True, **options)
        return await self._send(bash, replies.BashResult)

    async def abort_bash(self, **options: Unpack[WriteOptions]) -> None:
        await self._write(commands.AbortBash(**options))

    async def compact(
        self, custom_instructions: str | None = None, **options: Unpack[WriteOptions]
    ) -> CompactionResult:
        compact = commands.Compact(custom_instructions=custom_instructions, wait=True, **options)
        return await self._send(compact, CompactionResult)

    async def restore_withheld(self, **options: Unpack[WriteOptions]) -> None:
        """Send again whatever was withheld from a model because its provider refused it."""
        await self._write(commands.RestoreWithheld(**options))

    async def set_session_name(self, name: str, **options: Unpack[WriteOptions]) -> None:
        await self._write(commands.SetSessionName(name=name, **options))

    async def set_thinking_level(self, level: ThinkingLevel, **options: Unpack[WriteOptions]) -> None:
        await self._write(commands.SetThinkingLevel(level=level, **options))

    async def set_model(self, model: str, **options: Unpack[WriteOptions]) -> None:
        await self._write(commands.SetModel(model=model, **options))

    async def set_instructions(self, instructions: str, **options: Unpack[WriteOptions]) -> None:
        """Set the text that follows the agent's own instructions in this session. Empty clears it."""
        await self._write(commands.SetInstructions(instructions=instructions, **options))

    async def set_metadata(self, metadata: JsonObject, **options: Unpack[WriteOptions]) -> None:
        """Merge these keys into the session's metadata. None removes a key."""
        await self._write(commands.SetMetadata(metadata=metadata, **options))

    async def set_agent(self, agent: str, **options: Unpack[WriteOptions]) -> None:
        """Move an idle session to another hosted agent."""
        await self._write(commands.SetAgent(agent=agent, **options))

    async def append_entry(self, custom_type: str, data: Any = None, **options: Unpack[WriteOptions]) -> int:
        """Log a record of your own, and return its seq."""
        return await self._write(commands.AppendEntry(custom_type=custom_type, data=data, **options))

    async def get_state(self) -> replies.SessionState:
        return await self._send(commands.GetState(), replies.SessionState)

    async def messages(self) -> list[Message]:
        return await self._messages(None)

    async def events(self, after: int = 0) -> list[AnyLoggedEvent]:
        return await self._events(after, None)

    async def get_request(self, seq: int) -> str:
        """The exact text that the model was sent for the answer with this seq, if its agent has `record_requests`."""
        return (await self._send(commands.GetRequest(seq=seq), replies.RecordedRequest)).body

    async def point(self) -> SessionPoint:
        return SessionPoint(session_id=self.id, seq=(await self.get_state()).seq)

    async def inspect(self, point: SessionPoint | int) -> SessionView:
        seq = self._seq_of(point)
        state = await self._send(commands.GetState(seq=seq), replies.SessionState)
        return SessionView(
            point=SessionPoint(session_id=self.id, seq=seq),
            state=state,
            events=await self._events(0, seq),
            messages=await self._messages(seq),
        )

    async def fork(self, point: SessionPoint | int | None = None, **options: Unpack[WriteOptions]) -> "Session":
        """An independent session with the history up to a boundary: by default, the head."""
        fork = commands.Fork(seq=None if point is None else self._seq_of(point), **options)
        reply = await self._send(fork, replies.Created)
        return Session(self._requester, reply.session_id, created=reply.created)

    async def rewind(
        self, point: SessionPoint | int, *, summarize: bool = False, **options: Unpack[WriteOptions]
    ) -> None:
        """Take the conversation back to a boundary. The log keeps everything."""
        await self._write(commands.Rewind(seq=self._seq_of(point), summarize=summarize, wait=True, **options))

    async def execute_command(self, name: str, args: str = "") -> Any:
        """Run a slash command, and return its output."""
        return (await self._send(commands.ExecuteCommand(name=name, args=args), replies.CommandOutput)).output

    async def redact(
        self,
        text: str | None = None,
        *,
        seq: int | None = None,
        path: str | None = None,
        replacement: str = "[redacted]",
        actor: str | None = None,
        reason: str | None = None,
        **options: Unpack[WriteOptions],
    ) -> replies.Redaction:
        """Erase every occurrence of `text`, the content of the message `seq`, or every version of the file `path`.

        It reaches the session's forks and sub-agents, and their events on the feed. It cannot be undone.
        """
        redact = commands.Redact(
            text=text, seq=seq, path=path, replacement=replacement, actor=actor, reason=reason, wait=True, **options
        )
        return await self._send(redact, replies.Redaction)

    async def close(self, **options: Unpack[WriteOptions]) -> None:
        """Abort what is in progress and refuse new runs. The history stays readable."""
        await self._write(commands.Close(wait=True, **options))

    async def is_closed(self) -> bool:
        return (await self.get_state()).closed

    async def delete(self, *, include_forks: bool = False, **options: Unpack[WriteOptions]) -> None:
        """Erase the session, and its events on the feed."""
        await self._write(commands.Delete(include_forks=include_forks, wait=True, **options))

    async def _send(self, command: commands.Command, reply: type[Reply]) -> Reply:
        return await self._requester.send(command, reply, self.id)

    async def _write(self, command: commands.Write) -> int:
        return (await self._send(command, replies.Done)).seq

    async def _messages(self, seq: int | None) -> list[Message]:
        page = await self._send(commands.GetMessages(seq=seq), replies.MessagePage)
        messages = page.messages
        while page.next is not None:
            page = await self._send(commands.GetMessages(seq=page.seq, after=page.next), replies.MessagePage)
            messages += page.messages
        return messages

    async def _events(self, after: int, through: int | None) -> list[AnyLoggedEvent]:
        logged = self._requester.read_events(self.id, after, through)
        return [cast(AnyLoggedEvent, typed_event(fields)) async for fields in logged]

    def _seq_of(self, point: SessionPoint | int) -> int:
        if isinstance(point, int):
            return point
        if point.session_id != self.id:
            raise CommandError(
                "invalid_request", f"The point belongs to session {point.session_id}, not {self.id}. Open that session."
            )
        return point.seq

    # This method comes last, because its name hides the module `commands` from any annotation below it.
    async def commands(self) -> list[replies.SlashCommandInfo]:
        """The slash commands of the session's agent."""
        return (await self._send(commands.GetCommands(), replies.CommandList)).commands


class InputQueue:
    """Messages for a session, whether or not it is busy. Pushed while it is idle, they wait for the next run."""

    def __init__(self, session: Session) -> None:
        self._session = session

    async def push(self, input: str | Input) -> replies.Queued:
        """Join at the next model call."""
        return await self._session.steer(input)

    async def follow_up(self, input: str | Input) -> replies.Queued:
        """Join when the agent would otherwise stop."""
        return await self._session.follow_up(input)

    async def clear(self) -> replies.Cleared:
        return await self._session.clear_queue()
