"""Files as people save them."""

import pytest

from tests.support.office import docx, xlsx, zipped
from turnstream import CommandError
from turnstream.agents.documents.readable import OFFICE_TYPES, Readable, convert, readable

GERMAN = "Name;Betrag\r\nJörg Müller;12,50 €\r\n"
PDF = b"%PDF-1.7\n%\xe2\xe3\n1 0 obj\n<<>>\nendobj\n"


@pytest.mark.parametrize(
    ("text", "encoding", "guessed"),
    [
        (GERMAN, "cp1252", True),
        ("id;total\r\n1;12 €\r\n2;13 €\r\n", "cp1252", True),
        (GERMAN, "utf-16", False),
        ("id,due\r\n7,2026-01-31\r\n", "utf-16-le", True),
        ("id,name\r\n" * 30_000 + GERMAN, "cp1252", True),
        ("名前,住所\r\n山田太郎,東京都千代田区\r\n", "cp932", True),
    ],
    ids=lambda value: str(value)[:9],
)
def test_text_is_read_in_the_encoding_that_it_was_saved_in(text, encoding, guessed):
    extracted = convert(text.encode(encoding)).extracted

    assert (extracted.text, bool(extracted.note)) == (text.replace("\r\n", "\n"), guessed)


def test_a_workbook_gives_every_sheet_with_its_cells_in_place_and_unrounded():
    found = convert(xlsx(One={"B1": "a,b", "A2": 123456789012, "B2": 0.1 + 0.2}, Empty={}, Two={"A1": 0.125}))

    assert found.mime_type == OFFICE_TYPES["xlsx"]
    assert found.extracted.text == '## One\n,"a,b"\n123456789012,0.3\n## Empty\n## Two\n0.125\n'


@pytest.mark.parametrize(
    ("data", "mime_type"),
    [
        (PDF, "application/pdf"),
        (b"\xef\xbb\xbf\r\n%PDF-1.7", "application/pdf"),
        (b"Content-Type: application/pdf\r\n\r\n" + PDF, "application/pdf"),
        (b"A PDF begins with %PDF-1.7, and has 1 0 obj and endobj.", "text/plain"),
    ],
)
async def test_a_pdf_may_have_something_before_its_header(data, mime_type):
    assert await readable(data) == Readable(mime_type)


@pytest.mark.slow
async def test_what_cannot_be_read_is_refused_with_the_cause():
    for data, code, cause in [
        (bytes(range(256)), "invalid_request", "It is not text"),
        (zipped({"a.txt": "a"}), "invalid_request", "It is not text"),
        (docx("Cut short.")[:-40], "invalid_request", "cannot be opened"),
        (zipped({"a.xml": bytes(200_000_001)}), "too_large", "It unpacks to"),
        (docx("word " * 2_000_001), "too_large", "Its text has"),
        (xlsx(Far={"A1": 1, "CA1048576": 1}), "too_large", "too much memory"),
    ]:
        with pytest.raises(CommandError, match=cause) as refusal:
            await readable(data)
        assert refusal.value.code == code
    assert (await readable(docx("Whole."))).extracted.text == "Whole.\n"
