"""Each command's name, as it stands in a subject or a route."""

from turnstream.protocol.commands.base import Command
from turnstream.protocol.commands.root import Create, GetTenant, ListAgents, ListSessions, SetTenant
from turnstream.protocol.commands.runs import (
    Abort,
    AbortBash,
    AbortRetry,
    Bash,
    ClearQueue,
    EditInput,
    FollowUp,
    Prompt,
    ResumePending,
    Retry,
    RunInput,
    Steer,
)
from turnstream.protocol.commands.session import (
    AppendEntry,
    Close,
    Compact,
    Delete,
    Fork,
    RestoreWithheld,
    Rewind,
    SetAgent,
    SetInstructions,
    SetMetadata,
    SetModel,
    SetSessionName,
    SetThinkingLevel,
)
from turnstream.protocol.commands.unlogged import (
    ExecuteCommand,
    GetBlob,
    GetCommands,
    GetCommits,
    GetEvents,
    GetMessages,
    GetRequest,
    GetState,
    PutBlob,
    Republish,
)
from turnstream.protocol.commands.waits import Approve, Resolve, Schedule, Unschedule

ROOT_COMMANDS: dict[str, type[Command]] = {
    "create": Create,
    "list": ListSessions,
    "agents": ListAgents,
    "set_tenant": SetTenant,
    "get_tenant": GetTenant,
}

SESSION_COMMANDS: dict[str, type[Command]] = {
    "prompt": Prompt,
    "steer": Steer,
    "follow_up": FollowUp,
    "clear_queue": ClearQueue,
    "edit_input": EditInput,
    "run_input": RunInput,
    "abort": Abort,
    "abort_retry": AbortRetry,
    "abort_bash": AbortBash,
    "resume_pending": ResumePending,
    "compact": Compact,
    "rewind": Rewind,
    "fork": Fork,
    "bash": Bash,
    "restore_withheld": RestoreWithheld,
    "set_session_name": SetSessionName,
    "set_thinking_level": SetThinkingLevel,
    "set_model": SetModel,
    "set_instructions": SetInstructions,
    "set_metadata": SetMetadata,
    "set_agent": SetAgent,
    "append_entry": AppendEntry,
    "approve": Approve,
    "resolve": Resolve,
    "retry": Retry,
    "schedule": Schedule,
    "unschedule": Unschedule,
    "close": Close,
    "delete": Delete,
    "get_state": GetState,
    "get_messages": GetMessages,
    "get_events": GetEvents,
    "get_commits": GetCommits,
    "get_request": GetRequest,
    "republish": Republish,
    "get_commands": GetCommands,
    "execute_command": ExecuteCommand,
    "get_blob": GetBlob,
    "put_blob": PutBlob,
}

READ_ONLY_COMMANDS = frozenset(
    {
        "list",
        "agents",
        "get_tenant",
        "get_state",
        "get_messages",
        "get_events",
        "get_commits",
        "get_commands",
        "get_blob",
    }
)
