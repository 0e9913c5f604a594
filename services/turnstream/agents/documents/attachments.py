"""The files of an input, made ready for the log: each keeps its bytes, and gains its true type and its text."""

import re
from base64 import b64decode
from collections.abc import Iterable

from msgspec.structs import replace

from turnstream.agents.documents.readable import readable
from turnstream.protocol.errors import CommandError
from turnstream.protocol.limits import MAX_EXTRACTED_BYTES
from turnstream.protocol.messages import File

_TEXT_TYPE = re.compile(
    r"(text/[\w.+-]{1,80}|application/([\w.-]{1,80}\+|x-)?(json|ndjson|xml|yaml|toml|sql|javascript))(;[ -~]{0,80})?"
)


async def read_files(files: Iterable[File]) -> list[File]:
    """Takes files that have passed `validate_files`. Raises CommandError."""
    read, size = [], 0
    for file in files:
        read.append(await _read(file))
        size += len(extracted.text.encode()) if (extracted := read[-1].extracted) else 0
        if size > MAX_EXTRACTED_BYTES:
            raise CommandError(
                "too_large", f"The text taken from the files passes {MAX_EXTRACTED_BYTES:,} bytes. Send fewer at once."
            )
    return read


async def _read(file: File) -> File:
    """The given type is only a hint. To a browser on Windows, a CSV file is Excel's, and a .ts file is video."""
    file = replace(file, path=None, size=None)
    if file.is_pdf:
        return replace(file, extracted=None)
    try:
        found = await readable(b64decode(file.data))
    except CommandError as error:
        raise CommandError(error.code, f"The file {file.name!r} cannot be read. {error.message}") from None
    keeps_type = found.mime_type == "text/plain" and _TEXT_TYPE.fullmatch(file.mime_type)
    return replace(file, mime_type=file.mime_type if keeps_type else found.mime_type, extracted=found.extracted)
