import asyncio
import base64
import re

import pytest
from playwright.async_api import expect

from tests.client.stand_in import SESSION, StandIn, answer
from tests.gateway.support import serving
from tests.support.picky import picky_model
from turnstream import Agent, Compaction, ImageContent, Retry, ToolContext, tool
from turnstream.gateway import gateway
from turnstream.testing import Call, Hold, ModelError, Think

pytestmark = pytest.mark.asyncio(loop_scope="module")

MARKUP = '<script>window.ran = 1</script><img src="x" onerror="window.ran = 1"><b>&amp;'
# A headless tab is never out of sight.
SET_HIDDEN = """(value) => {
    Object.defineProperty(document, "hidden", { value, configurable: true });
    document.dispatchEvent(new Event("visibilitychange"));
}"""
PIXEL = base64.b64decode("R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7")


def answers(page):
    return page.locator(".answer .blocks > .text")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def shown_session(page):
    return re.search(r"session=([\w-]+)", page.url)[1]


async def say(page, text, pressing=None):
    field = page.get_by_label("Message", exact=True)
    await field.fill(text)
    await (button(page, pressing).click() if pressing else field.press("Enter"))
    await expect(field).to_have_value("")


async def test_two_tabs_end_with_the_logs_text_though_one_reloads_mid_answer(site):
    first, second = Hold(), Hold()
    await site.serve([Think("Counting."), "One, ", "two, ", first, "three, ", second, "four."])
    session = await site.api.create()
    steady, reloaded = await site.open(session), await site.open(session)
    await say(steady, "Count.")
    await expect(answers(reloaded)).to_have_text(["One, two, "])

    await reloaded.reload()
    await expect(answers(reloaded)).to_have_text(["One, two, "])
    await steady.evaluate(SET_HIDDEN, True)
    first.release()
    await expect(answers(reloaded)).to_have_text(["One, two, three, "])
    await steady.evaluate(SET_HIDDEN, False)
    await expect(answers(steady)).to_have_text(["One, two, three, "])
    second.release()

    for page in steady, reloaded:
        await expect(page.locator(".settled")).to_contain_text("completed")
        events = await site.api.events(session)
        [logged] = [event["text"] for event in events if event["type"] == "input_finished"]
        assert await answers(page).all_text_contents() == [logged] == ["One, two, three, four."]
        await expect(page.locator(".thinking summary")).to_contain_text("Counting.")
        await expect(page.locator(".seq")).to_have_text([str(event["seq"]) for event in events])


async def test_markup_from_users_models_and_tools_shows_as_text(site):
    def echo(text: str) -> str:
        return text

    await site.serve([Think(MARKUP), Call("echo", text=MARKUP)], MARKUP, tools=[echo])
    session = await site.api.create(name=MARKUP, metadata={MARKUP: MARKUP})
    await site.api.call(session, "prompt", message=MARKUP, actor=MARKUP, wait=True)
    page = await site.open(session)

    for place in ".blocks > .text", ".bubble", ".user b", ".thinking .text", ".said", "#heading h1", "#sessions b":
        await expect(page.locator(place)).to_have_text(MARKUP)
    assert await page.locator("body script, img[onerror]").count() == 0
    assert await page.evaluate("window.ran") is None


async def test_a_session_is_created_prompted_steered_followed_up_and_aborted(site):
    hold = Hold()
    await site.serve(["Working", hold], "Steered.", ["Following", Hold()])
    page = await site.open()
    await button(page, "New session").click()
    await page.get_by_label("Name").fill("Trip")
    await page.keyboard.press("Enter")
    await expect(page.locator("#sessions a")).to_contain_text("Trip")

    await say(page, "Plan it.", "Send")
    await hold.reached()
    await say(page, "Never mind.", "Follow up")
    await button(page, "Clear").click()
    await expect(page.locator(".queues")).to_have_count(0)
    await say(page, "Then book it.", "Follow up")
    await say(page, "By train.", "Steer")
    await expect(page.locator(".queues li")).to_have_text(["SteerBy train.", "Follow-upThen book it."])
    hold.release()
    await expect(answers(page)).to_have_text(["Working", "Steered.", "Following"])
    await button(page, "Abort").click()

    await expect(page.locator(".settled")).to_contain_text("aborted")
    await expect(page.locator(".bubble")).to_have_text(["Plan it.", "By train.", "Then book it."])
    await expect(page.locator("#heading .status")).to_have_text("idle")
    assert (await site.api.call(shown_session(page), "get_state"))["name"] == "Trip"


