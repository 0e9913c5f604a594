"""Checks of the NATS server: its version, its durability, its pings and its limits."""

import asyncio
import re
import resource
from contextlib import suppress
from pathlib import Path
from typing import get_args

import httpx
import msgspec
from msgspec import Struct

from turnstream.agents import Config, Workers
from turnstream.bus.connection import domain_api, jetstream_api, redact
from turnstream.bus.core import Bus
from turnstream.bus.nats_py import server_info
from turnstream.bus.server import check_server_version
from turnstream.cli.commands.doctor.findings import Finding
from turnstream.client import Client
from turnstream.local.keeper import CONFIG_FILE
from turnstream.local.server import server_folder
from turnstream.protocol.errors import ConfigError
from turnstream.store.backup import unfinished
from turnstream.store.names import Names, Shared
from turnstream.telemetry.jetstream import Account, JetStream, Stream, Unanswered

_USUAL_PAYLOAD_BYTES = 2**20
_SMALLEST_PAYLOAD_BYTES = 2**16
_NEARLY_FULL, _FULL = 0.8, 0.99
_SPARE_DESCRIPTORS = 256
_SAMPLED_LOGS = 64
_LONGEST_SILENCE_S = 20  # Clients resend a command for 30 s, and should get through well before they give up.
_SHARED_STREAMS = len(get_args(Shared)) + 1  # And the feed.
_QUICK_PINGS = '`ping_interval: "2s"` and `ping_max: 2`'
_USE_MONITOR = "Give the server's monitoring address, as in --monitor http://HOST:8222."


class Settings(Struct):
    """What the server tells no client. `used_bytes` is None where only this account stores anything."""

    syncs_each_write: bool
    max_file_store: int
    used_bytes: int | None = None
    ping_interval_s: float = 120
    ping_max: int = 2


def local_settings(data: Path | None) -> Settings:
    text = (server_folder(data) / CONFIG_FILE).read_text()
    [limit_bytes] = re.findall(r"max_file_store: (\d+)", text)
    [(interval_s, most)] = re.findall(r'ping_interval: "(\d+)s"\nping_max: (\d+)', text)
    return Settings("sync_interval: always" in text, int(limit_bytes), None, int(interval_s), int(most))


async def monitored_settings(url: str) -> Settings | Finding:
    try:
        async with httpx.AsyncClient(trust_env=False) as http:
            varz = (await http.get(f"{url.rstrip('/')}/varz")).json()
        config = varz["jetstream"]["config"]
        fields = {
            "syncs_each_write": config.get("sync_always", False),
            "max_file_store": config["max_storage"],
            "used_bytes": varz["jetstream"]["stats"]["storage"],
            "ping_interval_s": varz["ping_interval"] / 1e9,
            "ping_max": varz["ping_max"],
        }
        return msgspec.convert(fields, Settings)
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError):
        remedy = "Give the address of `http` in the server's configuration, such as http://HOST:8222."
        return Finding("monitor", "failed", f"No JetStream server reports at {redact(url)}.", remedy)


async def check(client: Client, config: Config | None, settings: Settings | Finding | None) -> list[Finding]:
    findings = [_version(client, config)]
    if isinstance(settings, Finding):
        findings.append(settings)
        settings = None
    findings += [
        _fsync(settings),
        _pings(settings),
        _max_payload(client.nc.max_payload),
        *_descriptors(config),
    ]
    api = jetstream_api(client.nc)
    if api == domain_api(None) and not server_info(client.nc).get("jetstream"):
        remedy = "Start it with `-js`, or name another's with --jetstream-domain."
        return [*findings, Finding("jetstream", "failed", "The server has no JetStream.", remedy)]
    jetstream, names = JetStream(client.nc), Names(client.namespace)
    try:
        account = await jetstream.account()
        findings += [_file_store(account, settings), *_stream_limit(account, config)]
        findings.append(_replicas(await _streams(jetstream, names), config))
        if (await jetstream.stream_names(names.restoring))[0]:
            findings.append(Finding.of_error("restore", unfinished.WARNING))
    except Unanswered as cause:
        if f'"{api.lower()}' in str(client.nc.last_error):
            detail, remedy = "This user may not ask JetStream.", "Run this with the services' credentials."
            findings.append(Finding("jetstream", "unknown", detail, remedy))
        else:
            remedy = "Check that the account has JetStream, and that most servers of the cluster are up."
            findings.append(Finding("jetstream", "failed", f"JetStream gave no answer: {cause}.", remedy))
    return findings


def _version(client: Client, config: Config | None) -> Finding:
    bus, replicas = Bus(client.nc), (config and config.storage.replicas) or 1
    if replicas > 1 and not bus.clustered:
        detail = f"The server is in no cluster, so it cannot keep {replicas} replicas."
        return Finding("server", "failed", detail, "Set storage.replicas to 1, or connect to a cluster.")
    try:
        check_server_version(bus, replicas)
    except ConfigError as error:
        return Finding.of_error("server", error)
    role = "in a cluster, whose other servers' versions a client cannot see" if bus.clustered else "by itself"
    return Finding("server", "ok", f"nats-server {server_info(client.nc)['version']}, {role}.")


