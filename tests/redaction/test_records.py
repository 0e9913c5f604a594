"""Finding a text and erasing it from records, with no I/O."""

import json
from random import Random
from urllib.parse import quote

import pytest
from msgspec import inspect

from turnstream.engine import notes
from turnstream.engine.redaction.erasers import Eraser
from turnstream.engine.redaction.finder import Finder
from turnstream.engine.redaction.traces import LogEraser

ODD = 'Zoë "Z" O\\Neil/😀\nline'
IDENTIFIERS = (
    "agent agentVersion api before binding blob cron digest edition hash holder k key model name names now origin "
    "requestHash resultOf rules target tenant timezone token toolName traceparent version was"
)


def answer(*content, **fields):
    usage = {"input": 1}
    message = {"role": "assistant", "timestamp": 1, "api": "a", "model": "m", "agent": "default", "usage": usage}
    return {
        "type": "message_end",
        "seq": 5,
        "message": message | {"stopReason": "stop", "content": [*content], **fields},
    }


def text(words):
    return {"type": "text", "text": words}


@pytest.mark.parametrize(
    "spelled",
    [
        ODD,
        json.dumps(ODD)[1:-1],
        json.dumps(ODD, ensure_ascii=False)[1:-1].replace("/", "\\/"),
        json.dumps(json.dumps(ODD)[1:-1])[1:-1],
        "".join(f"\\u{unit}" for unit in ODD.encode("utf-16-be").hex(" ", 2).upper().split()),
        ODD.replace("\n", "\r\n"),
        ODD.replace("ë", "e\u0308"),
        quote(ODD),
    ],
)
def test_a_text_is_found_however_it_is_spelled(spelled):
    assert Finder([ODD], "#").replaced(f"<{spelled}|{spelled}>") == "<#|#>"


@pytest.mark.parametrize("seed", range(20))
def test_a_text_is_erased_from_parts_as_from_their_whole(seed):
    random = Random(seed)
    whole = "".join(random.choices(["4111", "41", "11", "x"], k=30))
    cuts = sorted(random.choices(range(len(whole)), k=12))
    parts = [whole[start:end] for start, end in zip([0, *cuts], [*cuts, len(whole)], strict=True)]

    assert "".join(Finder(["4111"], "#").replaced_across(parts)) == whole.replace("4111", "#")


def test_a_replacement_that_completes_the_text_does_not_leave_it():
    assert "ab#" not in Finder(["ab#"], "#").replaced("ababab#")


def test_it_is_erased_across_blocks_and_from_numbers_keys_and_signatures():
    thinking = {"type": "thinking", "thinking": "So 41112222.", "thinkingSignature": "opaque"}
    call = {"type": "toolCall", "id": "c", "name": "pay", "arguments": {"n": 41112222, "41112222": [1]}}

    erased = Eraser(["41112222"], "#").erase(answer(thinking, text("It is 4111"), call, text("2222.")))

    assert erased["message"]["content"] == [
        {"type": "thinking", "thinking": "So #."},
        text("It is #"),
        call | {"arguments": {"n": "#", "#": [1]}},
        text("."),
    ]


def test_fields_and_records_of_a_later_version_are_searched():
    eraser = Eraser(["card"], "#")

    assert eraser.erase(answer(text("hi"), later={"id": "a card"}))["message"]["later"] == {"id": "a #"}
    assert eraser.erase({"type": "card_read", "seq": 1, "what": ["card"]})["what"] == ["#"]


def test_only_the_digests_that_may_cover_the_text_are_taken_out():
    eraser = LogEraser(Eraser(["card"], "#"))
    records = [answer(text(words), requestHash=words * 2, binding=words * 3) for words in ("one", "two")]
    records.insert(1, {"type": "session_info_changed", "seq": 6, "name": "card"})

    before, _, after = eraser.erase(records)

    assert before is records[0]
    assert (after["message"]["requestHash"], after["message"]["binding"]) == ("redacted", "redacted")


def sample(info, word):
    """A value of this type, with every field filled in and the word in every string."""
    match info:
        case inspect.Metadata():
            return sample(info.type, word)
        case inspect.UnionType():
            return sample(info.types[0], word)
        case inspect.StructType():
            fields = {field.encode_name: sample(field.type, word) for field in info.fields}
            return fields | ({info.tag_field: info.tag} if info.tag_field else {})
        case inspect.CollectionType():
            return [sample(info.item_type, word)]
        case inspect.DictType():
            return {"k": sample(info.value_type, word)}
        case inspect.LiteralType():
            return info.values[0]
        case inspect.BoolType():
            return True
    return word if isinstance(info, inspect.StrType | inspect.AnyType) else 1


def names_that_hold(value, word, name=""):
    if isinstance(value, dict):
        return {one for key, item in value.items() for one in names_that_hold(item, word, key)}
    if isinstance(value, list):
        return {one for item in value for one in names_that_hold(item, word, name)}
    return {name} if word in str(value) else set()


def test_in_every_kind_of_record_only_identifiers_keep_a_text():
    """A new field that is neither searched nor named here fails this."""
    kept, word = set(), "Y2FyZA=="
    for kind in notes.RECORD_TYPES.values():
        record = sample(inspect.type_info(kind), word)
        [erased] = LogEraser(Eraser([word], "#")).erase([record])
        assert erased["type"] == record["type"]
        kept |= names_that_hold(erased, word)

    assert {name for name in kept if not name.lower().endswith(("id", "ids", "type"))} <= set(IDENTIFIERS.split())
