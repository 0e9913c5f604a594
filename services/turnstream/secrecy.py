"""The secrets that this process knows, and their removal from any text.

Whatever reads a credential hands it to `SECRETS`. They are removed at a few doors that all routes pass: a commit, a
live event, a model's instructions and tools, the text of an exception, and the server's log. Spans hold no free text.

A conversation must not be garbled because a password is "postgres", or because a setting that might be secret is a
date. So such a *doubtful* value is removed only from errors and from the server's log.
"""

import json
import logging
import re
import traceback
from base64 import b64decode, b64encode
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple, TypeVar
from urllib.parse import parse_qsl, quote, quote_plus, unquote, urlsplit

from ahocorasick_rs import BytesAhoCorasick, Implementation
from msgspec import Struct, structs

from turnstream.protocol.messages import Extracted, File, ImageContent

T = TypeVar("T")

MARK = "[secret]"
MAX_PASSING = 1_000
"""Of the secrets that no configuration names, such as each user's own token, so many of the latest are known."""

_TAIL_BYTES = 24

_SNIFFED_BYTES = 8_192
_SECRET_NAME = re.compile(
    r"auth(?!or(?!i))|key|token|secret|passw|cookie|credential|(\b|_)(pass|pat|sig)$", re.IGNORECASE
)
_ORDINARY = re.compile(r"[A-Za-z_-]{,19}|/.*/.*\..*|.{,7}")  # A word, a file's path, or too short to tell.
_TOO_COMMON = re.compile(r"[A-Za-z_-]{,7}|.{,3}")
_PLAIN_SETTING = re.compile(r".{,11}|[a-z]+/[a-z+.-]+|[^@]+@[^@]+\.[a-z]+|.* .*")  # Short, a media type, mail, words.
_URL_CREDENTIALS = re.compile(r'(?<=://)[^\s/"\\]{1,512}@')
_IDENTIFIER = re.compile(r"(.*_)?(ids?|agent|tenant|key|token|holder|target|api|model|type|signature)")


class Secret(NamedTuple):
    value: str
    doubtful: bool = False


def names_a_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def in_setting(name: str, value: str) -> Iterator[Secret]:
    """The secrets in a variable or a parameter that may hold anything."""
    yield Secret(value, doubtful="://" in value or not names_a_secret(name))
    if "://" in value:
        yield from in_url(value)


def in_header(name: str, value: str) -> Iterator[Secret]:
    """A server may quote a credential without its scheme, or one cookie of several."""
    if "cookie" in name.lower():
        for cookie in value.split(";"):
            yield Secret(cookie.partition("=")[2].strip('"'))
    elif names_a_secret(name) and (credential := value.partition(" ")[2]):
        yield Secret(credential)
        if not _ORDINARY.fullmatch(credential):
            return
    yield Secret(value, doubtful=not names_a_secret(name) and bool(_PLAIN_SETTING.fullmatch(value)))


def in_url(url: str) -> Iterator[Secret]:
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.password or parts.username:
            yield Secret(unquote(parts.password or parts.username or ""))
            yield Secret(b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode()).decode())
        for name, value in parse_qsl(parts.query):
            yield Secret(value, doubtful=not names_a_secret(name))


class _Finder:
    """Looks for all secrets in one pass, so that a thousand users' tokens slow down nobody's text."""

    def __init__(self, spellings: Iterable[str] = ()) -> None:
        self.spellings = list(set(spellings))
        # Tails keep this small and quick to make, even for tokens of a kilobyte.
        tails = [_utf8(spelling)[-_TAIL_BYTES:] for spelling in self.spellings]
        self._tails = BytesAhoCorasick(tails, implementation=Implementation.NoncontiguousNFA)

    def candidates(self, data: bytes) -> list[str]:
        """The secrets that may be in the data. The longest come first, since one may contain another."""
        matches = self._tails.find_matches_as_indexes(data, overlapping=True) if self.spellings else ()
        return sorted({self.spellings[number] for number, _, _ in matches}, key=len, reverse=True)

    def without(self, text: str) -> str:
        for spelling in self.candidates(_utf8(text)) if self.spellings else ():
            text = text.replace(spelling, MARK)
        return text

    def without_in_file(self, data: bytes, encoding: str | None) -> bytes:
        if encoding:
            for spelling in self.candidates(data.replace(b"\0", b"")):  # Without its zeros, UTF-16 reads as ASCII.
                data = data.replace(spelling.encode(encoding), MARK.encode(encoding))
        return data


