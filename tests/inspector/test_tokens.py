"""The page offers what its token allows, and nothing else."""

import pytest
from playwright.async_api import expect

from tests.gateway.support import SECRET
from tests.inspector.support import answers, button, composer, say, shown_session
from turnstream import tool
from turnstream.testing import Call, Think

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]

ALWAYS = ["Change the token", "Sign out"]


@pytest.fixture(autouse=True)
def _main_token(monkeypatch):
    monkeypatch.setenv("TURNSTREAM_HTTP_TOKEN", SECRET)


@tool(approval=True)
def refund(order: int) -> str:
    return "Refunded."


async def minted(site, session, **claims):
    url = f"http://{site.address}/v1/sessions/{session}/tokens?token={SECRET}"
    return (await (await site.context.request.post(url, data=claims)).json())["token"]


async def give(page, token, asked_because=""):
    await expect(page.get_by_role("dialog")).to_contain_text(asked_because)
    await page.get_by_label("Token", exact=True).fill(token)
    await page.keyboard.press("Enter")


async def test_a_session_token_opens_its_session_and_gets_only_the_controls_that_work(site):
    await site.serve(["**Hello.**", Call("refund", order=7)], tools=[refund])
    session = await site.api.create()
    await site.api.call(session, "prompt", message="Hi.")
    await site.state_with(session, lambda state: state["pendingApprovals"])
    await site.api.call(session, "follow_up", message="Thanks.")
    page = await site.open()
    buttons = page.get_by_role("button")

    await give(page, "wrong", asked_because="TURNSTREAM_HTTP_TOKEN")
    await give(page, await minted(site, session, readOnly=True), asked_because="not valid")
    await expect(answers(page).locator("strong")).to_have_text(["Hello."])
    assert shown_session(page) == session
    await expect(page.locator(".approval")).to_contain_text('"order": 7')
    await expect(buttons).to_have_text([*ALWAYS, "Exact text"])
    await expect(page.get_by_role("textbox")).to_have_count(0)

    await buttons.first.click()
    await give(page, await minted(site, session))
    await expect(buttons).to_have_text([*ALWAYS, "Exact text", "Abort", "Follow up", "Steer"])

    await buttons.first.click()
    await give(page, SECRET)
    await expect(button(page, "Fork")).to_be_visible()
    await page.reload()
    await expect(button(page, "Edit")).to_have_count(2)
    await expect(button(page, "New session")).to_be_visible()
    assert SECRET not in page.url


async def test_a_token_with_claims_gets_its_commands_its_actor_and_its_view(site):
    await site.serve([Think("Hidden."), "One moment.", Call("refund", order=7)], "Done.", tools=[refund])
    session = await site.api.create()
    allow = ["get_state", "get_events", "prompt", "approve"]
    page = await site.open()
    await give(page, await minted(site, session, allow=allow, actor="ann", view="chat"))

    await say(page, "Refund it.")
    await expect(page.locator(".approval")).to_contain_text('"order": 7')
    await expect(page.get_by_role("button")).to_have_text([*ALWAYS, "Deny", "Approve", "Follow up", "Steer"])
    await button(page, "Approve").click()

    await expect(answers(page)).to_have_text(["One moment.", "Done."])
    await expect(page.locator(".settled")).to_contain_text("completed")
    await expect(page.locator("aside")).to_be_hidden()
    await expect(composer(page)).to_be_visible()
    assert [event["actor"] for event in await site.logged(session, "approval_resolved")] == ["ann"]


async def test_a_session_token_that_is_entered_in_another_session_opens_its_own(site):
    await site.serve()
    own, other = await site.api.create(name="Own"), await site.api.create(name="Other")
    page = await site.open(other)

    await give(page, await minted(site, own))

    await expect(page.locator("#heading h1")).to_have_text("Own")
    await expect(page.get_by_role("dialog")).to_be_hidden()


async def test_a_wrong_token_and_signing_out_leave_nothing_of_what_the_last_one_read(site):
    await site.serve(Call("refund", order=7), tools=[refund])
    await site.api.call(await site.api.create(name="Teapot"), "prompt", message="Hi.")
    page = await site.open(view="inbox")
    await give(page, SECRET)
    await page.locator(".approval").get_by_label("Reason").fill("Private.")

    await button(page, "Change the token").click()
    await give(page, "wrong")
    await expect(page.get_by_role("dialog")).to_contain_text("not valid")
    await expect(page.locator("body")).not_to_contain_text("Teapot")
    await give(page, SECRET)
    await expect(page.locator(".approval")).to_be_visible()
    await button(page, "Sign out").click()

    await expect(page.get_by_role("dialog")).to_contain_text("TURNSTREAM_HTTP_TOKEN")
    await expect(page.locator("body")).not_to_contain_text("Teapot")
    assert await page.evaluate("sessionStorage.length") == 0


async def test_a_token_that_cannot_resolve_is_shown_the_options_of_a_question(site):
    await site.serve(Call("ask_user", question="Which?", options=["Red", "Blue"]), ask_user=True)
    session = await site.api.create()
    await site.api.call(session, "prompt", message="Hi.")
    page = await site.open()
    await give(page, await minted(site, session))

    await expect(page.locator(".question li")).to_have_text(["Red", "Blue"])


async def test_the_token_is_in_no_address_that_the_page_asks_for(site):
    await site.serve("Héllo.\u2028Again.")
    session, addresses = await site.api.create(), []
    site.context.on("request", lambda request: addresses.append(request.url))
    page = await site.open(session)
    await give(page, SECRET)

    await say(page, "Hi.")

    await expect(answers(page)).to_have_text(["Héllo.\u2028Again."])
    assert any("/events?" in address for address in addresses)
    assert [address for address in addresses if SECRET in address] == []
