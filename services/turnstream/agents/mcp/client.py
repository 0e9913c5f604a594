"""A standing connection to an MCP server. This module needs the optional `mcp` SDK."""

import asyncio
import contextlib
import contextvars
import logging
from collections.abc import AsyncIterator

import mcp
import pydantic
from mcp import types
from mcp.client.subscriptions import ListenNotSupportedError
from mcp.shared.dispatcher import ProgressFnT
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from turnstream.agents.calling.containment import CallFailed, describe
from turnstream.agents.calling.starting import confirm_start
from turnstream.agents.mcp.endpoint import Endpoint, Unauthorized
from turnstream.agents.mcp.server import Headers, secrets_in
from turnstream.agents.mcp.tools import McpTool
from turnstream.chores import start_chore
from turnstream.protocol.tools import ToolContext
from turnstream.protocol.wire import JsonObject, clip
from turnstream.secrecy import SECRETS

log = logging.getLogger(__name__)

CONNECT_S = 60.0
"""How long a server may take to start. Package runners download it first."""

WAIT_S = 15.0
"""How long a run waits for a server that is not connected."""

RELIST_S = 2.0
"""How long runs wait for the new list, after a server has said that its tools changed."""

CLOSE_S = 10.0
REFRESH_S = 30.0
MAX_PAGES = 100
_SHORT_LIST = 20
_FAILURES_BEFORE_RECONNECT = 3
_FIRST_PAUSE_S = 0.1


