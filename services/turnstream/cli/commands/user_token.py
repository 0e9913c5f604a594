"""`turnstream user-token`."""

from argparse import ArgumentParser, Namespace

from turnstream.cli.options import whole_number
from turnstream.cli.output.terminal import print_json
from turnstream.gateway.access.tokens import SECRET_VARIABLE, read_secret
from turnstream.gateway.access.user_tokens import mint
from turnstream.protocol.http import DEFAULT_TOKEN_TTL_S


def declare_user_token(parser: ArgumentParser) -> None:
    parser.epilog = f"It signs with ${SECRET_VARIABLE}, and needs no server."
    parser.add_argument("user", metavar="USER")
    parser.add_argument("--agent", action="append", metavar="NAME", help="may be repeated; default: default")
    parser.add_argument("--tenant", metavar="NAME", help="the tenant of the user's chats")
    parser.add_argument("--allow", action="append", choices=["approve"], help="let the user answer approvals")
    parser.add_argument("--view", choices=["chat", "full"], help="show the conversation alone, or errors' text too")
    parser.add_argument(
        "--ttl", type=whole_number, default=DEFAULT_TOKEN_TTL_S, metavar="SECONDS", help="default: %(default)s"
    )
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")
    parser.set_defaults(handler=user_token)


async def user_token(args: Namespace) -> None:
    claims = {"user": args.user, "agents": args.agent or ["default"], "tenant": args.tenant}
    minted = mint(read_secret(), claims | {"allow": args.allow, "view": args.view, "ttlS": args.ttl})
    if args.json:
        print_json(minted)
    else:
        print(minted.token)
