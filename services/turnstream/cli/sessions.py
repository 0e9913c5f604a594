"""`turnstream sessions`, `show`, `tail`, `fork` and `delete`."""

from argparse import ArgumentParser, Namespace
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import get_args

from turnstream.cli.hosting import service
from turnstream.cli.options import add_common_options, connected, iso_time, json_object, session_id, whole_number
from turnstream.cli.terminal import Screen, note, one_line, print_json, print_table
from turnstream.cli.transcript import (
    Transcript,
    approval_text,
    event_printer,
    local_time,
    timer_text,
    wait_text,
    withheld_text,
)
from turnstream.client import Client
from turnstream.client.nats_py import flush
from turnstream.protocol.commands import ListSessions, Order, RunOutcome, Status, WaitedFor
from turnstream.protocol.errors import CommandError
from turnstream.protocol.messages import Message
from turnstream.protocol.replies import SessionInfo, SessionState
from turnstream.protocol.subjects import Subjects
from turnstream.protocol.wire import JsonObject, parse_object

_TAIL_EVENTS = 10


def declare_sessions(parser: ArgumentParser) -> None:
    parser.add_argument("--agent", metavar="NAME", help="only this agent's")
    parser.add_argument("--key", help="only the one created with this key, within --tenant")
    parser.add_argument("--tenant", metavar="NAME", help="only this tenant's")
    parser.add_argument("--status", choices=get_args(Status), metavar="STATUS", help="only those that are %(choices)s")
    parser.add_argument("--search", metavar="TEXT", help="only those with this in their name, key or id, in any case")
    parser.add_argument(
        "--metadata", type=json_object, metavar="JSON", help="""only those with these values, as in '{"order": 4711}'"""
    )
    parser.add_argument(
        "--last-outcome", choices=get_args(RunOutcome), metavar="OUTCOME", help="how the last run ended: %(choices)s"
    )
    parser.add_argument(
        "--waiting",
        nargs="?",
        const=True,
        choices=get_args(WaitedFor),
        metavar="KIND",
        help="only those that wait: for anything, or for one of %(choices)s",
    )
    parser.add_argument("--parent", type=session_id, metavar="SESSION", help="only this session's forks")
    parser.add_argument("--spawned-by", type=session_id, metavar="SESSION", help="only this session's sub-agents")
    parser.add_argument("--updated-after", type=iso_time, metavar="TIME", help="such as 2030-01-31 or 2030-01-31T09:00")
    parser.add_argument("--order", choices=get_args(Order), help="which time comes newest first; default: created")
    parser.add_argument("--limit", type=whole_number, default=50, metavar="N", help="default: 50; 0 lists all")
    add_common_options(parser, json_help="print one JSON object a session")
    parser.set_defaults(handler=list_sessions)


async def list_sessions(args: Namespace) -> None:
    rows, count = [], 0
    filters = {name: value for name, value in vars(args).items() if name in ListSessions.__struct_fields__}
    del filters["limit"]
    async with service(args) as client, aclosing(client.sessions(**filters)) as sessions:
        async for info in sessions:
            if args.limit and count == args.limit:
                note(f"These are the newest {count:,}. --limit 0 lists all.")
                break
            count += 1
            if args.json:
                print_json(info.raw)
            else:
                if info.unreadable:
                    note(f"{info.session_id} is unreadable: {one_line(info.unreadable)}")
                rows.append(_row(info))
    if rows:
        print_table(("SESSION", "AGENT", "STATUS", "EVENTS", "UPDATED", "NAME"), rows)
    elif not args.json:
        note("No sessions found.")


def _row(info: SessionInfo) -> tuple[object, ...]:
    if info.unreadable:
        return (info.session_id, info.agent, "unreadable", "", "", "")
    label = one_line(info.name or info.key or "", 60)
    return (info.session_id, info.agent, _status(info), info.head, local_time(info.updated_at), label)


