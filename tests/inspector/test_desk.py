"""What spans sessions: the list, the inbox, failed runs, tenants and sub-agents."""

import pytest
from playwright.async_api import expect

from tests.inspector.support import answers, button, fact, say, waits_for_a_person
from turnstream import Agent, Defer, tool
from turnstream.protocol.commands import ListSessions
from turnstream.protocol.messages import Usage
from turnstream.store import Store
from turnstream.store.lifecycle.importing import import_session
from turnstream.testing import Call, Hold, ModelError, ScriptedModel

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]


def names(page):
    return page.locator("#sessions b")


async def test_search_finds_a_part_in_any_case_and_survives_a_reload_and_back(site):
    await site.serve()
    await site.api.create(name="Broken teapot", key="T-217")
    await site.api.create(name="Other", key="T-9")
    page = await site.open()
    search = page.get_by_label("Search", exact=True)
    await expect(names(page)).to_have_count(2)

    await page.keyboard.press("/")
    await expect(search).to_be_focused()
    for text in "t-217", "217", "TEAPOT":
        await search.fill("no such")
        await expect(page.locator("#sessions")).to_have_text("No sessions.")
        await search.fill(text)
        await expect(names(page)).to_have_text(["Broken teapot"])
    await names(page).click()
    await expect(page.locator("#heading h1")).to_have_text("Broken teapot")
    for step in page.reload, page.go_back:
        await step()
        await expect(search).to_have_value("TEAPOT")
        await expect(names(page)).to_have_text(["Broken teapot"])
    await expect(page.locator("#welcome")).to_be_visible()


async def test_the_list_is_paged_and_has_every_filter_on_a_phone_too(site):
    await site.serve(ModelError("final", "No."), ["Thinking", Hold()], others=[Agent(name="other")])
    failed = await site.api.create(name="Failed", metadata={"plan": "gold"})
    busy = await site.api.create(name="Busy", key="T-1", tenant="acme")
    for _ in range(30):
        await site.api.create(agent="other")
    await site.api.call(failed, "prompt", message="Go.", wait=True)
    await site.api.call(busy, "prompt", message="Go.")
    page = await site.open()
    await page.set_viewport_size({"width": 375, "height": 700})

    await expect(names(page)).to_have_count(30)
    await button(page, "Next ›").click()  # noqa: RUF001
    await expect(names(page)).to_have_text(["Busy", "Failed"])
    await page.locator("#filters summary").click()
    offered = await page.locator("#filters [name]").evaluate_all("fields => fields.map((field) => field.name)")
    assert set(offered) == set(ListSessions.__struct_encode_fields__) - {"cursor", "limit"}
    for name, value, first, amount in (
        ("agent", "default", "Busy", 2),
        ("lastOutcome", "failed", "Failed", 1),
        ("order", "updated", "Busy", 30),
        ("metadata", "plan=gold", "Failed", 1),
        ("tenant", "acme", "Busy", 1),
        ("updatedAfter", "2999-01-01T00:00", None, 0),
        ("status", "running", "Busy", 1),
    ):
        field = page.locator(f"#filters [name={name}]")
        await (field.select_option if await field.locator("option").count() else field.fill)(value)
        await expect(page.locator("#sessions li").first).to_contain_text(first or "No sessions.")
        await expect(names(page)).to_have_count(amount)
        if name != "status":
            await button(page, "Clear filters").click()
            await expect(page.locator("#sessions li").first).to_contain_text("other")

    await names(page).click()
    await button(page, "Abort").click()
    await page.get_by_role("radio", name="Log").check()
    await expect(page.get_by_role("option", name="agent_settled")).to_be_in_viewport()
    assert await page.evaluate("document.documentElement.scrollWidth") == 375


