"""The bytes of a file, as what a model can read: text, or a PDF."""

import csv
import io
import zipfile
from collections.abc import Callable
from contextlib import suppress
from itertools import takewhile
from typing import NamedTuple, TypeVar

from turnstream.agents.calling.child_processes import ChildProcesses, OverLimit
from turnstream.agents.calling.containment import CallFailed
from turnstream.protocol.errors import CommandError
from turnstream.protocol.limits import MAX_EXTRACTED_BYTES, MAX_UNPACKED_BYTES
from turnstream.protocol.messages import PDF, Extracted, is_pdf
from turnstream.protocol.wire import clip, valid_text

T = TypeVar("T")

CONVERT_S = 20.0

OFFICE_TYPES = {
    "doc": "application/msword",
    "docx": "application/vnd.openxmlformats-officedocument.wordprocessingml.document",
    "xls": "application/vnd.ms-excel",
    "xlsx": "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet",
    "ppt": "application/vnd.ms-powerpoint",
    "pptx": "application/vnd.openxmlformats-officedocument.presentationml.presentation",
    "odt": "application/vnd.oasis.opendocument.text",
    "ods": "application/vnd.oasis.opendocument.spreadsheet",
    "odp": "application/vnd.oasis.opendocument.presentation",
}

_converters = ChildProcesses(preloaded=["anydoc", "chardet", "python_calamine"])


class Readable(NamedTuple):
    """What a file has turned out to be. A PDF and text in UTF-8 are read as they are, and have no `extracted`."""

    mime_type: str
    extracted: Extracted | None = None
    encoding: str = "utf-8"


async def readable(data: bytes) -> Readable:
    """Raises CommandError, with the cause and the remedy, if a model cannot be given the file.

    Converting is done in a child process, within the current holder's share of them.
    """
    if is_pdf(data):
        return Readable(PDF)
    if is_plain_text(data):
        return Readable("text/plain")
    return await in_child_process(convert, data)


async def in_child_process(function: Callable[..., T], *args: object) -> T:
    """Call a function that opens a file, whose bytes may have been made to stall it. Raises CommandError."""
    try:
        return await _converters.call(function, *args, limit_s=CONVERT_S)
    except ValueError as error:
        raise CommandError("invalid_request", str(error)) from None
    except OverLimit:
        limit = f"Reading it takes over {CONVERT_S:g} s, or too much memory"
        raise CommandError("too_large", f"{limit}. Send a part of it, or save it as CSV or PDF.") from None
    except CallFailed as error:
        raise CommandError("unavailable", str(error)) from None


def is_plain_text(data: bytes) -> bool:
    """English in UTF-16 is valid UTF-8 too, but is full of NULs."""
    with suppress(UnicodeDecodeError):
        return "\0" not in data.decode()
    return False


def convert(data: bytes) -> Readable:
    """An office file, or text in any encoding. It has no limit on its time. Raises ValueError or CommandError."""
    found = _converted(data, whole=True)
    assert found.extracted
    if (size := len(found.extracted.text.encode())) > MAX_EXTRACTED_BYTES:
        raise _too_large("Its text has", size, MAX_EXTRACTED_BYTES)
    return found


def convert_start(data: bytes) -> Extracted:
    """As `convert`, but text past the limit is left out, and the note says so."""
    extracted = _converted(data, whole=False).extracted
    assert extracted
    if len(text := extracted.text.encode()) <= MAX_EXTRACTED_BYTES:
        return extracted
    note = f"Only the first {MAX_EXTRACTED_BYTES:,} bytes of its text can be read here. {extracted.note or ''}"
    return Extracted(text=text[:MAX_EXTRACTED_BYTES].decode(errors="ignore"), note=note.strip())


def _converted(data: bytes, *, whole: bool) -> Readable:
    import anydoc
    import python_calamine

    try:
        unpacked = _unpacked_size(data)
        if unpacked is not None and unpacked > MAX_UNPACKED_BYTES:
            raise _too_large("It unpacks to", unpacked, MAX_UNPACKED_BYTES)
        match kind := anydoc.format_from_bytes(data):
            case "xlsx" | "ods":  # anydoc would round numbers as they are shown, and skip the rows that a filter hides.
                found = Readable(OFFICE_TYPES["xls" if unpacked is None else kind], _sheets(data, whole))
            case str() if kind in OFFICE_TYPES:
                note = "Its pictures, page headers and page footers are left out."
                found = Readable(OFFICE_TYPES[kind], Extracted(text=anydoc.to_markdown_bytes(data), note=note))
            case _:
                found = _decoded(data)
    except (anydoc.ConvertError, python_calamine.CalamineError, zipfile.BadZipFile) as error:
        cause = clip(str(error), 200)
        raise ValueError(f"It cannot be opened: {cause}. Save it again with no password, or as a PDF.") from None
    return found


def _unpacked_size(data: bytes) -> int | None:
    """What a ZIP archive says of itself. One that lies runs into the process's limits."""
    if not data.startswith(b"PK\3\4"):
        return None
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return sum(member.file_size for member in archive.infolist())


def _decoded(data: bytes) -> Readable:
    import chardet

    # With the code pages of DOS among its choices, chardet reads the € of a file from Windows as a Hebrew letter.
    guess = chardet.detect(data, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=len(data), prefer_superset=True)
    if not (encoding := guess["encoding"]):
        raise ValueError(
            "It is not text, a PDF, or a Word, Excel or PowerPoint file with no password. "
            "Convert it, or send a PNG, JPEG, GIF or WebP image as an image."
        )
    text = valid_text(io.TextIOWrapper(io.BytesIO(data), encoding, "replace").read())
    note = (
        f"It does not name its encoding, which was guessed to be {encoding}. So accented letters and signs such as £ "
        "may be wrong. If they matter, ask for the file in UTF-8."
    )
    return Readable("text/plain", Extracted(text=text, note=None if guess["confidence"] == 1 else note), encoding)


def _sheets(data: bytes, whole: bool) -> Extracted:
    from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    book, text = CalamineWorkbook.from_filelike(io.BytesIO(data)), io.StringIO()
    for sheet in book.sheets_metadata:
        if sheet.typ == SheetTypeEnum.WorkSheet:
            text.write(f"## {sheet.name}{'' if sheet.visible == SheetVisibleEnum.Visible else ' (hidden)'}\n")
            rows = book.get_sheet_by_name(sheet.name, load_merged_cells=False).to_python(skip_empty_area=False)
            wanted = takewhile(lambda _: whole or text.tell() <= MAX_EXTRACTED_BYTES, rows)
            csv.writer(text, lineterminator="\n").writerows(map(_cell, row) for row in wanted)
    note = "Each sheet is given as CSV. Formulas show their saved values. Errors, charts and comments are left out."
    return Extracted(text=text.getvalue(), note=note)


def _cell(value: object) -> object:
    """Every number is stored as a float, of which a spreadsheet shows up to 15 digits."""
    return f"{value:.15g}" if isinstance(value, float) else value


def _too_large(what: str, size: int, limit: int) -> CommandError:
    return CommandError("too_large", f"{what} {size:,} bytes; the limit is {limit:,}. Send a part of it.")