class McpConnection:
    """Keeps one server connected. `tools` stays as it is during an outage, so the model's offer does not change."""

    def __init__(self, endpoint: Endpoint, headers: Headers) -> None:
        self.server, self._endpoint, self._headers = endpoint.server, endpoint, headers
        self.tools: dict[str, McpTool] = {}
        self.refused = False
        """Whether the server answered the last request with 401."""
        self._is_shared = not callable(self.server.headers)
        self._listed: dict[str, McpTool | str] = {}
        self._client: mcp.Client | None = None
        self._connected = asyncio.Event()
        self._first_attempt_over = asyncio.Event()
        self._look_again = asyncio.Event()
        self._fault = "it is still starting"
        self._up_to_date = asyncio.Event()
        self._up_to_date.set()
        self._changes = 0
        self._relist_by = 0.0
        self._calls_in_progress = 0
        self._failures_in_a_row = 0
        self._retry_after_s = _FIRST_PAUSE_S

    @property
    def outage(self) -> str | None:
        """Why the server's tools are unknown."""
        return self._fault if self._first_attempt_over.is_set() and not self._client and not self._listed else None

    def left_out(self) -> dict[str, str]:
        """Why each tool that the server lists is not offered, or why none of them is."""
        if self.outage:
            return {f"{self.server.name}__*": f"The MCP server is unavailable: {self.outage}"}
        return {name: reason for name, reason in self._listed.items() if isinstance(reason, str)}

    @contextlib.asynccontextmanager
    async def kept_open(self) -> AsyncIterator[None]:
        keeper = self.open()
        try:
            yield
        finally:
            await close(keeper)

    def open(self) -> asyncio.Task[None]:
        """One task owns the connection, because the SDK's cancel scopes must be left by the task that entered them."""
        # The connection outlives the run that opens it, so it must not inherit that run's context variables.
        return contextvars.Context().run(start_chore, self._keep_connected)

    async def settle(self) -> None:
        """Wait, within bounds, for the first attempt to connect, and for a list of tools that is known to be due."""
        if not self._first_attempt_over.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._first_attempt_over.wait(), WAIT_S)
            self._first_attempt_over.set()
        if not self._up_to_date.is_set():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(self._relist_by):
                    await self._up_to_date.wait()

    async def call(self, name: str, args: JsonObject, ctx: ToolContext) -> types.CallToolResult:
        """Raises `Unauthorized` or `CallFailed`."""

        async def report(progress: float, total: float | None, message: str | None) -> None:
            self._renew_secrets()
            await ctx.progress(message or (f"{progress:g} of {total:g}" if total else f"{progress:g}"))

        client = await self._answering_client()
        self._calls_in_progress += 1
        try:
            await confirm_start(ctx)
            return await self._call_on(client, name, args, report)
        finally:
            self._calls_in_progress -= 1
            self._renew_secrets()

    def _renew_secrets(self) -> None:
        """`SECRETS` keeps only recent users' secrets. Add this user's again whenever the server may quote them."""
        SECRETS.add(secrets_in(self._headers), lasting=False)

    async def _call_on(
        self, client: mcp.Client, name: str, args: JsonObject, report: ProgressFnT
    ) -> types.CallToolResult:
        try:
            return await client.call_tool(name, args, progress_callback=report)
        except Unauthorized:
            raise
        except Exception as error:
            if isinstance(error, MCPError) and not isinstance(error, ConnectionClosedError):
                raise CallFailed(self._describe(error)) from None
            self._look_again.set()  # The keeper checks whether the connection failed, or only this call.
            raise CallFailed(
                f"The MCP server {self.server.name} failed during the call, so its outcome is unknown: "
                f"{self._describe(error)}"
            ) from None

    async def _answering_client(self) -> mcp.Client:
        """A client whose server has just answered a harmless request.

        The death of an idle server goes unnoticed until it is asked something. If that were the tool call itself, its
        outcome would have to be reported as unknown.
        """
        loop = asyncio.get_running_loop()
        give_up_at = loop.time() + WAIT_S
        failures, fault = 0, ""
        while loop.time() < give_up_at:
            if client := self._client:
                try:
                    await self._probe(client)
                except Unauthorized:
                    raise
                except Exception as error:
                    failures, fault = failures + 1, self._describe(error)
                    # A refusal is an answer too. Over HTTP it may be a proxy's, so there we first ask a few times.
                    if _is_answer(error) and (not self.server.url or failures > _FAILURES_BEFORE_RECONNECT):
                        return client
                    self._on_failure(client, error)
                    await asyncio.sleep(min(failures * _FIRST_PAUSE_S, 1))
                else:
                    self._failures_in_a_row = 0
                    return client
            elif self.refused:
                raise Unauthorized
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(min(give_up_at, loop.time() + _FIRST_PAUSE_S)):
                    await self._connected.wait()
        raise CallFailed(
            f"The tool did not run: the MCP server {self.server.name} is unavailable ({fault or self._fault})."
        )

    async def _probe(self, client: mcp.Client) -> None:
        """Every server can list its tools. But a long list takes longer to read than most calls do to run."""
        if len(self._listed) > _SHORT_LIST:
            with contextlib.suppress(MCPError):  # Then the list shows whether the server or only this request failed.
                session = client.session
                version = session.protocol_version if session.discover_result else None
                await (session.send_discover(version) if version else session.send_ping())
                return
        await client.list_tools()

    def _on_failure(self, client: mcp.Client, error: Exception) -> None:
        """Reconnecting ends every session's calls, and restarts a child process. So one error is not reason enough."""
        if client is not self._client or (_is_answer(error) and not self.server.url):
            return
        self._failures_in_a_row += 1
        is_gone = isinstance(error, SessionNotFoundError if self.server.url else ConnectionClosedError)
        seems_stuck = isinstance(error, TimeoutError) or self._failures_in_a_row >= _FAILURES_BEFORE_RECONNECT
        if is_gone or (seems_stuck and not self._calls_in_progress):
            self._drop(client, error)

    def _drop(self, client: mcp.Client | None, error: BaseException) -> None:
        if client is self._client:
            if (fault := self._describe(error)) != self._fault:
                level = logging.INFO if self.refused and not self._is_shared else logging.WARNING  # Tokens expire.
                log.log(level, "The MCP server %s is unavailable, and will be tried again: %s", self.server.name, fault)
            self._client, self._fault = None, fault
            self._connected.clear()
            self._look_again.set()

    async def _keep_connected(self) -> None:
        while True:
            # As they close, the SDK's cancel scopes can take back a cancellation that is not theirs. In a task of their
            # own, they cannot make this one forget that it was told to stop.
            await asyncio.create_task(self._connect_once())
            if (task := asyncio.current_task()) and task.cancelling():
                return  # A failure while closing took the place of the cancellation.
            self._first_attempt_over.set()
            await asyncio.sleep(self._retry_after_s)
            self._retry_after_s = min(self._retry_after_s * 2, 5.0)

    async def _connect_once(self) -> None:
        """Connect, and stay connected until the connection is dropped."""
        try:
            async with (
                asyncio.timeout(CONNECT_S) as connecting,
                self._endpoint.connect(self._headers, self._on_message, self._on_refusal) as client,
                self._subscribed(client),
            ):
                try:
                    await self._refresh_list(client)
                except MCPError as error:
                    if not (self._listed and _is_answer(error)):  # Otherwise the list that we have will do.
                        raise
                connecting.reschedule(None)
                self._client, self._failures_in_a_row = client, 0
                self._connected.set()
                self._first_attempt_over.set()
                self._retry_after_s = _FIRST_PAUSE_S
                await self._keep_list_fresh(client)
        except Exception as error:
            self._drop(self._client, error)

    async def _keep_list_fresh(self, client: mcp.Client) -> None:
        """Keep the list of tools fresh until the connection is dropped."""
        wait_s = REFRESH_S
        while self._client is client:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(wait_s):
                    await self._look_again.wait()
            if self._client is not client:
                return
            try:
                async with asyncio.timeout(self.server.timeout_s + WAIT_S):  # It may be busy with a call.
                    await self._refresh_list(client)
            except Exception as error:
                self._on_failure(client, error)
                wait_s = 5 * _FIRST_PAUSE_S if wait_s == REFRESH_S else min(2 * wait_s, REFRESH_S / 2)
            else:
                wait_s, self._failures_in_a_row = REFRESH_S, 0
            await asyncio.sleep(0.05)  # A server that announces a change with every list must not cause a spin.

    async def _on_message(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._on_change()

    def _on_refusal(self, refused: bool) -> None:
        self.refused = refused

    def _on_change(self) -> None:
        if self._up_to_date.is_set():
            self._relist_by = asyncio.get_running_loop().time() + RELIST_S
            self._up_to_date.clear()
        self._changes += 1
        self._look_again.set()

    @contextlib.asynccontextmanager
    async def _subscribed(self, client: mcp.Client) -> AsyncIterator[None]:
        """From MCP 2026-07-28 on, a server announces changes only to a client that asks. Older ones refuse this."""

        async def listen() -> None:
            pause_s = _FIRST_PAUSE_S
            while True:
                try:
                    async with client.listen(tools_list_changed=True) as changes:
                        if pause_s > _FIRST_PAUSE_S:
                            self._look_again.set()  # What was announced between two subscriptions is lost.
                        async for _ in changes:
                            self._on_change()
                except ListenNotSupportedError:
                    return
                except Exception as error:
                    log.debug("The MCP server %s ended a subscription: %s", self.server.name, self._describe(error))
                await asyncio.sleep(pause_s)
                pause_s = min(2 * pause_s, REFRESH_S / 6)

        listener = start_chore(listen)
        try:
            yield
        finally:
            listener.cancel()

    async def _refresh_list(self, client: mcp.Client) -> None:
        self._look_again.clear()
        changes = self._changes
        by_name = await _all_tools(client)
        self._renew_secrets()
        listed = await asyncio.to_thread(self._endpoint.known_tools.read, [by_name[name] for name in sorted(by_name)])
        if listed != self._listed:
            self._listed = listed
            self.tools = {name: tool for name, tool in listed.items() if isinstance(tool, McpTool)}
            if isinstance(self.server.approval, list) and self._is_shared:  # A user may lack a tool that others have.
                for name in set(self.server.approval) - by_name.keys():
                    log.warning("approval names %r, but the MCP server %s has no such tool.", name, self.server.name)
        if changes == self._changes:
            self._up_to_date.set()

    def _describe(self, error: BaseException) -> str:
        self._renew_secrets()
        return clip(describe(error), 2_000)


async def close(keeper: asyncio.Task[None], grace_s: float = CLOSE_S) -> None:
    """End a connection. A server that does not answer the farewell is left after `grace_s`."""
    while keeper.cancel():
        await asyncio.wait([keeper], timeout=grace_s)


def _is_answer(error: Exception) -> bool:
    """Whether the other end replied within our session, if only with a refusal or with something malformed."""
    lost = isinstance(error, ConnectionClosedError | SessionNotFoundError)
    return isinstance(error, MCPError | pydantic.ValidationError) and not lost


async def _all_tools(client: mcp.Client) -> dict[str, types.Tool]:
    by_name: dict[str, types.Tool] = {}
    cursors: list[str | None] = [None]
    # An empty cursor is a cursor. But some servers send one on their last page, and then refuse it or start again.
    while len(cursors) <= MAX_PAGES:
        try:
            page = await client.list_tools(cursor=cursors[-1])
        except MCPError as error:
            if cursors[-1] != "" or isinstance(error, ConnectionClosedError):
                raise
            break
        by_name = {described.name: described for described in page.tools} | by_name
        if page.next_cursor in cursors:
            break
        cursors.append(page.next_cursor)
    return by_name