async def test_the_inbox_answers_approvals_questions_and_jobs_across_sessions(site):
    @tool(approval=True)
    def refund(cents: int) -> str:
        return f"Refunded {cents}."

    def print_label(parcel: str) -> Defer:
        return Defer(data={"printer": 3})

    def act(request):
        calls = {
            "Refund": Call("clerk", task="Pay."),
            "Pay.": Call("refund", cents=4_800),
            "Ask": Call("ask_user", question="Which colour?", options=["Red", "Blue"]),
            "Print": Call("print_label", parcel="NO-1"),
        }
        return calls.get(text := request.messages[-1].text, text)

    site.model = ScriptedModel(then=act)
    clerk = Agent(name="clerk", description="Pays.", model=site.model, tools=[refund])
    await site.serve(tools=[print_label], ask_user=True, subagents=["clerk"], others=[clerk])
    page = await site.open()
    await page.get_by_role("link", name="Inbox").click()
    await expect(page.locator("#desk")).to_have_text("Nothing waits for a person.")
    sessions = {name: await site.api.create(name=name) for name in ("Refund", "Ask", "Print")}
    for name, session in sessions.items():
        await site.api.call(session, "prompt", message=name)
        await site.state_with(session, waits_for_a_person)
    await page.reload()

    await expect(page.locator("#desk-heading")).to_contain_text("3 items waiting")
    await expect(page.locator("#views .badge")).to_have_text("3")
    await expect(page.locator(".card header b")).to_have_text(["Allow refund?", "Question", "Result of print_label"])
    await button(page.locator(".approval"), "Edit").click()
    await page.get_by_label("Arguments").fill('{"cents": 2400}')
    await button(page.locator(".question"), "Blue").press("Enter")
    await expect(page.locator(".job")).to_contain_text('"printer": 3')
    await page.locator(".job").get_by_label("The result").fill("Printed.")
    await button(page.locator(".job"), "Resolve").press("Enter")
    await expect(page.locator("#desk-heading")).to_contain_text("1 item waiting")
    await button(page.locator(".approval"), "Approve").press("Enter")

    for name, text in ("Refund", "Refunded 2400."), ("Ask", "Blue"), ("Print", "Printed."):
        await site.state_with(sessions[name], lambda state: state["status"] == "idle")
        assert text in (await site.logged(sessions[name], "input_finished"))[0]["text"]
    await expect(page.locator("#desk-heading")).to_contain_text("0 items waiting")


async def test_a_run_that_met_its_tenants_cap_shows_why_and_is_retried(site):
    site.model = ScriptedModel(then=["Done.", Usage(input=3, total_tokens=3)], price={"input": 1e6, "output": 0})
    await site.serve()
    await site.api.request("set_tenant", {"tenant": "acme", "monthlyCost": 2})
    session = await site.api.create(name="Costly", tenant="acme")
    while (await site.api.call(session, "prompt", message="Go.", wait=True))["outcome"] == "completed":
        spent = (await site.api.call(session, "get_state"))["usage"]["cost"]
    page = await site.open()
    await page.get_by_role("link", name="Failed", exact=True).click()
    card = page.locator("#desk .failure")

    await expect(card).to_contain_text("The budget is spent")
    await expect(card.locator(".spend")).to_contain_text(f"{spent:g} of 2At the cap")
    await expect(card).to_contain_text("fails again until the cap is raised")
    await card.get_by_label("New monthly cap").fill("500")
    await button(card, "Raise the cap").press("Enter")
    await expect(card.locator(".spend")).to_contain_text("of 500")
    await button(card, "Retry").click()
    await expect(page.locator("#desk")).to_contain_text("No session's last run has failed.")

    await names(page).click()
    await expect(page.locator(".settled").last).to_contain_text("cost 3")
    await expect(fact(page, "Cost")).to_have_text(f"{spent + 3:g}")
    await expect(fact(page, "Tenant")).to_contain_text(f"acme{spent + 3:g} of 500")

    await page.set_viewport_size({"width": 375, "height": 700})
    await page.get_by_role("radio", name="Log").check()
    await fact(page, "Tenant").get_by_role("link").click()
    await expect(page.locator("#list-spend meter")).to_be_visible()