async def test_only_the_approved_call_runs(site):
    refunded = []

    @tool(approval=True)
    def refund(order: int) -> None:
        refunded.append(order)

    await site.serve([Call("refund", order=7), Call("refund", order=8)], "Done.", tools=[refund])
    page = await site.open(await site.api.create())
    await say(page, "Refund both.")

    await button(page.locator(".approval", has_text='"order": 7'), "Deny").click()
    await button(page.locator(".approval", has_text='"order": 8'), "Approve").click()

    await expect(answers(page)).to_have_text(["Done."])
    await expect(page.locator(".verdict")).to_contain_text(["denied by inspector", "approved by inspector"])
    await expect(page.locator(".approval")).to_have_count(0)
    assert refunded == [8]


async def test_progress_nested_calls_large_images_retries_compactions_and_the_shell_show(site, tmp_path):
    go_on = asyncio.Event()

    def photo() -> ImageContent:
        padded = PIXEL + bytes(1_200_000)  # Above max_payload, so the event travels by reference.
        return ImageContent(data=base64.b64encode(padded).decode(), mime_type="image/gif")

    async def survey(ctx: ToolContext) -> str:
        await ctx.progress("halfway")
        await go_on.wait()
        await ctx.call("photo")
        return "surveyed"

    settings = {"retry": Retry(base_delay_ms=1), "compaction": Compaction(keep_recent_tokens=1), "shell": True}
    script = ModelError("transient", "Overloaded."), Call("survey"), "Seen.", "The gist."
    await site.serve(*script, tools=[survey, photo], **settings)
    session = await site.api.create()
    page = await site.open(session)
    await expect(page.get_by_role("option", name="session_created")).to_be_visible()

    await say(page, "Look around. " * 50)
    await expect(page.locator(".said")).to_have_text("halfway")
    go_on.set()
    await expect(page.locator(".nested .call img")).to_have_js_property("naturalWidth", 1)
    await expect(page.locator(".settled")).to_be_visible()
    await expect(page.locator(".problem")).to_have_text("Overloaded.")

    await site.api.call(session, "compact", wait=True)
    await expect(page.locator(".note")).to_contain_text(["Retry 1 of 3", "Compaction began", "The gist."])

    await site.api.call(
        session, "bash", command=f"echo early; until [ -e '{tmp_path}/go' ]; do sleep 0.05; done; false"
    )
    await expect(page.locator(".shell pre")).to_have_text("early")
    (tmp_path / "go").touch()
    await expect(page.locator(".shell header span")).to_have_text("exit 1")


