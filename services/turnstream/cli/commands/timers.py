"""`turnstream timers`, `schedule` and `unschedule`."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import AsyncIterator

from turnstream.cli.hosting.services import service
from turnstream.cli.options import add_common_options, iso_time, session_id, text_or_stdin
from turnstream.cli.output.terminal import Screen, note, one_line, print_json
from turnstream.cli.output.transcript import local_time, timer_text
from turnstream.client import Client
from turnstream.protocol.errors import CommandError
from turnstream.protocol.events import TimerSet

_UNITS_S = {"": 1, "s": 1, "m": 60, "h": 3_600, "d": 86_400}


def declare_timers(parser: ArgumentParser) -> None:
    parser.add_argument("session", type=session_id, nargs="?", metavar="SESSION", help="default: every session")
    add_common_options(parser, json_help="print one JSON object a timer")
    parser.set_defaults(handler=list_timers)


async def list_timers(args: Namespace) -> None:
    screen, found = Screen(), False
    async with service(args) as client:
        async for timer in _timers(client, args.session):
            found = True
            if args.json:
                print_json(timer.raw)
            else:
                screen.line(f"{timer.session_id}  {timer_text(timer)}")
    if not found and not args.json:
        note("No timer is set.")


async def _timers(client: Client, session_id: str | None) -> AsyncIterator[TimerSet]:
    timed = [session_id] if session_id else [info.session_id async for info in client.sessions() if info.next_timer_at]
    for each in timed:
        for timer in (await (await client.open_session(each)).get_state()).timers:
            yield timer


def declare_schedule(parser: ArgumentParser) -> None:
    parser.add_argument("session", type=session_id, metavar="SESSION")
    parser.add_argument("timer", metavar="TIMER", help="a name of your choice; a timer of that name is replaced")
    parser.add_argument("message", type=text_or_stdin, metavar="TEXT", help="the prompt, or - to read standard input")
    when = parser.add_mutually_exclusive_group(required=True)
    when.add_argument("--at", type=iso_time, metavar="TIME", help="such as 2030-01-31T09:00; local if it has no offset")
    when.add_argument("--after", type=_duration_s, metavar="DURATION", help="such as 90s, 15m, 2h or 3d")
    when.add_argument("--cron", metavar="LINE", help="five fields, such as '0 9 * * MON'")
    parser.add_argument("--timezone", metavar="ZONE", help="of --cron, such as Europe/Berlin; default: UTC")
    parser.add_argument("--cancel-on-input", action="store_true", help="cancel it when the session gets a message")
    parser.add_argument("--actor", metavar="NAME", help="whose message it is")
    add_common_options(parser)
    parser.set_defaults(handler=schedule)


async def schedule(args: Namespace) -> None:
    async with service(args) as client:
        scheduled = await (await client.open_session(args.session)).schedule(
            args.timer,
            args.message,
            at=args.at,
            after_s=args.after,
            cron=args.cron,
            timezone=args.timezone,
            cancel_on_input=args.cancel_on_input,
            actor=args.actor,
        )
    if args.json:
        print_json(scheduled.raw)
    else:
        print(f"Due at {local_time(scheduled.due_at)}.")


def declare_unschedule(parser: ArgumentParser) -> None:
    parser.add_argument("session", type=session_id, metavar="SESSION")
    parser.add_argument("timer", metavar="TIMER", help="as `turnstream timers` lists it")
    add_common_options(parser)
    parser.set_defaults(handler=unschedule)


async def unschedule(args: Namespace) -> None:
    async with service(args) as client:
        session = await client.open_session(args.session)
        # The command itself takes any name, which would hide a typing mistake.
        if all(timer.timer_id != args.timer for timer in (await session.get_state()).timers):
            raise CommandError("not_found", f"No timer {args.timer[:80]!r} is set. `turnstream timers` lists them.")
        await session.unschedule(args.timer)
    if args.json:
        print_json({"sessionId": session.id, "timerId": args.timer})
    else:
        Screen().line(f"Cancelled {one_line(args.timer)}.")


def _duration_s(text: str) -> float:
    if not (match := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)([smhd]?)", text)):
        raise ArgumentTypeError(f"{text[:80]!r} is not a duration such as 90s, 15m, 2h or 3d")
    return float(match[1]) * _UNITS_S[match[2]]
