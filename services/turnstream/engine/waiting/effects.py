"""What one session owes to another. An effect is logged with its cause, so no crash can come between the two.

The api service delivers each at least once, in order for each target, and then logs that it has. A repeat is harmless:
a child's id comes from the log, a report only states how things stand, and a command has the effect's id as its
`requestId`.
"""

from collections.abc import Iterable

import msgspec

from turnstream.engine import notes
from turnstream.engine.state import Effect, EffectBody, SendCommand, State
from turnstream.engine.step import Step
from turnstream.protocol import commands as cmd

_NAME_OF = {kind: name for name, kind in cmd.SESSION_COMMANDS.items()}


def owe(step: Step, target: str, body: EffectBody) -> None:
    step.note(notes.EffectOwed(effect=Effect(step.mint("e"), target, body, step.now_ms)))


def owe_command(step: Step, target: str, command: cmd.Write) -> None:
    owe(step, target, SendCommand(_NAME_OF[type(command)], msgspec.to_builtins(command)))


def is_command(effect: Effect, name: str) -> bool:
    return isinstance(effect.body, SendCommand) and effect.body.name == name


def command_of(effect: Effect) -> cmd.Command:
    body = effect.body
    assert isinstance(body, SendCommand)
    return msgspec.convert(body.fields | {"requestId": effect.id}, cmd.SESSION_COMMANDS[body.name])


def by_target(state: State) -> dict[str, list[Effect]]:
    owed: dict[str, list[Effect]] = {}
    for effect in state.effects:
        owed.setdefault(effect.target, []).append(effect)
    return owed


def delivered(step: Step, effect_ids: Iterable[str]) -> None:
    if still_owed := sorted({effect.id for effect in step.state.effects}.intersection(effect_ids)):
        step.note(notes.EffectsDelivered(ids=still_owed))
