"""`turnstream tail`."""

from argparse import ArgumentParser, Namespace
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from turnstream.bus.nats_py import flush
from turnstream.cli.hosting.services import service
from turnstream.cli.options import add_common_options, connected, session_id, whole_number
from turnstream.cli.output.terminal import note
from turnstream.cli.output.transcript import event_printer
from turnstream.client import Client
from turnstream.protocol.errors import CommandError
from turnstream.protocol.subjects import Subjects
from turnstream.protocol.wire import JsonObject, parse_object

_TAIL_EVENTS = 10


def declare_tail(parser: ArgumentParser) -> None:
    parser.add_argument("session", type=session_id, nargs="?", metavar="SESSION", help="default: every session")
    parser.add_argument(
        "--after", type=whole_number, metavar="SEQ", help=f"begin past this event; default: the last {_TAIL_EVENTS}"
    )
    add_common_options(parser, json_help="print one JSON object an event")
    parser.set_defaults(handler=tail)


async def tail(args: Namespace) -> None:
    if args.after is not None and not args.session:
        raise CommandError("invalid_request", "--after counts the events of one session. Name the session.")
    show_event = event_printer(as_json=args.json, name_sessions=not args.session)
    async with (
        (service if args.session else connected)(args) as client,
        aclosing(_one_session(client, args.session, args.after) if args.session else _every_session(client)) as events,
    ):
        async for event in events:
            show_event(event)


async def _one_session(client: Client, session_id: str, after: int | None) -> AsyncGenerator[JsonObject, None]:
    if after is None:
        after = max(0, (await client.request("get_state", session_id=session_id))["seq"] - _TAIL_EVENTS)
    async with aclosing(client.follow(session_id, after)) as events:
        async for event in events:
            yield event


async def _every_session(client: Client) -> AsyncGenerator[JsonObject, None]:
    subscription = await client.nc.subscribe(Subjects(client.namespace).live())
    await flush(client.nc)
    note(f"Following every session in the namespace {client.namespace}.")
    reconnects = client.nc.stats["reconnects"]
    async for message in subscription.messages:
        if reconnects != client.nc.stats["reconnects"]:
            reconnects = client.nc.stats["reconnects"]
            note("NATS is back. What happened meanwhile is not shown here: `turnstream tail SESSION` has it.")
        with suppress(CommandError):  # Anyone can publish here.
            if {"type", "sessionId"} <= (event := parse_object(message.data)).keys():
                yield event
    raise CommandError("unavailable", "The connection to NATS is closed. Check the server's log.")
