"""Inputs that have files or images. A workspace stores them before the commit that names them. Else files are read."""

import re
from base64 import b64decode
from collections.abc import Iterable
from contextlib import suppress

from msgspec.structs import replace

from turnstream.agents.documents.attachments import read_files
from turnstream.api.commands import guarding
from turnstream.engine.commands import decisions
from turnstream.engine.run import work
from turnstream.engine.run.previews import MAX_WHOLE_CHARS
from turnstream.engine.run.uploads import Upload
from turnstream.engine.step import Step
from turnstream.engine.validation import validate_files
from turnstream.folders.chunks import chunks_of
from turnstream.folders.folder import mime_type_for
from turnstream.protocol import commands as cmd
from turnstream.protocol.errors import CommandError
from turnstream.protocol.files import MIME_TYPE
from turnstream.protocol.messages import IMAGE_SIGNATURES, PDF, File, ImageContent, is_pdf
from turnstream.protocol.wire import JsonObject
from turnstream.store import Store
from turnstream.store.files.blob_writer import BlobWriter
from turnstream.store.log.session_log import SessionLog
from turnstream.store.tables.guards import Guard

MAX_WHOLE_BYTES = 100_000
"""The files of one input that are sent whole have at most this many bytes, and `MAX_WHOLE_CHARS` of text."""

_UNKNOWN_TYPE = "application/octet-stream"


async def decide_with_files(
    store: Store, log: SessionLog, command: cmd.Prompt | cmd.Steer | cmd.FollowUp, facts: decisions.Facts, guard: Guard
) -> tuple[bool, JsonObject]:
    """Whether the request was a repeat, and its reply."""

    def decide(step: Step) -> tuple[bool, JsonObject, Step]:
        guarding.admit(step, guard)
        return command.request_id in step.state.requests, decisions.decide(step, command, facts), step

    state, files, blobs = await log.refresh(), command.files or [], BlobWriter(store, log)
    host = await store.catalog.agents.get(getattr(command, "agent", None) or work.worker_agent(state))
    with store.bus.continuity.unbroken():  # A restore would take the blobs away.
        if not (host and host.value.workspace):
            validate_files(files)
            command = replace(command, files=await read_files(files)) if files else command
        elif command.request_id not in state.requests:
            # A trial of the decision spares the store the blobs of an input that would be refused.
            decisions.decide(log.step(state), replace(command, files=None), facts)
            stored = await _stored(blobs, files)
            copies = [await _copy_of(blobs, image) for image in command.images or ()]
            facts = replace(facts, uploads=(*stored, *copies))
        repeated, reply, step = await log.commit(decide)
    if facts.uploads:
        await blobs.settle(step.state)
    return repeated, reply


async def _stored(blobs: BlobWriter, files: Iterable[File]) -> tuple[Upload, ...]:
    uploads, room_bytes, room_chars = [], MAX_WHOLE_BYTES, MAX_WHOLE_CHARS
    for file in files:
        data = b64decode(file.data)
        upload = Upload(
            File(data="", mime_type=_type_of(file, data), name=file.name), await blobs.write_guarded(chunks_of(data))
        )
        if len(data) <= room_bytes and upload.file.mime_type in IMAGE_SIGNATURES:
            if re.match(IMAGE_SIGNATURES[upload.file.mime_type], data):
                upload = upload._replace(picture=ImageContent(data=file.data, mime_type=upload.file.mime_type))
                room_bytes -= len(data)
        elif len(data) <= room_bytes:
            with suppress(CommandError):  # A tool may be able to open what a model cannot be given.
                [whole] = await read_files([File(data=file.data, mime_type=upload.file.mime_type, name=file.name)])
                if (chars := 0 if whole.is_pdf else len(whole.text)) <= room_chars:
                    upload, room_bytes, room_chars = (
                        upload._replace(file=whole),
                        room_bytes - len(data),
                        room_chars - chars,
                    )
        uploads.append(upload)
    return tuple(uploads)


async def _copy_of(blobs: BlobWriter, image: ImageContent) -> Upload:
    """For tools to open. The image itself stays in the message, so the model sees it whatever its size."""
    file = File(data="", mime_type=image.mime_type, name=f"image.{image.mime_type.removeprefix('image/')}")
    return Upload(file, await blobs.write_guarded(chunks_of(b64decode(image.data))))


def _type_of(file: File, data: bytes) -> str:
    """The first bytes tell most, and then the name. To a browser on Windows, a CSV file is Excel's."""
    if is_pdf(data):
        return PDF
    if image_type := next((kind for kind, start in IMAGE_SIGNATURES.items() if re.match(start, data)), None):
        return image_type
    given = file.mime_type if MIME_TYPE.fullmatch(file.mime_type) else _UNKNOWN_TYPE
    return next((kind for kind in (mime_type_for(file.name), given) if kind not in (_UNKNOWN_TYPE, PDF)), _UNKNOWN_TYPE)
