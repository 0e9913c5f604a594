"""What HTTP's headers say of a file: its version, the part that is wanted, and how a browser is to treat it."""

import re
from pathlib import PurePosixPath
from urllib.parse import quote

from starlette.datastructures import Headers

from turnstream.protocol.errors import CommandError
from turnstream.protocol.files import FileInfo

_RANGE = re.compile(r"bytes=([0-9]{0,18})-([0-9]{0,18})")
# A page can load these as its own code, whatever the other headers say.
_CODE = re.compile(r"[^;]*(script|/css)", re.IGNORECASE)
# Clients send these when they were told no type, so the file's name says more.
_NO_TYPE = ("", "application/octet-stream", "application/x-www-form-urlencoded")


def etag(file: FileInfo) -> str:
    return f'"{file.hash}"'


def of_version(file: FileInfo) -> dict[str, str]:
    return {"ETag": etag(file), "Cache-Control": "private, no-cache, no-transform"}


def of_download(file: FileInfo) -> dict[str, str]:
    """A model or a customer wrote the file, so a browser must save it, and never run it as a page of this origin."""
    name = PurePosixPath(file.path).name
    plain_name = re.sub(r"[^\w .()+,-]", "_", name, flags=re.ASCII)
    return of_version(file) | {
        "Content-Type": "application/octet-stream" if _CODE.match(file.mime_type) else file.mime_type.strip(),
        "Content-Disposition": f"attachment; filename=\"{plain_name}\"; filename*=UTF-8''{quote(name, safe='')}",
        "Content-Security-Policy": "sandbox; default-src 'none'; frame-ancestors 'none'",
        "Accept-Ranges": "bytes",
    }


def type_of_upload(headers: Headers) -> str | None:
    given = headers.get("content-type", "")
    kind = given.partition(";")[0].strip().lower()
    if kind == "multipart/form-data" or "content-range" in headers:
        raise CommandError("invalid_request", "Send the whole file as the body, with no form, as curl -T does.")
    return None if kind in _NO_TYPE else given


def fails_if_match(headers: Headers, file: FileInfo | None) -> bool:
    return "if-match" in headers and not (file and {"*", etag(file)} & _tags(headers, "if-match"))


def fails_if_none_match(headers: Headers, file: FileInfo | None) -> bool:
    return bool(file and {"*", etag(file), f"W/{etag(file)}"} & _tags(headers, "if-none-match"))


def wanted_range(headers: Headers, file: FileInfo) -> range | None:
    """None for the whole file, which HTTP lets a server give for any `Range`. It is empty if it lies past the end."""
    match = _RANGE.fullmatch(headers.get("range", ""))
    if not match or not any(match.groups()) or headers.get("if-range", etag(file)) != etag(file):
        return None
    first, last = match.groups()
    if not first:
        return range(max(0, file.size - int(last)), file.size)
    return range(int(first), min(int(last) + 1, file.size) if last else file.size)


def _tags(headers: Headers, name: str) -> set[str]:
    return {tag.strip() for line in headers.getlist(name) for tag in line.split(",")}
