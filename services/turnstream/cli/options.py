"""The options that commands share, and the connection that they describe."""

import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec

from turnstream.bus.connection import open_connection
from turnstream.client import Client, NatsOptions
from turnstream.protocol.errors import CommandError, ConfigError
from turnstream.protocol.limits import MAX_TEXT_CHARS
from turnstream.protocol.subjects import DEFAULT_NAMESPACE, NAME, Subjects
from turnstream.protocol.wire import JsonObject, parse_object

DEFAULT_CONFIG = Path("turnstream.toml")

_NATS_OPTIONS = ("credentials", "user", "ca", "cert", "key", "inbox_prefix", "jetstream_domain")


def add_common_options(parser: ArgumentParser, *, json_help: str | None = "print JSON, for scripts") -> None:
    if json_help:
        parser.add_argument("--json", action="store_true", help=json_help)
    where = parser.add_argument_group("where")
    where.add_argument("--config", type=existing_file, metavar="FILE", help=f"default: {DEFAULT_CONFIG}, if present")
    where.add_argument("--nats", metavar="URL", help="default: $TURNSTREAM_NATS, or else a private local server")
    where.add_argument("--data", type=Path, metavar="DIR", help="the local server's folder; default: the user's")
    where.add_argument("--namespace", default=DEFAULT_NAMESPACE, metavar="NAME", help="default: %(default)s")
    credentials = parser.add_argument_group(
        "credentials for --nats",
        "Other users can read a command line, so secrets go in $TURNSTREAM_NATS_TOKEN or $TURNSTREAM_NATS_PASSWORD.",
    )
    for flag, name, metavar, summary in (
        ("--creds", "credentials", "FILE", "a NATS credentials file"),
        ("--user", "user", "NAME", "the NATS user"),
        ("--tls-ca", "ca", "FILE", "the authority that signed the server's certificate"),
        ("--tls-cert", "cert", "FILE", "this client's certificate"),
        ("--tls-key", "key", "FILE", "the key of that certificate"),
        ("--inbox-prefix", "inbox_prefix", "PREFIX", "where this user may receive replies"),
        ("--jetstream-domain", "jetstream_domain", "NAME", "the JetStream to use, if not the server's own"),
    ):
        credentials.add_argument(flag, dest=f"nats_{name}", metavar=metavar, help=summary)


def existing_file(text: str) -> Path:
    if not os.path.exists(text) or os.path.isdir(text):
        raise ArgumentTypeError(f"there is no file {text}")
    return Path(text)


def session_id(text: str) -> str:
    if not NAME.fullmatch(text):
        raise ArgumentTypeError(f"{text[:80]!r} is not a session id; `turnstream sessions` lists them")
    return text


def whole_number(text: str) -> int:
    if not (text.isascii() and text.isdigit()):
        raise ArgumentTypeError(f"{text[:80]!r} is not a whole number")
    return int(text)


def text_or_stdin(text: str) -> str:
    if text == "-":
        with open(0, encoding="utf-8-sig", errors="replace", closefd=False) as standard_input:
            text = standard_input.read(MAX_TEXT_CHARS + 1)
    if not text.strip():
        raise ArgumentTypeError("the text is empty")
    if len(text) > MAX_TEXT_CHARS:
        raise ArgumentTypeError(f"the text is longer than {MAX_TEXT_CHARS:,} characters")
    return text


def json_value(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ArgumentTypeError(f"{text[:80]!r} is not JSON: {error}") from None


def json_object(text: str) -> JsonObject:
    try:
        return parse_object(text)
    except CommandError as error:
        raise ArgumentTypeError(error.message) from None


def iso_time(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text).astimezone()
    except (ValueError, OverflowError):
        raise ArgumentTypeError(f"{text[:80]!r} is not a time such as 2030-01-31T09:00") from None


def config_path(args: Namespace) -> Path | None:
    return args.config or (DEFAULT_CONFIG if DEFAULT_CONFIG.exists() else None)


def named_server(args: Namespace) -> str | None:
    """The URL that the user gave, or None for the local server. --data outranks the environment."""
    if args.nats is not None and not args.nats.strip():
        raise ConfigError("--nats is empty. Give a URL such as nats://127.0.0.1:4222, or leave the option out.")
    url: str | None = args.nats or (None if args.data else os.environ.get("TURNSTREAM_NATS"))
    return url or None


@asynccontextmanager
async def connected(args: Namespace) -> AsyncIterator[Client]:
    """A client on the named server, or else on the local one. It starts no service."""
    Subjects(args.namespace)  # Refuses a bad name before anything starts.
    given = {name: value for name in _NATS_OPTIONS if (value := getattr(args, f"nats_{name}"))}
    async with AsyncExitStack() as stack:
        if url := named_server(args):
            options = replace(NatsOptions.from_env(), **given)
        elif given:
            raise ConfigError(
                "The local server takes no credentials or domain. Name the server that they are for with --nats."
            )
        else:
            from turnstream.local import local_server  # It needs POSIX, which --nats does not.

            url, options = await stack.enter_async_context(local_server(args.data)), NatsOptions()
        nc = await open_connection(url, name="turnstream", options=options)
        yield await stack.enter_async_context(Client(nc, args.namespace))
