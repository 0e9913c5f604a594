"""Reading a session."""

import asyncio
import base64
from hashlib import sha256
from typing import get_args

import pytest
from playwright.async_api import expect

from tests.client.stand_in import SESSION, StandIn, answer
from tests.gateway.support import serving
from tests.inspector.support import answers, button, say, shown_session
from tests.support.picky import picky_model
from turnstream import Compaction, ImageContent, Retry, ToolContext
from turnstream.gateway import gateway
from turnstream.protocol.events import AnyLoggedEvent
from turnstream.protocol.messages import Citation, TextContent
from turnstream.testing import Call, Hold, ModelError, ScriptedModel, Think

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]

MARKUP = '<script>window.ran = 1</script><img src="x" onerror="window.ran = 1"><b>&amp;'
# A headless tab is never out of sight.
SET_HIDDEN = """(value) => {
    Object.defineProperty(document, "hidden", { value, configurable: true });
    document.dispatchEvent(new Event("visibilitychange"));
}"""
PIXEL = base64.b64decode("R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7")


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


async def test_markdown_is_rendered_as_it_streams_and_loads_nothing(site):
    hold = Hold()
    first = "| Item | Price |\n|---|--:|\n| Teapot | 48 |\n\n"
    rest = (
        f"** move\n2. `two`\n\n```html\n{MARKUP}\n```\n\n{MARKUP}\n\n"
        f"![a chart](http://{{}}/spy.png) [run](javascript:alert(1)) [near](/v1/sessions) [docs](https://example.com/a)"
    )
    await site.serve()
    site.model.add([first + "1. **First", hold, rest.format(site.address)])
    page = await site.open(await site.api.create())
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    await say(page, "**Not** for users.")
    text = answers(page)

    await expect(text.locator("td")).to_have_text(["Teapot", "48"])
    await expect(text.locator(".rest")).to_have_text("1. **First")
    hold.release()
    await expect(text.locator("ol li")).to_have_text(["First move", "two"])
    await expect(text.locator("strong, li code, pre")).to_have_text(["First", "two", MARKUP])
    await expect(text.locator("td").last).to_have_css("text-align", "right")
    await expect(text.locator("p").first).to_have_text(MARKUP)
    await expect(text.get_by_role("link")).to_have_text(["Image: a chart", "docs"])
    await expect(page.locator(".bubble")).to_have_text("**Not** for users.")
    assert await page.locator("article :is(img, script)").count() == 0
    assert not [url for url in asked if "spy" in url]


async def test_a_session_is_created_prompted_steered_followed_up_and_aborted(site):
    hold = Hold()
    await site.serve(["Working", hold], "Steered.", ["Following", Hold()])
    page = await site.open()
    await button(page, "New session").click()
    await page.get_by_label("Name", exact=True).fill("Trip")
    await page.keyboard.press("Enter")
    await expect(page.locator("#sessions a")).to_contain_text("Trip")

    await say(page, "Plan it.", "Send")
    await hold.reached()
    await say(page, "Never mind.", "Follow up")
    await button(page, "Drop all").click()
    await expect(page.locator(".queues")).to_have_count(0)
    await say(page, "Then book it.", "Follow up")
    await say(page, "By train.", "Steer")
    await expect(page.locator(".queues li")).to_contain_text(
        ["SteerBy train.Joins at the next", "Follow-upThen book it.Joins when"]
    )
    hold.release()
    await expect(answers(page)).to_have_text(["Working", "Steered.", "Following"])
    await button(page, "Abort").click()

    await expect(page.locator(".settled")).to_contain_text("aborted")
    await expect(page.locator(".bubble")).to_have_text(["Plan it.", "By train.", "Then book it."])
    await expect(page.locator("#heading .status")).to_have_text("idle")
    assert (await site.api.call(shown_session(page), "get_state"))["name"] == "Trip"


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
    await page.get_by_role("radio", name="Event", exact=True).check()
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


async def test_the_page_shows_what_newer_services_send_and_starts_again_after_a_restore(site):
    nc, namespace = site.api.nc, site.api.namespace
    api = await StandIn(nc, namespace).start()
    listed = {"sessionId": "s2", "agent": "", "status": "idle", "updatedAt": 1, "unreadable": "It is in format 9."}
    api.list, api.agents = lambda **_: {"sessions": [listed]}, lambda: {"agents": []}
    api.state = {"status": "fast_asleep_now"}
    said = answer(content=[{"type": "audio", "text": 5}, {"type": "text", "text": "Hello."}], stopReason="paused")
    api.commit("message_end", message=said)
    api.commit("message_end", message={"role": "notice", "content": "Not a list."})
    api.commit("comet_seen", reason={"every": 5})

    async with gateway(nc, namespace, "127.0.0.1", 0) as app, serving(app) as http:
        site.address = http.base_url.netloc.decode()
        page = await site.open(SESSION)
        await expect(answers(page)).to_have_text(["Hello."])
        await expect(page.locator("#conversation summary")).to_have_text(["audio", "notice", "comet_seen"])
        await expect(page.locator("#rows code")).to_have_text(["message_end", "message_end", "comet_seen"])
        await expect(page.locator("[data-fact=Status]")).to_have_text("fast asleep now")
        await expect(page.locator("#sessions")).to_contain_text("It is in format 9.")

        api.log.clear()
        await api.announce(api.commit("message_end", message=answer("Restored.", stopReason="stop"), time=2))
        await expect(answers(page)).to_have_text(["Restored."])
        await expect(page.locator(".seq")).to_have_text(["1"])
        await page.close()


