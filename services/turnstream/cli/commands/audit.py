"""`turnstream export`, `import` and `verify`."""

import asyncio
import os
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from base64 import b64decode
from collections.abc import AsyncIterator
from pathlib import Path

from turnstream.cli.files import input_file, opened, written_whole
from turnstream.cli.hosting.services import open_store, service
from turnstream.cli.options import add_common_options, connected, session_id
from turnstream.cli.output.terminal import Progress, Screen, note, print_json
from turnstream.client import Client
from turnstream.client.commits import stored_commits
from turnstream.engine.file_map import Content
from turnstream.folders.chunks import checked
from turnstream.protocol.errors import CommandError
from turnstream.protocol.files import CONTENT_REF
from turnstream.protocol.subjects import NAME
from turnstream.store.format.audit import BrokenChain, Verifier, export_line, read_export, split_export
from turnstream.store.format.contents import Piece, check_end, piece_line, pieces_of
from turnstream.store.lifecycle.importing import import_session


def declare_export(parser: ArgumentParser) -> None:
    parser.add_argument("session", type=session_id, metavar="SESSION")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: standard output")
    add_common_options(parser, json_help=None)
    parser.set_defaults(handler=export)


async def export(args: Namespace) -> None:
    damaged: list[str] = []
    with written_whole(args.output) as file, Progress("Exporting", "commits") as progress:
        async with service(args) as client:
            async for line in _export_lines(client, args.session, progress, damaged):
                if file.isatty():
                    Screen().write(line.decode())
                else:
                    file.write(line)
    if damaged:
        raise CommandError(
            "failed",
            f"The export has all that can be read, but cannot be imported: {len(damaged):,} of its files' versions "
            f"are missing or damaged, the first with the hash {damaged[0]}. Restore them from a backup.",
        )


async def _export_lines(
    client: Client, session_id: str, progress: Progress, damaged: list[str]
) -> AsyncIterator[bytes]:
    """A broken chain is exported as it is, to be looked into. It can never be imported, so its files are left out.

    The hash of each file that cannot be read whole is added to `damaged`.
    """
    verifier: Verifier | None = Verifier()
    async for commit in stored_commits(client._requester, session_id, progress):
        yield export_line(commit)
        try:
            if verifier:
                verifier.add(commit)
        except BrokenChain:
            verifier = None
    for content in verifier.contents if verifier else ():
        try:
            async for chunk in _stored_content(client, session_id, content):
                yield piece_line(Piece(content.blob, chunk))
        except CommandError as error:
            if error.code != "failed":
                raise
            damaged.append(content.hash)


def _stored_content(client: Client, session_id: str, content: Content) -> AsyncIterator[bytes]:
    async def chunks() -> AsyncIterator[bytes]:
        offset, ref = 0, CONTENT_REF + content.blob
        while offset < content.size:
            reply = await client.request("get_blob", {"ref": ref, "offset": offset}, session_id)
            yield (chunk := b64decode(reply["data"]))
            offset += len(chunk)

    return checked(chunks(), content.hash, f"the file whose hash is {content.hash}")


def declare_import(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=input_file, metavar="FILE", help="an export, or - to read standard input")
    add_common_options(parser)
    parser.set_defaults(handler=import_file)


async def import_file(args: Namespace) -> None:
    with opened(args.file) as file, Progress("Importing", "commits") as progress:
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
            with opened(args.target) as file:
                commits, pieces = split_export(read_export(file))
                for done, commit in enumerate(commits, 1):
                    verifier.add(commit)
                    progress(done)
                    await asyncio.sleep(0)  # Lets Ctrl-C in.
                for content in verifier.contents:
                    for _ in pieces_of(content, pieces):
                        await asyncio.sleep(0)
                check_end(pieces)
        else:
            async with service(args) as client:
                async for commit in stored_commits(client._requester, args.target, progress):
                    verifier.add(commit)
                for content in verifier.contents:
                    async for _ in _stored_content(client, args.target, content):
                        pass
    log = verifier.finish()
    if args.json:
        found = {"sessionId": log.session_id, "commits": log.commits, "head": log.head, "hash": log.hash}
        redacted = {"redacted": log.redacted, "redactedSinceHash": log.redacted_since}
        print_json(found | {name: list(numbers) for name, numbers in redacted.items() if numbers})
        return
    Screen().line(f"{log.session_id} is intact: {log.commits:,} commits, {log.head:,} events, hash {log.hash}")
    if log.redacted:
        Screen().line(f"These commits were redacted, and the log vouches for it: {', '.join(map(str, log.redacted))}")
    if log.redacted_since:
        numbers = ", ".join(map(str, log.redacted_since))
        Screen().line(f"These were redacted after your hash was kept. Check that someone asked for it: {numbers}")
    if not args.hash:
        note("Only --hash, with a hash kept elsewhere, can show that the end was not cut off or rewritten.")


def _hash(text: str) -> str:
    """A cut-off hash is refused here, since it would match no commit and look like tampering."""
    if not re.fullmatch(r"[0-9a-fA-F]{64}", text.strip()):
        raise ArgumentTypeError(f"{text[:80]!r} is not a whole hash of 64 hexadecimal digits")
    return text


def _file_or_session(text: str) -> Path | str:
    return text if text != "-" and NAME.fullmatch(text) and not os.path.isfile(text) else input_file(text)
