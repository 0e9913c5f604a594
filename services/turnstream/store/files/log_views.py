"""`/results` and `/history`: folders that show a session's log as files, and store nothing."""

import re
from abc import abstractmethod
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import aclosing
from hashlib import sha256

import msgspec

from turnstream.engine.fold import history, run_of
from turnstream.engine.prompt.transcript import in_full
from turnstream.engine.run.previews import REPORT, is_report, result_name, whole_text
from turnstream.folders.chunks import chunks_of
from turnstream.folders.folder import Folder
from turnstream.protocol import events as ev
from turnstream.protocol.files import FILE_TOOLS, FileInfo, no_such_file
from turnstream.protocol.messages import Content, UserMessage
from turnstream.store.log.session_log import SessionLog

EVENTS_PER_PART = 1_000
"""History is in parts, so that reading one costs the same however long the session is."""

_FIRST_SEQ = re.compile(r"/(\d{1,16})-", re.ASCII)


class _LogView(Folder):
    """Each file's name begins with a seq. What a rewind has left behind is not shown."""

    def __init__(self, log: SessionLog) -> None:
        self._log, self._state, self._length = log, log.state, log.length
        self._last: tuple[str, bytes] = "", b""

    @abstractmethod
    async def _text_at(self, seq: int) -> tuple[str, str] | None:
        """The name and the text of the file that begins at this seq."""

    async def find(self, path: str) -> FileInfo | None:
        seq = _FIRST_SEQ.match(path)
        found = await self._text_at(int(seq[1])) if seq else None
        return self._file(*found) if found and f"/{found[0]}" == path else None

    async def read(self, file: FileInfo, offset: int = 0, length: int | None = None) -> AsyncIterator[bytes]:
        if self._last[0] != file.path and not await self.find(file.path):
            raise no_such_file(file.path)
        async for chunk in chunks_of(self._last[1][offset : None if length is None else offset + length]):
            yield chunk

    def _file(self, name: str, text: str) -> FileInfo:
        self._last = path, data = f"/{name}", text.encode()
        return FileInfo(path=path, hash=sha256(data).hexdigest(), size=len(data), mime_type="text/plain", seq=0)

    async def _events(self, first: int, last: int, types: Collection[str]) -> AsyncIterator[ev.AnyEvent]:
        for span in history.visible_ranges(self._state.rewinds, self._state.seq):
            if wanted := range(max(first, span.start), min(last + 1, span.stop)):
                async with aclosing(self._log.chain.events_after(wanted.start - 1, self._length)) as events:
                    async for _, event in events:
                        if event.type in types:
                            yield msgspec.json.decode(event.data, type=ev.EVENT_TYPES[event.type])
                        if event.seq >= wanted[-1]:
                            break


class ResultsFolder(_LogView):
    """Each result that the model was given. Those of the file tools only repeat other files, and are not listed."""

    _listed_until: int | None = None

    def pin(self) -> None:
        """List no result of the calls that are running, since those end while a durable tool waits."""
        self._listed_until = run_of(self._state).answer_seq

    async def list(self, prefix: str) -> list[FileInfo]:
        files = [
            self._file(result_name(seq, tool), whole_text(content))
            async for seq, tool, content in self._results(1, self._listed_until or self._state.seq)
            if tool not in FILE_TOOLS
        ]
        return [file for file in files if file.path.startswith(prefix)]

    async def _text_at(self, seq: int) -> tuple[str, str] | None:
        found = [(result_name(seq, tool), whole_text(content)) async for _, tool, content in self._results(seq, seq)]
        return found[0] if found else None

    async def _results(self, first: int, last: int) -> AsyncIterator[tuple[int, str, Sequence[Content]]]:
        async for event in self._events(first, last, ["tool_execution_end", "message_start"]):
            match event:
                case ev.ToolExecutionEnd(parent_tool_call_id=None):
                    yield event.seq, event.tool_name, event.result.content
                case ev.MessageStart(message=UserMessage() as message) if is_report(self._state, message):
                    yield event.seq, REPORT, message.content


class HistoryFolder(_LogView):
    """The conversation before the answer whose calls are running."""

    @property
    def _end(self) -> int:
        return self._state.run.answer_seq if self._state.run else self._state.seq

    async def list(self, prefix: str) -> list[FileInfo]:
        firsts = range(1, self._end + 1, EVENTS_PER_PART)
        files = [self._file(*part) for first in firsts if (part := await self._text_at(first))]
        return [file for file in files if file.path.startswith(prefix)]

    async def _text_at(self, seq: int) -> tuple[str, str] | None:
        if seq % EVENTS_PER_PART != 1:
            return None
        last = seq + EVENTS_PER_PART - 1
        texts = [
            text
            async for event in self._events(seq, min(last, self._end), history.WITH_MESSAGES)
            if (message := history.message_of(event)) and (text := in_full(message))
        ]
        return (f"{seq:07}-{last:07}.txt", "\n\n".join(texts) + "\n") if texts else None
