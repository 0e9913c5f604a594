"""What a redaction erases is gone, and every rewritten commit is vouched for."""

import json
from hashlib import sha256

SECRET = "s3cr3t"
COMMON = " is done.", " has ended."
"""A text that tools' results have, and what random callers replace it with. So a log may be rewritten many times."""


def hash_in_chain(data):
    return json.loads(data).get("was") or sha256(data).hexdigest()


def rewritten_commits_are_vouched_for(world, logs):
    for log in logs.values():
        events = [record.fields for record in log.records if record.type == "redacted"]
        vouched = {one["number"]: one["now"] for event in events for one in event["commits"]}
        found = {n: sha256(data).hexdigest() for n, data in enumerate(log.commits, 1) if "was" in json.loads(data)}
        if vouched != found:
            yield f"{log.id}: nothing vouches for the commits {sorted(dict(vouched.items() ^ found.items()))}."


def nothing_holds_the_secret(world, when):
    for stream in world.server.streams.values():
        for message in stream.messages.values():
            if SECRET.encode() in message.data:
                yield f"{when}, the redacted text is still in {message.subject}."


def the_feed_has_no_old_copy(world, logs):
    feed = world.server.streams["TURNSTREAM_EVENTS"]
    for log in [log for log in logs.values() if log.of("redacted") and not log.deleted]:
        events = {record.fields["seq"]: record.fields for record in log.events}
        fed = [json.loads(feed.messages[seq].data) for seq in feed.matching(f"turnstream.events.{log.id}.*")]
        if any("ref" not in event and event != events.get(event["seq"]) for event in fed):
            yield f"{log.id}: the feed has an event as it was before a redaction."
        if {event["seq"] for event in fed} != events.keys():
            yield f"{log.id}: a reader that is behind would miss events."
