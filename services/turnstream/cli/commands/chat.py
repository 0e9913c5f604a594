"""`turnstream chat`."""

import asyncio
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, suppress

from turnstream.cli.commands.approvals import login_name
from turnstream.cli.commands.chat_input import PromptScreen, piped_lines
from turnstream.cli.commands.conversation import add_conversation_options, conversation, run_controls
from turnstream.cli.output.terminal import Screen, compact_json, note, one_line
from turnstream.cli.output.transcript import Transcript, approval_text, wait_text
from turnstream.client import RunControls, Session
from turnstream.protocol import events
from turnstream.protocol.errors import CommandError
from turnstream.protocol.replies import SessionState

_RECALLED_MESSAGES = 20
_ABORT_TIMEOUT_S = 5
_HELP = """\
Type to send a prompt, or during a run to steer it. Ctrl-C aborts, and Ctrl-D leaves.
!COMMAND   Run a shell command, if the agent allows it.
/compact   Summarise the older messages.
/help      Show this.
/quit      Leave."""


def declare_chat(parser: ArgumentParser) -> None:
    add_conversation_options(parser, json_help=None)
    parser.set_defaults(handler=chat)


async def chat(args: Namespace) -> int:
    async with conversation(args) as session:
        state = await session.get_state()
        if state.closed:
            raise CommandError("closed", f"The session is closed. Go on in a copy: `turnstream fork {session.id}`.")
        talk = _chat_in_terminal if sys.stdin and sys.stdin.isatty() and sys.stdout.isatty() else _chat_through_pipe
        status = await talk(session, state, run_controls(args))
        if (await session.get_state()).status in ("running", "retrying", "compacting"):
            note("The run goes on. If this command hosts it, that can delay the exit a little; Ctrl-C ends the wait.")
        note(f"Continue with --session {session.id}")
    return status


async def _chat_in_terminal(session: Session, state: SessionState, controls: RunControls) -> int:
    screen = PromptScreen()
    screen.line(f"Session {session.id} with the agent {state.agent}. /help lists the commands.", "dim")
    for message in (await session.messages())[-_RECALLED_MESSAGES:]:
        Transcript(screen).show_message(message)
    with screen.taking_over_output():
        async with _Chat(session, state, controls, screen).open() as chat:
            with suppress(EOFError):
                while (line := await screen.read(chat.label)) != "/quit":
                    if line is None:
                        chat.interrupt()
                    else:
                        await chat.handle_line(line)
    return 0


async def _chat_through_pipe(session: Session, state: SessionState, controls: RunControls) -> int:
    """Each line waits for the one before it, so a script reads like a conversation."""
    async with _Chat(session, state, controls, Screen()).open() as chat:
        try:
            await chat.wait_until_input_is_due()
            async for line in piped_lines():
                if line == "/quit":
                    break
                await chat.handle_line(line)
                await chat.wait_until_input_is_due()
        except asyncio.CancelledError:
            with suppress(CommandError, TimeoutError):
                await asyncio.wait_for(chat.abort(), _ABORT_TIMEOUT_S)
            raise
    return int(chat.failed)


