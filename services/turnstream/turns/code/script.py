"""One execution of a script. The interpreter stops and asks here at each call, file operation or look at the time."""

import asyncio
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Any

import pydantic_monty as monty

from turnstream.agents.tools.results import as_reply, error_reply
from turnstream.engine.state import EndedCall
from turnstream.protocol.errors import CommandError
from turnstream.protocol.limits import MAX_NESTED_BYTES, MAX_NESTED_CALLS
from turnstream.protocol.tools import ToolReply
from turnstream.protocol.wire import clip, encode
from turnstream.turns.code.files import ScriptFiles
from turnstream.turns.code.values import as_json, value_of
from turnstream.turns.execution import Execution

MAX_PRINTED_CHARS = 1_000_000
MAX_SLEEP_S = 60
MAX_NOTES = 3


class Script:
    """`functions` has the tool that each of the script's functions calls."""

    def __init__(self, execution: Execution, functions: Mapping[str, str]) -> None:
        assert execution.replay
        self._execution, self._replay, self._functions = execution, execution.replay, functions
        self._now_s = execution.started_at / 1000  # It moves only with what the log has, and with sleeps.
        self._printed: list[str] = []
        self._printed_chars = self._asked_bytes = self._open = 0
        self._ended: asyncio.Queue[tuple[int, EndedCall]] = asyncio.Queue()
        self._unawaited: dict[int, monty.ExternalSettledResult] = {}
        self._files: ScriptFiles | None = None
        if workspace := execution.workspace:
            self._files = ScriptFiles(workspace.watched)
            workspace.own.flush = self._files.flush

    async def run(self, session: monty.AsyncMontySession, code: str) -> ToolReply:
        try:
            stop = await session.feed_start(code, print_callback=self._print)
            while not isinstance(stop, monty.MontyComplete):
                stop = await self._resume(stop)
            last = await _converted(stop.output)
        except (monty.MontyRuntimeError, monty.MontySyntaxError) as error:
            return error_reply(self._after_printed(clip(error.display().replace("<python-input-0>", "script"), 20_000)))
        except monty.MontyError as error:
            return error_reply(self._after_printed(f"The interpreter stopped: {error}"))
        except ValueError as error:
            return error_reply(self._after_printed(f"The script cannot go on. {error}"))
        while self._open:  # A model that forgets `await` still means the call to be made.
            await self._take_next()
        if self._files:
            await self._files.flush()
        if refusal := await self._flush_memory(is_last=True):
            return error_reply(self._after_printed(str(refusal)))
        text = last if isinstance(last, str) else "" if last is None else encode(last).decode()
        return as_reply(self._after_printed(text) or "The script printed nothing, and its last line has no value.")

    async def _flush_memory(self, *, is_last: bool) -> OSError | None:
        try:
            if self._files:
                await self._files.flush_memory(is_last=is_last)
        except OSError as refusal:
            return refusal
        except CommandError as error:
            self._execution.give_up(error)
            raise
        return None

    def _print(self, _: str, text: str) -> None:
        if (room := MAX_PRINTED_CHARS - self._printed_chars) > 0:
            self._printed.append(text[:room])
        self._printed_chars += len(text)

    def _guesses(self) -> str:
        """The model must learn that a file may have been misread, whatever the script has made of its text."""
        guesses = list(self._files.guesses.items()) if self._files else []
        lines = [f"[{path}: {note}]\n" for path, note in guesses[:MAX_NOTES]]
        if (more := len(guesses) - MAX_NOTES) > 0:
            lines.append(f"[The encodings of {more:,} more files were guessed too.]\n")
        return "".join(lines)

    def _after_printed(self, text: str) -> str:
        printed = self._guesses() + "".join(self._printed)
        if (more := self._printed_chars - MAX_PRINTED_CHARS) > 0:
            printed += f"\n[{more:,} more characters were printed, and are left out.]\n"
        return printed.removesuffix("\n") + ("\n" if printed and text else "") + text

    async def _resume(
        self, stop: monty.AsyncFunctionSnapshot | monty.AsyncNameLookupSnapshot | monty.AsyncFutureSnapshot
    ) -> monty.AsyncSnapshot:
        if isinstance(stop, monty.AsyncNameLookupSnapshot):
            name = stop.variable_name
            return await (stop.resume(value=_named(name)) if name in self._functions else stop.resume())
        if isinstance(stop, monty.AsyncFutureSnapshot):
            return await stop.resume(await self._next_result(set(stop.pending_call_ids)))
        if not stop.is_os_function:
            return await stop.resume(await self._call(stop))
        answer = await self._ask_system(stop.function_name, stop.args, stop.kwargs)
        return await (stop.resume(answer) if answer else stop.resume_not_handled())

    async def _call(self, stop: monty.AsyncFunctionSnapshot) -> monty.ExternalResult:
        function, number = stop.function_name, stop.call_id
        if function not in self._functions:
            return {"exception": NameError(f"name {function!r} is not defined, and no tool has it")}
        if stop.args:
            return {"exception": TypeError(f"{function}() takes keyword arguments only")}
        try:
            args = await _converted(stop.kwargs)
        except ValueError as error:
            return {"exception": ValueError(str(error))}
        if refusal := await self._flush_memory(is_last=False):
            return {"exception": refusal}
        # Calls that have yet to start are held in the worker's memory, where the log's limits do not see them.
        self._open, self._asked_bytes = self._open + 1, self._asked_bytes + len(encode(args))
        if self._open > MAX_NESTED_CALLS or self._asked_bytes > MAX_NESTED_BYTES:
            raise ValueError(f"It may make {MAX_NESTED_CALLS:,} calls, with {MAX_NESTED_BYTES:,} bytes of arguments.")
        answer = self._replay.ask(self._functions[function], await self._execution.as_logged(args))
        answer.add_done_callback(
            lambda _: None if answer.cancelled() else self._ended.put_nowait((number, answer.result()))
        )
        return {"future": ...}

    async def _next_result(self, awaited: set[int]) -> dict[int, monty.ExternalSettledResult]:
        """One result at a time, in the order of the log, so that a replay goes the same way."""
        while (number := next((number for number in self._unawaited if number in awaited), None)) is None:
            await self._take_next()
        return {number: self._unawaited.pop(number)}

    async def _take_next(self) -> None:
        number, call = await self._ended.get()
        self._open, self._now_s = self._open - 1, max(self._now_s, call.ended_at / 1000)
        if self._files and call.changed_files:
            await self._files.forget(call.changed_files)
            self._execution.take_files(call)
        self._unawaited[number] = (
            {"exception": RuntimeError(call.result.text)} if call.is_error else {"return_value": value_of(call)}
        )

    async def _ask_system(
        self, operation: str, args: tuple[Any, ...], options: dict[str, Any]
    ) -> monty.ExternalResult | None:
        """None is for all that a script may not have, such as the environment."""
        now = datetime.fromtimestamp(self._now_s, UTC)
        match operation:
            case "time.time":
                return {"return_value": self._now_s}
            case "date.today":
                return {"return_value": now.date()}
            case "datetime.now":
                return {"return_value": now.astimezone(args[0]) if args[0] else now.replace(tzinfo=None)}
            case "time.sleep" | "asyncio.sleep":
                if args[0] > MAX_SLEEP_S:
                    return {"exception": ValueError(f"A script may sleep for {MAX_SLEEP_S} s at a time.")}
                if not self._replay.is_catching_up:
                    await asyncio.sleep(args[0])
                self._now_s += args[0]
                return {"return_value": None}
        if operation != "open" and not operation.startswith("Path."):
            return None
        if not self._files:
            return {"exception": PermissionError("This agent has no workspace, so a script has no files.")}
        try:
            return {"return_value": await self._files.perform(operation, args, options)}
        except OSError as error:
            return {"exception": error}
        except CommandError as error:
            self._execution.give_up(error)
            raise


async def _converted(value: Any) -> Any:
    """A large value takes a thread, so that other runs go on meanwhile."""
    parts = value.values() if isinstance(value, dict) and len(value) < 100 else [value]
    small = all(
        isinstance(part, int | float | None) or (isinstance(part, str) and len(part) < 10_000) for part in parts
    )
    return as_json(value) if small else await asyncio.to_thread(as_json, value)


def _named(name: str) -> Callable[[], None]:
    """What a script gets when it names a tool without calling it. Only the name enters the sandbox."""

    def function() -> None: ...

    function.__name__ = name
    return function
