"""The report by version, and the feed that ends, which it reads."""

import runpy

import duckdb
import pytest

import turnstream
from tests.support.stack import ROOT
from tests.support.waiting import until
from turnstream.agents import load_config
from turnstream.protocol.events import InputFinished
from turnstream.protocol.messages import Usage
from turnstream.protocol.wire import encode

pytestmark = pytest.mark.slow


@pytest.fixture
async def client(programs):
    """What `turnstream serve` hosts with no configuration."""
    async with turnstream.serve(load_config(None).agents.values(), nats=programs.server.url) as client:
        yield client


async def test_the_report_counts_each_answer_once_and_each_persons_latest_rating(programs, client, tmp_path):
    assert [event async for event in client.feed(follow=False)] == []
    session = await client.create_session()
    first, second = await session.run("2 + 3?"), await session.run("4 + 4?")
    for result, score, actor in [(first, -1, "ann"), (first, 1, "ann"), (first, 0.5, "bob"), (second, 0, "ann")]:
        await session.rate(result.input_id, score, actor=actor)

    async def has_all():
        return len([event async for event in client.feed(types=["answer_rated"], follow=False)]) == 4

    await until(has_all)
    for _ in range(2):
        await programs.run("version_report.py", tmp_path / "report.duckdb")

    with duckdb.connect(tmp_path / "report.duckdb") as db:
        [row] = db.sql(runpy.run_path(str(ROOT / "examples" / "version_report.py"))["REPORT"]).fetchall()
    agent, version, _, answers, _, median_ms, failed, ratings, score = row
    log = await session.events()
    accepted, finished = ([one for one in log if one.type == kind] for kind in ("input_accepted", "input_finished"))
    durations = [end.time - start.time for start, end in zip(accepted, finished, strict=True)]
    assert version and (agent, version) == ("default", finished[0].agent_version)
    assert (answers, median_ms, failed, ratings, score) == (2, sum(durations) / 2, 0, 3, 0.5)


def test_the_report_adds_up_the_cost_of_each_version():
    with duckdb.connect() as db:
        db.execute("CREATE TABLE events (key TEXT PRIMARY KEY, session TEXT, seq BIGINT, e JSON)")
        for seq, (version, outcome, cost) in enumerate(
            [("a", "completed", 0.25), ("a", "failed", 0.5), ("b", "completed", None)]
        ):
            event = InputFinished(input_ids=[f"i{seq}"], outcome=outcome, usage=Usage(cost=cost), agent_version=version)
            db.execute("INSERT INTO events VALUES (?, 's', ?, ?)", [str(seq), seq, encode(event).decode()])
        report = db.sql(runpy.run_path(str(ROOT / "examples" / "version_report.py"))["REPORT"])

        assert report.select("version, cost, failed").fetchall() == [("a", 0.75, 1), ("b", None, 0)]