class Secrets:
    """Any thread may remove secrets, so the finders that it reads are replaced and never changed."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._lasting: set[Secret] = set()
        self._passing: dict[Secret, None] = {}
        self._all = self._certain = self._certain_as_json = _Finder()
        _spellings.cache_clear()

    def add(self, secrets: Iterable[Secret], *, lasting: bool = True) -> None:
        before = len(self._lasting), len(self._passing)
        for secret in secrets:
            if lasting:
                self._lasting.add(secret)
            elif secret not in self._lasting:
                self._passing[secret] = self._passing.pop(secret, None)  # It becomes the latest.
        if before == (len(self._lasting), len(self._passing)):
            return
        self._passing = dict.fromkeys(islice(self._passing, max(0, len(self._passing) - MAX_PASSING), None))
        known = [_spellings(secret) for secret in [*self._lasting, *self._passing]]
        self._all = _Finder(spelling for one in known for spelling in one.in_errors)
        self._certain = _Finder(spelling for one in known for spelling in one.in_any_text)
        self._certain_as_json = _Finder(spelling for one in known for spelling in one.in_json)

    def remove_from_error(self, text: str) -> str:
        """Call this before the text is shortened, which could leave a part of a secret."""
        return self._all.without(_URL_CREDENTIALS.sub("", text))

    def may_be_in(self, data: bytes) -> bool:
        """A quick look at JSON, which spares nearly all of it the slow `remove`. Files are in base64, so they may."""
        finder = self._certain_as_json
        return bool(finder.spellings) and (b'"files":' in data or bool(finder.candidates(data)))

    def remove(self, value: T) -> T:
        """A copy of text, JSON or a wire type. Ids stay, since other records refer to them."""
        cleaned: T = self._cleaned(value)
        return cleaned

    @property
    def any_known(self) -> bool:
        return bool(self._certain.spellings)

    async def remove_from_file(self, chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
        """The bytes of a text file without the secrets. Any other file stays as it is, since a change would ruin it."""
        finder, rest = self._certain, b""
        encoding, is_sniffed = None, not finder.spellings
        # The end is held back, since it may be the start of a secret. A character has up to four bytes.
        held_bytes = 4 * max(map(len, finder.spellings), default=0)
        async for chunk in chunks:
            rest += chunk
            if not is_sniffed and len(rest) >= _SNIFFED_BYTES:
                encoding, is_sniffed = text_encoding(rest), True
            if is_sniffed:
                rest = finder.without_in_file(rest, encoding)
                ready = max(0, len(rest) - held_bytes) if encoding else len(rest)
                yield rest[:ready]
                rest = rest[ready:]
        yield rest if is_sniffed else finder.without_in_file(rest, text_encoding(rest))

    def _cleaned(self, value: Any) -> Any:
        match value:
            case str():
                return self._certain.without(value)
            case bytes():
                return self._cleaned(value.decode(errors="replace")).encode() if self.may_be_in(value) else value
            case list() | tuple():
                return type(value)(map(self._cleaned, value))
            case dict():
                return {self._cleaned(key): self._cleaned(item) for key, item in value.items()}
            case File(extracted=Extracted(text=text) as extracted) if (cleaned := self._cleaned(text)) != text:
                # The bytes hold the secret too, perhaps compressed, so the text takes their place.
                data, extracted = b64encode(cleaned.encode()).decode(), structs.replace(extracted, text=cleaned)
                return structs.replace(value, data=data, mime_type="text/plain", extracted=extracted)
            case File() if not value.is_pdf:
                text = b64decode(value.data).decode(errors="surrogateescape")  # Other bytes come back as they were.
                data = b64encode(self._cleaned(text).encode(errors="surrogateescape")).decode()
                return structs.replace(value, data=data)
            case Struct() if not isinstance(value, File | ImageContent):
                texts = {name: item for name, item in structs.asdict(value).items() if not _IDENTIFIER.fullmatch(name)}
                return structs.replace(value, **{name: self._cleaned(item) for name, item in texts.items()})
        return value


class _Spellings(NamedTuple):
    in_errors: Sequence[str] = ()
    in_any_text: Sequence[str] = ()
    in_json: Sequence[str] = ()


@lru_cache(maxsize=2 * MAX_PASSING)
def _spellings(secret: Secret) -> _Spellings:
    """The secret as it stands in text, in JSON and in a URL."""
    value = secret.value.strip()
    if _TOO_COMMON.fullmatch(value) or not (value.isprintable() or value.isascii()):
        return _Spellings()
    spellings = list({value, _escaped(value), quote(value), quote_plus(value)})
    if secret.doubtful or _ORDINARY.fullmatch(value):
        return _Spellings(spellings)
    return _Spellings(spellings, spellings, [_escaped(spelling) for spelling in spellings])


def text_encoding(start: bytes) -> str | None:
    """How text is spelled in a file that begins so. None if it is not text."""
    is_binary = b"\0" in start[:_SNIFFED_BYTES] or start.startswith(b"%PDF-")
    return {b"\xff\xfe": "utf-16-le", b"\xfe\xff": "utf-16-be"}.get(start[:2], None if is_binary else "utf-8")


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


SECRETS = Secrets()


class _CleansRecords(logging.Handler):
    """Sees each of turnstream's log records before the program's own handlers do. A filter would miss child loggers."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            message = record.getMessage()
            if (cleaned := SECRETS.remove_from_error(message)) != message:
                record.msg, record.args = cleaned, None
            trace = "".join(traceback.format_exception(*record.exc_info)).rstrip() if record.exc_info else ""
            if (cleaned := SECRETS.remove_from_error(trace)) != trace:
                record.exc_info, record.exc_text = None, cleaned
        except Exception:
            self.handleError(record)
        # With no handler at all, logging prints warnings by itself. This handler must not put an end to that.
        alone = not logging.root.handlers and _logger.handlers == [self]
        if alone and logging.lastResort and record.levelno >= logging.lastResort.level:
            logging.lastResort.handle(record)


_logger = logging.getLogger("turnstream")
_logger.addHandler(_CleansRecords())
