"""Erasing from a session's files. Blobs never change, so each version gets a new one, and its records name that."""

import codecs
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from hashlib import sha256
from typing import Any, NamedTuple

import msgspec

from turnstream.engine.file_map import NO_FILES, Content
from turnstream.engine.redaction.erasers import Eraser
from turnstream.engine.redaction.finder import Finder
from turnstream.engine.redaction.walk import with_changes
from turnstream.folders.chunks import chunks_of, joined
from turnstream.protocol.errors import CommandError
from turnstream.protocol.files import FileInfo
from turnstream.protocol.wire import JsonObject
from turnstream.secrecy import text_encoding
from turnstream.store.lifecycle.parts import StoreParts
from turnstream.store.log.session_log import SessionLog
from turnstream.store.tables.contents import Staged

ReadDocument = Callable[[bytes], Awaitable[str | None]]
"""Gives the text of a PDF or an office file, or None if the bytes are neither. It raises if it cannot read them."""

MAX_DOCUMENT_BYTES = 50_000_000


class WholeFiles(NamedTuple):
    """The versions that are erased whole: those of `paths`, or without them, any that has one of these hashes."""

    paths: frozenset[str] = frozenset()
    hashes: frozenset[str] = frozenset()

    def has(self, path: str, content_hash: str) -> bool:
        return path in self.paths if self.paths else content_hash in self.hashes


class _Version(NamedTuple):
    content: Content
    mime_type: str | None = None  # If it is no longer what it was.


async def versions_of(log: SessionLog, paths: frozenset[str]) -> frozenset[str]:
    found = set()
    async for batch in log.chain.in_bulk(1, log.length if paths else 0):
        for commit in batch:
            if b'"file_written"' in commit.data:
                records = msgspec.json.decode(commit.data)["records"]
                found |= {one["hash"] for one in records if one["type"] == "file_written" and one["path"] in paths}
    return frozenset(found)


