"""The commands that read sessions: `turnstream sessions`, `show` and `request`."""

import sys
from argparse import ArgumentParser, Namespace
from contextlib import aclosing
from typing import Any, get_args

from turnstream.cli.hosting.services import service
from turnstream.cli.options import add_common_options, iso_time, json_object, session_id, whole_number
from turnstream.cli.output.terminal import Screen, note, one_line, print_json, print_table
from turnstream.cli.output.transcript import (
    Transcript,
    approval_text,
    event_printer,
    local_time,
    timer_text,
    wait_text,
    withheld_text,
)
from turnstream.protocol.commands import ListSessions, Order, RunOutcome, Status, WaitedFor
from turnstream.protocol.messages import Message
from turnstream.protocol.replies import SessionInfo, SessionState


def add_filters(parser: ArgumentParser) -> None:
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


def filters_in(args: Namespace) -> dict[str, Any]:
    """The filters that were given, as keywords of `Client.sessions`."""
    names = set(ListSessions.__struct_fields__) - {"limit"}
    return {name: value for name, value in vars(args).items() if name in names and value is not None}


def declare_sessions(parser: ArgumentParser) -> None:
    add_filters(parser)
    parser.add_argument("--memories", action="store_true", help="list memories instead; --key is then a name")
    parser.add_argument("--limit", type=whole_number, default=50, metavar="N", help="default: 50; 0 lists all")
    add_common_options(parser, json_help="print one JSON object a session")
    parser.set_defaults(handler=list_sessions)


async def list_sessions(args: Namespace) -> None:
    rows, count = [], 0
    async with service(args) as client, aclosing(client.sessions(**filters_in(args))) as sessions:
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


def declare_request(parser: ArgumentParser) -> None:
    parser.add_argument("session", type=session_id, metavar="SESSION")
    parser.add_argument("seq", type=whole_number, metavar="SEQ", help="that of the answer's message_end")
    add_common_options(parser)
    parser.set_defaults(handler=print_request)


async def print_request(args: Namespace) -> None:
    async with service(args) as client:
        reply = await client.request("get_request", {"seq": args.seq}, args.session)
    if args.json:
        print_json(reply)
    elif sys.stdout.isatty():
        Screen().line(reply["body"])
    else:  # Exactly the bytes, so that their hash can be checked.
        sys.stdout.buffer.write(reply["body"].encode())
