"""`connect` and `Client`: a connection, and the commands that belong to no session."""

import math
import os
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Self, overload

import nats.errors
from msgspec import UNSET, UnsetType
from msgspec.structs import replace
from nats.aio.client import Client as Nats

from turnstream.bus.connection import NatsOptions, domain_api, jetstream_api, open_connection
from turnstream.client.feed.reader import EventT, Feed
from turnstream.client.following.follower import follow
from turnstream.client.requests import RETRY_FOR_S, Requester, check_session_id
from turnstream.client.serving import hosting
from turnstream.client.session import Session
from turnstream.protocol.commands import (
    Create,
    GetTenant,
    ListAgents,
    ListSessions,
    MessagesFormat,
    OpenMemory,
    Order,
    RunOutcome,
    SetTenant,
    Status,
    WaitedFor,
)
from turnstream.protocol.errors import CommandError
from turnstream.protocol.events import LoggedEvent
from turnstream.protocol.replies import AgentInfo, AgentList, Created, SessionInfo, SessionPage, TenantInfo
from turnstream.protocol.subjects import DEFAULT_NAMESPACE, Subjects
from turnstream.protocol.tools import Tool
from turnstream.protocol.wire import JsonObject

_DEFAULT_URL = "nats://127.0.0.1:4222"


