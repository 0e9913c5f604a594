"""Histories as other programs store them."""

import random

import pytest

from turnstream.engine.commands.imported.history import History
from turnstream.protocol.commands import Create
from turnstream.protocol.errors import CommandError
from turnstream.protocol.messages import File, ToolCall

ASK = {"role": "user", "content": "Where?"}
ARGS = {"order": 7}
PDF = File.of("a.pdf", b"%PDF-1.7").data
PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJ"


def imported(*messages):
    return list(History(Create(messages=list(messages))).stamped(0, lambda: "i"))


def outline(*messages):
    def shown(block):
        if isinstance(block, ToolCall):
            return f"{block.name}({block.arguments})"
        return getattr(block, "text", None) or f"<{getattr(block, 'thinking', block.type)}>"

    return [f"{message.role}: {' '.join(map(shown, message.content))}" for message in imported(*messages)]


def said(role, *parts):
    return {"role": role, "content": list(parts)}


def text(words, kind="text"):
    return {"type": kind, "text": words}


def use(call_id):
    return {"type": "tool_use", "id": call_id, "name": call_id, "input": {}}


def result(call_id, content="ok"):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content}


THINKING = {"type": "thinking", "thinking": "Hm.", "signature": "c2ln"}
LANGCHAIN = [
    {"type": "human", "content": "Where?", "additional_kwargs": {}},
    {
        "type": "ai",
        "content": [THINKING, {"type": "tool_use", "id": "c", "name": "look", "input": ARGS}],
        "tool_calls": [{"type": "tool_call", "id": "c", "name": "look", "args": ARGS}],
    },
    {"type": "tool", "tool_call_id": "c", "name": "look", "content": "Ghent", "status": "success"},
    {"type": "AIMessageChunk", "content": ["Sent."]},
]
REASONING = {"type": "reasoning", "id": "rs_1", "summary": [text("Hm.", "summary_text")]}
ITEM = {"type": "function_call", "id": "fc_1", "call_id": "c", "name": "look", "arguments": '{"order":7}'}
UI_CALL = {"type": "tool-look", "toolCallId": "c", "input": ARGS}
OLD_UI_CALL = {"state": "result", "toolCallId": "c", "toolName": "look", "args": ARGS, "result": "Ghent"}
STORED = {
    "LangChain's objects": LANGCHAIN,
    "messages_to_dict": [{"type": one["type"], "data": one} for one in LANGCHAIN],
    "LangChain's dumpd": [{"lc": 1, "type": "constructor", "kwargs": one} for one in LANGCHAIN],
    "convert_to_openai_messages": [
        ASK,
        said("assistant", REASONING, ITEM) | {"tool_calls": [{"id": "c", "function": ITEM}]},
        {"role": "tool", "tool_call_id": "c", "content": "Ghent"},
        said("assistant", text("Sent.")),
    ],
    "Responses": [
        said("user", text("Where?", "input_text")),
        REASONING,
        ITEM,
        {"type": "function_call_output", "call_id": "c", "output": "Ghent"},
        said("assistant", text("Sent.", "output_text")) | {"type": "message"},
    ],
    "UIMessage": [
        {"id": "1", "role": "user", "parts": [text("Where?")]},
        {
            "role": "assistant",
            "parts": [
                text("Hm.", "reasoning"),
                UI_CALL | {"state": "output-available", "output": "Ghent"},
                {"type": "step-start"},
                text("Sent."),
            ],
        },
    ],
    "UIMessage 4": [
        ASK,
        {
            "role": "assistant",
            "content": "Sent.",
            "parts": [
                {"type": "reasoning", "reasoning": "Hm."},
                {"type": "tool-invocation", "toolInvocation": OLD_UI_CALL},
                text("Sent."),
            ],
        },
    ],
    "ModelMessage": [
        ASK,
        said("assistant", text("Hm.", "reasoning"), UI_CALL | {"type": "tool-call", "toolName": "look"}),
        said("tool", {"type": "tool-result", "toolCallId": "c", "output": {"type": "text", "value": "Ghent"}}),
        said("assistant", text("Sent.")),
    ],
}