class _Chat:
    """Acts on lines, and shows the session's events, whoever caused them."""

    def __init__(self, session: Session, state: SessionState, controls: RunControls, screen: Screen) -> None:
        self.failed = False
        self._session, self._controls, self._screen = session, controls, screen
        self._transcript = Transcript(screen)
        self._seq = state.seq
        self._running = state.run_id is not None
        self._asked: dict[str, events.ApprovalRequested | events.WaitStarted] = {
            **{approval.approval_id: approval for approval in state.pending_approvals},
            **{wait.wait_id: wait for wait in state.waits if wait.kind == "question"},
        }
        self._shown: object = None
        self._tasks = asyncio.TaskGroup()
        self._background: set[asyncio.Task[None]] = set()
        self._changed = asyncio.Event()

    @asynccontextmanager
    async def open(self) -> AsyncIterator["_Chat"]:
        async with self._tasks:
            watcher = self._tasks.create_task(self._watch())
            self._show_what_is_asked()
            yield self
            for task in (watcher, *self._background):
                task.cancel()

    def label(self) -> str:
        match self._first_asked():
            case events.ApprovalRequested():
                return "allow? [y/n] "
            case events.WaitStarted():
                return "answer> "
        return "steer> " if self._running else "> "

    async def handle_line(self, line: str) -> None:
        if not line.strip():
            return
        self._screen.line(self.label() + line, "bold")
        name, _, rest = line.partition(" ")
        if line.startswith("!"):
            self._start_in_background(lambda: self._session.bash(line[1:].strip()))
        elif line.startswith("/"):
            self._start_in_background(lambda: self._slash_command(name[1:], rest.strip()))
        else:
            await self._showing_errors(lambda: self._answer_or_say(line))

    def interrupt(self) -> None:
        if self._running or self._background:
            self._start_in_background(self.abort)
        else:
            self._screen.line("Nothing is running. Ctrl-D leaves.", "dim")

    async def abort(self) -> None:
        if self._background:
            await self._session.abort_bash()
        await self._session.abort()

    async def wait_until_input_is_due(self) -> None:
        """Wait until every event so far is shown, and the session is idle or asks for an approval or an answer."""
        if self._background:
            await asyncio.wait(self._background)
        head = (await self._session.get_state()).seq
        while self._seq < head or (self._running and not self._asked):
            self._changed.clear()
            await self._changed.wait()

    def _first_asked(self) -> events.ApprovalRequested | events.WaitStarted | None:
        return next(iter(self._asked.values()), None)

    async def _answer_or_say(self, line: str) -> None:
        match self._first_asked():
            case events.ApprovalRequested(approval_id=approval_id):
                await self._answer_approval(approval_id, line)
            case events.WaitStarted(wait_id=wait_id):
                await self._session.resolve(wait_id, line, actor=login_name())
            case None:
                await self._say(line)

    async def _say(self, text: str) -> None:
        # The api refuses a `model` together with `streamingBehavior`, so a plain prompt is tried first.
        try:
            await self._session.prompt(text, controls=self._controls)
        except CommandError as error:
            if error.code != "busy":
                raise
            await self._session.prompt(text, streaming_behavior="steer")

    async def _answer_approval(self, approval_id: str, line: str) -> None:
        word, _, reason = line.strip().partition(" ")
        word, reason = word.lower().rstrip(",.:"), reason.strip()
        # An answer such as "yes, but only 5" must not approve the call as it is.
        allow = word in ("y", "yes") and not reason
        if not allow and word not in ("n", "no"):
            raise CommandError("invalid_request", "Answer y, or n with a reason if you like. Ctrl-C aborts the run.")
        await self._session.approve(approval_id, allow, actor=login_name(), reason=reason or None)

    async def _slash_command(self, name: str, args: str) -> None:
        if name == "help":
            commands = [f"/{each.name:<9} {one_line(each.description)}" for each in await self._session.commands()]
            self._screen.line("\n".join([_HELP, *commands]))
        elif name == "compact":
            result = await self._session.compact(args or None)
            self._screen.line(f"[Summary] {result.summary}", "dim")
        elif (output := await self._session.execute_command(name, args)) is not None:
            self._screen.line(output if isinstance(output, str) else compact_json(output))

    def _start_in_background(self, action: Callable[[], Awaitable[object]]) -> None:
        """Do something slow without holding up the prompt."""
        task = self._tasks.create_task(self._showing_errors(action))
        self._background.add(task)
        task.add_done_callback(self._background.discard)

    async def _showing_errors(self, action: Callable[[], Awaitable[object]]) -> None:
        try:
            await action()
        except CommandError as error:
            self._fail(error.message)

    def _fail(self, message: str) -> None:
        self.failed = True
        self._screen.end_line()
        note(message)

    async def _watch(self) -> None:
        async with aclosing(self._session.watch(self._seq)) as watched:
            async for event in watched:
                self._transcript.show_event(event)
                if isinstance(event, events.LoggedEvent):
                    self._track_state(event)
                    self._show_what_is_asked()
                    self._changed.set()
        raise CommandError("not_found", f"The session {self._session.id} was deleted.")

    def _track_state(self, event: events.LoggedEvent) -> None:
        self._seq = event.seq
        match event:
            case events.InputAccepted(queue=None) | events.AgentStart():
                self._running = True
            case events.AgentSettled():
                self._running = False
            case events.ApprovalRequested(approval_id=wait_id) | events.WaitStarted(kind="question", wait_id=wait_id):
                self._asked[wait_id] = event
            case events.ApprovalResolved(approval_id=wait_id) | events.WaitEnded(wait_id=wait_id):
                self._asked.pop(wait_id, None)
            case events.InputFinished(outcome="failed"):
                self._fail(event.error_message or "The run failed.")
        self._screen.refresh()

    def _show_what_is_asked(self) -> None:
        if (asked := self._first_asked()) and asked is not self._shown:
            self._shown = asked
            if isinstance(asked, events.ApprovalRequested):
                self._screen.line(f"Approval needed: {approval_text(asked)}", "yellow")
            else:
                self._screen.line(f"Question: {wait_text(asked)}", "yellow")
