"""The questions that hold a run up: its own, and those of the sub-agents that it waits for.

The next message ends them, be it a caller's or a timer's. A sub-agent is sent that message too, since it cannot read
its parent's conversation.
"""

from msgspec.structs import replace

from turnstream.engine.state import State
from turnstream.engine.step import Step
from turnstream.engine.waiting import effects, waits
from turnstream.protocol import commands as cmd
from turnstream.protocol import events as ev
from turnstream.protocol.messages import TextContent


def are_open(state: State) -> bool:
    return bool(waits.questions(state) or _of_children(state))


def answer(step: Step, command: cmd.Prompt | cmd.Steer | cmd.FollowUp) -> None:
    """A caller's message answers the model's questions, or else the oldest of a tool, or else that of a sub-agent."""
    own = waits.questions(step.state)
    if any(not call.parent for call in own):
        waits.answer_questions(step, "The user's answer is the next message.", command.actor)
    elif own:
        waits.answer_tools_question(step, own[0], [TextContent(text=command.message)], command.actor)
    elif asked := _of_children(step.state):
        wait_id, actor = asked[0].wait_id, command.actor
        reply: cmd.Write
        if command.files:  # Only a message can hold files, and it answers the sub-agent's question as it would ours.
            reply = cmd.Steer(message=command.message, images=command.images, files=command.files, actor=actor)
        else:
            text = [TextContent(text=command.message)] if command.message.strip() else []
            reply = cmd.Resolve(wait_id=wait_id, content=[*text, *(command.images or ())], actor=actor)
        _pass_on(step, asked[0], reply, ev.WaitEnded(wait_id=wait_id, reason="resolved", actor=actor))


def end_for_timer(step: Step, timer: ev.TimerSet) -> None:
    """Behind an open question, "they have not answered yet" would wait for that very answer."""
    notice = "No answer has come yet. The message of a timer follows."
    for call in waits.questions(step.state):
        # A tool would take any other result for the answer.
        waits.give_result(step, call, waits.text_resolution(notice, is_error=bool(call.parent)), timer.timer_id)
    for question in _of_children(step.state):
        reply = cmd.Resolve(wait_id=question.wait_id, content=f"{notice}\n{timer.message}")
        ending = ev.WaitEnded(wait_id=question.wait_id, reason="resolved", timer_id=timer.timer_id)
        _pass_on(step, question, reply, ending)


def _of_children(state: State) -> list[ev.WaitStarted]:
    if not state.run or state.run.abort:
        return []
    return [wait for wait in state.blocking_child_waits if isinstance(wait, ev.WaitStarted)]


def _pass_on(step: Step, question: ev.WaitStarted, reply: cmd.Write, ending: ev.WaitEnded) -> None:
    """The question ends here at once, so that a second message finds the next one."""
    assert question.child_id
    step.emit(replace(ending, child_id=question.child_id))
    effects.owe_command(step, question.child_id, reply)
