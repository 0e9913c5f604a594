"""Files, histories and screened answers that the checkout's api takes, and inputs that a cap refused."""

import pytest

from tests.side_by_side.agents import agent
from turnstream import File, Hooks
from turnstream.runtime import SERVICES

pytestmark = pytest.mark.slow


async def test_the_releases_worker_reads_a_text_file_whose_type_was_corrected_and_another_librarys_history(site):
    await site.checkout("api", "fanout")
    await site.release("turns")
    history = [{"type": "human", "content": "I am Ann."}, {"type": "ai", "content": "Hello."}]
    session = await site.session(messages=history)
    table = File.of("orders.csv", "order,total\n7,12").raw | {"mimeType": "application/vnd.ms-excel"}

    await site.run(session, "Read it.", files=[table])
    recited = await site.run(session, "recite")

    assert "I am Ann." in recited and "7,12" in recited
    await site.check(session, format=2)


@pytest.mark.parametrize(("first", "second"), [("release", "checkout"), ("checkout", "release")])
async def test_an_input_with_a_file_is_taken_once_when_it_is_resent_to_the_other_version(site, first, second):
    api = await getattr(site, first)("api")
    session = await site.session()
    file = File.of("orders.csv", "7,12").raw | {"mimeType": "text/csv"}
    body = {"message": "Read it.", "files": [file], "requestId": "once"}
    reply = await site.api.call(session, "follow_up", **body)
    await api.aclose()

    await getattr(site, second)("api")

    assert await site.api.call(session, "follow_up", **body) == reply


async def test_the_releases_worker_takes_an_answer_that_was_held_for_the_hooks(site):
    await site.checkout("api", "fanout", agents=["screened"])
    await site.release("turns", agents=["screened"])
    session, question = await site.started("ask", "wait_started", agent="screened")

    await site.api.call(session, "resolve", waitId=question["waitId"], content="That.")

    assert await site.results(session) == ["That."]
    await site.check(session, format=2)


async def test_the_release_goes_on_from_an_answer_that_is_kept_as_written_beside_what_a_hook_made_of_it(site):
    noting = agent(
        "screened", hooks=Hooks(user_prompt_submit=lambda ctx, message: message.text.replace("That", "This"))
    )
    ours = await site.checkout(*SERVICES, agents=[noting])
    session, question = await site.started("ask", "wait_started", agent="screened")
    await site.api.call(session, "resolve", waitId=question["waitId"], content="That.")
    assert await site.results(session) == ["This."]
    await ours.aclose()
    await site.release(*SERVICES, agents=["screened"])

    recited = await site.run(session, "recite")

    assert "This." in recited and "That." not in recited
    assert (await site.event(session, "tool_execution_end"))["result"]["written"] == [{"type": "text", "text": "That."}]
    await site.check(session, format=2)


async def test_only_a_denial_whose_reason_a_hook_must_see_raises_the_format(site):
    await site.checkout(*SERVICES, agents=["default", "screened"])

    for name, reason, expected in [("default", "No.", 1), ("screened", None, 1), ("screened", "No.", 3)]:
        session, approval = await site.started("call refund", "approval_requested", agent=name)
        await site.api.call(session, "approve", approvalId=approval["approvalId"], allow=False, reason=reason)
        await site.results(session)
        await site.check(session, format=expected)


async def test_both_versions_go_on_from_inputs_that_were_dropped_after_a_cap_refused_them(site):
    services = await site.checkout(*SERVICES)
    session = await site.session("I am Ann.", tenant="acme")
    await site.api.request("set_tenant", {"tenant": "acme", "monthlyCost": 0.01})
    for text in ("First.", "Second."):
        assert (await site.api.call(session, "prompt", message=text, wait=True))["errorCode"] == "budget_exceeded"
    assert "_refused_dropped" in str(await site.commits(session))
    await site.api.request("set_tenant", {"tenant": "acme", "monthlyCost": 100})
    await services.aclose()

    services = await site.release(*SERVICES)
    assert (await site.api.call(session, "retry", wait=True))["text"] == "release answers"
    await site.results(session)
    await site.api.call(session, "compact", wait=True)
    await services.aclose()

    await site.checkout(*SERVICES)
    assert await site.run(session, "Hello.") == "checkout answers"
    await site.check(session, format=2)
