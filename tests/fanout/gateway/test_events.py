from tests.fanout.gateway.support import post, watching
from turnstream.testing import Hold


async def test_a_watcher_that_joins_mid_answer_gets_the_text_so_far_and_then_the_rest(http, bus, session, model):
    middle, end = Hold(), Hold()
    model.add(["One ", "two ", middle, "three", end])
    async with watching(http, session) as early:
        await post(http, f"/{session}/prompt", message="Count.")
        await early.shows("One two ")
        async with watching(http, session) as late:
            await late.shows("One two ")
            state = await bus.call(session, "get_state")
            assert [event["type"] for event in late.events[-2:]] == ["message_start", "message_partial"]
            assert late.events[-1] == {
                "type": "message_partial",
                "sessionId": session,
                "after": late.events[-2]["seq"],
                "message": state["partial"],
            }
            middle.release()
            await late.shows("One two three")
            await early.shows("One two three")
            end.release()
            await late.sees("agent_settled")
            await early.sees("agent_settled")
    assert early.logged == late.logged == await bus.events(session)
    assert late.ids == [event.get("seq") for event in late.events]
