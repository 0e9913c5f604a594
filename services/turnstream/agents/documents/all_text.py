"""All the text of a file, for `before_log`. Unlike what a model is given, it must leave nothing out."""

import html
import io
import re
import zipfile
from typing import NamedTuple

from turnstream.agents.documents.pictures import pdf_pages
from turnstream.agents.documents.readable import convert, in_child_process, is_plain_text
from turnstream.protocol.errors import CommandError
from turnstream.protocol.messages import is_pdf

_MARGINS = re.compile(r"(.*/)?(header|footer|comment|threadedComment|notesSlide|core|meta|styles)\w*\.xml")
_PARAGRAPH_END = re.compile(r"</(\w+:)?(p|si|text|title|subject|creator|description|keywords|lastModifiedBy)>")


class AllText(NamedTuple):
    text: str
    is_document: bool
    encoding: str = "utf-8"


async def all_text(data: bytes) -> AllText | None:
    """None if the file has none that can be read, as a picture. Raises CommandError."""
    if not is_pdf(data) and is_plain_text(data):
        return AllText(data.decode(), is_document=False)
    return await in_child_process(_extracted, data)


def _extracted(data: bytes) -> AllText | None:
    try:
        if is_pdf(data):
            pages, count = pdf_pages(data)
            if len(pages) < count:
                raise CommandError("too_large", "The PDF has too much text to be checked. Send a part of it.")
            return AllText("\n\n".join(page.text for page in pages), is_document=True)
        found = convert(data)
    except ValueError:
        if is_pdf(data):  # A provider may be able to read what could not be checked.
            raise
        return None
    assert found.extracted
    if found.mime_type == "text/plain":
        return AllText(data.decode(found.encoding, "replace"), is_document=False, encoding=found.encoding)
    return AllText("\n\n".join([found.extracted.text, *_margins(data)]), is_document=True)


def _margins(data: bytes) -> list[str]:
    """An office file's page headers, page footers, comments, notes and properties."""
    if not data.startswith(b"PK\3\4"):
        return []
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        parts = [archive.read(name).decode(errors="replace") for name in archive.namelist() if _MARGINS.fullmatch(name)]
    texts = [html.unescape(re.sub(r"<[^<>]*>", "", _PARAGRAPH_END.sub("\n", part))).strip() for part in parts]
    return list(filter(None, texts))
