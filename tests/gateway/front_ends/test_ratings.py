"""Ratings with a user token, in each protocol."""

from base64 import urlsafe_b64encode

from tests.gateway.front_ends.site import chunks, token

AGENT = "/v1/agents/default"
HELLO = {"id": "c", "messages": [{"id": "1", "role": "user", "parts": [{"type": "text", "text": "Hello."}]}]}


async def answer_id(http, model):
    model.add("Hi.")
    return chunks(await http.post(f"{AGENT}/ai-sdk", json=HELLO, headers=token()))[0]["messageId"]


async def test_each_protocol_rates_by_its_own_id_and_shows_only_the_users_latest_rating(http, bus, model, session_of):
    message_id = await answer_id(http, model)
    input_id = message_id.removesuffix("-answer")
    task_id = f"{input_id}.{urlsafe_b64encode(b'c').decode().rstrip('=')}"

    async def shown():
        messages = (await http.get(f"{AGENT}/ai-sdk/c/messages", headers=token())).json()
        run = {"threadId": "c", "runId": "r", "messages": [], "tools": [], "context": [], "forwardedProps": {}}
        events = chunks(await http.post(f"{AGENT}/ag-ui", json=run, headers=token()))
        answer = [one for one in events if one["type"] == "MESSAGES_SNAPSHOT"][-1]["messages"][-1]
        assert answer["id"] == f"{input_id}-1"
        task = (await http.get(f"{AGENT}/a2a/tasks/{task_id}", headers=token() | {"A2A-Version": "1.0"})).json()
        [part] = [part["data"] for part in messages[-1]["parts"] if part["type"] == "data-rating"]
        return [part, answer["metadata"]["rating"], task["artifacts"][0]["metadata"]["rating"]]

    for route, rated_id, score in [("ai-sdk", message_id, 1), ("ag-ui", f"{input_id}-1", -1), ("a2a", task_id, 0)]:
        rating = {"score": score, "comment": route}
        response = await http.post(f"{AGENT}/{route}/c/rate", json=rating | {"messageId": rated_id}, headers=token())
        assert response.status_code == 200, response.text
        await bus.call(await session_of(), "rate", inputId=input_id, score=0.5, comment="For staff.", actor="bo")

        assert await shown() == [rating] * 3


async def test_a_user_rates_only_answers_of_their_own_chats_and_as_themselves(http, model):
    rating = {"messageId": await answer_id(http, model), "score": 1}

    async def status(user="ann", **changes):
        return (await http.post(f"{AGENT}/ai-sdk/c/rate", json=rating | changes, headers=token(user))).status_code

    assert [await status("bob"), await status(messageId="other")] == [404, 404]
    assert [await status(score=2), await status(actor="bob"), await status()] == [400, 400, 200]