def _fsync(settings: Settings | None) -> Finding:
    if not settings:
        return Finding("fsync", "unknown", "A client cannot see whether the server syncs each write.", _USE_MONITOR)
    if not settings.syncs_each_write:
        detail = "The server does not sync each write, so a power cut can lose acknowledged writes."
        return Finding("fsync", "warning", detail, "Set `sync_interval: always` in the jetstream block.")
    return Finding("fsync", "ok", "The server syncs each write.")


def _pings(settings: Settings | None) -> Finding:
    if not settings:
        return Finding("pings", "unknown", "A client cannot see how soon the server drops a silent peer.", _USE_MONITOR)
    silence_s = settings.ping_interval_s * (settings.ping_max + 1)
    detail = f"The server drops a silent connection within {silence_s:g} s."
    if silence_s <= _LONGEST_SILENCE_S:
        return Finding("pings", "ok", detail)
    detail += " Until then, an api replica that is cut off keeps its share of the requests."
    return Finding("pings", "warning", detail, f"Set {_QUICK_PINGS} on every server.")


def _max_payload(size_bytes: int) -> Finding:
    detail, remedy = f"A message may have {size_bytes:,} bytes.", "Set max_payload to 1MB or more on every server."
    if size_bytes >= _USUAL_PAYLOAD_BYTES:
        return Finding("max_payload", "ok", detail)
    return Finding("max_payload", "warning" if size_bytes >= _SMALLEST_PAYLOAD_BYTES else "failed", detail, remedy)


def _descriptors(config: Config | None) -> list[Finding]:
    """Each model call holds a connection."""
    workers = config.workers if config else Workers()
    needed = workers.max_runs + workers.max_summaries + _SPARE_DESCRIPTORS
    allowed, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= allowed < needed:
        detail = f"A process started here may open {allowed:,} files, and a busy worker needs {needed:,}."
        here = Finding("descriptors", "warning", detail, f"Run `ulimit -n {needed}`, or lower workers.max_runs.")
    else:
        here = Finding("descriptors", "ok", f"A process started here may open the {needed:,} that a worker needs.")
    detail = "A client cannot see how many files the server may open."
    remedy = "Allow it four for each live session, and one for each connection."
    return [here, Finding("server descriptors", "unknown", detail, remedy)]


def _file_store(account: Account, settings: Settings | None) -> Finding:
    limits = [(account.storage, account.limits.max_storage, "the account's")]
    if settings:
        limits.append((settings.used_bytes or account.storage, settings.max_file_store, "the server's"))
    if shares := [(used / limit, limit, whose) for used, limit, whose in limits if limit > 0]:
        share, limit_bytes, whose = max(shares)
        detail = f"{share:.0%} of {whose} {limit_bytes / 2**20:,.0f} MB is used."
        if share >= _NEARLY_FULL:
            remedy = f"Raise {whose} limit, delete sessions, or shorten storage.feed_retention_s."
            return Finding("max_file_store", "failed" if share >= _FULL else "warning", detail, remedy)
        if settings:
            return Finding("max_file_store", "ok", detail)
    detail = f"{account.storage / 2**20:,.0f} MB are stored. A client cannot see the server's limit."
    return Finding("max_file_store", "unknown", detail, _USE_MONITOR)


def _stream_limit(account: Account, config: Config | None) -> list[Finding]:
    if not config or not 0 < account.limits.max_streams < config.storage.max_live_sessions + _SHARED_STREAMS:
        return []
    detail = f"The account may have {account.limits.max_streams:,} streams, and each live session takes one."
    return [Finding("max_streams", "warning", detail, "Raise that limit, or lower storage.max_live_sessions.")]


async def _streams(jetstream: JetStream, names: Names) -> list[Stream]:
    """The shared streams, and some of the sessions'."""

    async def unless_archived(name: str) -> Stream | None:
        with suppress(Unanswered):
            return await jetstream.stream(name)
        return None

    subjects = [names.feed(), *(names.subject(shared, ">") for shared in get_args(Shared))]
    shared = [name for subject in subjects for name in (await jetstream.stream_names(subject))[0]]
    logs, _ = await jetstream.stream_names(names.log("*"))
    sampled = await asyncio.gather(*map(unless_archived, logs[:_SAMPLED_LOGS]))
    return [*await asyncio.gather(*map(jetstream.stream, shared)), *filter(None, sampled)]


def _replicas(streams: list[Stream], config: Config | None) -> Finding:
    if not streams:
        return Finding("replicas", "ok", "There are no streams yet. `turnstream serve` makes them.")
    wanted = max((config and config.storage.replicas) or 1, streams[0].config.num_replicas)  # The first is the feed.
    if others := [stream.config for stream in streams if stream.config.num_replicas != wanted]:
        name, count = others[0].name, others[0].num_replicas
        return Finding(
            "replicas",
            "failed" if count < wanted else "warning",
            f"{len(others)} of the {len(streams)} streams looked at do not have {wanted}: {name} has {count}.",
            f"A stream keeps the number that it was made with. Run `nats stream edit {name} --replicas {wanted}` "
            "for each, or correct storage.replicas.",
        )
    peers = [peer for stream in streams if stream.cluster for peer in stream.cluster.replicas]
    if behind := sorted({peer.name for peer in peers if not peer.current}):
        detail = f"The copies on {', '.join(behind)} are not up to date."
        return Finding("replicas", "warning", detail, "Start that server if it is down, and let it catch up.")
    return Finding("replicas", "ok", f"The {len(streams)} streams looked at have {wanted} each.")
