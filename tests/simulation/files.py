"""Files and conversation agree, whatever died."""

from base64 import b64decode
from hashlib import sha256

from turnstream.store.format.contents import Piece


def exported(history, session_id):
    """The lines of an export that follow its commits. It has no empty piece, such as ends an upload."""
    blobs = [one.fields["content"]["blob"] for one in history.records(session_id) if one.type == "_content"]
    return [Piece(blob, data) for blob in blobs for data in history.file_pieces(session_id, blob) if data]


def changes_come_with_results(logs):
    """Each call of `save` writes the file that has its id for a name, and one of `save_and_fail` does so in vain."""
    for log in logs.values():
        written = [(one.fields["toolCallId"], one.commit) for one in log.own if _is_a_calls_write(one)]
        ends = [one for one in log.own if one.type == "tool_execution_end" and not one.fields["isError"]]
        succeeded = [(one.fields["toolCallId"], one.commit) for one in ends if one.fields["toolName"] == "save"]
        if written != succeeded:
            yield f"{log.id}: files and results disagree about {sorted({one[0] for one in {*written} ^ {*succeeded}})}."


def callers_get_what_they_asked_for(world, logs):
    """Each of a caller's changes has an actor of its own."""
    for request in world.requests:
        body, log = request.body, logs.get(request.session_id)
        if log and request.command in ("write_file", "delete_file") and "actor" in body:
            yield from _check_change(world, log, request)
    for session_id, path, reply in world.file_reads:
        if sha256(b64decode(reply["data"])).hexdigest() != reply["hash"]:
            yield f"{session_id}: a read of {path} gave other bytes than were written."


def _check_change(world, log, request):
    body, hashes, made = request.body, {}, 0
    was_redacted = any(one.type == "redacted" for one in log.records)  # That changes hashes.
    for record in (one for one in log.records if one.type in ("file_written", "file_deleted")):
        change = record.fields
        if change.get("actor") == body["actor"]:
            made += 1
            if "ifHash" in body and body["ifHash"] != hashes.get(body["path"], "") and not was_redacted:
                yield f"{log.id}: {body['requestId']} changed a version of {body['path']} that it had not seen."
        hashes[change["path"]] = change["hash"] if record.type == "file_written" else ""
    if made > 1 or (request.replies and not made and not world.may_be_forgotten(*request.span)):
        yield f"{log.id}: {body['requestId']} changed {body['path']} {made} times."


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
