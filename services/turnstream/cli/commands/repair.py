"""`turnstream republish` and `rebuild-catalog`: make again what is derived from the logs."""

from argparse import ArgumentParser, Namespace

from turnstream.cli.hosting.services import open_store, service
from turnstream.cli.options import add_common_options, connected, session_id, whole_number
from turnstream.cli.output.terminal import Progress, print_json
from turnstream.store.lifecycle.rebuild import rebuild_catalog


def declare_republish(parser: ArgumentParser) -> None:
    parser.add_argument("session", type=session_id, metavar="SESSION")
    parser.add_argument("--after", type=whole_number, default=0, metavar="SEQ", help="only the events past this one")
    add_common_options(parser)
    parser.set_defaults(handler=republish)


async def republish(args: Namespace) -> None:
    with Progress("Republishing", "events") as progress:
        async with service(args) as client:
            page = await client.request("republish", {"after": args.after}, args.session)
            head = page["head"]  # Later events reach the feed by themselves.
            while page["seq"] < head:
                progress(page["seq"], head)
                page = await client.request("republish", {"after": page["seq"]}, args.session)
    if args.json:
        print_json({"sessionId": args.session, "seq": page["seq"]})
    else:
        print(f"Republished {args.session} up to event {page['seq']}.")


def declare_rebuild_catalog(parser: ArgumentParser) -> None:
    add_common_options(parser)
    parser.set_defaults(handler=rebuild)


async def rebuild(args: Namespace) -> None:
    with Progress("Rebuilding", "sessions") as progress:
        async with connected(args) as client:
            count = await rebuild_catalog(await open_store(client, args), progress)
    if args.json:
        print_json({"sessions": count})
    else:
        print(f"Rebuilt the catalog. Sessions: {count:,}.")