class Client:
    """One namespace on a NATS connection. A command rides out an outage of up to `retry_for_s`.

    `jetstream_domain` is for a connection that you opened yourself. `connect` takes it from its options.
    """

    def __init__(
        self,
        nc: Nats,
        namespace: str = DEFAULT_NAMESPACE,
        *,
        retry_for_s: float = RETRY_FOR_S,
        jetstream_domain: str | None = None,
    ) -> None:
        self.nc = nc
        self.namespace = namespace
        self._requester = Requester(nc, Subjects(namespace), retry_for_s)
        self._jetstream_api = domain_api(jetstream_domain) if jetstream_domain else jetstream_api(nc)

    async def create_session(
        self,
        agent: str = "default",
        *,
        key: str | None = None,
        name: str | None = None,
        metadata: JsonObject | None = None,
        tenant: str | None = None,
        instructions: str | None = None,
        messages: Iterable[object] | None = None,
        messages_format: MessagesFormat | None = None,
    ) -> Session:
        """A new session, or the one that already has this `key` within the `tenant`. Its `created` tells which.

        `messages` are a history to begin with, as dicts or as the objects of OpenAI's or Anthropic's SDK.
        """
        reply = await self._requester.send(
            Create(
                agent=agent,
                instructions=instructions,
                messages=None if messages is None else list(messages),
                messages_format=messages_format,
                key=key,
                name=name,
                metadata=metadata,
                tenant=tenant,
            ),
            Created,
        )
        return Session(self._requester, reply.session_id, created=reply.created)

    async def open_session(self, session_id: str) -> Session:
        check_session_id(session_id)
        session = Session(self._requester, session_id)
        await session.get_state()
        return session

    async def open_memory(self, name: str, *, tenant: str | None = None) -> Session:
        """The memory with this name, which is made if it is new. Use its `files`, or `delete` it."""
        reply = await self._requester.send(OpenMemory(name=name, tenant=tenant), Created)
        return Session(self._requester, reply.session_id, created=reply.created)

    async def sessions(
        self,
        *,
        agent: str | None = None,
        key: str | None = None,
        tenant: str | None = None,
        parent: str | None = None,
        status: Status | None = None,
        closed: bool | None = None,
        archived: bool | None = None,
        metadata: JsonObject | None = None,
        last_outcome: RunOutcome | None = None,
        waiting: bool | WaitedFor | None = None,
        spawned_by: str | None = None,
        updated_after: datetime | int | None = None,
        search: str | None = None,
        order: Order | None = None,
        memories: bool = False,
    ) -> AsyncGenerator[SessionInfo, None]:
        """The sessions that match, newest first, fetched a page at a time. With `memories`, those instead."""
        query = ListSessions(
            agent=agent,
            key=key,
            tenant=tenant,
            parent=parent,
            status=status,
            closed=closed,
            archived=archived,
            metadata=metadata,
            last_outcome=last_outcome,
            waiting=waiting,
            spawned_by=spawned_by,
            updated_after=updated_after.astimezone() if isinstance(updated_after, datetime) else updated_after,
            search=search,
            order=order,
            memories=memories,
        )
        while True:
            page = await self._requester.send(query, SessionPage)
            for session in page.sessions:
                yield session
            if page.cursor is None:
                return
            query = replace(query, cursor=page.cursor)

    async def agents(self) -> list[AgentInfo]:
        return (await self._requester.send(ListAgents(), AgentList)).agents

    async def set_tenant(
        self,
        tenant: str,
        *,
        max_runs: int | UnsetType | None = UNSET,
        monthly_cost: float | UnsetType | None = UNSET,
        max_bytes: int | UnsetType | None = UNSET,
    ) -> TenantInfo:
        """Change a tenant's limits. One that is left out stays as it is, and None goes back to the default."""
        if any(isinstance(limit, float) and not math.isfinite(limit) for limit in (max_runs, monthly_cost)):
            # JSON would carry it as null, which removes the tenant's own limit.
            raise CommandError("invalid_request", "A limit must be finite. Give a number, or None for the default.")
        return await self._requester.send(
            SetTenant(tenant=tenant, max_runs=max_runs, monthly_cost=monthly_cost, max_bytes=max_bytes), TenantInfo
        )

    async def get_tenant(self, tenant: str, *, month: str | None = None) -> TenantInfo:
        """The tenant's limits, and what it has spent in this month, or in the `month` given as YYYY-MM."""
        return await self._requester.send(GetTenant(tenant=tenant, month=month), TenantInfo)

    @overload
    def feed(
        self,
        *,
        durable: str | None = None,
        types: Iterable[type[EventT]],
        since: datetime | int | None = None,
        follow: bool = True,
    ) -> Feed[EventT]: ...
    @overload
    def feed(
        self,
        *,
        durable: str | None = None,
        types: Iterable[str | type[LoggedEvent]] | None = None,
        since: datetime | int | None = None,
        follow: bool = True,
    ) -> Feed: ...
    def feed(
        self,
        *,
        durable: str | None = None,
        types: Iterable[str | type[LoggedEvent]] | None = None,
        since: datetime | int | None = None,
        follow: bool = True,
    ) -> Feed:
        """The logged events of all sessions, from the oldest kept, or from the time `since` (an int is Unix ms).

        NATS remembers how far a `durable` name has read, and shares its events among the readers that use it.
        A name that it already knows goes on from there, whatever `since` is. Without `follow`, the feed ends
        after the events that it held when the reading began.
        """
        return Feed(self._requester, durable, types, since=since, follow=follow, jetstream_api=self._jetstream_api)

    def serve_tools(self, tools: Iterable[Tool]) -> AbstractAsyncContextManager[None]:
        """Answer for these tools as remote tools, inside `async with`."""
        return hosting.serve_tools(self.nc, self._requester.subjects, tools)

    async def request(
        self,
        command: str,
        body: JsonObject | None = None,
        session_id: str | None = None,
        *,
        headers: Mapping[str, str] | None = None,
    ) -> JsonObject:
        """Any command, with its JSON body and reply, however large. A refusal raises `CommandError`."""
        return await self._requester.request(command, body or {}, session_id, headers)

    def read_events(
        self, session_id: str, after: int = 0, through: int | None = None
    ) -> AsyncGenerator[JsonObject, None]:
        """`Session.events` as JSON objects, fetched a page at a time."""
        return self._requester.read_events(session_id, after, through)

    def follow(self, session_id: str, after: int = 0) -> AsyncGenerator[JsonObject, None]:
        """`Session.watch` as JSON objects. Updates are as on the wire: no `message`, and `index` shows a loss."""
        return follow(self._requester, session_id, after)

    async def close(self) -> None:
        """Close the connection. Runs go on."""
        if self.nc.is_connected:
            with suppress(nats.errors.Error, OSError):  # So that the last acknowledgements arrive.
                await self.nc.flush(timeout=2)
        with suppress(OSError):
            await self.nc.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


@dataclass
class _Connecting:
    url: str = field(repr=False)
    subjects: Subjects
    options: NatsOptions | None
    retry_for_s: float
    client: Client = field(init=False, repr=False)

    def __await__(self) -> Generator[Any, None, Client]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Client:
        nc = await open_connection(self.url, name="turnstream-client", options=self.options)
        self.client = Client(nc, self.subjects.namespace, retry_for_s=self.retry_for_s)
        return self.client

    async def __aexit__(self, *_: object) -> None:
        await self.client.close()


def connect(
    url: str | None = None,
    *,
    namespace: str = DEFAULT_NAMESPACE,
    options: NatsOptions | None = None,
    retry_for_s: float = RETRY_FOR_S,
) -> _Connecting:
    """Connect to running services, with `await` or `async with`.

    `url` defaults to $TURNSTREAM_NATS or else NATS's own port on this machine, and `options` to the environment's.
    """
    url = url or os.environ.get("TURNSTREAM_NATS") or _DEFAULT_URL
    return _Connecting(url, Subjects(namespace), options, retry_for_s)
