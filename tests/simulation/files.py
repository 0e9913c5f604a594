"""Files and conversation agree, whatever died."""

from hashlib import sha256


def changes_come_with_results(logs):
    """Each call of `save` writes the file that has its id for a name, and one of `save_and_fail` does so in vain."""
    for log in logs.values():
        written = [(one.fields["toolCallId"], one.commit) for one in log.own if _is_a_calls_write(one)]
        ends = [one for one in log.own if one.type == "tool_execution_end" and not one.fields["isError"]]
        succeeded = [(one.fields["toolCallId"], one.commit) for one in ends if one.fields["toolName"] == "save"]
        if written != succeeded:
            yield f"{log.id}: files and results disagree about {sorted({one[0] for one in {*written} ^ {*succeeded}})}."


def blobs_are_what_the_logs_name(world, logs):
    stream, stored = world.server.streams["TURNSTREAM_BLOBS"], {}
    for message in stream.messages.values():
        _, _, session_id, kind, name, index = message.subject.split(".")
        if kind == "file":
            stored.setdefault((session_id, name), {})[int(index)] = message.data
    for log in logs.values():
        for content in [] if log.deleted else [one.fields["content"] for one in log.records if one.type == "_content"]:
            pieces = stored.pop((log.id, content["blob"]), {})
            if sha256(b"".join(pieces[index] for index in sorted(pieces))).hexdigest() != content["hash"]:
                yield f"{log.id}: the content of a file is lost."
    # A writer that was frozen may store a piece after the sweep has been. A death alone must leave none.
    if world.crash and world.crash.how.startswith("die"):
        yield from (f"A file's blob outlives its call: {name}." for name in stored)


def _is_a_calls_write(record):
    return record.type == "file_written" and "toolCallId" in record.fields
