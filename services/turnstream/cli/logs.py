"""Log records on standard error: for people, or as one JSON object a line."""

import json
import logging
import os
import re
import sys
from collections.abc import Iterable
from datetime import UTC, datetime

from turnstream.cli.terminal import harmless

LEVELS = ("debug", "info", "warning", "error")

_STANDARD_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}
_URL_CREDENTIALS = re.compile(r'(?<=://)[^\s/"\\]{1,512}@')
_SHORTEST_SECRET_CHARS = 8  # A shorter value, such as a placeholder key, would be found in ordinary words.
_NAMES_AND_PATHS = {"TURNSTREAM_NATS_USER", "TURNSTREAM_NATS_CREDS", "TURNSTREAM_NATS_KEY"}

_secrets: set[str] = set()


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            # sys.stderr is looked up each time, since `chat` replaces it in order to print above its prompt.
            print(harmless(_concealed(self.format(record))), file=sys.stderr, flush=True)
        except Exception:
            self.handleError(record)


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return " ".join([super().formatMessage(record), *(f"{key}={value}" for key, value in _extras(record).items())])


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **_extras(record),
        }
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        return json.dumps(fields, default=str)


BRIEF = _Text("turnstream: %(message)s")
TIMED = _Text("%(asctime)s %(levelname)s %(message)s")
JSON = _Json()


def configure(level: str, formatter: logging.Formatter = BRIEF) -> None:
    handler = _Handler()
    handler.setFormatter(formatter)
    # Libraries stay at warnings: below that, httpx logs whole URLs, which may hold credentials.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("turnstream").setLevel(level.upper())


def conceal(variables: Iterable[str]) -> None:
    """Keep these variables' values out of the log, which also carries the exceptions of users' hooks and libraries."""
    for name in set(variables) - _NAMES_AND_PATHS:
        if len(value := os.environ.get(name, "").strip()) >= _SHORTEST_SECRET_CHARS:
            _secrets.update((value, json.dumps(value)[1:-1]))


def _concealed(line: str) -> str:
    for secret in sorted(_secrets, key=len, reverse=True):
        line = line.replace(secret, "[secret]")
    return _URL_CREDENTIALS.sub("", line)


def _extras(record: logging.LogRecord) -> dict[str, object]:
    return {key: value for key, value in vars(record).items() if key not in _STANDARD_FIELDS}
