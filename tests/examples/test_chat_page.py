"""The example page, with the stock useChat, in real Chromium. The gateway is on another origin."""

import asyncio
import base64
import runpy
import shutil
import subprocess
from contextlib import AsyncExitStack

import pytest
from playwright.async_api import async_playwright, expect

from tests.gateway.front_ends.site import PNG
from tests.gateway.support import SECRET, serving
from tests.inspector.conftest import BROWSERS, TIMEOUT_MS
from tests.support import npm
from tests.support.stack import ROOT, caller, replica
from tests.support.waiting import until
from turnstream import Agent, Citation, TextContent
from turnstream.agents import Config
from turnstream.runtime import running
from turnstream.testing import Call, Hold, ModelError, ScriptedModel, Stop

pytestmark = pytest.mark.slow

EXAMPLE = ROOT / "examples" / "chat"


@pytest.fixture(scope="module")
def chromium():
    if not (path := next(filter(None, map(shutil.which, BROWSERS)), None)):
        pytest.skip(f"The chat page needs one of {', '.join(BROWSERS)} on PATH.")
    npm.install(EXAMPLE, "The packages of the chat page")
    subprocess.run(["npm", "run", "--silent", "build"], cwd=EXAMPLE, check=True, timeout=60)
    expect.set_options(timeout=TIMEOUT_MS)
    return path


class Site:
    """The example's backend, a gateway that can be stopped and started again, and a browser."""

    def __init__(self, bus, namespace, browser, model):
        self.bus, self.browser, self.model = bus, browser, model
        self.gateways, self.origin = AsyncExitStack(), None
        self._namespace, self._address = namespace, "127.0.0.1:0"

    async def start_gateway(self):
        services = running(Config.of([]), self.bus.nc, namespace=self._namespace, only=["fanout"], http=self._address)
        self._address = (await self.gateways.enter_async_context(services)).http
        return f"http://{self._address}"

    async def open(self, chat="c"):
        page = await self.browser.new_page()
        await page.goto(f"{self.origin}#{chat}")
        await expect(button(page, "Send")).to_be_enabled()
        return page

    async def say(self, page, text, *script):
        self.model.add(*script)
        await expect(button(page, "Send")).to_be_enabled()
        await page.get_by_label("Message").fill(text)
        await button(page, "Send").click()

    async def logged(self, kind, chat="c"):
        [session] = (await self.bus.request("list", {"key": f"chat/default/ann/{chat}"}))["sessions"]
        return [event for event in await self.bus.events(session["sessionId"]) if event["type"] == kind]


@pytest.fixture
async def site(chromium, nats_url, namespace, monkeypatch):
    backend, model, faults = runpy.run_path(str(EXAMPLE / "backend.py")), ScriptedModel(), []

    async def serve(scope, receive, send):
        await application(scope, receive, send)

    async with (
        replica(
            nats_url,
            namespace,
            Agent(name="default", model=model, tools=[backend["refund"], backend["report"]], workspace=True),
        ),
        caller(nats_url, namespace) as bus,
        serving(serve) as origin,
        async_playwright() as playwright,
    ):
        browser = await playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])
        site = Site(bus, namespace, await browser.new_context(viewport={"width": 390, "height": 700}), model)
        site.browser.on("weberror", lambda fault: faults.append(fault.error))
        site.origin = str(origin.base_url)
        monkeypatch.setenv("TURNSTREAM_HTTP_TOKEN", SECRET)
        monkeypatch.setenv("TURNSTREAM_HTTP_ORIGINS", site.origin)
        async with site.gateways:
            application = backend["application"](await site.start_gateway())
            yield site
    assert faults == []


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


async def lose_reply(route):
    await route.fetch()
    await route.abort()


async def shows(page, *texts):
    await expect(page.locator("article")).to_have_text(texts)


async def test_an_answer_and_an_approval_outlive_a_reload_and_a_gateway(site):
    page = await site.open()
    await site.say(page, "Refund it.", ["Half ", first := Hold(), "and whole.", Call("refund", order=7)])
    site.model.add(["It is ", second := Hold(), "done."])
    await shows(page, "Refund it.", "Half")
    await page.reload()
    await shows(page, "Refund it.", "Half")
    first.release()
    await expect(button(page, "Approve")).to_be_visible()
    await page.reload()
    await button(page, "Approve").click()
    await expect(page.locator("article").last).to_contain_text("It is")

    await site.gateways.aclose()
    second.release()
    await expect(page.get_by_role("alert")).to_be_visible()
    await site.start_gateway()

    await shows(page, "Refund it.", 'Half and whole.refund {"order":7} DoneIt is done.')
    await expect(page.get_by_role("alert")).to_have_count(0)


