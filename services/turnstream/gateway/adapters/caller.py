"""Who asks which agent, in one request of a front end."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import msgspec

from turnstream.client import Client
from turnstream.engine.state import State
from turnstream.engine.validation import validate
from turnstream.gateway.access.links import Links
from turnstream.gateway.access.refusals import screened_refusals
from turnstream.gateway.access.user_tokens import User
from turnstream.gateway.adapters.exchange import CallOwners
from turnstream.gateway.adapters.from_user import UserInput, digest_of, present
from turnstream.gateway.streams.channels import Channels
from turnstream.pools import Pool
from turnstream.protocol.commands import Prompt
from turnstream.protocol.errors import CommandError
from turnstream.protocol.wire import JsonObject, clip
from turnstream.store.tables.guards import Guards


@dataclass(frozen=True)
class Caller:
    """Who asks which agent, and the means to do it. `read_slots` bounds how many histories a replica reads at once."""

    client: Client
    channels: Channels
    read_slots: Pool
    guards: Guards | None
    user: User
    agent: str
    links: Links
    headers: Mapping[str, str] | None = None
    call_owners: CallOwners | None = None

    @property
    def key_prefix(self) -> str:
        return self.user.key_prefix(self.agent)

    async def with_stored_digest(
        self, user_input: UserInput, chat_id: str | None = None, session_id: str | None = None
    ) -> UserInput:
        """Ids are made from a message's digest, and are stored. So it must tell nothing that `before_log` takes out."""
        with screened_refusals({}):
            host = await self.guards.registered(self.agent) if self.guards else None
            if user_input.stored_digest or not (self.guards and host and "before_log" in host.hooks):
                return user_input
            state = State(metadata=present(user=self.user.name, chat=chat_id), tenant=self.user.tenant)
            if session_id:
                found = await self.client.request("get_state", {}, session_id)
                state.session_id, state.metadata = session_id, found.get("metadata")
            prompt = checked_prompt(user_input.fields())
            text, files = await self.guards.of_new(state, host).value((prompt.message, prompt.files or []), "input")
        attached = [one.data for one in prompt.images or ()] + [one.data for one in files]
        return replace(user_input, stored_digest=digest_of(text.strip(), sorted(attached)))


def checked_prompt(fields: JsonObject) -> Prompt:
    try:
        validate(prompt := msgspec.convert(fields, Prompt))
    except msgspec.ValidationError as error:
        raise CommandError("invalid_request", f"The message cannot be sent: {clip(str(error), 300)}.") from None
    return prompt
