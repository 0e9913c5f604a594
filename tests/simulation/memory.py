"""No update of a memory is lost or made twice, whatever died."""

from hashlib import sha256

LINES = "/lines"


def each_line_is_added_once(world, logs):
    """Each call of `remember` adds its id as a line. So every version must be the one before it, and one new line."""
    ends = [one.fields for log in logs.values() for one in log.own if one.type == "tool_execution_end"]
    calls = {one["toolCallId"]: one["isError"] for one in ends if one["toolName"] == "remember"}
    added = []
    for log in logs.values():
        text = ""
        for written in [one for one in log.of("file_written") if one["path"] == LINES]:
            hashes = {sha256(f"{text}{call_id}\n".encode()).hexdigest(): call_id for call_id in calls}
            if not (call_id := hashes.get(written["hash"])):
                yield f"{log.id}: an update of the memory is lost."
                return
            if written["actor"] not in logs:
                yield f"{log.id}: a write does not name its session."
            text += f"{call_id}\n"
            added.append(call_id)
    for call_id, failed in calls.items():
        # A call may be told that the store did not answer, though its write was stored.
        if added.count(call_id) > 1 or not (failed or call_id in added):
            yield f"The memory has the line of {call_id} {added.count(call_id)} times."
    if world.crash and world.crash.story == "memory" and world.crash.how.startswith("die") and len(added) != 3:
        yield f"The memory was given {len(added)} lines, and not 3."
