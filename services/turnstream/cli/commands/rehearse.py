"""`turnstream rehearse`."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from asyncio import CancelledError
from contextlib import AsyncExitStack, aclosing
from pathlib import Path
from typing import Any

from turnstream.cli.commands.sessions import add_filters, filters_in
from turnstream.cli.files import written_whole
from turnstream.cli.hosting.services import load, service
from turnstream.cli.options import add_common_options, config_path, connected, named_server, whole_number
from turnstream.cli.output.rehearsal import print_report
from turnstream.cli.output.rehearsal_page import report_page
from turnstream.cli.output.terminal import Progress, note, print_json
from turnstream.client import Client, Session
from turnstream.protocol.errors import ConfigError
from turnstream.rehearsal import Rehearsal
from turnstream.rehearsal.running import sources_of


def declare_rehearse(parser: ArgumentParser) -> None:
    parser.add_argument(
        "exports", nargs="*", type=_export, metavar="EXPORT", help="exported sessions, or folders of .jsonl files"
    )
    parser.add_argument("--max-cost", type=float, metavar="AMOUNT", help="stop once the calls have cost this much")
    parser.add_argument("--judge", metavar="MODEL", help="also compare texts, by asking this model")
    parser.add_argument("--twice", action="store_true", help="ask two times, to tell noise from change")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write the whole report as one page")
    parser.add_argument(
        "--inspector",
        type=_web_address,
        default="http://127.0.0.1:8080",
        metavar="URL",
        help="where that page's links lead; default: %(default)s",
    )
    parser.add_argument("--limit", type=whole_number, default=0, metavar="N", help="only the newest N sessions")
    add_filters(parser)
    add_common_options(parser, json_help="print the report as one JSON object")
    parser.set_defaults(handler=rehearse)


async def rehearse(args: Namespace) -> int:
    if not config_path(args):
        raise ConfigError("There is no turnstream.toml here. Give the changed agent's file with --config.")
    if args.exports and (filters_in(args) or args.limit):
        raise ConfigError("Filters and --limit choose among a server's sessions. Give them, or exports, but not both.")
    rehearsal = Rehearsal(load(args), judge=args.judge, twice=args.twice, max_cost=args.max_cost)
    interruption = None
    async with AsyncExitStack() as stack:
        client = None
        if not args.exports:
            # An api service also fires timers and archives sessions, so none is started on a deployment's server.
            connect = connected if named_server(args) else service
            client = await stack.enter_async_context(connect(args))
        # Opened now, so that a wrong path is found before anything is spent.
        page = stack.enter_context(written_whole(args.html)) if args.html else None
        try:
            await _perform(rehearsal, client, args)
        except CancelledError as cancelled:
            interruption = cancelled
        report = rehearsal.finish()
        if page:
            page.write(report_page(report, args.inspector, judged=bool(args.judge)).encode())
    if args.json:
        print_json(report)
    else:
        print_report(report, judged=bool(args.judge))
    if interruption:
        raise interruption
    return 0 if report.ok else 1


async def _perform(rehearsal: Rehearsal, client: Client | None, args: Namespace) -> None:
    sources, waiting = sources_of(args.exports), list[Session]()
    if client:
        filters = filters_in(args)
        chosen = await _listed(client, filters, args.limit)
        sources += chosen.values()
        if args.limit or args.updated_after:  # A deploy also meets the approval that has waited for a month.
            older = await _listed(client, {"waiting": True} | filters | {"updated_after": None})
            waiting = [session for session in older.values() if session.id not in chosen]
    with Progress("Reading", "sessions") as progress:
        await rehearsal.read(sources, waiting, progress)
    judging = ", and the judge's for texts that differ" if args.judge else ""
    note(f"Making {rehearsal.planned_calls:,} model calls{judging}. Sessions: {len(sources):,}. Ctrl-C stops early.")
    with Progress("Rehearsing", "answers") as progress:
        await rehearsal.run(progress)


async def _listed(client: Client, filters: dict[str, Any], limit: int = 0) -> dict[str, Session]:
    found = {}
    async with aclosing(client.sessions(**filters)) as sessions:
        async for info in sessions:
            found[info.session_id] = Session(client._requester, info.session_id)
            if len(found) == limit:
                break
    return found


def _export(text: str) -> Path:
    if not (Path(text).is_file() or Path(text).is_dir()):
        raise ArgumentTypeError(f"there is no file or folder {text}; `turnstream export SESSION -o FILE` makes one")
    return Path(text)


def _web_address(text: str) -> str:
    if not text.startswith(("http://", "https://")):
        raise ArgumentTypeError(f"{text[:80]!r} does not begin with http:// or https://")
    return text.rstrip("/")
