"""Runs the checks. It starts no service and changes nothing."""

import asyncio
from argparse import ArgumentParser, Namespace
from contextlib import AsyncExitStack

from turnstream.agents import Config
from turnstream.cli.commands.doctor import server, services
from turnstream.cli.commands.doctor.findings import Finding, show
from turnstream.cli.hosting.services import load
from turnstream.cli.options import add_common_options, config_path, connected, named_server
from turnstream.protocol.errors import TurnstreamError


def declare_doctor(parser: ArgumentParser) -> None:
    parser.add_argument("--monitor", metavar="URL", help="the NATS server's monitoring address, to read its settings")
    parser.add_argument("--no-model-calls", action="store_true", help="do not ask each model for a few tokens")
    add_common_options(parser)
    parser.set_defaults(handler=doctor)


async def doctor(args: Namespace) -> int:
    findings: list[Finding] = []
    try:
        config = load(args) if config_path(args) else None
    except TurnstreamError as error:
        findings.append(Finding.of_error("configuration", error))
        config = None
    of_nats, of_models = await asyncio.gather(
        _over_nats(args, config), services.models(config, call=not args.no_model_calls)
    )
    findings += of_nats + of_models
    show(findings, as_json=args.json)
    return int(any(finding.status == "failed" for finding in findings))


async def _over_nats(args: Namespace, config: Config | None) -> list[Finding]:
    async with AsyncExitStack() as stack:
        try:
            is_local = named_server(args) is None
            client = await stack.enter_async_context(connected(args))
        except TurnstreamError as error:
            return [Finding.of_error("server", error)]
        settings: server.Settings | Finding | None = server.local_settings(args.data) if is_local else None
        if args.monitor:
            settings = await server.monitored_settings(args.monitor)
        # One after the other, since each reads a denied permission from the connection's last error.
        return await server.check(client, config, settings) + await services.check(client, config, is_local=is_local)