@pytest.mark.parametrize("break_by", ["reload", "restart"])
async def test_a_message_from_a_second_tab_costs_the_first_no_answer(site, break_by):
    first, second = await site.open(), await site.open()
    await site.say(first, "One.", ["Slow ", hold := Hold(), "answer."])
    await shows(first, "One.", "Slow")
    await site.say(second, "Two.", "Next answer.")
    await until(lambda: site.logged("queue_update"))

    if break_by == "reload":
        await first.reload()
    else:
        await site.gateways.aclose()
        await site.start_gateway()
    await shows(first, "One.", "Slow", "Two.", "")
    hold.release()

    for page in (first, second):
        await shows(page, "One.", "Slow answer.", "Two.", "Next answer.")


async def test_what_is_done_offline_is_marked_as_not_sent_and_can_be_done_again(site):
    page = await site.open()

    async def offline(action, notice):
        await site.browser.set_offline(True)
        await action
        await expect(page.get_by_role("alert").first).to_contain_text(notice)
        await site.browser.set_offline(False)

    await offline(site.say(page, "Refund it.", Call("refund", order=7), ["For ever ", Hold()]), "was not sent")
    await page.reload()
    await shows(page, "Refund it.Not sent. Resend Discard")
    await button(page, "Resend").click()
    await expect(button(page, "Send")).to_be_enabled()
    await shows(page, "Refund it.", 'refund {"order":7} Needs your approvalApprove Deny')

    await offline(button(page, "Approve").click(), "Your decision was not sent.")
    await button(page, "Approve").click()
    await expect(page.locator("article").last).to_contain_text("For ever")

    await offline(button(page, "Stop").click(), "The answer was not stopped.")
    await button(page, "Stop").click()
    await shows(page, "Refund it.", 'refund {"order":7} DoneFor ever This answer was stopped.')
    await expect(page.get_by_role("alert")).to_have_count(0)


async def test_a_message_whose_reply_was_lost_is_shown_and_answered_once(site):
    page = await site.open()
    await page.route("**/ai-sdk-7.1", lose_reply)

    await site.say(page, "Hello.", "Hi.")

    await shows(page, "Hello.", "Hi.")
    await expect(page.get_by_role("alert")).to_have_count(0)


@pytest.mark.parametrize("from_another_tab", [False, True])
async def test_an_approval_that_a_message_has_cancelled_says_so(site, from_another_tab):
    page = await site.open()
    await site.say(page, "Refund it.", Call("refund", order=7))
    await expect(button(page, "Approve")).to_be_visible()
    other = await site.open() if from_another_tab else page
    await site.say(other, "Wait.", ["I ", hold := Hold(), "wait."])
    await hold.reached()

    await button(page, "Approve").click()

    cancelled = 'refund {"order":7} Not runThe approval was cancelled.This answer was stopped.'
    await shows(page, "Refund it.", cancelled, "Wait.", "I")
    hold.release()
    await shows(page, "Refund it.", cancelled, "Wait.", "I wait.")


async def test_the_address_names_the_chat_whatever_its_id(site):
    page, chats = await site.open(), {"my%20chat": "my chat", "café": "café", "a/b?c#d": "a/b?c#d", "5%": "5%"}
    for link, chat in chats.items():
        await page.goto(f"{site.origin}#{link}")
        await expect(page.locator("article")).to_have_count(0)
        await site.say(page, chat, "Noted.")
        await shows(page, chat, "Noted.")
        await page.reload()
        await shows(page, chat, "Noted.")
        assert len(await site.logged("input_accepted", chat)) == 1


async def test_an_answer_that_is_not_whole_keeps_its_mark(site):
    page, expected = await site.open(), []
    for script, shown in [
        (["Half ", ModelError("final", "No credit.")], "Half The agent could not answer.This answer failed."),
        (["Long ", Stop("length")], "Long This answer was cut off, because it was too long."),
    ]:
        await site.say(page, "Go.", script)
        await shows(page, *(expected := [*expected, "Go.", shown]))
    await site.say(page, "Go.", [hold := Hold()])
    await hold.reached()
    await button(page, "Stop").click()

    await shows(page, *expected, "Go.", "This answer was stopped.")
    await page.reload()
    await shows(page, *expected, "Go.", "This answer was stopped.")


