"""The filters of `list` as a query string, in which every value is text."""

from tests.gateway.support import post


async def test_a_query_string_carries_every_kind_of_filter(http):
    session = (await post(http, "", name="007", tenant="7", metadata={"order": 4711}))["sessionId"]
    await post(http, f"/{session}/prompt", message="Hi.", wait=True)

    for query, count in [
        ({"metadata": '{"order": 4711}', "search": "007", "tenant": "7", "lastOutcome": "completed"}, 1),
        ({"metadata": '{"order": "4711"}'}, 0),
        ({"waiting": "false", "order": "updated", "updatedAfter": "2020-01-01T00:00:00Z"}, 1),
        ({"waiting": "true"}, 0),
        ({"waiting": "question"}, 0),
        ({"updatedAfter": "1500000000000"}, 1),
        ({"updatedAfter": "9000000000000"}, 0),
    ]:
        assert len((await http.get("/v1/sessions", params=query)).json()["sessions"]) == count, query
    assert "JSON object" in (await http.get("/v1/sessions", params={"metadata": "order=4711"})).text
