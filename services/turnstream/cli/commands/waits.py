"""`turnstream waits`, `resolve` and `retry`."""

from argparse import ArgumentParser, Namespace
from collections.abc import AsyncIterator

from turnstream.cli.commands.approvals import add_actor_option, note_if_unhosted
from turnstream.cli.hosting.services import service
from turnstream.cli.options import add_common_options, json_value, session_id, text_or_stdin
from turnstream.cli.output.terminal import Screen, note, print_json
from turnstream.cli.output.transcript import expiry_text, wait_text
from turnstream.client import Client
from turnstream.protocol.events import WaitStarted


def declare_waits(parser: ArgumentParser) -> None:
    parser.add_argument("session", type=session_id, nargs="?", metavar="SESSION", help="default: every session")
    add_common_options(parser, json_help="print one JSON object a wait")
    parser.set_defaults(handler=list_waits)


async def list_waits(args: Namespace) -> None:
    screen, found = Screen(), False
    async with service(args) as client:
        async for wait in _open_waits(client, args.session):
            found = True
            if args.json:
                print_json(wait.raw)
            else:
                screen.line(f"{wait.session_id}  {wait.wait_id}  {wait.kind}  {wait_text(wait)}{expiry_text(wait)}")
    if not found and not args.json:
        note("No call is waiting. `turnstream approvals` lists those that need an approval.")


async def _open_waits(client: Client, session_id: str | None) -> AsyncIterator[WaitStarted]:
    waiting = [session_id] if session_id else [info.session_id async for info in client.sessions(waiting=True)]
    for each in waiting:
        for wait in (await (await client.open_session(each)).get_state()).waits:
            if session_id or wait.kind == "agent" or not wait.child_id:  # A child's question is listed once.
                yield wait


def declare_resolve(parser: ArgumentParser) -> None:
    parser.add_argument("session", type=session_id, metavar="SESSION")
    parser.add_argument("wait", metavar="WAIT", help="as `turnstream waits` lists it")
    parser.add_argument("content", type=text_or_stdin, metavar="TEXT", help="the result, or - to read standard input")
    parser.add_argument("--error", action="store_true", help="tell the model that the call failed")
    parser.add_argument("--details", type=json_value, metavar="JSON", help="for programs; the model does not see it")
    add_actor_option(parser, "who gives the result")
    add_common_options(parser)
    parser.set_defaults(handler=resolve)


async def resolve(args: Namespace) -> None:
    async with service(args) as client:
        session = await client.open_session(args.session)
        await session.resolve(args.wait, args.content, details=args.details, is_error=args.error, actor=args.actor)
        if args.json:
            print_json({"sessionId": session.id, "waitId": args.wait})
        else:
            Screen().line(f"Resolved {args.wait}.")
        await note_if_unhosted(client, session)


def declare_retry(parser: ArgumentParser) -> None:
    parser.add_argument("session", type=session_id, metavar="SESSION")
    add_common_options(parser)
    parser.set_defaults(handler=retry)


async def retry(args: Namespace) -> None:
    async with service(args) as client:
        session = await client.open_session(args.session)
        accepted = await session.retry()
        if args.json:
            print_json(accepted.raw)
        else:
            print(f"The run goes on. Follow it with `turnstream tail {session.id}`.")
        await note_if_unhosted(client, session)