async def test_the_keyboard_reaches_any_point_and_a_fork_from_it_shows_its_lineage(site):
    await site.serve("First.", "Second.")
    session = await site.api.create()
    await site.api.call(session, "prompt", message="One.", wait=True)
    boundary = (await site.api.call(session, "get_state"))["seq"]
    await site.api.call(session, "prompt", message="Two.", wait=True)
    page = await site.open(session)

    await page.get_by_role("link", name=f"#{boundary}", exact=True).click()
    await page.get_by_role("listbox").press("ArrowDown")
    await expect(page.locator("[data-fact=Status]")).to_have_text("running")
    await expect(button(page, "Fork")).to_be_disabled()
    await page.keyboard.press("ArrowUp")
    await page.reload()
    await expect(page.locator("[data-fact=Point]")).to_have_text(f"#{boundary}, a boundary")
    await expect(answers(page)).to_have_text(["First."])
    await page.get_by_role("radio", name="Event").check()
    await expect(page.locator("#details")).to_contain_text('"type": "agent_settled"')
    await page.keyboard.press("ArrowRight")
    await expect(page.locator("#details")).to_contain_text('"text": "First."')
    await expect(page.locator("#details")).not_to_contain_text("Second.")

    await page.get_by_role("radio", name="State").check()
    await button(page, "Fork").click()
    await expect(page.locator("[data-fact=Parent]")).to_have_text(f"{session} #{boundary}")
    await expect(answers(page)).to_have_text(["First."])
    fork = shown_session(page)
    await page.locator("[data-fact=Parent] a").click()
    await expect(page.locator("[data-fact=Forks]")).to_have_text(f"{fork} at #{boundary}")

    await page.get_by_role("link", name="Back to live").click()
    await site.api.call(session, "rewind", seq=boundary)
    await expect(page.locator("[data-left-behind] .text")).to_have_text(["Two.", "Second."])


async def test_the_list_is_paged_and_filtered_on_a_phone_too(site):
    await site.serve(["Thinking", Hold()], others=[Agent(name="other")])
    busy = await site.api.create(name="Busy", key="T-1")
    await site.api.call(busy, "prompt", message="Go.")
    for _ in range(30):
        await site.api.create(agent="other")
    page = await site.open()
    await page.set_viewport_size({"width": 375, "height": 700})
    names = page.locator("#sessions b")

    await expect(names).to_have_count(30)
    await button(page, "Older ›").click()  # noqa: RUF001
    await expect(names).to_have_text(["Busy"])
    await page.get_by_label("Filter by agent").select_option("other")
    await expect(names).to_have_count(30)
    await page.get_by_label("Find by key").fill("T-1")
    await expect(page.locator("#sessions")).to_have_text("No sessions.")
    await page.get_by_label("Find by key").clear()
    await page.get_by_label("Filter by agent").select_option("Any agent")
    await page.get_by_label("Filter by status").select_option("Running")
    await expect(names).to_have_text(["Busy"])

    await names.click()
    await button(page, "Abort").click()
    await page.get_by_role("radio", name="Log").check()
    await expect(page.get_by_role("option", name="agent_settled")).to_be_in_viewport()
    assert await page.evaluate("document.documentElement.scrollWidth") == 375


async def test_a_page_catches_up_after_a_restart_and_says_when_its_session_is_gone(site):
    await site.serve("Before.", "After.")
    session = await site.api.create()
    await site.api.call(session, "prompt", message="One.", wait=True)
    page = await site.open(session)
    await expect(answers(page)).to_have_text(["Before."])

    await site.services.aclose()
    await expect(page.locator("#banner")).to_contain_text("Reconnecting")
    await page.get_by_label("Message", exact=True).fill("Kept.")
    await button(page, "Send").click()
    await expect(page.get_by_role("alert")).to_contain_text("does not answer")
    await site.serve()
    await button(page, "Send").click()
    await expect(page.locator("article .text")).to_have_text(["One.", "Before.", "Kept.", "After."])

    await site.api.call(session, "delete")
    await expect(page.locator("#banner")).to_contain_text("deleted")
    await expect(page.locator("#composer")).to_be_hidden()