async def test_what_is_withheld_is_shown_and_can_be_sent_again(site):
    site.model = picky_model(id="picky")
    await site.serve()
    session = await site.api.create()
    for message in ("Poison.", "Hello."):
        await site.api.call(session, "prompt", message=message, wait=True)
    page = await site.open(session)

    await expect(page.get_by_text("Withheld from picky: the messages at #")).to_be_visible()
    await expect(page.locator("#banner")).to_contain_text("Context is withheld: picky refused 1 message")
    await expect(page.locator("article:has(.withheld) .bubble")).to_have_text(["Poison."])
    await button(page, "Send it again").click()
    await expect(page.get_by_text("What was withheld is sent again")).to_be_visible()
    await expect(page.locator(".withheld, #banner p")).to_have_count(0)


async def test_files_a_typed_output_and_the_request_behind_an_answer_show(site):
    await site.serve(Call("final_result", refund=9007199254740993), instructions="Be fair.", record_requests=True)
    session = await site.api.create()
    receipt = {"name": "receipt.html", "mimeType": "text/plain", "data": base64.b64encode(MARKUP.encode()).decode()}
    schema = {"type": "object", "properties": {"refund": {"type": "integer"}}}
    await site.api.call(session, "prompt", message="Decide.", files=[receipt], outputSchema=schema, wait=True)
    page = await site.open(session)

    async def saved(link):
        async with page.expect_download() as download:
            await page.get_by_role("link", name=link).click()
        return (await (await download.value).path()).read_bytes()

    await expect(page.locator(".output pre")).to_have_text('{ "refund": 9007199254740993 }')
    assert await saved("receipt.html") == MARKUP.encode()
    await button(page, "Request").click()
    await expect(page.get_by_role("dialog")).to_contain_text("Be fair.")
    await expect(page.get_by_role("dialog")).to_contain_text(sha256(await saved("Save the exact text")).hexdigest())


async def test_a_history_that_came_with_the_session_shows_with_its_calls(site):
    await site.serve()
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": '{"at": 1}'}}
    history = [
        {"role": "user", "content": "Look."},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "A cat."},
        {"role": "assistant", "content": "It is a cat."},
    ]
    page = await site.open(await site.api.create(messages=history, messagesFormat="openai"))

    await expect(page.locator(".text, .call summary")).to_have_text(["Look.", 'look{"at":1}doneA cat.', "It is a cat."])
    await expect(page.locator(".byline")).to_have_text(["Userimported", "defaultimported"])


async def test_the_page_knows_every_type_of_logged_event(site):
    await site.serve()
    page = await site.open()

    known = await page.evaluate("async () => [...(await import('/inspector/session/notes.js')).EVENT_TYPES]")

    assert {kind.__struct_config__.tag for kind in get_args(AnyLoggedEvent)} - set(known) == set()


async def test_an_answer_can_be_read_exactly_as_it_was_written(site):
    text = r"2*3*4 is in C:\app\__init__.py"
    await site.serve(text)
    page = await site.open(await site.api.create())
    await say(page, "Where?")
    await expect(answers(page).locator("em")).to_have_text(["3", "init"])

    await button(page, "Exact text").press("Enter")

    await expect(answers(page)).to_have_text([text])


async def test_each_source_is_listed_once_with_its_passages_and_only_a_web_address_is_a_link(site):
    winter = {"url": "https://ferries.example/winter", "title": "Winter"}
    citations = [Citation(**winter, text="At 21"), Citation(**winter, text="Daily"), Citation(url="javascript:void(0)")]
    await site.serve(TextContent(text="At 21.", citations=citations))
    page = await site.open(await site.api.create())
    await say(page, "When?")

    sources = page.get_by_label("Sources")
    await expect(sources.locator("li")).to_contain_text(["WinterAt 21Daily", "javascript:void(0)"])
    await expect(sources.get_by_role("link")).to_have_attribute("href", winter["url"])


async def test_an_answer_shows_its_version_and_each_actors_latest_rating(site):
    await site.serve("Hello.", version="v2")
    session = await site.api.create()
    input_id = (await site.api.call(session, "prompt", message="Hi.", wait=True))["inputId"]
    await site.api.call(session, "rate", inputId=input_id, score=-1, actor="ann", comment="Too short.")
    page = await site.open(session)
    await expect(page.locator(".version")).to_have_text("version v2")
    await expect(page.locator(".note")).to_contain_text("Too short.")

    for label, score in ("Bad", "-1"), ("Good", "+1"):
        await button(page, f"Rate as {label}").press("Enter")
        await expect(page.locator(".ratings")).to_have_text(f"Rated -1 by ann · Rated {score} by inspector")
    await page.get_by_role("radio", name="Runs").check()
    await expect(page.get_by_role("listbox").get_by_role("option")).to_contain_text(["Hello. · v2"])


async def test_a_fallbacks_answer_shows_why_each_model_before_it_failed(site):
    site.model = ScriptedModel(ModelError("transient", "Overloaded."), id="first")
    spares = [ScriptedModel(ModelError("transient", "Down."), id="second"), ScriptedModel("Here.", id="third")]
    await site.serve(fallback=spares)
    page = await site.open(await site.api.create())
    await say(page, "Hi.")

    await expect(answers(page)).to_have_text(["Here."])
    await expect(page.locator(".fallback")).to_have_text(["first failed: Overloaded.", "second failed: Down."])
