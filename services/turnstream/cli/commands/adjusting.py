"""The commands that change one session: `turnstream set`, `fork`, `restore-withheld` and `delete`."""

from argparse import ArgumentParser, Namespace

from turnstream.cli.hosting.services import service
from turnstream.cli.options import add_common_options, json_object, session_id, whole_number
from turnstream.cli.output.terminal import print_json
from turnstream.protocol.errors import CommandError


def declare_set(parser: ArgumentParser) -> None:
    parser.add_argument("session", type=session_id, metavar="SESSION")
    parser.add_argument("--agent", metavar="NAME", help="move the idle session to this agent")
    parser.add_argument("--metadata", type=json_object, metavar="JSON", help="merge these keys; null removes one")
    parser.add_argument("--instructions", metavar="TEXT", help="follow the agent's own with these; empty clears them")
    add_common_options(parser)
    parser.set_defaults(handler=set_fields)


async def set_fields(args: Namespace) -> None:
    given = {
        name: value for name in ("agent", "metadata", "instructions") if (value := getattr(args, name)) is not None
    }
    if not given:
        raise CommandError("invalid_request", "There is nothing to set. Give --agent, --metadata or --instructions.")
    async with service(args) as client:
        for name, value in given.items():
            done = await client.request(f"set_{name}", {name: value}, args.session)
            if not args.json:
                print(f"Set the {name}.")
    if args.json:
        print_json({"seq": done["seq"]})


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
