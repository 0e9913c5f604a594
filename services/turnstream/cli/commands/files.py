"""`turnstream files`, `get-file`, `put-file` and `delete-file`."""

import asyncio
import os
from argparse import ArgumentParser, Namespace
from collections.abc import AsyncIterable, AsyncIterator
from pathlib import Path, PurePosixPath

from turnstream.cli.files import input_file, opened, written_whole
from turnstream.cli.hosting.services import service
from turnstream.cli.options import add_common_options, session_id, whole_number
from turnstream.cli.output.terminal import Progress, Screen, note, one_line, print_json, print_table
from turnstream.client.files import RemoteFolder
from turnstream.folders.chunks import checked, chunks_of
from turnstream.protocol.errors import CommandError
from turnstream.protocol.files import UPLOADS, check_size, clean_path


def declare_files(parser: ArgumentParser) -> None:
    parser.add_argument("session", type=session_id, metavar="SESSION")
    parser.add_argument("prefix", nargs="?", default="/", metavar="PREFIX", help="how the paths begin; default: /")
    parser.add_argument("--seq", type=whole_number, metavar="N", help="the files as they were at this point")
    add_common_options(parser, json_help="print one JSON object a file")
    parser.set_defaults(handler=list_files)


async def list_files(args: Namespace) -> None:
    async with service(args) as client:
        files = await (await client.open_session(args.session)).files.list(args.prefix, seq=args.seq)
    if args.json:
        for file in files:
            print_json(file)
    elif files:
        print_table(["BYTES", "TYPE", "PATH"], [(f"{file.size:,}", file.mime_type, file.path) for file in files])
    else:
        note("There are no files.")


def declare_get_file(parser: ArgumentParser) -> None:
    parser.add_argument("session", type=session_id, metavar="SESSION")
    parser.add_argument("path", metavar="PATH", help="as `turnstream files` lists it")
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        help="a file, a folder, or - for standard output; default: this folder",
    )
    parser.add_argument("--seq", type=whole_number, metavar="N", help="the file as it was at this point")
    add_common_options(parser, json_help=None)
    parser.set_defaults(handler=get_file)


async def get_file(args: Namespace) -> None:
    path = clean_path(args.path)
    target = None if args.output == "-" else _target(Path(args.output or "."), path)
    async with service(args) as client:
        folder = RemoteFolder(client._requester, args.session, args.seq)
        file = await folder.get(path)
        with written_whole(target) as output, Progress("Fetching", "bytes") as progress:
            async for chunk in _counted(checked(folder.read(file), file.hash, path), progress, file.size):
                await asyncio.to_thread(output.write, chunk)
    if target:
        note(f"Saved {file.size:,} bytes as {target}.")


def _target(given: Path, path: str) -> Path:
    """The session chose the name, so a file of that name is replaced only if the user spells it out."""
    if not given.is_dir():
        return given
    target = given / PurePosixPath(path.replace("\\", "_").replace(":", "_")).name
    if os.path.lexists(target):
        raise CommandError("conflict", f"{target} exists already. To replace it, or to use another name, give -o FILE.")
    return target


def declare_put_file(parser: ArgumentParser) -> None:
    parser.add_argument("session", type=session_id, metavar="SESSION")
    parser.add_argument("file", type=input_file, metavar="FILE", help="or - to read standard input")
    parser.add_argument(
        "path",
        nargs="?",
        default=f"{UPLOADS}/",
        metavar="PATH",
        help="a path, or a folder with its last /; default: %(default)s",
    )
    parser.add_argument("--type", metavar="TYPE", help="such as text/csv; default: by the path's ending")
    add_common_options(parser)
    parser.set_defaults(handler=put_file)


async def put_file(args: Namespace) -> None:
    is_folder = args.path.endswith("/")
    if is_folder and args.file == Path("-"):
        raise CommandError("invalid_request", f"Standard input has no name. Give a PATH, such as {UPLOADS}/data.csv.")
    path = clean_path(args.path + args.file.name * is_folder)
    with opened(args.file) as source:
        check_size(size := os.fstat(source.fileno()).st_size)
        async with service(args) as client:
            session = await client.open_session(args.session)
            with Progress("Sending", "bytes") as progress:
                chunks = _counted(chunks_of(source), progress, size or None)
                file = await session.files.write(path, chunks, mime_type=args.type)
    if args.json:
        print_json(file)
    else:
        Screen().line(f"Wrote {file.size:,} bytes to {one_line(file.path)}.")


def declare_delete_file(parser: ArgumentParser) -> None:
    parser.add_argument("session", type=session_id, metavar="SESSION")
    parser.add_argument("path", metavar="PATH", help="as `turnstream files` lists it")
    add_common_options(parser, json_help=None)
    parser.set_defaults(handler=delete_file)


async def delete_file(args: Namespace) -> None:
    async with service(args) as client:
        await (await client.open_session(args.session)).files.delete(args.path)


async def _counted(chunks: AsyncIterable[bytes], progress: Progress, total: int | None) -> AsyncIterator[bytes]:
    done = 0
    async for chunk in chunks:
        yield chunk
        progress(done := done + len(chunk), total)
