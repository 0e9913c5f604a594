"""What a customer is told when the services refuse a command, or fail at it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from turnstream.client import Client
from turnstream.client.requests import Requester
from turnstream.protocol.errors import CommandError
from turnstream.protocol.wire import JsonObject

_ABOUT_THE_REQUEST = {"invalid_request", "too_large", "not_found", "busy", "closed", "conflict", "not_a_boundary"}
"""The text of any other code may tell of the deployment: an exception, a provider's bill, the names of the agents."""

_INSTEAD = {
    "unavailable": "The service is not available just now. Send the request again.",
    "unknown_agent": "This agent is not hosted here. Check its name.",
    "unknown_command": "There is no such command. Check its name.",
    "forbidden": "This is not allowed here.",
    "invalid_request": "The request is not valid, or its `model` is not configured. Check both.",
}
_FAILED = 'The command failed. Only the main token, or one with the view "full", is told why.'


class CustomersClient(Client):
    """A client whose every refusal is fit to show to a customer."""

    def __init__(self, client: Client) -> None:
        super().__init__(client.nc, client.namespace)
        self._requester = _ScreenedRequester(client.nc, client._requester.subjects, client._requester.retry_for_s)


class _ScreenedRequester(Requester):
    async def request(
        self, command: str, body: JsonObject, session_id: str | None = None, headers: Mapping[str, str] | None = None
    ) -> JsonObject:
        with screened_refusals(body):
            return await super().request(command, body, session_id, headers)


@contextmanager
def screened_refusals(body: JsonObject) -> Iterator[None]:
    """Replace the text of a refusal of a request with this body, unless it is about that request alone."""
    try:
        yield
    except CommandError as error:
        lists_models = error.code == "invalid_request" and body.get("model")
        refuses_own_tools = error.code == "forbidden" and body.get("tools")
        if refuses_own_tools or (error.code in _ABOUT_THE_REQUEST and not lists_models):
            raise
        raise CommandError(error.code, _INSTEAD.get(error.code, _FAILED)) from None
