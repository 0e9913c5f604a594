"""`turnstream retire`."""

from argparse import ArgumentParser, Namespace

from turnstream.api.commands import retirement
from turnstream.cli.hosting.services import open_store, service
from turnstream.cli.options import add_common_options
from turnstream.cli.output.terminal import print_json
from turnstream.client import Client
from turnstream.engine.state import State
from turnstream.protocol.errors import CommandError

_SESSIONS_NAMED = 5


def declare_retire(parser: ArgumentParser) -> None:
    parser.add_argument("agent", metavar="AGENT")
    parser.add_argument("--abort", action="store_true", help="abort what its sessions have in progress")
    add_common_options(parser)
    parser.set_defaults(handler=retire)


async def retire(args: Namespace) -> None:
    async with service(args) as client:
        store = await open_store(client, args)
        await retirement.check_can_retire(store, args.agent)
        unfinished = await retirement.sessions_that_need(store, args.agent)
        ids = [state.session_id for state in unfinished]
        if unfinished and not args.abort:
            named = ", ".join(ids[:_SESSIONS_NAMED])
            more = f" and {len(ids) - _SESSIONS_NAMED:,} more" if len(ids) > _SESSIONS_NAMED else ""
            raise CommandError(
                "busy",
                f"The agent {args.agent} has unfinished work in {named}{more}. "
                "Host it until that is done, or give --abort.",
            )
        for state in unfinished:
            await _abort(client, state)
        await retirement.retire(store, args.agent)
    if args.json:
        print_json({"agent": args.agent, "retired": True, "aborted": ids})
    else:
        print(f"Retired {args.agent}. Its sessions are kept. Sessions aborted: {len(ids):,}.")


async def _abort(client: Client, state: State) -> None:
    if state.shell:
        await client.request("abort_bash", {}, state.session_id)
    if state.run or state.summary:
        await client.request("abort", {"wait": True}, state.session_id)
