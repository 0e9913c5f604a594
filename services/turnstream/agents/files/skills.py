"""Folders in the Agent Skills format, as they lie on the worker's disk.

The instructions have each skill's name and description, and the model reads the rest from `/skills` when it needs it.
"""

import asyncio
import hashlib
import io
import logging
import os
import re
import unicodedata
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path
from time import monotonic
from typing import NamedTuple

import yaml

from turnstream.agents.documents.readable import convert_start, is_plain_text
from turnstream.folders.chunks import READ_BYTES
from turnstream.folders.folder import Folder, mime_type_for
from turnstream.protocol.errors import CommandError, ConfigError
from turnstream.protocol.files import SKILLS, FileInfo, no_such_file
from turnstream.protocol.wire import valid_text

log = logging.getLogger(__name__)

MAX_SKILLS = 1_000
MAX_DESCRIPTION_CHARS = 2_048
RESCAN_S = 10.0
_MAX_DEPTH = 4

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?\n)---[ \t]*$", re.DOTALL | re.MULTILINE)
_PLAIN_VALUE = re.compile(r"^([\w-]+):[ \t]+(?![\s\"'|>])", re.MULTILINE)


class Skill(NamedTuple):
    name: str
    description: str
    manifest: Path


class Skills(Folder):
    """Each skill has the name of its own folder here. Making it raises ConfigError for one that cannot be used."""

    def __init__(self, roots: Sequence[Path]) -> None:
        self._roots = [root.expanduser().resolve() for root in roots]
        self._skills, self._faults = _scan(self._roots)
        self._scanned_at = monotonic()
        if self._faults:
            raise ConfigError(self._faults[0])

    async def instructions(self) -> str:
        """The instructions change only when a skill is added, removed or described anew."""
        if monotonic() > self._scanned_at + RESCAN_S:
            self._scanned_at, known = monotonic(), self._faults
            self._skills, self._faults = await asyncio.to_thread(_scan, self._roots)
            for fault in set(self._faults).difference(known):
                log.warning("A skill is left out. %s", fault)
        lines = [
            f"- {skill.name} ({SKILLS}/{folder}/{skill.manifest.name}): {skill.description}"
            for folder, skill in sorted(self._skills.items())
        ]
        heading = "When a task fits one of these skills, first read its file, and follow it. Paths in it are relative."
        return "\n".join([heading, *lines]) if lines else ""

    async def find(self, path: str) -> FileInfo | None:
        return await asyncio.to_thread(self._info, path)

    async def list(self, prefix: str) -> list[FileInfo]:
        def listed() -> Iterator[FileInfo]:
            yield from filter(None, map(self._info, sorted(path for path in self._paths() if path.startswith(prefix))))

        return await asyncio.to_thread(list, listed())

    async def read(self, file: FileInfo, offset: int = 0, length: int | None = None) -> AsyncIterator[bytes]:
        def piece(start: int, size: int) -> bytes:
            if not (real := self._on_disk(file.path)):
                raise no_such_file(SKILLS + file.path)
            with real.open("rb") as opened:
                opened.seek(start)
                return opened.read(size)

        end = file.size if length is None else min(file.size, offset + length)
        for start in range(offset, end, READ_BYTES):
            yield await asyncio.to_thread(piece, start, min(READ_BYTES, end - start))

    def _paths(self) -> Iterator[str]:
        for name, skill in self._skills.items():
            for folder, folders, files in os.walk(skill.manifest.parent):
                folders[:] = [one for one in folders if not one.startswith(".")]
                inside = Path(folder).relative_to(skill.manifest.parent)
                yield from (_composed(f"/{name}/{(inside / file).as_posix()}") for file in files)

    def _on_disk(self, path: str) -> Path | None:
        """None unless it is a plain file in some skill's folder, wherever links lead. Hidden files do not count."""
        name, _, rest = path[1:].partition("/")
        if not (skill := self._skills.get(name)):
            return None
        homes = [one.manifest.parent for one in self._skills.values()]
        for spelling in (rest, unicodedata.normalize("NFD", rest)):  # An archive from a Mac has accents apart.
            real = Path(os.path.realpath(skill.manifest.parent / spelling))
            home = next((home for home in homes if real.is_relative_to(home)), None)
            if home and os.path.isfile(real) and not any(part[0] == "." for part in real.relative_to(home).parts):
                return real
        return None

    def _info(self, path: str) -> FileInfo | None:
        if not (real := self._on_disk(path)):
            return None
        try:
            with real.open("rb") as opened:
                digest, size = hashlib.file_digest(opened, "sha256").hexdigest(), opened.tell()
        except OSError:
            return None
        return FileInfo(path=path, hash=digest, size=size, mime_type=mime_type_for(path), seq=0)


def _scan(roots: Sequence[Path]) -> tuple[dict[str, Skill], list[str]]:
    """The skills by the names of their folders, and what is wrong with any others."""
    skills: dict[str, Skill] = {}
    faults = [f"The folder of skills {root} does not exist. Check `skills`." for root in roots if not root.is_dir()]
    for manifest in dict.fromkeys(manifest for root in roots for manifest in _manifests(root)):
        try:
            if other := skills.get(name := _composed(manifest.parent.name)):
                raise ValueError(f"{other.manifest.parent} has the same name. Rename one of the two folders.")
            if len(skills) >= MAX_SKILLS:
                raise ValueError(f"An agent may have {MAX_SKILLS:,} skills.")
            skills[name] = _read_skill(manifest)
        except (OSError, ValueError, CommandError) as error:
            faults.append(f"{manifest}: {error}")
    return skills, faults


def _manifests(root: Path) -> Iterator[Path]:
    for folder, folders, files in os.walk(root):
        here = Path(folder)
        names = sorted(name for name in files if name.lower() == "skill.md")
        if names and Path(os.path.realpath(here / names[0])).is_relative_to(here):
            yield here / names[0]
        goes_deeper = not names and len(here.relative_to(root).parts) < _MAX_DEPTH
        folders[:] = sorted(name for name in folders if goes_deeper and name not in (".git", "__MACOSX"))


def _read_skill(manifest: Path) -> Skill:
    data = manifest.read_bytes()
    text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read() if is_plain_text(data) else convert_start(data).text
    found = _FRONT_MATTER.match(text)
    fields = _fields(found[1]) if found else None
    if not (isinstance(fields, dict) and isinstance(description := fields.get("description"), str) and description):
        raise ValueError("It must begin with a `name` and a `description` in YAML, between two lines of ---.")
    name = fields["name"] if isinstance(fields.get("name"), str) and fields["name"] else manifest.parent.name
    return Skill(_one_line(name)[:64], _one_line(description)[:MAX_DESCRIPTION_CHARS], manifest)


def _fields(front_matter: str) -> object:
    """Many published skills have a colon in a value with no quotes, which YAML refuses unless it is a block of text."""
    try:
        return yaml.load(front_matter, yaml.BaseLoader)
    except yaml.YAMLError as error:
        try:
            return yaml.load(_PLAIN_VALUE.sub(r"\1: >-\n ", front_matter), yaml.BaseLoader)
        except yaml.YAMLError:
            raise ValueError(f"Its front matter is not valid YAML: {error}") from None


def _one_line(text: str) -> str:
    return " ".join(valid_text(text).split())


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", valid_text(name))
