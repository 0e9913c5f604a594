"""The providers' own tools, citations, commentary and refusals, in each dialect."""

import pytest

from tests.providers.helpers import (
    ANTHROPIC,
    CHAT,
    CITED,
    FOUND,
    RESPONSES,
    URL,
    USE,
    answer,
    chunk,
    claude_searches,
    request,
    user,
)
from turnstream.protocol.messages import Citation, text_of, with_parts

SEARCHED = {
    "type": "web_search_call",
    "id": "ws",
    "status": "completed",
    "action": {"type": "search", "query": "ferry"},
}
PLACE = {"url": URL, "title": "Winter", "start_index": 0, "end_index": 3}


def said(text, phase=None, **fields):
    return {"type": "message", "phase": phase, "content": [{"type": "output_text", "text": text} | fields]}


def response(*items):
    frames = []
    for index, item in enumerate(items):
        frames.append({"type": "response.output_item.added", "output_index": index, "item": item | {"content": []}})
        for part in item.get("content", ()):
            frames.append({"type": "response.output_text.delta", "output_index": index, "delta": part["text"]})
        frames.append({"type": "response.output_item.done", "output_index": index, "item": item})
    return {"raw": [*frames, {"type": "response.completed"}]}


async def sent_back(caller, api, draft):
    caller.server.validate = lambda api, sent: None
    asked = request(user("Hi"), with_parts(answer(), draft.parts()), user("Thanks."))
    await caller.ask(api, {"text": "Yes."}, asked=asked)
    return caller.server.requests[-1]


async def test_anthropics_search_and_its_citations_are_kept_and_go_back_as_they_came(caller):
    draft = await caller.ask(ANTHROPIC, claude_searches())

    assert draft.content()[0].citations == [Citation(url=URL, title="Winter", text="21")]
    assert (await sent_back(caller, ANTHROPIC, draft))["messages"][1]["content"] == [
        USE,
        FOUND,
        {"type": "text", "text": "At 21.", "citations": [CITED]},
    ]


async def test_the_items_of_responses_own_tools_are_kept_and_go_back(caller):
    draft = await caller.ask(RESPONSES, response(SEARCHED, said("At 21.", annotations=[PLACE, PLACE])))

    assert draft.content()[0].citations == [Citation(url=URL, title="Winter")]
    assert (await sent_back(caller, RESPONSES, draft))["input"][1] == SEARCHED


@pytest.mark.parametrize(
    ("fields", "cited"),
    [
        (chunk(annotations=[{"type": "url_citation", "url_citation": PLACE}]), [Citation(url=URL, title="Winter")]),
        ({"citations": [URL]}, [Citation(url=URL)]),
        ({"citations": [URL], "search_results": [{"url": URL, "snippet": "21"}]}, [Citation(url=URL, text="21")]),
        ({"citations": [{"id": 1}], "search_results": "none"} | chunk(annotations=[1, {"url_citation": 2}]), None),
    ],
)
async def test_chat_servers_cite_in_many_forms(caller, fields, cited):
    draft = await caller.ask(CHAT, {"raw": [chunk(content="At 21."), fields, chunk("stop")]})
    assert draft.content()[0].citations == cited


async def test_commentary_is_marked_from_its_start_and_goes_back_with_its_phase(caller):
    draft = await caller.ask(RESPONSES, response(said("I look.", "commentary"), said("42", "final_answer")))

    assert (text_of(draft.content()), draft.stop_reason) == ("42", "stop")
    assert [update.commentary for update in draft.updates if update.type == "text_start"] == [True, False]
    items = (await sent_back(caller, RESPONSES, draft))["input"][1:3]
    assert [item["phase"] for item in items] == ["commentary", "final_answer"]


async def test_commentary_alone_is_no_answer_yet(caller):
    assert (await caller.ask(RESPONSES, response(said("I look.", "commentary")))).stop_reason == "paused"


@pytest.mark.parametrize(
    ("api", "frames"),
    [
        (CHAT, [chunk(refusal="No."), chunk("stop")]),
        (RESPONSES, [{"type": "response.refusal.delta", "delta": "No."}, {"type": "response.completed"}]),
    ],
)
async def test_a_refusal_keeps_its_words_and_is_marked(caller, api, frames):
    draft = await caller.ask(api, {"raw": frames})
    assert (text_of(draft.content()), draft.stop_reason) == ("No.", "refused")
