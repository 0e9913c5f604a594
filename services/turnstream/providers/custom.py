"""Models that a provider of the user's own, or a Pydantic AI model, answers for."""

import asyncio
from collections.abc import Awaitable, Sequence
from typing import Any, Protocol, cast, runtime_checkable

from pydantic import PrivateAttr

from turnstream.protocol.errors import ConfigError
from turnstream.providers.dialects.dialect import stalled
from turnstream.providers.dialects.failures import Failure
from turnstream.providers.draft import Draft
from turnstream.providers.errors import ModelError
from turnstream.providers.models import Model
from turnstream.providers.provider import LocalModel, Provider
from turnstream.providers.request import ModelRequest


@runtime_checkable
class PydanticAiModel(Protocol):
    """Enough of `pydantic_ai.models.Model` to know one without importing that package."""

    def request_stream(self, *args: Any, **options: Any) -> Any: ...

    def customize_request_parameters(self, *args: Any, **options: Any) -> Any: ...


AnyModel = Model | Provider | PydanticAiModel
"""What a program may give wherever a model is wanted. It works with `isinstance`."""


class ProviderModel(LocalModel):
    """A provider or a Pydantic AI model, with the settings of a `Model`, such as `context_window` and `price`.

    Settings that are not given are those of the provider's own `model`, or those that Pydantic AI knows.
    `native_tools` are those that a Pydantic AI model's provider runs itself, such as `WebSearchTool()`.
    """

    api: str = "local"  # type: ignore[assignment]  # A wrapper keeps the dialect's name, and so its signed thinking.
    _provider: Provider = PrivateAttr()
    _inner_variables: list[str] = PrivateAttr()

    def __init__(
        self, provider: Provider | PydanticAiModel, /, *, native_tools: Sequence[Any] = (), **settings: Any
    ) -> None:
        if native_tools and isinstance(provider, Provider):
            raise ConfigError("Only a Pydantic AI model takes native_tools. Name a Model's own tools in extra_body.")
        if isinstance(provider, Provider):
            inner = getattr(provider, "model", None)
            inherited = _settings_of(inner) if isinstance(inner, Model) else {"id": type(provider).__name__}
            super().__init__(**inherited | settings)
            self._provider = provider
            self._inner_variables = inner._secret_variables() if isinstance(inner, Model) else []
        elif isinstance(provider, PydanticAiModel):
            from turnstream.providers.dialects import bridge

            theirs = cast(Any, provider)
            super().__init__(**bridge.settings_of(theirs) | settings)
            self._provider, self._inner_variables = (
                bridge.Bridge(theirs, self, native_tools),
                bridge.key_variables(theirs),
            )
        else:
            raise ConfigError(
                "Give a Pydantic AI model, or a Provider: an object with `async def answer(request, draft)`. "
                "HttpProvider(model) makes one of a Model."
            )

    async def answer(self, request: ModelRequest, draft: Draft) -> None:
        deadline = asyncio.timeout(self.stall_timeout_s)

        def put_off_the_deadline() -> None:
            if not deadline.expired():
                deadline.reschedule(asyncio.get_running_loop().time() + self.stall_timeout_s)

        draft._writer.on_flush.append(put_off_the_deadline)
        try:
            async with deadline:
                returned = await cast(Awaitable[object], self._provider.answer(request, draft))
        except Exception as error:
            timed_out = isinstance(error, TimeoutError) and deadline.expired()
            draft._taken |= timed_out
            if not (failure := stalled(self.stall_timeout_s) if timed_out else _failure_of(error)):
                raise
            raise failure.as_error(self.id) from None
        finally:
            draft._writer.on_flush.remove(put_off_the_deadline)
        if returned and not draft._writer.progress:
            raise ModelError(
                "final", f"The provider {self.id} returned its answer. Write it with `await draft.say(text)`."
            )

    def _secret_variables(self) -> list[str]:
        return [*super()._secret_variables(), *self._inner_variables]


def as_model(value: AnyModel) -> Model:
    return value if isinstance(value, Model) else ProviderModel(value)


def _failure_of(error: Exception) -> Failure | None:
    """What an error of the network, of httpx or of a vendor's SDK means. They are known by name, and not imported."""
    names = {kind.__name__ for kind in type(error).__mro__}
    if isinstance(error, TimeoutError | ConnectionError) or names & {"TransportError", "APIConnectionError"}:
        return Failure(repr(error), kind="transient")
    if not names & {"APIError", "HTTPStatusError"}:
        return None
    failure = Failure.from_json(getattr(error, "body", None) or str(error))
    response = getattr(error, "response", None)
    if response is not None and getattr(response, "status_code", 0) >= 400:  # An error inside a stream has a 200.
        failure.status, failure.headers = response.status_code, response.headers
    return failure


def _settings_of(model: Model) -> dict[str, Any]:
    return {name: getattr(model, name) for name in {"id", *model.model_fields_set} & Model.model_fields.keys()}
