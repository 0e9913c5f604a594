"""Files at any point, memories, scripts and redaction."""

import base64
import io

import pytest
from PIL import Image
from playwright.async_api import expect

from tests.inspector.support import answers, button, composer, fact, say
from turnstream import tool
from turnstream.testing import Call

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]

CARD = "4111-1111-1111-1111"


async def write(site, session, path, content):
    return (await site.api.call(session, "write_file", path=path, data=base64.b64encode(content).decode()))["seq"]


def details(page):
    return page.get_by_label("Details")


async def test_files_are_listed_compared_and_downloaded_at_any_point(site):
    await site.serve(workspace=True)
    session = await site.api.create()
    first = await write(site, session, "/outputs/a #1.txt", b"1\n2\n3\n4\n5\n6\n7\n8\n9\n")
    await write(site, session, "/gone.txt", b"Gone.")
    await site.api.call(session, "delete_file", path="/gone.txt")
    page = await site.open(session, tab="files")
    await expect(page.locator(".listed li")).to_have_text(["outputs/a #1.txt18 bytes"])
    await page.locator(".listed a").press("Enter")

    await write(site, session, "/outputs/a #1.txt", b"one\n2\n3\n4\n5\n6\n7\n9\n")
    await expect(page.locator(".diff > *")).to_have_text(["- 1", "+ one", "2", "3", "…", "6", "7", "- 8", "9"])

    await write(site, session, "/outputs/a #1.txt", b"one\n2\n3\n4\n5\n6\n7\n9\n")
    await expect(details(page)).to_contain_text("No line differs.")

    await details(page).get_by_role("link", name=f"#{first}").click()
    await expect(page.locator("pre.content")).to_have_text("1 2 3 4 5 6 7 8 9")
    async with page.expect_download() as download:
        await button(page, "Download").click()
    assert (await (await download.value).path()).read_bytes() == b"1\n2\n3\n4\n5\n6\n7\n8\n9\n"


async def test_a_preview_is_text_or_a_plain_picture_and_runs_nothing(site):
    await site.serve("Seen.", workspace=True)
    session = await site.api.create()
    markup = (
        "<svg xmlns='http://www.w3.org/2000/svg' onload='window.ran = true'><script>window.ran = true</script></svg>"
    )
    Image.new("RGB", (3, 2)).save(picture := io.BytesIO(), "PNG")
    contents = {
        "a.html": markup.encode(),
        "b.svg": markup.encode(),
        "c.png": picture.getvalue(),
        "d.bin": bytes(200_000),
    }
    for name, content in contents.items():
        await write(site, session, f"/{name}", content)
    page = await site.open(session)

    async def choose(name):
        await page.locator(".note").get_by_role("link", name=name).click()
        await expect(page.locator(".crumbs b")).to_have_text(name)

    await choose("d.bin")
    await expect(details(page)).to_contain_text("no preview")
    await choose("c.png")
    await expect(details(page).locator("img")).to_have_js_property("naturalWidth", 3)
    for name in "b.svg", "a.html":
        await choose(name)
        await expect(page.locator("pre.content")).to_have_text(markup)
    assert not await page.evaluate("window.ran")


async def test_a_large_upload_opens_from_its_message(site):
    await site.serve("Seen.", workspace=True)
    session = await site.api.create()
    upload = {"name": "sales.csv", "mimeType": "text/csv", "data": base64.b64encode(b"25\n" * 50_000).decode()}
    await site.api.call(session, "prompt", message="Add up.", files=[upload], wait=True)
    page = await site.open(session)

    await page.locator("a.file", has_text="150 kB").click()

    await expect(details(page)).to_contain_text("This is its first 100 kB.")


async def test_a_session_leads_to_its_users_memory_and_each_change_leads_back(site):
    await site.serve(Call("write_file", path="/memory/MEMORY.md", text="Wants euros."), "Noted.", memory="user")
    session = await site.api.create(tenant="acme", metadata={"user": "anna"})
    await site.api.call(session, "prompt", message="Remember.", wait=True)
    page = await site.open(session, memories="true")
    await expect(page.locator("#sessions b")).to_have_text(["anna"])

    await fact(page, "Memory").get_by_role("link", name="anna").click()
    await page.locator(".listed").get_by_role("link", name="MEMORY.md").click()

    await expect(page.locator("pre.content")).to_have_text("Wants euros.")
    await expect(composer(page)).to_be_hidden()
    await details(page).get_by_role("link", name=session).click()
    await expect(answers(page)).to_have_text(["Noted."])


async def test_a_script_shows_its_code_and_its_latest_calls_and_goes_on_after_an_approval(site):
    async def balance(account: int) -> int:
        return account

    @tool(approval=True)
    async def pay(total: int) -> str:
        return f"Paid {total}."

    code = "total = sum([await balance(account=at) for at in range(59)])\nawait pay(total=total)"
    await site.serve(Call("run_code", code=code), "Done.", tools=[balance, pay], code=True)
    page = await site.open(await site.api.create())
    await say(page, "Pay.")

    await expect(page.locator(".nested .call").last).to_contain_text("awaiting approval")
    await expect(page.locator(".nested .call")).to_have_count(50)
    await expect(page.locator(".nested > p")).to_contain_text("10 earlier calls")
    await page.locator(".call summary").first.press("Enter")
    assert await page.locator(".parts pre").first.inner_text() == code
    await button(page, "Approve").press("Enter")
    await expect(page.locator(".said").first).to_contain_text("Paid 1711.")


async def confirm_redaction(page):
    await page.get_by_label("cannot be undone").check()
    await button(page, "Redact for good").click()
    await expect(page.get_by_role("dialog")).to_contain_text("Erased from")
    await page.keyboard.press("Enter")


async def test_a_text_a_file_and_a_message_are_redacted_only_after_a_confirmation(site):
    await site.serve("Private answer.", workspace=True)
    session = await site.api.create()
    await write(site, session, "/notes.txt", b"Private notes.")
    await site.api.call(session, "prompt", message=f"My card is {CARD}.", wait=True)
    page = await site.open(session, tab="files", file="/notes.txt")

    await button(page, "Redact…").click()
    await page.get_by_label("Text", exact=True).fill(CARD)
    await page.keyboard.press("Enter")
    await expect(page.get_by_label("cannot be undone")).to_be_focused()
    assert await site.logged(session, "redacted") == []
    await confirm_redaction(page)
    await expect(page.locator(".bubble")).to_have_text("My card is [redacted].")
    assert CARD not in await page.content()

    await expect(page.locator("pre.content")).to_have_text("Private notes.")
    await button(page, "Redact this file…").click()
    await confirm_redaction(page)
    await expect(page.locator("pre.content")).to_have_text("[redacted]")

    answer = (await site.logged(session, "message_end"))[-1]["seq"]
    await page.goto(f"http://{site.address}/#session={session}&seq={answer}&tab=event")
    await button(page, "Redact this message…").click()
    await confirm_redaction(page)
    await expect(answers(page)).to_have_text(["[redacted]"])
    assert [event["actor"] for event in await site.logged(session, "redacted")] == ["inspector"] * 3