def declare_show(parser: ArgumentParser) -> None:
    parser.add_argument("session", type=session_id, metavar="SESSION")
    parser.add_argument("--seq", type=whole_number, metavar="N", help="as it was at this event")
    parser.add_argument("--events", action="store_true", help="print its logged events instead")
    add_common_options(parser)
    parser.set_defaults(handler=show)


async def show(args: Namespace) -> None:
    async with service(args) as client:
        if args.events:
            show_event = event_printer(as_json=args.json)
            async for event in client.read_events(args.session, through=args.seq):
                show_event(event)
            return
        session = await client.open_session(args.session)
        if args.seq is None:
            state, messages = await session.get_state(), await session.messages()
        else:
            view = await session.inspect(args.seq)
            state, messages = view.state, view.messages
    if args.json:
        print_json({"state": state.raw, "messages": [message.raw for message in messages]})
    else:
        _print_session(state, messages)


def _print_session(state: SessionState, messages: list[Message]) -> None:
    screen = Screen()
    facts = [
        ("session", state.session_id),
        ("name", state.name),
        ("key", state.key),
        ("tenant", state.tenant),
        ("agent", state.agent),
        ("model", state.model),
        ("status", _status(state)),
        ("fork of", state.parent and f"{state.parent.session_id} at {state.parent.seq}"),
        ("child of", state.spawned_by and state.spawned_by.session_id),
        ("seq", state.seq),
        ("hash", state.hash),
        ("tokens", f"{state.usage.total_tokens:,}"),
        ("cost", state.usage.cost and f"{state.usage.cost:,.4f}"),
        *(("queued", text) for text in state.steering + state.follow_up),
        *(("approval", f"{each.approval_id} {approval_text(each)}") for each in state.pending_approvals),
        *(("waiting", f"{each.wait_id} {wait_text(each)}") for each in state.waits),
        *(("timer", timer_text(each)) for each in state.timers),
        *(("withheld", withheld_text(each)) for each in state.withheld or ()),
    ]
    for name, value in facts:
        if value:
            screen.line(f"{name:<9}{one_line(str(value))}", "dim")
    screen.line()
    transcript = Transcript(screen)
    for message in messages:
        transcript.show_message(message)


def _status(session: SessionInfo | SessionState) -> str:
    return "closed" if session.closed else session.status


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
    async for message in subscription.messages:
        with suppress(CommandError):  # Anyone can publish here.
            if {"type", "sessionId"} <= (event := parse_object(message.data)).keys():
                yield event
    raise CommandError("unavailable", "The connection to NATS is closed. Check the server's log.")


def declare_fork(parser: ArgumentParser) -> None:
    parser.add_argument("session", type=session_id, metavar="SESSION")
    parser.add_argument("--seq", type=whole_number, metavar="N", help="the boundary to fork at; default: the head")
    add_common_options(parser)
    parser.set_defaults(handler=fork)


async def fork(args: Namespace) -> None:
    async with service(args) as client:
        created = await client.request("fork", {} if args.seq is None else {"seq": args.seq}, args.session)
    if args.json:
        print_json({"sessionId": created["sessionId"]})
    else:
        print(created["sessionId"])


def declare_restore_withheld(parser: ArgumentParser) -> None:
    parser.add_argument("session", type=session_id, metavar="SESSION")
    add_common_options(parser)
    parser.set_defaults(handler=restore_withheld)


async def restore_withheld(args: Namespace) -> None:
    async with service(args) as client:
        done = await client.request("restore_withheld", {}, args.session)
    if args.json:
        print_json({"seq": done["seq"]})
    else:
        print("Nothing is withheld from any model now.")


def declare_delete(parser: ArgumentParser) -> None:
    parser.add_argument("session", type=session_id, metavar="SESSION")
    parser.add_argument("--include-forks", action="store_true", help="erase its forks too, which hold copies")
    add_common_options(parser)
    parser.set_defaults(handler=delete)


async def delete(args: Namespace) -> None:
    async with service(args) as client:
        await client.request("delete", {"includeForks": args.include_forks, "wait": True}, args.session)
    if args.json:
        print_json({"sessionId": args.session, "deleted": True})
    else:
        print(f"Deleted {args.session}.")
