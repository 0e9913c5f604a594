"""What an AG-UI page says that it shows."""

import pytest

from tests.gateway.front_ends.site import BASE, chunks, heard, token
from tests.gateway.support import gateway_replica
from tests.support.stack import replica
from turnstream import Agent, Hooks
from turnstream.protocol.limits import MAX_PAGE_CONTEXT_BYTES

BASKET = [{"description": "The basket", "value": "2 x teapot " * 2_000}]


def run(number, context):
    message = {"id": str(number), "role": "user", "content": "What do I have?"}
    return {"threadId": "c", "runId": str(number), "messages": [message], "context": context}


@pytest.mark.parametrize("client_tools", [True, False])
async def test_it_is_data_of_one_input_and_reaches_the_model_only_with_client_tools(
    nats_url, namespace, model, client_tools
):
    shown, screened = [], []
    agent = Agent(
        name="default",
        model=model,
        client_tools=client_tools,
        instructions=lambda ctx: shown.append(ctx.page_context) or "Help.",
        hooks=Hooks(
            user_prompt_submit=lambda ctx, message: screened.append(("teapot" in message.text, ctx.page_context))
        ),
    )
    model.add("Teapots.", "Nothing.")
    async with replica(nats_url, namespace, agent), gateway_replica(nats_url, namespace) as http:
        http.headers.update(token())
        for body in run(1, BASKET), run(1, BASKET), run(2, []):
            assert chunks(await http.post(f"{BASE}/ag-ui", json=body))[-1]["type"] == "RUN_FINISHED"
        loaded = (await http.get(f"{BASE}/ai-sdk/c/messages")).json()
        too_much = run(3, [{"description": "All", "value": "x" * MAX_PAGE_CONTEXT_BYTES}])
        refused = chunks(await http.post(f"{BASE}/ag-ui", json=too_much))[-1]

    assert (shown, screened) == ([BASKET, []], [(client_tools, BASKET), (False, [])])
    assert ("teapot" in heard(model)[0], model.requests[0].system) == (client_tools, "Help.")
    assert [message["parts"][0]["text"] for message in loaded[::2]] == ["What do I have?"] * 2
    assert refused["code"] == "too_large"
