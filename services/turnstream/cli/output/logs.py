"""Log records on standard error: for people, or as one JSON object a line."""

import json
import logging
import sys
from datetime import UTC, datetime

from turnstream.cli.output.terminal import harmless
from turnstream.secrecy import SECRETS

LEVELS = ("debug", "info", "warning", "error")

_STANDARD_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            # Libraries log here too, so secrets are removed once more.
            # sys.stderr is looked up each time, since `chat` replaces it in order to print above its prompt.
            print(harmless(SECRETS.remove_from_error(self.format(record))), file=sys.stderr, flush=True)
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
        if exception := self.formatException(record.exc_info) if record.exc_info else record.exc_text:
            fields["exception"] = exception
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


def _extras(record: logging.LogRecord) -> dict[str, object]:
    return {key: value for key, value in vars(record).items() if key not in _STANDARD_FIELDS}