async def test_a_session_shows_its_failure_its_timers_and_the_tree_of_its_sub_agents(site):
    script = ModelError("final", "The key is wrong."), Call("middle", task="Ask."), Call("leaf", task="Look."), *"abc"
    leaf = Agent(name="leaf", description="Looks.", model=site.model)
    middle = Agent(name="middle", description="Asks.", model=site.model, subagents=["leaf"])
    await site.serve(*script, subagents=["middle"], others=[middle, leaf])
    session = await site.api.create(name="Root")
    await site.api.call(session, "schedule", timerId="nudge", message="Still there?", afterS=7_300)
    page = await site.open(session)
    await say(page, "Go.")

    await expect(page.locator(".failure")).to_contain_text("The key is wrong.")
    await button(page, "Retry").click()
    await expect(answers(page)).to_have_text(["c"])
    await expect(page.locator(".failure")).to_have_count(0)
    await expect(page.locator("#heading")).to_contain_text("Timer in 2 h")
    await expect(fact(page, "Timers")).to_contain_text("Still there?")
    await button(page, "Cancel the timer nudge").click()
    await expect(fact(page, "Timers")).to_have_count(0)

    await page.locator(".tree .tree").get_by_role("link", name="leaf").click()
    await expect(answers(page)).to_have_text(["a"])
    await page.get_by_role("link", name="Parent").click()
    await expect(answers(page)).to_have_text(["b"])


async def test_a_fork_is_found_behind_an_empty_page_of_the_list(site):
    await site.serve()
    session = await site.api.create()
    fork = (await site.api.call(session, "fork"))["sessionId"]
    await site.context.route(
        lambda url: "parent=" in url and "cursor=" not in url,
        lambda route: route.fulfill(json={"sessions": [], "cursor": "next"}),
    )
    await site.context.route(
        lambda url: "cursor=next" in url,
        lambda route: route.continue_(url=route.request.url.replace("cursor=next", "")),
    )
    page = await site.open(session)

    await expect(fact(page, "Forks")).to_contain_text(fork)


async def asked_to_refund(site, *names):
    @tool(approval=True)
    def refund() -> None:
        pass

    site.model = ScriptedModel(then=lambda request: Call("refund") if len(request.messages) == 1 else "Done.")
    await site.serve(tools=[refund])
    sessions = [await site.api.create(name=name) for name in names]
    for session in sessions:
        await site.api.call(session, "prompt", message="Refund it.")
        await site.state_with(session, waits_for_a_person)
    return sessions


async def test_a_session_that_cannot_be_read_is_named_and_keeps_no_other_from_the_inbox(site):
    damaged, _ = await asked_to_refund(site, "Damaged", "Sound")
    refusal = {"error": {"code": "failed", "message": "A segment is missing."}}
    await site.context.route(f"**/{damaged}/get_state", lambda route: route.fulfill(status=502, json=refusal))
    page = await site.open(view="inbox")

    await expect(page.locator(".approval .origin a")).to_have_text(["Sound"])
    await expect(page.locator("#desk-footer")).to_have_text("Damaged cannot be read. A segment is missing.")
    await expect(page.locator("[data-stale]")).to_have_count(0)
    await site.context.unroute_all()
    await expect(page.locator(".approval .origin a")).to_have_text(["Sound", "Damaged"])


async def test_an_imported_copy_has_a_card_of_its_own_though_its_approval_has_the_same_id(site):
    [original] = await asked_to_refund(site, "Original")
    commits = (await site.api.call(original, "get_commits"))["commits"]
    store = await Store.open(site.api.nc, site.api.namespace)
    copy = await import_session(store, [commit.encode() for commit in commits], lambda _: None)
    await store.close()
    await site.api.call(copy, "set_session_name", name="Copy")
    page = await site.open(view="inbox")

    await expect(page.locator(".approval")).to_have_count(2)
    await button(page.locator(".card", has_text="Copy"), "Deny").click()

    await site.state_with(copy, lambda state: state["status"] == "idle")
    await expect(page.locator(".approval .origin a")).to_have_text(["Original"])


