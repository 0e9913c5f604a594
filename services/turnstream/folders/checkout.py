"""A folder as real files on the disk, for code that knows only those.

The code that works there may be a model's, in a sandbox. So what it leaves is not trusted: only regular files are taken
back, and no link is followed, even one that appears while they are being read.
"""

import asyncio
import logging
import os
import stat
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from hashlib import file_digest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, NamedTuple, NoReturn

from turnstream.folders.chunks import checked, chunks_of, run_all
from turnstream.folders.folder import Folder, mime_type_for
from turnstream.protocol.errors import CommandError
from turnstream.protocol.files import ABSENT, OUTPUTS, FileInfo, check_size, clean_path
from turnstream.protocol.limits import MAX_WORKSPACE_FILES

logger = logging.getLogger(__name__)


class _OnDisk(NamedTuple):
    name: str
    status: os.stat_result


@asynccontextmanager
async def checked_out(folder: Folder, prefixes: Sequence[str]) -> AsyncIterator[Path]:
    before = {file.path: file for prefix in prefixes for file in await folder.list(prefix)}
    temporary = TemporaryDirectory(prefix="turnstream-", ignore_cleanup_errors=True)
    try:
        root = Path(temporary.name).resolve()
        await run_all(_copy_out(folder, file, root) for file in before.values())
        if OUTPUTS not in before:
            (root / OUTPUTS[1:]).mkdir(exist_ok=True)
        yield root
        after = await asyncio.to_thread(_regular_files, root)
        for path in sorted(before.keys() - after.keys()):
            await folder.delete(path, before[path].hash)
        for path, found in sorted(after.items()):
            was_listed = path.startswith(tuple(prefixes))
            await _take_back(folder, path, found, before.get(path), ABSENT if was_listed else None)
    finally:
        await asyncio.shield(asyncio.to_thread(temporary.cleanup))


async def _copy_out(folder: Folder, file: FileInfo, root: Path) -> None:
    target = root / clean_path(file.path)[1:]
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        # "x", since a disk that ignores case would otherwise let one file replace another.
        with target.open("xb") as output:
            async for chunk in checked(folder.read(file), file.hash, file.path):
                await asyncio.to_thread(output.write, chunk)
    except OSError as error:
        raise CommandError("failed", f"{file.path} cannot be put on this disk: {error.strerror}.") from None


async def _take_back(folder: Folder, path: str, found: _OnDisk, old: FileInfo | None, if_new: str | None) -> None:
    with _opened(path, found) as source:
        if old and old.size == found.status.st_size:
            if (await asyncio.to_thread(file_digest, source, "sha256")).hexdigest() == old.hash:  # type: ignore[arg-type]
                return
            source.seek(0)
        mime_type = old.mime_type if old else mime_type_for(path)
        await folder.write(path, chunks_of(source), mime_type, old.hash if old else if_new)


def _regular_files(root: Path) -> dict[str, _OnDisk]:
    found: dict[str, _OnDisk] = {}
    if root.is_symlink():
        raise _replaced("/")
    for directory, _, names, descriptor in os.fwalk(root, onerror=_raise):
        for name in names:
            if stat.S_ISREG((status := os.stat(name, dir_fd=descriptor, follow_symlinks=False)).st_mode):
                check_size(status.st_size)
                on_disk = _OnDisk(os.path.join(directory, name), status)
                if found.setdefault(path := clean_path(os.path.relpath(on_disk.name, root)), on_disk) is not on_disk:
                    raise CommandError("conflict", f"Two files are named {path}, in two spellings. Rename one.")
        if len(found) > 2 * MAX_WORKSPACE_FILES:
            raise CommandError("too_large", f"A session may have {MAX_WORKSPACE_FILES:,} files. Leave fewer.")
    # A file with more names than this folder holds is a hard link to one outside.
    names_here = Counter(file.status.st_ino for file in found.values())
    inside = {path: file for path, file in found.items() if file.status.st_nlink <= names_here[file.status.st_ino]}
    if len(inside) < len(found):
        logger.warning("A checkout had hard links to files outside it, which were left out. Copy such files.")
    return inside


def _opened(path: str, found: _OnDisk) -> IO[bytes]:
    source = os.fdopen(os.open(found.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb")
    if not os.path.samestat(os.fstat(source.fileno()), found.status):
        source.close()
        raise _replaced(path)
    return source


def _replaced(path: str) -> CommandError:
    return CommandError("conflict", f"{path} was replaced as the checkout ended. Let its processes end in the block.")


def _raise(error: OSError) -> NoReturn:
    """The files of a folder that cannot be read must not pass for deleted."""
    raise error
