"""Which commands and fields a session token may send.

These tables list what is allowed, so a new command or field is for the main token alone until it is added here. What
reaches past the session stays out for good, and so does an uploaded request (`put_blob`, `ref`), whose fields could
not be checked.
"""

from collections.abc import Iterable

from turnstream.protocol.errors import CommandError

Permissions = dict[str, frozenset[str]]
"""The fields that may be sent, by command."""

_WRITE = "requestId expectedSeq"
_INPUT = f"{_WRITE} message images actor metadata"


def _table(**fields: str) -> Permissions:
    return {command: frozenset(names.split()) for command, names in fields.items()}


WITHOUT_ALLOW = _table(
    prompt=f"{_INPUT} wait streamingBehavior",
    steer=_INPUT,
    follow_up=_INPUT,
    abort=f"{_WRITE} wait runId",
    get_state="seq",
    get_messages="seq after limit",
    get_events="after limit",
    get_commands="",
)
"""To converse and to read. Nothing here may decide, destroy, cost more or speak for someone else."""

_COMMANDS = WITHOUT_ALLOW | _table(
    clear_queue=_WRITE,
    edit_input=f"{_WRITE} inputId message actor",
    run_input=f"{_WRITE} inputId wait",
    abort_retry=_WRITE,
    abort_bash=_WRITE,
    resume_pending=f"{_WRITE} wait",
    retry=f"{_WRITE} wait",
    compact=f"{_WRITE} wait",
    rewind=f"{_WRITE} wait seq",
    set_session_name=f"{_WRITE} name",
    set_thinking_level=f"{_WRITE} level",
    set_model=f"{_WRITE} model",
    append_entry=f"{_WRITE} customType data",
    approve=f"{_WRITE} approvalId allow actor reason",
    resolve=f"{_WRITE} waitId content details isError actor",
    schedule=f"{_WRITE} timerId message at afterS cron timezone cancelOnInput actor metadata",
    unschedule=f"{_WRITE} timerId",
    close=f"{_WRITE} wait",
    delete=f"{_WRITE} wait",
    execute_command="name args",
    get_commits="after limit",
    get_blob="ref offset",
)

_POWERS = (
    *("prompt.model", "prompt.thinkingLevel", "prompt.tools", "prompt.files", "steer.files", "follow_up.files"),
    *("resume_pending.model", "resume_pending.thinkingLevel", "compact.customInstructions", "rewind.summarize"),
    *("abort.queue", "clear_queue.inputIds", "approve.args", "resolve.jobs"),
)
"""`allow` has to name these apart from their commands. Each is a field, but for `jobs`, which is a kind of wait."""

PAST_ANY_VIEW = frozenset({"get_commits", "get_blob"})
"""These answer with stored bytes, which no view can be applied to."""

CHANGE_INPUTS = frozenset({"clear_queue", "edit_input", "run_input", "schedule", "unschedule"})
"""These act only on what the token itself has sent."""


def permissions_of(allow: Iterable[str] | None) -> Permissions:
    """A name that this version does not know grants nothing."""
    if allow is None:
        return WITHOUT_ALLOW
    granted: Permissions = {}
    for name in allow:
        if name in _COMMANDS or name in _POWERS:
            command, *field = name.split(".")
            granted[command] = granted.get(command, _COMMANDS[command]).union(field)
    return granted


def check_allow(allow: Iterable[str]) -> None:
    if unknown := [name for name in allow if name not in _COMMANDS and name not in _POWERS]:
        choices = ", ".join([*_COMMANDS, *_POWERS])
        raise CommandError("invalid_request", f"A token cannot allow {unknown[0][:80]!r}. Use some of: {choices}.")