@pytest.mark.parametrize("failing", ["**/token", "**/messages"])
async def test_a_history_that_cannot_be_loaded_gives_a_message_and_a_retry(site, failing):
    page = await site.open()
    await site.say(page, "Hello.", "Hi.")
    await shows(page, "Hello.", "Hi.")
    await page.clock.install(time=0)
    await page.clock.pause_at(3_600)  # So that only the button tries again.
    await page.route(failing, lambda route: route.fulfill(status=503, body="Down."))

    await page.reload()

    await expect(page.get_by_role("alert")).to_have_text("The chat could not be loaded. Down. Try again")
    await page.unroute(failing)
    await button(page, "Try again").click()
    await shows(page, "Hello.", "Hi.")


async def test_earlier_messages_stay_when_another_is_sent(site, monkeypatch):
    monkeypatch.setattr("turnstream.gateway.adapters.reading.PAGE_INPUTS", 1)
    page = await site.open()
    await site.say(page, "One.", "A.")
    await shows(page, "One.", "A.")
    await site.say(page, "Two.", "B.")
    await button(page, "Good answer").click()  # The page loads the chat again to show the rating.
    await shows(page, "One.", "A.", "Two.", rated := "B.You rated this answer good.")
    await page.reload()
    await shows(page, "Two.", rated)

    await button(page, "Earlier messages").click()
    await site.say(page, "Three.", "C.")

    await shows(page, "One.", "A.", "Two.", rated, "Three.", "C.")


async def test_a_narrow_page_follows_the_answer_and_never_scrolls_sideways(site):
    page = await site.open()
    await site.say(page, "x" * 200, ["Line.\n" * 60, hold := Hold(), "y" * 200, Call("refund", order=10**15)])
    await expect(page.locator("article").last).to_contain_text("Line.")

    hold.release()

    await expect(button(page, "Approve")).to_be_in_viewport()
    await expect(button(page, "Send")).to_be_in_viewport()
    too_wide = "[...document.querySelectorAll('html, .log')].filter((one) => one.scrollWidth > one.clientWidth).length"
    assert await page.evaluate(too_wide) == 0


async def test_uploads_reach_the_model_and_they_and_the_sources_are_shown(site):
    page, url = await site.open(), "https://ferries.example/winter"
    files = [
        {"name": "dot.png", "mimeType": "image/png", "buffer": base64.b64decode(PNG)},
        {"name": "times.csv", "mimeType": "text/csv", "buffer": b"ferry,hour\r\nlast,21\r\n"},
    ]
    await page.get_by_label("Files").set_input_files(files)
    cited = TextContent(text="At 21.", citations=[Citation(url=url, title="Winter"), Citation(title="Timetable")])

    await site.say(page, "When?", cited)

    await shows(page, "times.csvWhen?", "At 21.Source: WinterSource: Timetable")
    await page.reload()
    await expect(page.get_by_role("link", name="Source: Winter")).to_have_attribute("href", url)
    await expect(page.locator("article.user img")).to_have_attribute("src", f"data:image/png;base64,{PNG}")
    assert "last,21" in site.model.requests[0].messages[0].text


async def test_an_output_is_downloaded_live_and_after_a_reload_and_its_link_runs_nothing(site):
    async def saved(page, action):
        async with page.expect_download() as started:
            await action
        download = await started.value
        return download.suggested_filename, (await download.path()).read_text()

    page, name, html = await site.open(), "отчёт 1.html", "<script>document.title = 'ran'</script>"
    report, link = ("refunds.csv", "order,amount\n7,25\n"), page.get_by_role("link", name="refunds.csv")
    calls = [Call("report"), Call("write_file", path=f"/outputs/{name}", text=html)]
    await site.say(page, "Report.", calls, [hold := Hold(), "Here."])
    assert await saved(page, link.click()) == report
    hold.release()
    await expect(page.locator("article").last).to_contain_text("Here.")

    await page.reload()
    assert await saved(page, link.click()) == report
    address = await page.get_by_role("link", name=name).get_attribute("href")
    assert await saved(page, page.evaluate("(address) => { location.href = address; }", address)) == (name, html)
    assert await page.title() != "ran"


