"""`turnstream memory`, which gives the id that the other commands take."""

from argparse import ArgumentParser, Namespace

from turnstream.cli.hosting.services import service
from turnstream.cli.options import add_common_options
from turnstream.cli.output.terminal import print_json


def declare_memory(parser: ArgumentParser) -> None:
    parser.epilog = "A memory that does not exist yet is made. `turnstream sessions --memories` lists those that do."
    parser.add_argument("name", metavar="NAME", help="whose it is: the value of the agent's `memory` key or function")
    parser.add_argument("--tenant", metavar="NAME", help="that of the sessions which share it")
    add_common_options(parser)
    parser.set_defaults(handler=open_memory)


async def open_memory(args: Namespace) -> None:
    async with service(args) as client:
        memory = await client.open_memory(args.name, tenant=args.tenant)
    if args.json:
        print_json({"sessionId": memory.id, "created": memory.created})
    else:
        print(memory.id)
