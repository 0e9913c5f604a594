"""The commands that are sent to no session."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, UnsetType

from turnstream.protocol.commands.base import Command, Label, PageSize, Time, Token, Write, command
from turnstream.protocol.events import WaitKind
from turnstream.protocol.replies import AgentList, Created, SessionPage, TenantInfo
from turnstream.protocol.replies import Status as Status
from turnstream.protocol.wire import JsonObject

MessagesFormat = Literal["openai", "anthropic"]
RunOutcome = Literal["completed", "aborted", "failed"]
WaitedFor = Literal["approval", WaitKind]
Order = Literal["created", "updated"]


@command("create", Created, root=True)
class Create(Write, frozen=True, kw_only=True):
    """Create a session, or find the one that has this `key` within its `tenant`."""

    agent: str = "default"
    name: str | None = None
    metadata: JsonObject | None = None
    key: Label | None = None
    tenant: Label | None = None
    instructions: str | None = None
    messages: list[Any] | None = None
    messages_format: MessagesFormat | None = None


@command("open_memory", Created, root=True)
class OpenMemory(Write, frozen=True, kw_only=True):
    """Find the memory that has this `name` within its `tenant`, or make it. The file commands take its `sessionId`."""

    name: Label
    tenant: Label | None = None


@command("list", SessionPage, root=True, read_only=True)
class ListSessions(Command, frozen=True, kw_only=True):
    """A page of sessions, newest first. A page may be short or empty and still have a `cursor`.

    With `memories`, it has memories instead, and the `key` of each is its name.
    """

    agent: Token | None = None
    key: Label | None = None
    tenant: Label | None = None
    parent: Token | None = None
    status: Status | None = None
    closed: bool | None = None
    archived: bool | None = None
    metadata: JsonObject | None = None
    last_outcome: RunOutcome | None = None
    waiting: bool | WaitedFor | None = None
    spawned_by: Token | None = None
    updated_after: Time | None = None
    search: str | None = None
    order: Order | None = None
    memories: bool = False
    cursor: str | None = None
    limit: PageSize = 50


@command("agents", AgentList, root=True, read_only=True)
class ListAgents(Command, frozen=True, kw_only=True):
    """The hosted agents."""


@command("set_tenant", TenantInfo, root=True)
class SetTenant(Write, frozen=True, kw_only=True):
    """Change a tenant's limits. One that is left out stays as it is, and `null` goes back to the default."""

    tenant: Label
    max_runs: Annotated[int, Meta(ge=1, le=2**53)] | UnsetType | None = UNSET
    monthly_cost: Annotated[float, Meta(ge=0)] | UnsetType | None = UNSET
    max_bytes: Annotated[int, Meta(ge=0, le=2**53)] | UnsetType | None = UNSET


@command("get_tenant", TenantInfo, root=True, read_only=True)
class GetTenant(Command, frozen=True, kw_only=True):
    """A tenant's limits, and what it has spent in a month, by default this one."""

    tenant: Label
    month: Annotated[str, Meta(pattern=r"^[0-9]{4}-(0[1-9]|1[0-2])$(?!\n)")] | None = None
