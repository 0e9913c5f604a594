"""A session's files, as its state holds them.

Each step copies the state, and may be thrown away. So a map is never changed in place. To keep a change from copying
all of it, it is cut into shards, and a changed map shares all but one of them with the old one.
"""

from collections.abc import Iterator
from itertools import chain
from typing import Generic, Self, TypeVar
from zlib import crc32

from msgspec import Struct
from msgspec.structs import replace

from turnstream.protocol.files import ABSENT, FileInfo, folders_of

V = TypeVar("V")

_SHARDS = 256
RECENT_VERSIONS = 200
"""How many replaced versions a memory's state keeps at least, for those who are still reading one."""


class ShardedMap(Struct, Generic[V], frozen=True):
    shards: dict[int, dict[str, V]] = {}

    def get(self, key: str) -> V | None:
        return self.shards.get(_shard_of(key), {}).get(key)

    def values(self) -> Iterator[V]:
        return chain.from_iterable(shard.values() for shard in self.shards.values())

    def with_item(self, key: str, value: V | None) -> Self:
        """None takes the key out."""
        number = _shard_of(key)
        shard = self.shards.get(number, {}).copy()
        if value is None:
            shard.pop(key, None)
        else:
            shard[key] = value
        return replace(self, shards=self.shards | {number: shard})


def _shard_of(key: str) -> int:
    return crc32(key.encode()) % _SHARDS


class Content(Struct, frozen=True):
    """Bytes that one or more versions of files have, and the name of the session's blob that holds them."""

    hash: str
    size: int
    blob: str

    @property
    def begun_at(self) -> int:
        """When the blob's first piece was written. Its name begins with that."""
        return int(self.blob.partition("-")[0])


class FileChange(Struct, frozen=True, omit_defaults=True):
    """What a call wants a path to hold, provided that it still has the hash `before`. No `file` means to delete it."""

    path: str
    before: str
    file: FileInfo | None = None


class FileMap(Struct, frozen=True):
    by_path: ShardedMap[FileInfo] = ShardedMap()
    count: int = 0
    size_bytes: int = 0
    folders: ShardedMap[int] = ShardedMap()  # How many files each holds, at any depth.

    contents: ShardedMap[Content] = ShardedMap()  # By hash. Old versions stay, since a rewind or a fork may need them.
    stored_bytes: int = 0
    uploads_dropped_until: int = 0  # A blob that a command began by then may be gone, unless it is in `contents`.
    has_forgotten: bool = False  # The log names blobs that `contents` no longer has.

    def get(self, path: str) -> FileInfo | None:
        return self.by_path.get(path)

    def hash_of(self, path: str) -> str:
        return file.hash if (file := self.get(path)) else ABSENT

    def listed(self, prefix: str = "/") -> list[FileInfo]:
        return sorted((file for file in self.by_path.values() if file.path.startswith(prefix)), key=lambda f: f.path)

    def keeps(self, content: Content) -> bool:
        """Whether the log names this very blob, and not another with the same bytes."""
        return self.contents.get(content.hash) == content

    def with_file(self, path: str, file: FileInfo | None) -> Self:
        old, folders = self.get(path), self.folders
        if added := bool(file) - bool(old):
            for folder in folders_of(path):
                folders = folders.with_item(folder, (folders.get(folder) or 0) + added or None)
        return replace(
            self,
            by_path=self.by_path.with_item(path, file),
            count=self.count + added,
            size_bytes=self.size_bytes + (file.size if file else 0) - (old.size if old else 0),
            folders=folders,
        )

    def with_content(self, content: Content) -> Self:
        contents = self.contents.with_item(content.hash, content)
        return replace(self, contents=contents, stored_bytes=self.stored_bytes + content.size)

    def forgetting_old_versions(self) -> Self:
        """For a memory, which is never rewound, and whose state many sessions load. The blobs themselves stay."""
        if sum(map(len, self.contents.shards.values())) <= self.count + 2 * RECENT_VERSIONS:
            return self
        in_use = {file.hash for file in self.by_path.values()}
        old = sorted((one for one in self.contents.values() if one.hash not in in_use), key=lambda one: one.blob)
        contents = self.contents
        for content in old[:-RECENT_VERSIONS]:
            contents = contents.with_item(content.hash, None)
        return replace(self, contents=contents, has_forgotten=True)


NO_FILES = FileMap()
