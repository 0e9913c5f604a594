"""After a refusal, sends the trial requests that show whether a part of the history is its cause."""

from collections.abc import Awaitable, Callable, Generator

from msgspec.structs import replace

from turnstream.engine.fold import run_of
from turnstream.engine.prompt import suspects
from turnstream.engine.prompt.request import Part, RequestBuilder
from turnstream.engine.run.answers import Failure
from turnstream.providers import Draft, Model, ModelError, ModelRequest
from turnstream.providers.errors import NotAdmitted
from turnstream.turns.prepare import PreparedCall

# A trial's answer is thrown away, so it is kept short. Thinking needs room, or the request would have another form.
TRIAL_TOKENS = 16
THINKING_TRIAL_TOKENS = 2_048

Complete = Callable[[Model, ModelRequest, Draft], Awaitable[None]]


def failure_of(error: ModelError) -> Failure:
    if isinstance(error, NotAdmitted):
        return Failure(error.kind, error.message, code="budget_exceeded")
    return Failure(error.kind, error.message, error.retry_after_ms, ask_again=error._has_fallback)


class Trials:
    """One search, with the model that refused."""

    def __init__(self, call: PreparedCall, model: Model, complete: Complete, *, full_length: bool) -> None:
        self._call, self._model, self._complete = call, model, complete
        short = TRIAL_TOKENS if call.thinking_level == "off" else THINKING_TRIAL_TOKENS
        self._max_tokens = model.max_tokens if full_length else min(short, model.max_tokens)

    async def examined(self, refusal: Failure) -> Failure:
        """The refusal, with what the trials show. If one fails in any other way, that failure stands instead."""
        try:
            culprits = await self._culprits()
        except ModelError as error:
            return failure_of(error)
        # If the trials show that the provider has stopped refusing, ask again, but only on the first attempt.
        passed = culprits is not None and not run_of(self._call.state).retry_attempt
        return replace(refusal, culprits=culprits or frozenset(), ask_again=bool(culprits) or passed)

    async def _culprits(self) -> frozenset[Part] | None:
        asked = self._call.state, self._model.api, self._model.id
        found = await self._follow(suspects.search_files(*asked))
        return await self._follow(suspects.search(*asked)) if found is None and suspects.has_refused(*asked) else found

    async def _follow(self, search: Generator[suspects.Trial, bool, frozenset[Part] | None]) -> frozenset[Part] | None:
        try:
            trial = next(search)
            while True:
                trial = search.send(await self._is_taken(trial))
        except StopIteration as end:
            found: frozenset[Part] | None = end.value
            return found

    async def _is_taken(self, trial: suspects.Trial) -> bool:
        target, draft = self._call.target(self._model), Draft()
        builder = RequestBuilder(replace(target, withheld=target.withheld | trial.left_out))
        request = self._call.request(self._model, builder)
        request.max_tokens, request._guess_form = self._max_tokens, trial.guess_form
        try:
            await self._complete(self._model, request, draft)
        except ModelError as error:
            if error.kind == "rejected":
                return False
            raise
        return True
