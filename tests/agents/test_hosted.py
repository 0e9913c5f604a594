import asyncio

import pytest

from turnstream.agents import Agent, Capability, McpServer, RemoteTool, Retry, command, host
from turnstream.protocol.errors import CommandError, ConfigError


def lookup(order: int): ...
def search(words: str): ...


@command
def whoami(args, ctx):
    """Say who is asking."""
    return {"args": args, "session": ctx.session_id, "user": ctx.metadata["user"]}


async def test_capabilities_add_their_instructions_and_tools_in_order(nc, subjects):
    extras = [Capability(instructions="Search first.", tools=[search]), Capability()]
    agent = Agent(
        name="a", instructions="Be brief.", tools=[lookup, RemoteTool("refund", description="")], capabilities=extras
    )
    async with host(agent, nc, subjects) as hosted:
        assert hosted.instructions == "Be brief.\n\nSearch first."
        assert list(await hosted.tools()) == ["lookup", "refund", "search"]


async def test_the_first_capability_that_claims_a_command_runs_it(nc, subjects):
    second = Capability(commands=[command(lambda: "second", name="whoami"), command(str.upper, name="shout")])
    async with host(Agent(name="a", capabilities=[Capability(commands=[whoami]), second]), nc, subjects) as hosted:
        assert [info.name for info in hosted.commands()] == ["whoami", "shout"]
        assert hosted.commands()[0].description == "Say who is asking."
        assert await hosted.execute_command("whoami", "x", "s1", {"user": 7}) == {
            "args": "x",
            "session": "s1",
            "user": 7,
        }
        assert await hosted.execute_command("/shout", "hey", "s1", {}) == "HEY"


@pytest.mark.parametrize(
    ("name", "code", "words"),
    [
        ("missing", "unknown_command", "/whoami, /stuck"),
        ("whoami", "failed", "KeyError"),
        ("stuck", "failed", "Timed out"),
        ("odd", "failed", "no JSON form"),
    ],
)
async def test_a_command_that_cannot_answer_says_why(nc, subjects, name, code, words):
    @command(timeout_s=0.01)
    async def stuck():
        await asyncio.Event().wait()

    def odd():
        return object()

    async with host(Agent(name="a", capabilities=[Capability(commands=[whoami, stuck, odd])]), nc, subjects) as hosted:
        with pytest.raises(CommandError, match=words) as refusal:
            await hosted.execute_command(name, "", "s1", {})
    assert refusal.value.code == code


@pytest.mark.parametrize(
    ("define", "words"),
    [
        (lambda: Agent(name="my agent"), "name: Use 1 to 64 letters"),
        (lambda: Agent(name="a", tool=[lookup]), "Did you mean 'tools'"),
        (lambda: Agent(name="a", tools=lookup), "tools: Give a list"),
        (lambda: Agent(name="a", tools=["lookup"]), "Give a function"),
        (lambda: Agent(name="a", tools=[lookup], capabilities=[Capability(tools=[lookup])]), "named 'lookup'"),
        (lambda: Agent(name="a", capabilities=[lookup]), "Give a Capability"),
        (lambda: Agent(name="a", capabilities=[McpServer(name="m", command="x")] * 2), "named 'm'"),
        (lambda: Agent(name="a", hooks=[lookup]), "Give Hooks"),
        (lambda: Agent(name="a", model=5), "model: Give a name"),
        (lambda: Agent(name="a", retry={"jitter": 2}), "retry.jitter: "),
        (lambda: Retry(max_retries=-1), "Retry: max_retries: "),
        (lambda: Capability(commands=[lambda a, b, c: None]), "letters"),
        (lambda: command(lambda a, b, c: None, name="three"), r"must take \(\)"),
        (lambda: RemoteTool("r", description="", schema={"type": "string"}), 'type = "object"'),
        (lambda: RemoteTool("r", description="", schema={"type": "object", "required": 1}), r"at \$.required"),
        (lambda: McpServer(name="m"), "either command"),
    ],
)
def test_a_mistake_in_a_definition_is_a_config_error_with_the_remedy(define, words):
    with pytest.raises(ConfigError, match=words):
        define()
