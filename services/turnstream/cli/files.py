"""The files that commands read and write."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from turnstream.cli.options import existing_file
from turnstream.protocol.errors import CommandError


@contextmanager
def written_whole(path: Path | None) -> Iterator[IO[bytes]]:
    """The file appears only once it is complete: an export that was cut short would still verify."""
    if path is None:
        yield sys.stdout.buffer
    elif path.exists() and not path.is_file():  # A device or a pipe, which must not be replaced.
        with path.open("wb") as file:
            yield file
    elif not path.parent.is_dir():
        raise CommandError("invalid_request", f"There is no folder {path.parent}. Create it, or write elsewhere.")
    else:
        target = path.resolve()
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=f".{target.name}.") as scratch:
            draft = Path(scratch, target.name)
            draft.touch(0o600)
            with draft.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file)
            draft.replace(target)


def input_file(text: str) -> Path:
    return Path(text) if text == "-" else existing_file(text)


def opened(path: Path) -> IO[bytes]:
    return open(0, "rb", closefd=False) if path == Path("-") else path.open("rb")
