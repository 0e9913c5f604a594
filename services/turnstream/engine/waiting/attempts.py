"""One attempt at a call: where it takes the call up, and the order of the checks before its tool runs.

A call may be attempted several times: after a crash, an approval or a wait. The log says how far it had come.
"""

from typing import Literal

from turnstream.engine.run.calls import Check
from turnstream.engine.state import Call
from turnstream.engine.waiting import approvals
from turnstream.protocol.tools import ToolSpec
from turnstream.protocol.wire import JsonObject

Stage = Literal["edit", "hooks", "checks", "wait", "result"]
"""Where an attempt begins. The first three lead on, in this order, to the tool.

edit    an approver wrote the arguments, so they pass `user_prompt_submit`
hooks   `pre_tool_use`
checks  `admit`
wait    the job that the tool began has answered, so only the wait is still to be logged
result  the call has its result, which has yet to pass the hooks
"""


def stage_of(call: Call) -> Stage:
    if call.resolution and (call.ended_wait_id or call.resolution.source == "denial"):
        return "result"
    if call.resolution and call.begun:  # Its worker died after the job had answered, and it must not run twice.
        return "wait"
    if call.durable:  # It has passed the hooks, and has to run again with the same arguments.
        return "checks"
    if call.approved:  # What was approved runs exactly as it was shown, so the hooks see only what is new to them.
        return "edit" if call.newly_edited else "checks"
    return "hooks"


def admit(
    call: Call, args: JsonObject, verdict: str | approvals.Request | None, spec: ToolSpec | None, check: Check
) -> str | approvals.Request | None:
    """Why the tool may not run, or the approval that it needs first, or None if it may run now.

    `args` and `verdict` are the hooks', who give text to block. The approval comes last, so that nobody is asked about
    a call that could not run.
    """
    if isinstance(verdict, str):
        return f"Not run: {verdict}"
    if fault := check(call.name, args):
        return fault
    if not spec:
        return f"Not run: only the model may call {call.name}."
    return None if call.durable else approvals.required(call, args, spec, verdict)
