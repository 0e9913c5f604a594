"""`turnstream rate`."""

from argparse import ArgumentParser, Namespace

from turnstream.cli.commands.approvals import add_actor_option
from turnstream.cli.hosting.services import service
from turnstream.cli.options import add_common_options, json_value, session_id
from turnstream.cli.output.terminal import print_json


def declare_rate(parser: ArgumentParser) -> None:
    parser.add_argument("session", type=session_id, metavar="SESSION")
    parser.add_argument("input", metavar="INPUT", help="the id of the input that was answered")
    parser.add_argument("score", type=json_value, metavar="SCORE", help="from -1 (bad) to 1 (good)")
    parser.add_argument("--comment", metavar="TEXT", help="what was good or bad")
    add_actor_option(parser, "who rates")
    add_common_options(parser)
    parser.set_defaults(handler=rate)


async def rate(args: Namespace) -> None:
    rating = {"inputId": args.input, "score": args.score, "comment": args.comment, "actor": args.actor or None}
    async with service(args) as client:
        done = await client.request("rate", rating, args.session)
    if args.json:
        print_json({"seq": done["seq"]})
    else:
        print("Rated.")
