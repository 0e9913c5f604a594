"""An agent with 2,000 tools on demand: the size of its first request, and the time of a search."""

import json
import random
import tempfile
from itertools import product
from pathlib import Path
from statistics import median

import turnstream
from tests.support.nats import NatsServer
from turnstream import events
from turnstream.providers.request import as_json
from turnstream.testing import Call, ScriptedModel

VERBS = ["list", "get", "create", "update", "delete", "archive", "export", "merge", "assign", "approve"]
SYSTEMS = ["billing", "shipping", "support", "payroll", "catalog", "legal", "travel", "hiring", "wiki", "audit"]
THINGS = [
    f"{kind} {thing}"
    for kind in ("draft", "shared", "open", "yearly")
    for thing in ("invoice", "ticket", "report", "contract", "comment")
]
SEARCHES = 50


def tool_for(verb, system, thing):
    properties = {
        "id": {"type": "string", "description": f"The identifier of the {thing}."},
        "reason": {"type": "string", "description": f"Why it is wanted, for the records of {system}."},
    }
    return turnstream.RemoteTool(
        f"{system}_{verb}_{thing.replace(' ', '_')}",
        description=f"{verb.title()} a {thing} in the {system} system, if the user has the right to.",
        schema={"type": "object", "properties": properties},
        on_demand=True,
    )


def search(request):
    last = request.messages[-1]
    return Call("search_tools", query=last.text) if last.role == "user" else "Found."


async def main(_rounds):
    tasks = list(product(VERBS, SYSTEMS, THINGS))
    model, tools = ScriptedModel(then=search), {task: tool_for(*task) for task in tasks}
    agent = turnstream.Agent(name="default", model=model, tools=list(tools.values()))
    times_ms, first = [], 0
    with tempfile.TemporaryDirectory(prefix="turnstream-benchmark-") as folder, NatsServer(Path(folder)) as server:
        async with turnstream.serve([agent], nats=server.url) as client:
            for verb, system, thing in random.Random(1).sample(tasks, SEARCHES):
                session = await client.create_session()
                async for event in session.stream(f"{verb} the {thing}s of {system}"):
                    if isinstance(event, events.ToolExecutionEnd):
                        times_ms.append(event.duration_ms)
                        first += event.result.details["tools"][0] == tools[verb, system, thing].spec.name
    size, schemas = len(as_json(model.requests[0], model.id)), len(json.dumps([t.spec.raw for t in tools.values()]))
    print(f"{len(tools):,} tools, of {schemas / 1000:.0f} kB. The first request: {size} bytes")
    print(f"a search: {median(times_ms)} ms at p50, {max(times_ms[1:])} ms at most; {times_ms[0]} ms with its indexing")
    print(f"the tool that was meant came first in {first} of {SEARCHES}")
    assert size < 2_000
