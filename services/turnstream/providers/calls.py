"""Making a model call."""

from typing import Self

from turnstream.providers.draft import Draft
from turnstream.providers.errors import ModelError
from turnstream.providers.models import LocalModel, Model
from turnstream.providers.request import ModelRequest


class Providers:
    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        pass

    async def complete(self, model: Model, request: ModelRequest, draft: Draft) -> None:
        if not isinstance(model, LocalModel):
            raise ModelError("final", f"The {model.api} dialect is not available.")
        await model.answer(request, draft)
        draft.finish()
        await draft.flush()
