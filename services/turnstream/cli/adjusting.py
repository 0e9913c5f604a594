"""`turnstream set` and `request`."""

import sys
from argparse import ArgumentParser, Namespace

from turnstream.cli.hosting import service
from turnstream.cli.options import add_common_options, json_object, session_id, whole_number
from turnstream.cli.terminal import Screen, print_json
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
