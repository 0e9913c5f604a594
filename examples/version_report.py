"""Cost, time, failures and ratings, by version and day. Each run adds what is new on the feed to a DuckDB file.

pip install duckdb; python version_report.py report.duckdb
"""

import json
import sys

import duckdb

import turnstream

REPORT = """
WITH answers AS (  -- After a retry, an input has several endings. Each has its own cost.
    SELECT *, e->>'agent' AS agent, e->>'agentVersion' AS version, (e->'inputIds')::TEXT[] AS inputs
    FROM events WHERE (e->>'type') = 'input_finished' AND (e->>'outcome') != 'cleared'
), ratings AS (  -- Each person's latest rating counts, for the input's last ending.
    SELECT arg_max(a.key, a.seq) AS key, arg_max((r.e->>'score')::DOUBLE, r.seq) AS score
    FROM events r JOIN answers a ON a.session = r.session AND list_contains(a.inputs, r.e->>'inputId')
    GROUP BY r.session, r.e->>'inputId', r.e->>'actor'
)
SELECT agent, version, epoch_ms((e->>'time')::BIGINT)::DATE AS day, count(*) AS answers,
    round(sum((e->>'$.usage.cost')::DOUBLE), 4) AS cost, median((e->>'durationMs')::BIGINT) AS median_ms,
    count_if((e->>'outcome') = 'failed') AS failed, sum(votes) AS ratings, sum(points) / sum(votes) AS score
FROM answers LEFT JOIN (SELECT key, count(*) AS votes, sum(score) AS points FROM ratings GROUP BY key) USING (key)
GROUP BY ALL ORDER BY ALL
"""

if __name__ == "__main__":
    with duckdb.connect(sys.argv[1] if sys.argv[1:] else sys.exit(__doc__)) as db, turnstream.connect_sync() as client:
        db.execute("CREATE TABLE IF NOT EXISTS events (key TEXT PRIMARY KEY, session TEXT, seq BIGINT, e JSON)")
        [(newest,)] = db.execute("SELECT max((e->>'time')::BIGINT) FROM events").fetchall()
        for event in client.feed(types=["input_finished", "answer_rated"], since=newest, follow=False):
            row = [event.idempotency_key, event.session_id, event.seq, json.dumps(event.raw)]
            db.execute("INSERT OR IGNORE INTO events VALUES (?, ?, ?, ?)", row)
        db.sql(REPORT).show(max_rows=1000, max_width=200)
