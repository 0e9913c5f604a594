"""The protocol of whatever answers a model call."""

from abc import abstractmethod
from typing import ClassVar, Literal, Protocol, runtime_checkable

from turnstream.providers.draft import Draft
from turnstream.providers.models import Model
from turnstream.providers.request import ModelRequest


@runtime_checkable
class Provider(Protocol):
    """Answers model calls. Implement it to reach a model of your own, or wrap another to add behaviour to it.

    A provider may also have the attribute `model`, a `Model` that gives its id, context window, price and other
    settings. A wrapper should pass on that of the provider which it wraps.
    """

    async def answer(self, request: ModelRequest, draft: Draft) -> None:
        """Write the answer with `draft.say`, `think` and `call`, and set `draft.usage`; or raise ModelError.

        Many sessions call this at once. An abort cancels the call.
        """


class LocalModel(Model):
    """A model that answers in this process."""

    api: Literal["local"] = "local"  # type: ignore[assignment]  # No configuration file can name it.
    _is_for_tests: ClassVar[bool] = False

    @property
    def model(self) -> Model:
        """It is a `Provider` too, which a program may wrap."""
        return self

    @abstractmethod
    async def answer(self, request: ModelRequest, draft: Draft) -> None:
        """Write the answer with `draft.say`, `think` and `call`, or raise ModelError."""
