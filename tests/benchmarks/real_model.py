"""A 20-prompt conversation with a real model whose window is small, through the real services.

    llama-server -m MODEL.gguf --port 8089 --jinja -c 512
    python -m tests.benchmarks.real_model http://127.0.0.1:8089

It runs in three dialects, each with the server's true window and with one configured far too large, so that the
server itself reports overflows. It fails if a conversation stops getting answers.
"""

import argparse
import asyncio
import itertools
import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.support.nats import NatsServer
from tests.support.stack import caller, replica
from turnstream import Agent, Model, Retry

APIS = {"openai-chat": "/v1", "anthropic-messages": "", "openai-responses": "/v1"}
TOO_LARGE_WINDOW = 128_000
MOST_FAILURES_IN_A_ROW = 2
TOPICS = ("rivers", "bread", "the moon", "bicycles", "owls", "glass", "tea", "maps", "snow", "bridges")
PROMPTS = [
    question.format(topic)
    for topic in TOPICS
    for question in ("Tell me two facts about {}.", "Why might a child find {} interesting?")
]


async def converse(nats_url, namespace, model):
    # A tiny model often runs into the output limit, which would otherwise fail the run.
    retry = Retry(base_delay_ms=50)
    agent = Agent(name="default", model=model, instructions="Answer briefly.", retry=retry, allow_incomplete=True)
    async with replica(nats_url, namespace, agent), caller(nats_url, namespace) as api:
        session = await api.create()
        for prompt in PROMPTS:
            reply = await api.request(f"{session}.prompt", {"message": prompt, "wait": True}, timeout_s=900)
            print("." if reply["outcome"] == "completed" else "F", end="", file=sys.stderr, flush=True)
        print(file=sys.stderr)
        return await api.events(session)


def counts(events):
    outcomes = [event["outcome"] for event in events if event["type"] == "input_finished"]
    answers = [event["message"] for event in events if event["type"] == "turn_end"]
    endings = [event for event in events if event["type"] == "compaction_end"]
    summaries = [event["result"]["summary"] for event in endings if "result" in event]
    rows = [len(list(row)) for outcome, row in itertools.groupby(outcomes) if outcome != "completed"]
    return {
        "answers": outcomes.count("completed"),
        "of_which_incomplete": sum(event["type"] == "input_finished" and "incomplete" in event for event in events),
        "failures": len(outcomes) - outcomes.count("completed"),
        "most_failures_in_a_row": max(rows, default=0),
        "overflows": sum(answer.get("errorKind") == "overflow" for answer in answers),
        "compactions": Counter(event["reason"] for event in endings if "result" in event),
        "of_which_excerpts": sum(summary.startswith("(No summary") for summary in summaries),
        "failed_compactions": Counter(event["errorMessage"][:60] for event in endings if "result" not in event),
    }


async def main(options):
    kept_going = True
    with tempfile.TemporaryDirectory() as folder, NatsServer(Path(folder)) as server:
        for api, window in itertools.product(options.api or APIS, (options.window, TOO_LARGE_WINDOW)):
            model = Model(
                api=api,
                id=options.model,
                base_url=options.url.rstrip("/") + APIS[api],
                context_window=window,
                max_tokens=options.max_tokens,
            )
            found = counts(await converse(server.url, f"{api}-{window}", model))
            print(json.dumps({"api": api, "context_window": window} | found), flush=True)
            kept_going &= found["most_failures_in_a_row"] <= MOST_FAILURES_IN_A_ROW
    return kept_going


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("url", help="the model server, without /v1")
    parser.add_argument("--model", default="local", help="the model's id")
    parser.add_argument("--window", type=int, default=512, help="the server's true context size")
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--api", action="append", choices=APIS, help="by default, all")
    sys.exit(not asyncio.run(main(parser.parse_args())))
