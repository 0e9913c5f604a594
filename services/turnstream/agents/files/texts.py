"""A file of any type as text in UTF-8. Text that is so already is read where it lies, and the rest is converted."""

import codecs
import threading
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import NamedTuple

from cachetools import TTLCache

from turnstream.agents.documents import pictures
from turnstream.agents.documents.readable import convert_start, in_child_process
from turnstream.folders.chunks import chunks_of, joined
from turnstream.folders.folder import Folder
from turnstream.pools import Pool
from turnstream.protocol.errors import CommandError
from turnstream.protocol.files import FileInfo
from turnstream.protocol.messages import ImageContent, is_pdf

MAX_CONVERTED_BYTES = 50_000_000

loading = Pool("conversions of files", 4, keeps_room=False)
"""A file that is converted is in memory whole."""


class PdfPage(NamedTuple):
    """A page that has more than text. `offset` is where its text begins."""

    index_in_pdf: int
    offset: int


@dataclass(frozen=True)
class Text:
    """With no `converted`, the text is the file's own bytes. `note` says what it lacks."""

    size: int
    converted: bytes | None = None
    note: str | None = None
    picture: ImageContent | None = None
    pages: tuple[PdfPage, ...] = ()

    def read(self, folder: Folder, file: FileInfo, offset: int = 0, length: int | None = None) -> AsyncIterator[bytes]:
        if self.converted is None:
            return folder.read(file, offset, length)
        return chunks_of(self.converted[offset : None if length is None else offset + length])


def _bytes_held(text: Text) -> int:
    return 1_000 + len(text.converted or b"") + (len(text.picture.data) if text.picture else 0)


# By the hash of the file's bytes, so that each page of a file does not convert it again.
_known: TTLCache[str, Text] = TTLCache(48_000_000, ttl=300, getsizeof=_bytes_held)
_known_lock = threading.Lock()


async def text_in(folder: Folder, file: FileInfo) -> Text:
    """Raises CommandError if the file has nothing that a model could read."""
    with _known_lock:
        text = _known.get(file.hash)
    if not text:
        text = Text(file.size) if await _is_utf8(folder.read(file)) else await _converted(folder, file)
        with _known_lock:
            _known[file.hash] = text
    return text


async def _is_utf8(chunks: AsyncIterator[bytes]) -> bool:
    decoder, is_first = codecs.getincrementaldecoder("utf-8")(), True
    try:
        async for chunk in chunks:
            decoder.decode(chunk)
            # UTF-16 is valid UTF-8 too, but is full of NULs. A tool's output may have a stray one.
            if is_first and (is_pdf(chunk) or chunk.count(0) * 100 > len(chunk)):
                return False
            is_first = False
        decoder.decode(b"", final=True)
    except UnicodeDecodeError:
        return False
    return True


async def _converted(folder: Folder, file: FileInfo) -> Text:
    if file.size > MAX_CONVERTED_BYTES:
        raise CommandError("too_large", f"It is not text in UTF-8, and has over {MAX_CONVERTED_BYTES:,} bytes.")
    async with loading.turn():
        return await in_child_process(_convert, await joined(folder.read(file)))


def _convert(data: bytes) -> Text:
    if is_pdf(data):
        return _of_pdf(*pictures.pdf_pages(data))
    if shown := pictures.picture(data):
        return Text(0, b"", note=shown[1], picture=shown[0])
    extracted = convert_start(data)
    return Text(len(converted := extracted.text.encode()), converted, extracted.note)


def _of_pdf(pages: list[pictures.Page], count: int) -> Text:
    text, with_pictures = bytearray(), []
    for index, page in enumerate(pages):
        if page.has_pictures:
            with_pictures.append(PdfPage(index, len(text)))
        text += f"[Page {index + 1} of {count}]\n{page.text}\n".encode()
    note = None if len(pages) == count else f"Only the first {len(pages):,} of its {count:,} pages can be read."
    return Text(len(text), bytes(text), note, pages=tuple(with_pictures))