class FileEraser:
    """Is given each commit's records, in order. With `searches`, it looks for the eraser's texts in every version."""

    def __init__(
        self,
        store: StoreParts,
        log: SessionLog,
        eraser: Eraser,
        whole: WholeFiles,
        read: ReadDocument,
        *,
        searches: bool,
    ) -> None:
        self._store, self._log, self._eraser = store, log, eraser
        self._whole, self._read_document, self._searches = whole, read, searches
        eraser.documents |= dict.fromkeys(whole.hashes, eraser.replacement)
        eraser.taken_paths = {file.path for file in log.state.files.by_path.values()}
        self._contents: dict[str, Content] = {}
        self._named: set[str] = set()  # The hashes that the rewritten log has a `_content` for.
        self._memory = NO_FILES  # Of a memory's rewritten log, so far.
        self._blobs: dict[str, Content] = {}  # A memory may have several for one hash.
        self._kept_blobs: set[str] = set()
        self._searched: dict[str, _Version] = {}
        self._searched_documents: set[str] = set()
        self._blank: _Version | None = None
        self.staged: list[Staged] = []
        self.changed_versions = 0

    @property
    def dropped(self) -> list[Content]:
        return [content for blob, content in self._blobs.items() if blob not in self._kept_blobs]

    async def erase(self, records: list[JsonObject]) -> list[JsonObject]:
        if self._searches:
            await self._search_attached(records)
        if not any(record["type"] == "_content" or _may_name_files(record) for record in records):
            return records
        for record in records:
            if record["type"] == "_content":
                content = msgspec.convert(record["content"], Content)
                self._contents[content.hash] = self._blobs[content.blob] = content
        erased = [await self._erased(record) if _may_name_files(record) else record for record in records]
        pairs = zip(records, erased, strict=True)
        self.changed_versions += sum(new is not old and old["type"] == "file_written" for old, new in pairs)

        # A `_content` moves to the first commit that still needs it, since another file may have the same bytes.
        needed = dict.fromkeys(_hashes_in([*filter(_may_name_files, erased)]))
        replaced = {*_hashes_in([*filter(_may_name_files, records)])} - needed.keys()

        def stays(record: JsonObject) -> bool:
            content_hash = record["content"]["hash"] if record["type"] == "_content" else None
            return content_hash not in replaced and content_hash not in self._named

        erased = [*filter(stays, erased)]
        self._named |= {one["content"]["hash"] for one in erased if one["type"] == "_content"}
        missing = [one for one in needed if one not in self._named and one in self._contents]
        self._named.update(missing)
        erased = [{"type": "_content", "content": msgspec.to_builtins(self._contents[one])} for one in missing] + erased
        self._kept_blobs |= {one["content"]["blob"] for one in erased if one["type"] == "_content"}
        if self._log.state.memory:
            self._forget_as_the_fold_will(erased)
        return erased

    def _forget_as_the_fold_will(self, records: list[JsonObject]) -> None:
        """A memory's state forgets old versions, so bytes that come back after that need a `_content` again."""
        files = self._memory
        for record in records:
            if record["type"] == "_content":
                files = files.with_content(msgspec.convert(record["content"], Content))
            elif record["type"] == "file_written":
                files = files.with_file(record["path"], msgspec.convert(record, FileInfo)).forgetting_old_versions()
            elif record["type"] == "file_deleted":
                files = files.with_file(record["path"], None)
        self._memory, self._named = files, {content.hash for content in files.contents.values()}

    async def _erased(self, value: Any) -> Any:
        """A copy in which each version of a file, wherever it is named, is the erased one."""
        if isinstance(value, list):
            items = [await self._erased(item) for item in value]
            return value if items == value else items
        if not isinstance(value, dict):
            return value
        changes = {name: await self._erased(item) for name, item in value.items() if isinstance(item, dict | list)}
        if _is_a_version(value) and (new := await self._version(value["path"], value["hash"])):
            changes |= {"hash": new.content.hash, "size": new.content.size}
            changes |= {"mimeType": new.mime_type} if new.mime_type else {}
        elif {"path", "before"} <= value.keys() and (new := await self._version(value["path"], str(value["before"]))):
            changes["before"] = new.content.hash
        return with_changes(value, changes)

    async def _version(self, path: str, content_hash: str) -> _Version | None:
        if not (content := self._contents.get(content_hash)):
            return None
        if self._whole.has(path, content_hash):
            self._blank = self._blank or await self._as_text(self._eraser.replacement)
            return self._blank
        if self._searches and content_hash not in self._searched:
            self._searched[content_hash] = await self._without_text(path, content)
        return self._searched.get(content_hash)

    async def _without_text(self, path: str, content: Content) -> _Version:
        def chunks() -> AsyncIterator[bytes]:
            return self._store.contents.whole(self._log.session_id, content)

        finder, start = self._eraser.finder, await anext(chunks(), b"")
        if encoding := text_encoding(start):
            if await _has(finder, _decoded(chunks(), encoding)):
                return _Version(await self._write(_replaced(finder, _decoded(chunks(), encoding), encoding)))
            return _Version(content)
        if content.size > MAX_DOCUMENT_BYTES:
            self._eraser.kept.add(self._eraser.path(path))
        text = await self._text_of(path, await joined(chunks())) if content.size <= MAX_DOCUMENT_BYTES else None
        is_in_bytes = self._eraser.may_search_binaries and await _has(finder, _decoded(chunks(), "utf-8"))
        if is_in_bytes or (text and finder.is_in(text)):
            return await self._as_text(finder.replaced(text) if text else self._eraser.replacement)
        return _Version(content)

    async def _search_attached(self, records: list[JsonObject]) -> None:
        """A message has no text for a PDF, and not all of it for an office file. So they are read for the eraser."""
        for record in records:
            for file in message.get("files", ()) if isinstance(message := record.get("message"), dict) else ():
                data = b"" if file["mimeType"].startswith("text/") else msgspec.convert(file["data"], bytes)
                if data and (digest := sha256(data).hexdigest()) not in self._searched_documents:
                    self._searched_documents.add(digest)
                    if (text := await self._text_of(file["name"], data)) and self._eraser.finder.is_in(text):
                        self._eraser.documents[digest] = self._eraser.finder.replaced(text)

    async def _text_of(self, name: str, data: bytes) -> str | None:
        """A document that cannot be read may hold the text, so the caller is told its name."""
        try:
            return await self._read_document(data)
        except CommandError as error:
            if error.code == "unavailable":
                raise
            self._eraser.kept.add(self._eraser.text(name))
            return None

    async def _as_text(self, text: str) -> _Version:
        return _Version(await self._write(chunks_of(text)), "text/plain")

    async def _write(self, chunks: AsyncIterator[bytes]) -> Content:
        contents, session_id = self._store.contents, self._log.session_id
        staged = await contents.stage(session_id, self._store.clock())
        content = await contents.write(session_id, staged.key, chunks)
        if known := self._contents.get(content.hash) or self._log.state.files.contents.get(content.hash):
            await contents.drop(session_id, staged.key)
            await contents.staged.remove(staged)
        else:
            self.staged.append(staged)
            self._blobs[content.blob] = content
        return self._contents.setdefault(content.hash, known or content)


def _may_name_files(record: JsonObject) -> bool:
    return record["type"] in ("file_written", "file_deleted", "_file_changes_held", "_effect")


def _is_a_version(value: JsonObject) -> bool:
    return "mimeType" in value and all(isinstance(value.get(name), str) for name in ("path", "hash"))


def _hashes_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and _is_a_version(value):
        yield value["hash"]
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _hashes_in(item)


def _errors(encoding: str) -> str:
    """The handler with which bytes that are no text come back as they were."""
    return "surrogateescape" if encoding == "utf-8" else "surrogatepass"


async def _decoded(chunks: AsyncIterator[bytes], encoding: str) -> AsyncIterator[str]:
    decoder = codecs.getincrementaldecoder(encoding)(_errors(encoding))
    async for chunk in chunks:
        yield decoder.decode(chunk)
    yield decoder.getstate()[0].decode(encoding, _errors(encoding) if encoding == "utf-8" else "replace")


async def _has(finder: Finder, texts: AsyncIterator[str]) -> bool:
    rest = ""
    async for text in texts:
        if finder.is_in(rest := rest[-finder.longest_match :] + text):
            return True
    return False


async def _replaced(finder: Finder, texts: AsyncIterator[str], encoding: str) -> AsyncIterator[bytes]:
    """The end of each piece is held back, since an occurrence may begin there."""
    rest = ""
    async for text in texts:
        rest = finder.replaced(rest + text)
        ready = max(0, len(rest) - finder.longest_match)
        yield rest[:ready].encode(encoding, _errors(encoding))
        rest = rest[ready:]
    yield rest.encode(encoding, _errors(encoding))