async def test_the_inbox_says_when_filters_hide_something_and_counts_only_what_waits(site):
    await asked_to_refund(site, "Kettle", "Teapot")
    await site.api.create(name="Idle")
    page = await site.open(view="inbox", search="kettle")
    await expect(page.locator(".approval")).to_have_count(1)
    await expect(page.locator("#desk")).to_contain_text("The list's filters apply.")

    await page.goto(f"http://{site.address}/#view=inbox&waiting=false")

    await expect(page.locator("#desk")).to_contain_text("Nothing waits for a person.")
    await expect(page.locator("#views .badge")).to_have_count(0)


async def test_a_card_stays_when_its_session_leaves_the_page_and_an_emptied_page_turns_back(site):
    oldest, *_ = await asked_to_refund(site, "Oldest", *map(str, range(49)))
    page = await site.open(view="inbox")
    card = page.locator(".card", has_text="Oldest")
    await card.get_by_label("Reason").fill("Mine.")

    await site.api.call(await site.api.create(name="Newest"), "prompt", message="Refund it.")
    await expect(page.locator(".approval")).to_have_count(51)
    await expect(card.get_by_label("Reason")).to_have_value("Mine.")

    await button(page.locator("#desk"), "Next ›").click()  # noqa: RUF001
    await expect(page.locator(".approval")).to_have_count(1)
    await expect(page.locator("#views .badge")).to_have_text("50+")
    await button(card, "Deny").press("Enter")
    await expect(page.locator(".approval")).to_have_count(50)
    assert (await site.logged(oldest, "approval_resolved"))[0]["reason"] == "Mine."


async def test_a_card_that_another_answers_keeps_what_was_typed_until_it_is_dismissed(site):
    [session] = await asked_to_refund(site, "Teapot")
    page = await site.open(session)
    await page.get_by_label("Reason").fill("Mine.")
    await site.api.call(session, "abort")
    await expect(page.locator(".card")).to_contain_text("No longer waiting")

    await page.evaluate("{ const now = Date.now; Date.now = () => now() + 10_000 }")
    await site.api.call(session, "set_session_name", name="Later")
    await expect(page.locator("#heading h1")).to_have_text("Later")

    await expect(page.get_by_label("Reason")).to_have_value("Mine.")
    await button(page, "Dismiss").press("Enter")
    await expect(page.locator(".card")).to_have_count(0)


async def test_an_exact_key_is_found_in_any_tenant_and_a_link_to_a_list_drops_the_search(site):
    await site.serve()
    session = await site.api.create(name="Exact", key="T-1", tenant="acme")
    await site.api.create(name="Longer", key="T-12", tenant="acme")
    page = await site.open(session, key="T-1", search="t-")
    await expect(names(page)).to_have_text(["Exact"])

    for _ in range(21):
        await site.api.call(session, "fork")
    await page.goto(f"http://{site.address}/#session={session}&search=nothing")
    await page.reload()
    await page.get_by_role("link", name="List them all").click()
    await expect(names(page)).to_have_count(21)


async def test_a_failed_sub_agent_names_its_parent_and_says_where_a_retry_ends(site):
    clerk = Agent(name="clerk", description="Pays.", model=ScriptedModel(ModelError("final", "No.")))
    await site.serve(Call("clerk", task="Pay."), "Sorry.", subagents=["clerk"], others=[clerk])
    await site.api.call(await site.api.create(name="Teapot"), "prompt", message="Go.", wait=True)
    page = await site.open(view="failed")

    await expect(page.locator(".failure").get_by_role("link", name="Teapot")).to_be_visible()
    await expect(page.locator(".failure")).to_contain_text("The answer of a retry stays here")