async def test_it_asks_for_a_token_and_a_sessions_own_token_opens_that_session(site, monkeypatch):
    secret = "s" * 32
    monkeypatch.setenv("TURNSTREAM_HTTP_TOKEN", secret)
    await site.serve("Hello.")
    session = await site.api.create()
    await site.api.call(session, "prompt", message="Hi.", wait=True)
    minted = await site.context.request.post(
        f"http://{site.address}/v1/sessions/{session}/tokens?token={secret}", data={"readOnly": True}
    )
    page = await site.open(session)

    async def give(token, asked_because):
        await expect(page.get_by_role("dialog")).to_contain_text(asked_because)
        await page.get_by_label("Token", exact=True).fill(token)
        await page.keyboard.press("Enter")

    await give("wrong", asked_because="TURNSTREAM_HTTP_TOKEN")
    await give((await minted.json())["token"], asked_because="not valid")
    await expect(answers(page)).to_have_text(["Hello."])
    await button(page, "Fork").click()
    await give(secret, asked_because="does not allow fork")
    await page.reload()
    await expect(page.locator("#sessions a")).to_have_count(1)
    assert secret not in page.url


async def test_a_session_of_ten_thousand_events_draws_only_what_is_in_sight(site):
    many_events = [[Call("missing")] * 800] * 3
    await site.serve("Noted.", *many_events, *["Noted."] * 81, compaction=Compaction(enabled=False))
    session = await site.api.create()
    for message in ["The first.", *["Another."] * 81]:
        await site.api.call(session, "prompt", message=message, wait=True)
    last = (await site.api.call(session, "get_state"))["seq"]
    assert last > 10_000
    page = await site.open(session)

    await expect(page.locator(".seq").last).to_have_text(str(last))
    await expect(page.get_by_role("link", name=f"#{last}")).to_be_in_viewport()
    assert await page.locator("*").count() < 2_000
    drawn = await page.locator("article").count()
    await button(page, "Show earlier").click()
    await expect(page.locator("article")).to_have_count(2 * drawn)
    await page.goto(f"{page.url}&seq=5")
    await expect(page.locator(".bubble")).to_have_text(["The first."])
    await expect(page.get_by_role("option", selected=True).locator(".seq")).to_have_text("5")


@pytest.mark.slow
async def test_the_page_shows_what_newer_services_send_and_starts_again_after_a_restore(site):
    nc, namespace = site.api.nc, site.api.namespace
    api = await StandIn(nc, namespace).start()
    listed = {"sessionId": "s2", "agent": "", "status": "idle", "updatedAt": 1, "unreadable": "It is in format 9."}
    api.list, api.agents = lambda **_: {"sessions": [listed]}, lambda: {"agents": []}
    api.state = {"status": "fast_asleep_now"}
    said = answer(content=[{"type": "audio", "text": 5}, {"type": "text", "text": "Hello."}], stopReason="paused")
    api.commit("message_end", message=said)
    api.commit("message_end", message={"role": "notice", "content": "Not a list."})
    api.commit("timer_set", reason={"every": 5})

    async with gateway(nc, namespace, "127.0.0.1", 0) as app, serving(app) as http:
        site.address = http.base_url.netloc.decode()
        page = await site.open(SESSION)
        await expect(answers(page)).to_have_text(["Hello."])
        await expect(page.locator("#conversation summary")).to_have_text(["audio", "notice", "timer_set"])
        await expect(page.locator("#rows code")).to_have_text(["message_end", "message_end", "timer_set"])
        await expect(page.locator("[data-fact=Status]")).to_have_text("fast asleep now")
        await expect(page.locator("#sessions")).to_contain_text("It is in format 9.")

        api.log.clear()
        await api.announce(api.commit("message_end", message=answer("Restored.", stopReason="stop"), time=2))
        await expect(answers(page)).to_have_text(["Restored."])
        await expect(page.locator(".seq")).to_have_text(["1"])
        await page.close()


@pytest.mark.slow
async def test_what_is_withheld_is_shown_and_can_be_sent_again(site):
    site.model = picky_model(id="picky")
    await site.serve()
    session = await site.api.create()
    for message in ("Poison.", "Hello."):
        await site.api.call(session, "prompt", message=message, wait=True)
    page = await site.open(session)

    await page.get_by_text("Withheld from picky: the messages at #").click()
    await button(page, "Send it again").click()
    await expect(page.get_by_text("What was withheld is sent again")).to_be_visible()