async def test_a_rating_is_logged_can_be_changed_and_is_shown_after_a_reload(site):
    page = await site.open()
    await site.say(page, "Hello.", "Hi.")

    await button(page, "Good answer").click()
    await expect(page.get_by_text("You rated this answer good.")).to_be_visible()
    await button(page, "Bad answer").click()
    await expect(page.get_by_text("You rated this answer bad.")).to_be_visible()
    await page.reload()

    await expect(page.get_by_text("You rated this answer bad.")).to_be_visible()
    assert [(one["score"], one["actor"]) for one in await site.logged("answer_rated")] == [(1, "ann"), (-1, "ann")]


async def test_an_action_whose_reply_was_lost_is_not_said_to_have_failed(site):
    async def press(name, address, outcome):
        await page.route(address, lose_reply, times=1)
        async with page.expect_event("requestfailed", lambda request: request.method == "POST"):
            await button(page, name).click()
        await expect(page.locator("article").last).to_contain_text(outcome)
        await expect(page.get_by_role("alert")).to_have_count(0)

    page = await site.open()
    await site.say(page, "Refund it.", Call("refund", order=7), "Refunded.")
    await press("Approve", "**/ai-sdk-7.1", "Refunded.")
    await press("Bad answer", "**/rate", "You rated this answer bad.")
    await site.say(page, "Go on.", ["For ever ", Hold()])
    await expect(page.locator("article").last).to_contain_text("For ever")
    await press("Stop", "**/stop", "This answer was stopped.")


async def test_a_message_is_marked_until_the_gateway_has_it(site):
    page, posts = await site.open(), asyncio.Queue()
    await page.route("**/ai-sdk-7.1", posts.put)

    await site.say(page, "Hello.", "Hi.")

    await shows(page, "Hello.Sending…")
    await (await posts.get()).continue_()
    await shows(page, "Hello.", "Hi.")


async def test_a_second_press_while_a_file_is_read_sends_nothing_more(site):
    page = await site.open()
    site.model.add("Seen.", "Seen again.")
    await page.get_by_label("Files").set_input_files({"name": "a.txt", "mimeType": "text/plain", "buffer": b"Text."})

    await button(page, "Send").evaluate("async (send) => { send.click(); await null; send.click(); }")

    await expect(button(page, "Good answer")).to_be_visible()
    await shows(page, "a.txt", "Seen.")


async def test_a_file_that_cannot_be_read_is_reported_and_the_text_is_kept(site, tmp_path):
    page, file = await site.open(), tmp_path / "gone.txt"
    file.write_text("Text.")
    await page.get_by_label("Files").set_input_files(file)
    file.unlink()

    await site.say(page, "Read it.")

    await expect(page.get_by_role("alert")).to_have_text("A file could not be read. Choose it again.")
    await expect(page.get_by_label("Message")).to_have_value("Read it.")


async def test_a_double_click_does_not_approve_the_next_call_and_a_waiting_answer_is_not_rated(site):
    page = await site.open()
    await site.say(page, "Refund both.", Call("refund", order=7), Call("refund", order=8), "Done.")
    await button(page, "Approve").click()
    await expect(page.locator(".call").last).to_contain_text('{"order":8} Needs your approval')
    await expect(button(page, "Send")).to_be_enabled()
    await expect(button(page, "Good answer")).to_have_count(0)

    await button(page, "Approve").dispatch_event("click", {"detail": 2})
    await button(page, "Deny").press("Enter")

    await expect(page.locator(".call b")).to_have_text(["Done", "Not run"])


async def test_markup_stays_text_and_an_open_page_drops_what_is_redacted(site):
    page, markup = await site.open(), "<img src=x onerror=alert(1)> **2*3**"
    await page.clock.install()
    await site.say(page, f"{markup} Card 4111.", f"{markup} Noted.")
    await shows(page, f"{markup} Card 4111.", f"{markup} Noted.")
    [accepted] = await site.logged("input_accepted")

    await site.bus.call(accepted["sessionId"], "redact", text="Card 4111", wait=True)
    await page.clock.fast_forward(10_000)

    await shows(page, f"{markup} [redacted].", f"{markup} Noted.")
