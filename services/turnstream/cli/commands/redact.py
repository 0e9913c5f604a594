"""`turnstream redact`. The text comes from standard input, so that it stays out of the shell's history."""

import getpass
import sys
from argparse import ArgumentParser, Namespace
from typing import Any

from turnstream.cli.commands.sessions import add_filters, filters_in
from turnstream.cli.hosting.services import service
from turnstream.cli.options import add_common_options, session_id, whole_number
from turnstream.cli.output.terminal import Progress, Screen, note, one_line, print_json
from turnstream.client import Client, Session
from turnstream.protocol.errors import CommandError
from turnstream.protocol.replies import RedactedSession

_MAX_FAILURES = 20


def declare_redact(parser: ArgumentParser) -> None:
    parser.epilog = (
        "Without --seq or --path, the text is read from standard input. This cannot be undone. "
        "If it is interrupted, run it again."
    )
    parser.add_argument("session", type=session_id, nargs="?", metavar="SESSION", help="or give filters, or --all")
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--seq", type=whole_number, metavar="N", help="erase the content of this message")
    what.add_argument("--path", help="erase every version of this file")
    parser.add_argument("--replacement", default="[redacted]", metavar="TEXT", help="default: %(default)s")
    parser.add_argument("--actor", metavar="NAME", help="who asks for it, for the log")
    parser.add_argument("--reason", metavar="TEXT", help="why, for the log")
    parser.add_argument("--all", action="store_true", help="every session and every memory")
    add_filters(parser)
    parser.add_argument("--memories", action="store_const", const=True, help="select memories, and not sessions")
    add_common_options(parser)
    parser.set_defaults(handler=redact)


async def redact(args: Namespace) -> None:
    filters = filters_in(args)
    if bool(args.session) + bool(filters) + args.all != 1:
        raise CommandError("invalid_request", "Give one of these: a session, filters such as --tenant, or --all.")
    if any(value in ("", {}) for value in filters.values()):
        raise CommandError("invalid_request", "An empty filter might select every session. Give it a value.")
    if args.seq is not None and not args.session:
        raise CommandError("invalid_request", "A seq belongs to one session. Name that session.")
    redaction = _Redaction(args, _read_text() if args.seq is None and args.path is None else None)
    try:
        async with service(args) as client:
            if args.session:
                await redaction.apply(client, args.session)
            else:
                await redaction.apply_to_all(client, filters)
    finally:
        if not args.json:
            redaction.show()
    if args.json:
        kept = sorted({name for names in redaction.kept.values() for name in names})
        print_json({"sessions": [one.raw for one in redaction.changed], "kept": kept, "keptIn": redaction.kept})
    elif not redaction.changed:
        Screen().line(f"Nothing was found to erase. Sessions searched: {redaction.searched:,}.")


def _read_text() -> str:
    if sys.stdin.isatty():
        return getpass.getpass("The text to erase (it is not shown): ")
    data = sys.stdin.buffer.read()
    try:
        text = data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    except UnicodeDecodeError:
        raise CommandError("invalid_request", "Standard input is not in UTF-8. Save the text as UTF-8.") from None
    return text.strip("\r\n")


class _Redaction:
    def __init__(self, args: Namespace, text: str | None) -> None:
        self._args, self._text = args, text
        self.changed: list[RedactedSession] = []
        self.kept: dict[str, list[str]] = {}  # By session.
        self.searched = 0

    async def apply(self, client: Client, session: str) -> None:
        args = self._args
        done = await Session(client._requester, session).redact(
            self._text, seq=args.seq, path=args.path, replacement=args.replacement, actor=args.actor, reason=args.reason
        )
        self.changed += done.sessions
        self.kept |= {session: done.kept} if done.kept else {}
        self.searched += 1

    async def apply_to_all(self, client: Client, filters: dict[str, Any]) -> None:
        """All are listed first, since a redaction changes what filters match. It goes on past a failure."""
        listings = [filters] if filters else [{}, {"memories": True}]
        session_ids = [info.session_id for one in listings async for info in client.sessions(**one)]
        failures = []
        with Progress("Redacting", "sessions") as progress:
            for done, one in enumerate(reversed(session_ids), 1):
                try:
                    await self.apply(client, one)
                except CommandError as error:
                    if error.code in ("invalid_request", "too_large"):
                        raise
                    if error.code != "not_found":
                        failures.append(f"{one} is left: {error.message}")
                        if len(failures) >= _MAX_FAILURES:
                            break
                progress(done, len(session_ids))
        if failures:
            raise CommandError("unavailable", f"Failures: {len(failures):,}. {failures[0]} Then run this again.")

    def show(self) -> None:
        for one in self.changed:
            Screen().line(f"{one.session_id} is redacted. Events changed: {one.events:,}. Files: {one.files:,}.")
        for session, kept in self.kept.items():
            note(f"In {session}, these could not be changed, and may still hold it: {one_line(', '.join(kept))}.")
