"""Models that a user's own provider answers for."""

from typing import Any

from pydantic import PrivateAttr

from turnstream.protocol.errors import ConfigError
from turnstream.providers.draft import Draft
from turnstream.providers.models import LocalModel, Model
from turnstream.providers.provider import Provider
from turnstream.providers.request import ModelRequest

AnyModel = Model | Provider
"""What a program may give wherever a model is wanted. It works with `isinstance`."""


class ProviderModel(LocalModel):
    """A provider with the settings of a `Model`, such as `id`, `context_window` and `max_concurrent`.

    Settings that are not given are those of the provider's own `model`, if it has one.
    """

    api: str = "local"  # type: ignore[assignment]  # A wrapper keeps the dialect's name, and so its signed thinking.
    _provider: Provider = PrivateAttr()

    def __init__(self, provider: AnyModel, /, **settings: Any) -> None:
        if not isinstance(provider, Provider):
            raise ConfigError("Give a Provider: an object with the method `async def answer(request, draft)`.")
        inherited: dict[str, Any] = {"id": type(provider).__name__}
        if isinstance(own := provider if isinstance(provider, Model) else getattr(provider, "model", None), Model):
            inherited = {name: getattr(own, name) for name in {"id", *own.model_fields_set} & Model.model_fields.keys()}
        super().__init__(**inherited | settings)
        self._provider = provider

    async def answer(self, request: ModelRequest, draft: Draft) -> None:
        await self._provider.answer(request, draft)


def as_model(value: AnyModel) -> Model:
    return value if isinstance(value, Model) else ProviderModel(value)
