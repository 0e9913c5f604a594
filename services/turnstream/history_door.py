"""A user's messages in an imported history pass `user_prompt_submit` before a model answers or sums them up."""

from itertools import islice

from msgspec.structs import replace

from turnstream.agents.hosting.binding import RunBinding
from turnstream.agents.hosting.screening import withheld
from turnstream.engine import notes
from turnstream.engine.prompt.tokens import estimate
from turnstream.engine.state import Entry
from turnstream.protocol.errors import CommandError
from turnstream.protocol.messages import UserMessage
from turnstream.scheduling.claims import LaneClaim
from turnstream.store import Store

_IN_ONE_COMMIT = 50


async def screen_history(claim: LaneClaim, binding: RunBinding, store: Store) -> None:
    """It returns early if the work is stopped. Raises FunctionFailed."""
    while binding.screens_inputs and (
        entries := list(islice((entry for entry in claim.log.state.context if entry.unscreened), _IN_ONE_COMMIT))
    ):
        if not claim.held:  # A summary's worker takes its claim with its first commit.
            await claim.commit(lambda _: None)
        if not (note := await claim.unless_stopped(_screened(claim, binding, store, entries))):
            return
        await claim.commit(lambda step: step.note(note))


async def _screened(claim: LaneClaim, binding: RunBinding, store: Store, entries: list[Entry]) -> notes.HistoryScreened:
    screen, guard = await binding.screen(claim.log.state), await store.guards.of(claim.log.state, as_worker=True)
    changed = []
    for entry in entries:
        assert isinstance(entry.message, UserMessage)
        try:  # A hook may have put in something that it looked up.
            message = await guard.value(await screen.imported(entry.message), "input", besides=entry.message)
        except CommandError:
            message = withheld(entry.message)
        if message != entry.message:
            changed.append(replace(entry, message=message, tokens=estimate(message)))
    return notes.HistoryScreened(until=entries[-1].seq, changed=tuple(changed))
