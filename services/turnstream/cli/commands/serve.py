"""`turnstream serve`."""

import asyncio
import gc
import logging
import os
import shlex
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import AsyncExitStack, nullcontext, suppress
from dataclasses import replace

from turnstream.agents import Config
from turnstream.bus.connection import redact
from turnstream.cli.hosting import built_in
from turnstream.cli.hosting.services import check_may_host, keep_serving, load, require_key
from turnstream.cli.hosting.supervisor import CHILD_VARIABLE, Supervised, supervise
from turnstream.cli.options import add_common_options, connected, named_server, whole_number
from turnstream.cli.output import logs
from turnstream.client import Client
from turnstream.protocol.errors import ConfigError
from turnstream.runtime import SERVICES, running
from turnstream.telemetry import otlp
from turnstream.telemetry.address import Address

_log = logging.getLogger(__name__)

MAX_PROCESSES = 256


def declare_serve(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--only", type=_services, default=SERVICES, metavar="NAMES", help=f"some of {','.join(SERVICES)}"
    )
    parser.add_argument("--http", type=_address, metavar="HOST:PORT", help="also serve HTTP, such as 127.0.0.1:8080")
    parser.add_argument(
        "--processes", type=_process_count, default=1, metavar="N", help="one for each core to use; default: 1"
    )
    parser.add_argument("--log-level", choices=logs.LEVELS, default="info", help="default: %(default)s")
    add_common_options(parser, json_help="log one JSON object a line, even to a terminal")
    parser.set_defaults(handler=serve)


async def serve(args: Namespace) -> None:
    logs.configure(args.log_level, logs.TIMED if sys.stderr.isatty() and not args.json else logs.JSON)
    config = load(args)
    if built_in.is_hosted_by(config) and not {"turns", "compaction"} & {*args.only}:
        config = replace(config, agents={})  # The api service would list it among the deployment's agents.
    if "turns" in args.only:
        for agent in config.agents.values():
            require_key(config, config.model_name(agent))
    supervised = Supervised(variable) if (variable := os.environ.pop(CHILD_VARIABLE, None)) else None
    if args.processes > 1 and not supervised:
        await _serve_in_processes(args)
    else:
        with otlp.exporting():
            await _serve(args, config, supervised)


async def _serve_in_processes(args: Namespace) -> None:
    # The connection checks the credentials once, and keeps the local server up while children come and go.
    async with connected(args):
        listening = Address.parse(args.http).listen() if args.http else nullcontext()
        with listening as listener, suppress(asyncio.CancelledError):
            await supervise(args.processes, args.arguments, listener)


async def _serve(args: Namespace, config: Config, supervised: Supervised | None) -> None:
    listener = supervised.listener if supervised else None
    async with AsyncExitStack() as stack:
        client = await stack.enter_async_context(connected(args))
        await check_may_host(client, args, config)
        services = await stack.enter_async_context(
            running(config, client.nc, namespace=args.namespace, only=args.only, http=args.http, listener=listener)
        )
        if supervised:
            supervised.report_serving()
        _tune_garbage_collector()
        _log_how_to_connect(args, client)
        if services.http:
            offered = "the gateway and the inspector" if "fanout" in args.only else "/healthz, /readyz and /metrics"
            _log.info("Serving %s on http://%s/", offered, services.http)
        with suppress(asyncio.CancelledError):  # A signal, which is how a service is meant to end.
            await keep_serving(services, args, config)
        _log.info("Stopping when the work in progress is finished or handed over. A second signal stops at once.")


def _tune_garbage_collector() -> None:
    """Objects from start-up are never freed and those of a run are short-lived, so frequent collections find little."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)


def _log_how_to_connect(args: Namespace, client: Client) -> None:
    url = named_server(args)
    address = redact(url or (client.nc.connected_url.geturl() if client.nc.connected_url else ""))
    _log.info("Serving %s in the namespace %s on %s.", ", ".join(args.only), args.namespace, address)
    if not url:
        from turnstream.local.config import TOKEN_FILE, URL_FILE
        from turnstream.local.server import server_folder

        folder = server_folder(args.data)
        _log.info(
            'Other NATS clients need the token in %s. For the nats command: export NATS_URL="$(cat %s)"',
            folder / TOKEN_FILE,
            shlex.quote(str(folder / URL_FILE)),
        )


def _services(text: str) -> tuple[str, ...]:
    names = [name.strip() for name in text.split(",")]
    if unknown := [name for name in names if name not in SERVICES]:
        raise ArgumentTypeError(f"there is no service {unknown[0]!r}; choose from {','.join(SERVICES)}")
    return tuple(name for name in SERVICES if name in names)


def _process_count(text: str) -> int:
    if not 1 <= (count := whole_number(text)) <= MAX_PROCESSES:
        raise ArgumentTypeError(f"give a number from 1 to {MAX_PROCESSES}")
    return count


def _address(text: str) -> str:
    try:
        return str(Address.parse(text))
    except ConfigError as error:
        raise ArgumentTypeError(str(error)) from None
