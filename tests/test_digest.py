"""The digest of an agent's definition."""

import subprocess
import sys

from tests.support.stack import ROOT
from turnstream import Agent, Capability, Compaction, Hooks, McpServer, Model, RemoteTool, Retry, tool
from turnstream.agents import Config
from turnstream.agents.definition.digest import definition_digest


def refund(amount: int) -> str:
    """Pay back an amount."""


def audit(ctx): ...


def model(**settings):
    return Model(**{"api": "openai-chat", "id": "m", "base_url": "http://127.0.0.1:1/v1"} | settings)


def digest(models=None, **settings):
    agent = Agent(name="default", **settings)
    return definition_digest(Config.of([agent], models), agent)


def digests_of_unlike_agents():
    return [
        digest(),
        digest(instructions="Be brief."),
        digest(model=model()),
        digest(model=model(max_tokens=5)),
        digest({"main": model(id="other")}, model="main"),
        digest(compaction=Compaction(model=model())),
        digest(retry=Retry(max_retries=9)),
        digest(tools=[refund]),
        digest(tools=[tool(refund, approval=True)]),
        digest(tools=[RemoteTool("refund", description="Elsewhere.")]),
        digest(hooks=Hooks(session_start=audit)),
        digest(hooks=Hooks(session_end=audit)),
        digest(capabilities=[Capability(commands=[audit])]),
        digest(capabilities=[McpServer(name="files", command="serve-files")]),
    ]


def test_each_change_gives_another_digest_and_every_process_gives_the_same():
    digests = digests_of_unlike_agents()
    program = "from tests.test_digest import digests_of_unlike_agents as digests; print(*digests())"

    assert len(set(digests)) == len(digests)
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).split() == digests


def test_spelling_out_a_default_changes_nothing():
    assert digest(model="demo", max_turns=100, shell_timeout_s=600.0, retry=Retry(jitter=0.2)) == digest()
    assert digest(model=model()) == digest({"main": model()}, model="main")


def test_what_may_hold_a_secret_is_left_out():
    def with_secret(secret):
        servers = [
            McpServer(name="child", command="serve", args=[secret], env={"KEY": secret}),
            McpServer(name="remote", url=f"http://127.0.0.1:1/{secret}"),
        ]
        private = {"api_key": secret, "headers": {"X-Team": secret}, "extra_body": {"user": secret}}
        return digest(model=model(base_url=f"http://127.0.0.1:1/v1?key={secret}", **private), capabilities=servers)

    assert with_secret("one-secret") == with_secret("another-secret")