@pytest.mark.parametrize("form", STORED)
def test_every_form_gives_the_same_conversation(form):
    expected = ["user: Where?", "assistant: <Hm.> look({'order': 7})", "toolResult: Ghent", "assistant: Sent."]

    assert outline(*STORED[form]) == expected


def test_calls_that_were_stored_apart_are_one_answer_and_a_late_result_follows_its_call():
    history = [said("assistant", use("a")), said("assistant", use("b")), said("user", result("a", "fog")), ASK]

    assert outline(*history, said("user", result("b", "sleet"))) == [
        "assistant: a({}) b({})",
        "toolResult: fog",
        "toolResult: sleet",
        "user: Where?",
    ]


@pytest.mark.parametrize(
    "ending", [{"state": "output-error", "errorText": "No."}, {"state": "output-denied", "approval": {"reason": "No."}}]
)
def test_a_call_that_failed_or_was_denied_stays_so(ending):
    _, failed = imported({"role": "assistant", "parts": [UI_CALL | ending]})

    assert failed.is_error and failed.text.endswith("No.")


@pytest.mark.parametrize(
    ("image", "file"),
    [
        ({"type": "image", "image": PNG}, {"type": "file", "data": PDF, "mediaType": "application/pdf"}),
        ({"type": "image", "base64": PNG, "mime_type": "image/png"}, {"type": "file", "base64": PDF}),
        ({"type": "file", "url": f"data:image/png;base64,{PNG}"}, {"type": "file", "file": {"file_data": PDF}}),
        ({"type": "input_image", "image_url": f"data:;base64,{PNG}"}, {"type": "input_file", "file_data": PDF}),
    ],
)
def test_images_and_files_are_kept_in_a_message_and_in_a_result(image, file):
    asked, _, answered, after = imported(
        said("user", image, file), said("assistant", use("a")), said("user", result("a", [image, file]))
    )

    assert asked.content == answered.content and (asked.content[0].mime_type, asked.content[0].data) == (
        "image/png",
        PNG,
    )
    assert asked.files[0].data == after.files[0].data == PDF


def test_what_a_vendors_tool_found_is_text_and_what_was_for_the_page_is_kept_aside():
    page = {"url": "https://example.com", "title": "Trains", "encrypted_content": "xyz"}
    data = {"type": "data-chart", "data": [1]}
    found = {"type": "web_search_tool_result", "content": [page]}

    [answer] = imported(said("assistant", found, text("At six.") | {"citations": [page]}, data))

    assert "Trains" in answer.text and "xyz" not in answer.text
    assert (answer.citations[0].url, answer.provider_steps[0].data) == (page["url"], data)


@pytest.mark.parametrize(
    "message",
    [
        {"role": "user", "text": "Hello."},
        {"role": "user", "parts": [{"text": "Hello."}]},
        {"role": "assistant", "content": "", "images": [{}]},
        {"type": "item_reference", "id": "msg_1"},
    ],
)
def test_content_that_is_not_understood_is_refused_and_never_dropped(message):
    with pytest.raises(CommandError, match=r"messages\[1\]"):
        imported(ASK, message)


def test_a_damaged_history_is_taken_or_refused_and_raises_nothing_else():
    chance, refused = random.Random(0), 0

    def damaged(value):
        if chance.random() < 0.03:
            return chance.choice([None, 7, "", "text", [], [7], {}, {"type": []}, True])
        if isinstance(value, dict):
            return {key: damaged(one) for key, one in value.items() if chance.random() > 0.02}
        return list(map(damaged, value)) if isinstance(value, list) else value

    for history in list(STORED.values()) * 300:
        try:
            imported(*map(damaged, history))
        except CommandError:
            refused += 1
    assert 500 < refused < 2_200
