"""docs/protocol.md and docs/limits.md against the types, and against a real run."""

import json
import re
from itertools import groupby
from pathlib import Path
from typing import get_args

import msgspec

from tests.support.stack import caller
from tests.support.waiting import until
from turnstream.agents import load_config
from turnstream.protocol import commands, limits, messages
from turnstream.protocol.commands import REPLIES
from turnstream.protocol.errors import STATUS
from turnstream.protocol.events import EVENT_TYPES, LiveEvent
from turnstream.runtime import running

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "protocol.md").read_text(encoding="utf-8")


def section(title):
    return PAGE.split(f"\n## {title}\n")[1].split("\n## ")[0]


def quoted(cell):
    return set(re.findall(r"`([^`]+)`", cell))


def rows(title):
    """The other cells of each table row, under each name in its first."""
    table = [line.split("|")[1:-1] for line in section(title).splitlines() if line.startswith("| `")]
    return {name: cells[1:] for cells in table for name in quoted(cells[0])}


def fields(kind, but=()):
    found = msgspec.structs.fields(kind)
    return {field.encode_name + ("" if field.required else "?") for field in found if field.encode_name not in but}


def test_every_event_is_listed_with_its_fields():
    shared = {"sessionId", "time", "runId", "seq", "after"}
    listed = {name: quoted(cells[0]) for name, cells in rows("Events").items()}
    listed["message_update"].add("message?")  # The Python client's own.

    assert listed == {name: fields(kind, but=shared) for name, kind in EVENT_TYPES.items()}
    assert set(re.findall(r"`(\w+)` \*live\*", PAGE)) == {n for n, k in EVENT_TYPES.items() if issubclass(k, LiveEvent)}


def test_every_message_and_block_is_listed_with_its_fields():
    kinds = get_args(messages.Message | messages.Content | messages.AssistantContent)

    assert {name: quoted(cells[0]) for name, cells in rows("Messages").items()} == {
        kind.__struct_config__.tag: fields(kind, but={"timestamp", "seq"}) for kind in kinds
    }


def test_every_command_is_listed_with_its_body_and_reply():
    listed = rows("Commands")
    for name, kind in (commands.ROOT_COMMANDS | commands.SESSION_COMMANDS).items():
        body, reply, _ = listed[name]
        assert quoted(body) == fields(kind, but={"requestId", "expectedSeq"}), name
        if name not in {"prompt", "resume_pending", "run_input", "retry"}:  # Their replies refer to input_finished.
            assert quoted(reply) == set().union(*map(fields, REPLIES[name])), name


def test_every_error_and_limit_is_listed_with_its_number():
    assert {code: int(rows("Commands")[code][0]) for code in STATUS} == STATUS
    numbers = set(re.findall(r"\d(?:[\d,]*\d)?", (DOCS / "limits.md").read_text(encoding="utf-8")))
    assert {f"{value:,}" for name, value in vars(limits).items() if name.startswith("MAX_")} <= numbers


def without_ids(body):
    varying = {"sessionId", "runId", "inputId", "inputIds", "time", "agentVersion", "durationMs"}
    return body | dict.fromkeys(body.keys() & varying)


async def test_the_run_on_the_page_is_what_the_product_gives(nats_url, namespace):
    text = section("A run")
    [(create, created), (prompt, accepted)] = re.findall(r"^> \S+ (.*)\n< (.*)", text, re.MULTILINE)
    async with caller(nats_url, namespace) as api, running(load_config(None), api.nc, namespace=namespace):
        heard = await api.listen("live.>")
        session = await api.request("create", create.encode())
        reply = await api.request(f"{session['sessionId']}.prompt", prompt.encode())
        await until(lambda: heard and heard[-1]["type"] == "agent_settled")

    assert [without_ids(session), without_ids(reply)] == [without_ids(json.loads(one)) for one in (created, accepted)]
    order = [key for key, _ in groupby((f"{event.get('seq', ''):>2}", event["type"]) for event in heard)]
    assert order == re.findall(r"^([ \d]{2}) (\w+)", text, re.MULTILINE)
    delta, finished = (without_ids(json.loads(one)) for one in re.findall(r"```json\n(.*?)```", text, re.DOTALL))
    assert delta in map(without_ids, heard) and finished in map(without_ids, heard)
