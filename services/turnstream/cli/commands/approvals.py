"""`turnstream approvals`."""

import getpass
from argparse import ArgumentParser, Namespace
from collections.abc import AsyncIterator

from turnstream.cli.hosting.services import service
from turnstream.cli.options import add_common_options, json_value, session_id
from turnstream.cli.output.terminal import Screen, note, print_json
from turnstream.cli.output.transcript import approval_text, expiry_text
from turnstream.client import Client, Session
from turnstream.protocol.errors import CommandError
from turnstream.protocol.events import ApprovalRequested


def declare_approvals(parser: ArgumentParser) -> None:
    parser.add_argument("session", type=session_id, nargs="?", metavar="SESSION", help="default: every session")
    answer = parser.add_mutually_exclusive_group()
    answer.add_argument("--allow", metavar="APPROVAL", help="let this call of the session run")
    answer.add_argument("--deny", metavar="APPROVAL", help="refuse it")
    parser.add_argument("--reason", metavar="TEXT", help="why; the model reads the reason for a denial")
    parser.add_argument("--args", type=json_value, metavar="JSON", help="with --allow: run it with these arguments")
    add_actor_option(parser, "who decided")
    add_common_options(parser, json_help="print one JSON object an approval")
    parser.set_defaults(handler=approvals)


def add_actor_option(parser: ArgumentParser, who: str) -> None:
    parser.add_argument("--actor", default=login_name(), metavar="NAME", help=f"{who}; default: your login name")


def login_name() -> str | None:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return None


async def approvals(args: Namespace) -> None:
    answering = args.allow is not None or args.deny is not None
    if answering and not args.session:
        raise CommandError("invalid_request", "Name the session too: `turnstream approvals SESSION --allow APPROVAL`.")
    async with service(args) as client:
        await (_answer if answering else _list)(client, args)


async def _list(client: Client, args: Namespace) -> None:
    screen, found = Screen(), False
    async for approval in _pending(client, args.session):
        found = True
        if args.json:
            print_json(approval.raw)
        else:
            screen.line(
                f"{approval.session_id}  {approval.approval_id}  {approval_text(approval)}{expiry_text(approval)}"
            )
    if not found and not args.json:
        note("Nothing waits for approval.")


async def _pending(client: Client, session_id: str | None) -> AsyncIterator[ApprovalRequested]:
    waiting = [session_id] if session_id else [s.session_id async for s in client.sessions(status="awaiting_approval")]
    for each in waiting:
        for approval in (await (await client.open_session(each)).get_state()).pending_approvals:
            if session_id or not approval.child_id:  # A child's approval is listed once.
                yield approval


async def _answer(client: Client, args: Namespace) -> None:
    allow = args.allow is not None
    approval_id = args.allow if allow else args.deny
    session = await client.open_session(args.session)
    await session.approve(approval_id, allow, actor=args.actor or login_name(), reason=args.reason, args=args.args)
    decision = "approved" if allow else "denied"
    if args.json:
        print_json({"sessionId": session.id, "approvalId": approval_id, "decision": decision})
    else:
        Screen().line(f"{decision.capitalize()} {approval_id}.")
    await note_if_unhosted(client, session)


async def note_if_unhosted(client: Client, session: Session) -> None:
    name = (await session.get_state()).agent
    if any(agent.name == name and not agent.online for agent in await client.agents()):
        note(f"The run goes on when a worker hosts the agent {name}: `turnstream serve` starts one.")
