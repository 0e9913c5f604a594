"""Make the README's picture again: python -m tests.inspector.picture

It is a real page on real services. Only the model is scripted.
"""

import asyncio
import tempfile
from contextlib import asynccontextmanager

from playwright.async_api import async_playwright, expect

from tests.inspector.support import Site, find_browser, waits_for_a_person
from tests.support.nats import NatsServer
from tests.support.stack import ROOT, caller
from turnstream import Agent, Defer, tool
from turnstream.protocol.messages import Usage
from turnstream.testing import Call, ModelError, ScriptedModel, Think

OFFER = """I'm sorry about that. The carrier noted a **damaged box**, so you can choose:

| Option | You get | When |
|---|---|---|
| Replacement | The same teapot | By Thursday |
| Refund | €48.00 to your card | In 3 to 5 days |"""

ANSWERS = {
    "My teapot arrived in pieces. It was order 1042.": [
        Think("Check the order and its delivery before promising anything."),
        Call("lookup_order", order=1042),
        Call("tracker", task="What happened to parcel NO-88213?"),
    ],
    "What happened to parcel NO-88213?": ["Delivered on 18 December, box reported damaged"],
    "Delivered on 18 December, box reported damaged": [OFFER],
    "A refund, please.": [Call("refund", order=1042, cents=4800)],
    "Please change my address.": [Call("ask_user", question="For which order?", options=["1051", "1058", "Both"])],
    "I need a return label.": [Call("print_label", order=1033)],
    "Send the invoice for March.": ["I have sent it to the address on your account."],
    "Where is my kettle?": [ModelError("final", "The provider refused the API key (401).")],
}


async def answer(request):
    await asyncio.sleep(0.6)
    return [
        *ANSWERS[request.messages[-1].text.removeprefix("[Ada]: ")],
        Usage(input=1_412, output=96, total_tokens=1_508),
    ]


async def lookup_order(order: int) -> str:
    await asyncio.sleep(0.3)
    return "Ceramic teapot, €48.00, paid by card"


@tool(approval=True)
def refund(order: int, cents: int) -> str:
    return "Refunded."


def print_label(order: int) -> Defer:
    return Defer(data={"carrier": "Posten"})


@asynccontextmanager
async def desk(**browser_context):
    """A site with a morning's tickets, and the id of the one about a teapot."""
    with tempfile.TemporaryDirectory() as folder, NatsServer(folder) as server:
        async with async_playwright() as playwright, caller(server.url, "turnstream") as api:
            browser = await playwright.chromium.launch(executable_path=find_browser(), args=["--disable-gpu"])
            site = Site(await browser.new_context(locale="en-GB", **browser_context), api)
            site.model = ScriptedModel(then=answer, price={"input": 3, "output": 15})
            tracker = Agent(name="tracker", description="Follows parcels.", model=site.model)
            tools = [lookup_order, refund, print_label]
            async with site.services, site.context:
                await site.serve(
                    name="support",
                    tools=tools,
                    ask_user=True,
                    subagents=["tracker"],
                    version="v7",
                    workspace=True,
                    others=[tracker],
                )
                yield site, await tickets(site)


async def tickets(site):
    async def ticket(name, key, tenant, *messages):
        session = await site.api.create(agent="support", name=name, key=key, tenant=tenant)
        for message in messages:
            await site.api.call(session, "prompt", message=message, actor="Ada")
            await site.state_with(session, lambda state: state["status"] == "idle" or waits_for_a_person(state))
        return session

    await site.api.request("set_tenant", {"tenant": "fjord", "monthlyCost": 0.1})
    await ticket("Invoice copy for March", "T-1029", "fjord", "Send the invoice for March.")
    await ticket("Return of two mugs", "T-1033", "birch", "I need a return label.")
    await ticket("Late kettle", "T-1037", "birch", "Where is my kettle?")
    await ticket("Change of address", "T-1040", "fjord", "Please change my address.")
    teapot = await ticket("Broken teapot", "T-1042", "fjord", next(iter(ANSWERS)), "A refund, please.")
    await site.api.call(teapot, "schedule", timerId="check-in", message="Ask whether all is well.", afterS=3.5 * 86_400)
    return teapot


async def main():
    screen = {"viewport": {"width": 1440, "height": 940}, "device_scale_factor": 1.25, "color_scheme": "dark"}
    async with desk(**screen) as (site, teapot):
        page = await site.open(teapot)
        for part in ".markdown table", ".approval", ".tree", "meter", "#views .badge":
            await expect(page.locator(part)).to_be_visible(timeout=30_000)
        await page.screenshot(path=ROOT / "docs" / "inspector.png")


if __name__ == "__main__":
    asyncio.run(main())
