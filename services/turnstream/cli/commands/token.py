"""`turnstream token`."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace

from turnstream.cli.options import session_id, whole_number
from turnstream.cli.output.terminal import print_json
from turnstream.gateway.access.tokens import SECRET_VARIABLE, mint, read_secret
from turnstream.protocol.errors import ConfigError
from turnstream.protocol.http import DEFAULT_TOKEN_TTL_S, MAX_TOKEN_TTL_S, MintToken
from turnstream.protocol.limits import MAX_NAME_CHARS


def declare_token(parser: ArgumentParser) -> None:
    parser.epilog = f"It signs with ${SECRET_VARIABLE}, and needs no server."
    parser.add_argument("session", type=session_id, metavar="SESSION")
    parser.add_argument("--ttl", type=_ttl, default=DEFAULT_TOKEN_TTL_S, metavar="SECONDS", help="default: %(default)s")
    parser.add_argument("--read-only", action="store_true", help="allow only watching and reading")
    parser.add_argument(
        "--allow", type=_names, action="extend", metavar="COMMANDS", help="allow only these, with commas between"
    )
    parser.add_argument("--actor", metavar="NAME", help="the actor of every command that it sends")
    parser.add_argument("--view", choices=["chat", "full"], help="show the conversation alone, or errors' text too")
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")
    parser.set_defaults(handler=token)


async def token(args: Namespace) -> None:
    if not (secret := read_secret()):
        raise ConfigError(f"There is no main token to sign with. Set {SECRET_VARIABLE} to the gateway's.")
    if args.actor is not None and not 1 <= len(args.actor) <= MAX_NAME_CHARS:
        raise ConfigError(f"--actor takes from 1 to {MAX_NAME_CHARS} characters.")
    wanted = MintToken(ttl_s=args.ttl, read_only=args.read_only, allow=args.allow, actor=args.actor, view=args.view)
    minted = mint(secret, args.session, wanted)
    if args.json:
        print_json(minted)
    else:
        print(minted.token)


def _names(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _ttl(text: str) -> int:
    if not 1 <= (seconds := whole_number(text)) <= MAX_TOKEN_TTL_S:
        raise ArgumentTypeError(f"give from 1 to {MAX_TOKEN_TTL_S} seconds")
    return seconds
