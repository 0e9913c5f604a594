"""Finding, and remembering, the form of request that a model's server takes."""

import logging
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

from msgspec.structs import replace

from turnstream.providers.dialects.failures import Failure
from turnstream.providers.dialects.form import Form, first_form, guessed_forms, other_forms
from turnstream.providers.draft import Draft
from turnstream.providers.models import Model
from turnstream.providers.request import ModelRequest

MAX_AMENDMENTS = 8

Body = TypeVar("Body", bound=Hashable)

logger = logging.getLogger(__name__)


class Negotiator(Generic[Body]):
    """`encode` puts a request into a form. `send` makes one attempt with the result, and raises Failure."""

    def __init__(
        self,
        model: Model,
        encode: Callable[[Model, ModelRequest, Form], Body],
        send: Callable[[ModelRequest, Body, Draft], Awaitable[None]],
    ) -> None:
        self._model, self._encode, self._send = model, encode, send
        self._accepted = first_form(model)

    async def call(self, request: ModelRequest, draft: Draft) -> None:
        """Send the request until the server takes it. Raises the last Failure if no other form is worth trying."""
        form = began_with = self._accepted
        body, refused = self._encode(self._model, request, form), set[int]()
        while True:
            try:
                await self._send(replace(request, max_tokens=form.max_tokens(request)), body, draft)
                break
            except Failure as failure:
                refused.add(hash(body))
                if draft._writer.progress or not (amended := self._amended(request, form, failure, refused)):
                    raise
                request, form, body = amended
        # A form is kept only once it has been accepted, so that a passing fault teaches nothing false.
        if form != began_with:
            self._remember(form, request)

    def _amended(
        self, request: ModelRequest, form: Form, failure: Failure, refused: set[int]
    ) -> tuple[ModelRequest, Form, Body] | None:
        """What the refusal asks for, if that gives a body which has not been refused. `refused` holds their hashes."""
        if len(refused) > MAX_AMENDMENTS:
            return None
        choices = [(request, other) for other in other_forms(form, failure, form.effort(self._model, request))]
        if request._guess_form and failure.verdict()[0] == "rejected":
            choices += [(request, other) for other in guessed_forms(self._accepted)]
        if (allowance := failure.allowance_that_fits()) and allowance < request.max_tokens:
            choices.insert(0, (replace(request, max_tokens=allowance), form))
        for choice in choices:
            if hash(body := self._encode(self._model, *choice)) not in refused:
                return *choice, body
        return None

    def _remember(self, form: Form, request: ModelRequest) -> None:
        if form.tool_limit != self._accepted.tool_limit:
            logger.warning(
                "The model %s takes only %s tools, so it is not offered these: %s. Give the agent fewer tools.",
                self._model.id,
                form.tool_limit,
                ", ".join(tool.name for tool in request.tools[form.tool_limit :]),
            )
        self._accepted = form
