"""`turnstream run`."""

import asyncio
import base64
import mimetypes
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from contextlib import aclosing, suppress

from turnstream.cli.commands.conversation import add_conversation_options, conversation, run_controls
from turnstream.cli.options import existing_file, text_or_stdin
from turnstream.cli.output.terminal import Screen, note, print_json
from turnstream.cli.output.transcript import (
    Transcript,
    approval_text,
    event_printer,
    output_notice,
    wait_text,
    withheld_notice,
)
from turnstream.client import Input, Session
from turnstream.engine.validation import validate_files
from turnstream.protocol.errors import CommandError
from turnstream.protocol.events import (
    AnyEvent,
    ApprovalRequested,
    ContextWithheld,
    FileWritten,
    InputAccepted,
    InputFinished,
    MessageUpdate,
    WaitStarted,
)
from turnstream.protocol.limits import MAX_IMAGE_BYTES, MAX_IMAGES, MAX_UPLOADS_BYTES
from turnstream.protocol.messages import IMAGE_TYPES, INCOMPLETE_WORDS, File, ImageContent
from turnstream.protocol.wire import encode

_ABORT_TIMEOUT_S = 5


def declare_run(parser: ArgumentParser) -> None:
    parser.add_argument("prompt", type=text_or_stdin, metavar="PROMPT", help="the text, or - to read standard input")
    parser.add_argument(
        "--image", type=_image, action="append", default=[], metavar="FILE", help="send an image too; may be repeated"
    )
    parser.add_argument(
        "--file", type=_file, action="append", default=[], metavar="FILE", help="send a PDF or text; may be repeated"
    )
    parser.add_argument("--events", action="store_true", help="print the run's events as they happen")
    add_conversation_options(parser, json_help="print the outcome, or with --events each event, as JSON")
    parser.set_defaults(handler=run)


async def run(args: Namespace) -> int:
    if len(args.image) > MAX_IMAGES:
        raise CommandError("too_large", f"A prompt takes up to {MAX_IMAGES} images. Send fewer.")
    streams_answer = sys.stdout.isatty() and not (args.events or args.json)
    show: Callable[[AnyEvent], None] | None = None
    if args.events:
        show = _as_on_the_wire(event_printer(as_json=args.json))
    elif streams_answer:
        show = Transcript(Screen()).show_event

    async with conversation(args) as session:
        finished = await _run_to_the_end(session, args, show)
        if args.json and not args.events:
            print_json(finished.raw)
        elif show is None and finished.outcome == "completed":
            Screen().line(finished.text or "" if finished.output is None else encode(finished.output).decode())
    if finished.outcome != "completed":
        note(finished.error_message or f"The run was {finished.outcome}.")
        return 1
    if finished.incomplete:
        note(INCOMPLETE_WORDS.get(finished.incomplete, "The answer is incomplete."))
    if streams_answer and not args.session:
        note(f"Continue with --session {session.id}")
    return 0


async def _run_to_the_end(session: Session, args: Namespace, show: Callable[[AnyEvent], None] | None) -> InputFinished:
    accepted = finished = None
    stream = session.stream(Input(args.prompt, images=args.image, files=args.file), controls=run_controls(args))
    try:
        async with aclosing(stream):
            async for event in stream:
                if isinstance(event, InputAccepted):
                    accepted = accepted or event
                elif isinstance(event, InputFinished) and accepted and accepted.message.input_id in event.input_ids:
                    finished = event
                elif isinstance(event, ApprovalRequested):
                    answer = f"turnstream approvals {session.id} --allow {event.approval_id}"
                    note(f"Waiting for approval of {approval_text(event)}. Give it with `{answer}`, or use --deny.")
                elif isinstance(event, WaitStarted) and event.kind != "agent":
                    answer = f"turnstream resolve {session.id} {event.wait_id} TEXT"
                    note(f"Waiting: {wait_text(event)}. Answer with `{answer}`.")
                elif isinstance(event, ContextWithheld) and not show:
                    note(withheld_notice(event))
                elif isinstance(event, FileWritten) and not show and (notice := output_notice(event)):
                    note(notice)
                if show:
                    show(event)
    except (asyncio.CancelledError, BrokenPipeError):
        # Otherwise the run, being durable, would go on with nobody to read its answer.
        if accepted and not finished:
            with suppress(CommandError, TimeoutError):
                await asyncio.wait_for(session.abort(run_id=accepted.run_id), _ABORT_TIMEOUT_S)
        raise
    if finished is None:
        raise CommandError("not_found", f"The session {session.id} was deleted during the run.")
    return finished


def _as_on_the_wire(show: Callable[[dict[str, object]], None]) -> Callable[[AnyEvent], None]:
    def show_fields(event: AnyEvent) -> None:
        fields = dict(event.raw)
        if isinstance(event, MessageUpdate):
            fields.pop("message", None)  # The client adds it.
        show(fields)

    return show_fields


def _image(text: str) -> ImageContent:
    path = existing_file(text)
    mimetypes.add_type("image/webp", ".webp")  # Python knows it from 3.13.
    mime_type = mimetypes.guess_type(path)[0]
    if mime_type not in IMAGE_TYPES:
        raise ArgumentTypeError(f"{text} is not named as a PNG, JPEG, GIF or WebP image")
    return ImageContent(data=base64.b64encode(_read(text, MAX_IMAGE_BYTES)).decode(), mime_type=mime_type)


def _file(text: str) -> File:
    file = File.of(text, _read(text, MAX_UPLOADS_BYTES))
    try:
        validate_files([file], MAX_UPLOADS_BYTES)
    except CommandError as error:
        raise ArgumentTypeError(error.message) from None
    return file


def _read(text: str, max_bytes: int) -> bytes:
    try:
        with existing_file(text).open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise ArgumentTypeError(f"cannot read {text}: {error.strerror}") from None
    if not 0 < len(data) <= max_bytes:
        raise ArgumentTypeError(f"{text} is {f'larger than {max_bytes:,} bytes' if data else 'empty'}")
    return data
