"""An agent with every kind of tool, and the ways to reach it."""

import json

import httpx
from a2a.client import A2ACardResolver, ClientConfig, create_client

from tests.gateway.front_ends.clients import Chat, Thread
from tests.gateway.support import SECRET, bearer
from turnstream import Agent, Defer, Retry, ToolContext, tool, user_token

BASE = "/v1/agents/default"
PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
LOCATE = {"description": "Find the user.", "parameters": {"type": "object", "properties": {}}}


def agents(model, helper_model, refunds):
    @tool
    def lookup(order: int) -> dict:
        """Look an order up."""
        return {"order": order, "note": "a private note"}

    @tool(approval=True)
    def refund(amount: int) -> str:
        """Give money back."""
        refunds.append(amount)
        return f"refunded {amount}"

    @tool
    def job() -> Defer:
        """Start a long job."""
        return Defer()

    @tool(durable=True)
    async def settle(ctx: ToolContext) -> list[str]:
        """Refund, ask, and hand over."""
        replies = [await ctx.call("refund", amount=5), await ctx.call("ask_user", question="Which?")]
        return [reply.text for reply in (*replies, await ctx.call("helper", task="Finish."))]

    settings = {"client_tools": True, "ask_user": True, "subagents": ["helper"], "retry": Retry(base_delay_ms=1)}
    return [
        Agent(name="default", model=model, tools=[lookup, refund, job, settle], **settings),
        Agent(name="helper", description="Helps.", model=helper_model, tools=[refund], ask_user=True),
        Agent(name="typed", model=model, output_type=dict[str, int]),
    ]


def token(user="ann", **claims):
    claims = {"agents": ["default", "typed"], "allow": ["approve"]} | claims
    return bearer(user_token(user, secret=SECRET, **claims))


class Clients:
    """Makes clients of the gateway at this address."""

    def __init__(self, url, stack, node):
        self.url, self._stack, self._node = str(url).rstrip("/"), stack, node

    async def chat(self, sdk="ai", route="ai-sdk", agent="default", **options):
        options = {"sdk": sdk, "api": f"{self.url}/v1/agents/{agent}/{route}", "id": "c", "headers": token()} | options
        return Chat(self._node(), await self._node().call(None, "chat", options))

    async def thread(self, agent="default", **options):
        options = {"url": f"{self.url}/v1/agents/{agent}/ag-ui", "id": "c", "headers": token()} | options
        return Thread(self._node(), await self._node().call(None, "agent", options))

    async def peer(self, binding="JSONRPC", headers=None, agent="default", streaming=True):
        http = httpx.AsyncClient(headers=headers or token(), timeout=60, trust_env=False, verify=False)
        await self._stack.enter_async_context(http)
        card = await A2ACardResolver(http, f"{self.url}/v1/agents/{agent}/a2a").get_agent_card()
        config = ClientConfig(streaming=streaming, httpx_client=http, supported_protocol_bindings=[binding])
        return await create_client(card, config)


def chunks(response):
    """The JSON events of a whole event stream."""
    assert response.status_code == 200, response.text
    assert "no-transform" in response.headers["cache-control"]
    return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]


def heard(model):
    """The texts of the model's last request."""
    return [message.text for message in model.requests[-1].messages if message.text]
