"""`turnstream export`, `import` and `verify`."""

import asyncio
import os
import re
import sys
import tempfile
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from turnstream.cli.hosting import open_store, service
from turnstream.cli.options import add_common_options, connected, existing_file, session_id
from turnstream.cli.terminal import Progress, Screen, note, print_json
from turnstream.client import Client
from turnstream.protocol.errors import CommandError
from turnstream.protocol.subjects import NAME
from turnstream.store.format.audit import Verifier, export_line, read_export
from turnstream.store.lifecycle.importing import import_session


def declare_export(parser: ArgumentParser) -> None:
    parser.add_argument("session", type=session_id, metavar="SESSION")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: standard output")
    add_common_options(parser, json_help=None)
    parser.set_defaults(handler=export)


async def export(args: Namespace) -> None:
    with _atomic_output(args.output) as file, Progress("Exporting", "commits") as progress:
        async with service(args) as client:
            async for commit in _stored_commits(client, args.session, progress):
                line = export_line(commit)
                if file.isatty():
                    Screen().write(line.decode())
                else:
                    file.write(line)


@contextmanager
def _atomic_output(path: Path | None) -> Iterator[IO[bytes]]:
    """A file appears only once it is complete, since an export that was cut short would still verify."""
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


async def _stored_commits(client: Client, session_id: str, progress: Progress) -> AsyncIterator[bytes]:
    """Yields the commits that existed at the start, so that the export of a busy session ends."""
    done, total = 0, None
    while total is None or done < total:
        page = await client.request("get_commits", {"after": done}, session_id)
        total = page["total"] if total is None else total
        if not page["commits"] and done < total:
            raise CommandError("conflict", f"The log of {session_id} ended at commit {done} of {total}. Try again.")
        for commit in page["commits"][: total - done]:
            yield commit.encode()
            done += 1
        progress(done, total)


def declare_import(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=_file, metavar="FILE", help="an export, or - to read standard input")
    add_common_options(parser)
    parser.set_defaults(handler=import_file)


async def import_file(args: Namespace) -> None:
    with _opened(args.file) as file, Progress("Importing", "commits") as progress:
        async with connected(args) as client:
            store = await open_store(client, args)
            imported = await import_session(store, read_export(file), progress)
            await store.flush()
    if args.json:
        print_json({"sessionId": imported})
    else:
        print(imported)


def declare_verify(parser: ArgumentParser) -> None:
    parser.add_argument("target", type=_file_or_session, metavar="SESSION|FILE", help="- reads standard input")
    parser.add_argument("--hash", type=_hash, metavar="H", help="a hash kept elsewhere, which the chain must reach")
    add_common_options(parser)
    parser.set_defaults(handler=verify)


async def verify(args: Namespace) -> None:
    verifier = Verifier(args.hash)
    with Progress("Verifying", "commits") as progress:
        if isinstance(args.target, Path):
            with _opened(args.target) as file:
                for done, commit in enumerate(read_export(file), 1):
                    verifier.add(commit)
                    progress(done)
                    await asyncio.sleep(0)  # Lets Ctrl-C in.
        else:
            async with service(args) as client:
                async for commit in _stored_commits(client, args.target, progress):
                    verifier.add(commit)
    log = verifier.finish()
    if args.json:
        print_json({"sessionId": log.session_id, "commits": log.commits, "head": log.head, "hash": log.hash})
        return
    Screen().line(f"{log.session_id} is intact: {log.commits:,} commits, {log.head:,} events, hash {log.hash}")
    if not args.hash:
        note("Only --hash, with a hash kept elsewhere, can show that the end was not cut off or rewritten.")


def _hash(text: str) -> str:
    """A cut-off hash is refused here, since it would match no commit and look like tampering."""
    if not re.fullmatch(r"[0-9a-fA-F]{64}", text.strip()):
        raise ArgumentTypeError(f"{text[:80]!r} is not a whole hash of 64 hexadecimal digits")
    return text


def _file(text: str) -> Path:
    return Path(text) if text == "-" else existing_file(text)


def _file_or_session(text: str) -> Path | str:
    return text if text != "-" and NAME.fullmatch(text) and not os.path.isfile(text) else _file(text)


def _opened(path: Path) -> IO[bytes]:
    return open(0, "rb", closefd=False) if path == Path("-") else path.open("rb")
