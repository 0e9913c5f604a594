"""Questions from the api service that only a worker of the agent can answer, such as a slash command."""

import msgspec

from turnstream.bus.core import Bus, NoAnswer
from turnstream.protocol.errors import CommandError, ErrorCode
from turnstream.protocol.wire import JsonObject, encode
from turnstream.store.names import Names

TIMEOUT_S = 90.0
PING_S = 1.0
CHECK_S = 3.0


class Question(msgspec.Struct, frozen=True):
    """Run the slash command `name`; or check the arguments of a `tool_call`; or, with neither, list the commands."""

    session_id: str
    metadata: JsonObject
    name: str | None = None
    args: str = ""
    tool_call: tuple[str, JsonObject] | None = None
    tenant: str | None = None


class Answer(msgspec.Struct, frozen=True, omit_defaults=True):
    """`tools_left_out` comes with the list of commands, which is also the answer to a ping."""

    reply: JsonObject | None = None
    error: tuple[ErrorCode, str] | None = None
    tools_left_out: dict[str, str] | None = None


async def ping(bus: Bus, names: Names, agent: str) -> Answer | None:
    """What one of the agent's workers says of itself, or None if none answers."""
    try:
        return msgspec.json.decode(
            await bus.request(names.agent(agent), encode(Question("", {})), None, PING_S), type=Answer
        )
    except (NoAnswer, msgspec.DecodeError):
        return None


async def check_arguments(bus: Bus, names: Names, agent: str, tool: str, args: JsonObject) -> None:
    """Raise if the agent's worker finds fault with them. With no worker, they are checked when the call runs."""
    try:
        await ask(bus, names, agent, Question("", {}, tool_call=(tool, args)), CHECK_S)
    except CommandError as error:
        if error.code == "invalid_request":
            raise


async def ask(bus: Bus, names: Names, agent: str, question: Question, timeout_s: float = TIMEOUT_S) -> JsonObject:
    if len(data := encode(question)) > bus.max_bytes:
        raise CommandError("too_large", "The command's `args` do not fit in one NATS message. Send less.")
    try:
        answer = msgspec.json.decode(await bus.request(names.agent(agent), data, None, timeout_s), type=Answer)
    except NoAnswer:
        raise CommandError(
            "unavailable", f"No worker of the agent {agent!r} answered. Start its turns service."
        ) from None
    if answer.error:
        raise CommandError(*answer.error)
    return answer.reply or {}
