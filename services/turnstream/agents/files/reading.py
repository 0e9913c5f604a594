"""`list_files` and `read_file`."""

from collections import Counter

from turnstream.agents.documents.pictures import pdf_pictures
from turnstream.agents.documents.readable import in_child_process
from turnstream.agents.files.access import FileAccess, file_at, files_at, needs_screening
from turnstream.agents.files.texts import Text, loading, text_in
from turnstream.engine.prompt.tokens import weight
from turnstream.folders.chunks import joined
from turnstream.protocol.errors import CommandError
from turnstream.protocol.files import FileInfo, clean_prefix
from turnstream.protocol.messages import Content, TextContent

MAX_LISTED = 200
MAX_PDF_PICTURES = 4
_LONGEST_CHAR_BYTES = 4
_BREAK_WITHIN_BYTES = 1_000


async def list_files(access: FileAccess, path: str = "/", offset: int = 0) -> list[Content]:
    prefix, files = clean_prefix(f"{path}/"), await files_at(access.folder, path)
    lines = [f"{file.path} ({file.size:,} bytes)" for file in files]
    if len(access.fitting(lines[:MAX_LISTED])) < len(lines):
        lines = _with_folders_closed(files, prefix)
    if prefix == "/":
        lines += [f"{point}/ (a folder)" for point in access.folder.mounted]
    if not (shown := access.fitting(lines[offset : offset + MAX_LISTED])):
        return [TextContent(text=f"There are no {'more ' if lines else ''}files in {prefix}")]
    content: list[Content] = [TextContent(text="\n".join(shown))]
    if any(needs_screening(line) for line in shown):
        content = await access.screen(content)
    if (end := offset + len(shown)) < len(lines):
        notice = f"\n[{len(lines) - end:,} more follow. To go on, call list_files with offset={end}]"
        content.append(TextContent(text=notice))
    return content


def _with_folders_closed(files: list[FileInfo], prefix: str) -> list[str]:
    names = [(file, file.path.removeprefix(prefix).partition("/")) for file in files]
    counts = Counter(name for _, (name, slash, _) in names if slash)
    folders = [f"{prefix}{name}/ (a folder of {count:,} files)" for name, count in counts.items()]
    return folders + [f"{file.path} ({file.size:,} bytes)" for file, (_, slash, _) in names if not slash]


async def read_file(access: FileAccess, path: str, offset: int = 0, limit: int | None = None) -> list[Content]:
    file = await file_at(access.folder, path)
    try:
        text = await text_in(access.folder, file)
    except CommandError as error:
        about = f"{file.path} ({file.mime_type}, {file.size:,} bytes)"
        raise CommandError(error.code, f"{about} cannot be shown. {error.message}") from None
    content: list[Content]
    if text.picture and access.images:
        content, notes = [text.picture], [f"It is {text.note}."]
    elif text.picture:
        content, notes = [], [f"It is {text.note}. You cannot be shown pictures."]
    elif offset >= text.size:
        content, notes = [], [f"The text ends at offset {text.size}." if text.size else "The file is empty."]
    else:
        content, notes = await _page(access, file, text, offset, limit)
    if content and needs_screening(file.path):
        content = await access.screen(content)
    return [*content, TextContent(text=f"\n[{' '.join(notes)}]")] if notes else content


async def _page(
    access: FileAccess, file: FileInfo, text: Text, offset: int, limit: int | None
) -> tuple[list[Content], list[str]]:
    """A part of the text, and what the model has to know about that part."""
    length = max(min(limit or access.page_chars, access.page_chars), _LONGEST_CHAR_BYTES)
    pages = [page for page in text.pages if offset <= page.offset < offset + length]
    if access.images and len(pages) > MAX_PDF_PICTURES:
        length = pages[MAX_PDF_PICTURES].offset - offset
    data = await joined(text.read(access.folder, file, offset, length + 1))
    end = offset + len(data := _page_of(data, length, access.page_chars))
    content: list[Content] = [TextContent(text=as_shown(data))]
    notes = [text.note] if text.note else []
    if indexes := [page.index_in_pdf for page in pages if page.offset < end]:
        if access.images:
            async with loading.turn():
                content += await in_child_process(pdf_pictures, await joined(access.folder.read(file)), indexes)
            notes.append(f"The pictures show these pages: {', '.join(str(index + 1) for index in indexes)}.")
        else:
            notes.append("These pages have pictures or are scans, which you cannot be shown.")
    if end < text.size:
        notes.append(f"This is bytes {offset} to {end} of {text.size}. To go on, call read_file with offset={end}")
    elif offset:
        notes.append("This is the end of the file.")
    return content, notes


def _page_of(data: bytes, length: int, limit_weight: int) -> bytes:
    """Up to `length` bytes. It ends with a line or a value if one is near, so that hooks see a number whole."""
    if len(data) <= length and weight(as_shown(data)) <= limit_weight:
        return data
    end = min(length, len(data) - 1)
    while weight(as_shown(data[:end])) > limit_weight:
        end = end * 9 // 10
    earliest = max(end // 2, end - _BREAK_WITHIN_BYTES)
    for separator in (b"\n", b",", b" "):
        if (found := data.rfind(separator, earliest, end)) >= 0:
            return data[: found + 1]
    while end > 1 and data[end] & 0xC0 == 0x80:  # It is in the middle of a character.
        end -= 1
    return data[:end]


def as_shown(data: bytes) -> str:
    """A range of valid UTF-8, whose ends may be parts of characters."""
    return data.decode("utf-8-sig", "ignore").replace("\r\n", "\n")
