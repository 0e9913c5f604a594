"""`turnstream backup` and `restore`: a whole namespace, in one file."""

import shutil
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from pathlib import Path

from turnstream.bus.core import Bus
from turnstream.bus.streams import Streams
from turnstream.cli.files import input_file, opened, written_whole
from turnstream.cli.hosting.services import open_store
from turnstream.cli.options import add_common_options, connected
from turnstream.cli.output.terminal import Progress, note, print_json
from turnstream.client import Client
from turnstream.protocol.errors import CommandError
from turnstream.store.backup import restoring, saving
from turnstream.store.backup.file import Counts
from turnstream.store.names import Names


def declare_backup(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="the file to write, or - for standard output")
    add_common_options(parser)
    parser.set_defaults(handler=backup)


async def backup(args: Namespace) -> None:
    path = None if args.file == Path("-") else args.file
    if not path and (args.json or sys.stdout.isatty()):
        raise CommandError("invalid_request", "A backup cannot go to a terminal, or be mixed with --json. Name a file.")
    with written_whole(path) as file, Progress("Backing up", "sessions") as progress:
        async with connected(args) as client:
            await _check_has_store(client)
            counts = await saving.back_up(await open_store(client, args), file, progress)
    _report("Backed up", counts, as_json=args.json)


async def _check_has_store(client: Client) -> None:
    """Opening a store would make one, and a mistyped name would then give an empty backup that seems sound."""
    bus = Bus(client.nc)
    await bus.open()
    try:
        if not await Streams(bus, 1).stats(Names(client.namespace).subject("blobs", ">")):
            raise CommandError(
                "not_found", f"The namespace {client.namespace} has no store here. Check --nats and --namespace."
            )
    finally:
        await bus.close()


def declare_restore(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=input_file, metavar="FILE", help="a backup, or - to read standard input")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--replace", action="store_true", help="first erase all that the namespace holds")
    mode.add_argument("--check", action="store_true", help="only check that the file is whole; this needs no server")
    add_common_options(parser)
    parser.set_defaults(handler=restore)


async def restore(args: Namespace) -> None:
    with ExitStack() as stack:
        file = stack.enter_context(opened(args.file))
        if args.check:
            _report("The backup is whole", await restoring.check(file), as_json=args.json)
            return
        if not file.seekable():
            pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(pipe, file)
            file.seek(0)
        progress = stack.enter_context(Progress("Restoring", "sessions"))
        async with connected(args) as client:
            store = await open_store(client, args)
            counts = await restoring.restore(store, file, progress, replace=args.replace)
            await store.close()
    _report("Restored", counts, as_json=args.json)


def _report(done: str, counts: Counts, *, as_json: bool) -> None:
    if as_json:
        print_json(counts)
        return
    note(
        f"{done}. Sessions: {counts.sessions:,}. Deleted sessions: {counts.deleted:,}. "
        f"Feed messages: {counts.feed_messages:,}. Feed readers: {counts.readers:,}."
    )
    for session_id in counts.damaged:
        note(f"The session {session_id} is damaged, so the backup has only its sound part. Fork it, and delete it.")
