"""The JetStream consumer behind a feed reader: making it, and changing which types it is for.

A reader of several types is sent every event and picks out its own, so that two versions of a program with different
types can share a consumer. Its description records the types. The consumer is handled as plain JSON, because nats-py's
`ConsumerConfig` drops the limits that a server puts on it.
"""

import asyncio
import logging
import uuid
from datetime import UTC, datetime

from nats.aio.msg import Msg

from turnstream.bus.api import NO_CONSUMER, NO_STREAM, Api, Refused
from turnstream.bus.core import NoAnswer
from turnstream.client.outage import Outage
from turnstream.client.requests import Requester
from turnstream.protocol.errors import CommandError
from turnstream.protocol.wire import JsonObject

NANOSECONDS = 10**9

_REQUEST_S = 2
_TEMPORARY_S = 300
_TYPES_LABEL = "turnstream types: "
_ALL_TYPES = "*"

_log = logging.getLogger(__name__)

Types = frozenset[str] | None
"""None is every type, with those that later versions add."""


class _TryAgain(Exception):
    """JetStream did not answer, or cannot serve just now."""


class _NoStream(_TryAgain):
    """The services have never run, or a restore is replacing the stream."""


class FeedConsumer:
    def __init__(
        self,
        requester: Requester,
        api_prefix: str,
        *,
        durable: str | None,
        types: Types,
        since: datetime | None,
        lease_s: float,
    ) -> None:
        self.name = durable or f"reader-{uuid.uuid4().hex}"
        self.stream = requester.subjects.feed_stream
        self._requester, self._api, self._types = requester, Api.on_connection(requester.nc, api_prefix), types
        self._all_subjects = requester.subjects.feed()
        self._wanted: JsonObject = {
            "durable_name": self.name,
            "description": _TYPES_LABEL + " ".join(sorted(types or [_ALL_TYPES])),
            "filter_subject": requester.subjects.feed(event_type=min(types) if types and len(types) == 1 else "*"),
            "ack_policy": "explicit",
            "ack_wait": int(lease_s * NANOSECONDS),
        }
        if durable is None:
            self._wanted["inactive_threshold"] = _TEMPORARY_S * NANOSECONDS
        self._since, self._is_temporary = since, durable is None
        self.backlog = 0
        """How many messages had yet to be acknowledged, as of the last `ensure`."""

    async def ensure(self, *, starting: bool) -> JsonObject:
        """The consumer's configuration. It is made if it is missing, and a reader that is `starting` sets its types.

        This waits out any outage. Only a reader that is starting gives up, and only if it has NATS but finds no feed
        there, since it has then probably been told to look in the wrong place.
        """
        outage, connected_since = Outage("The feed reader"), 0.0
        while True:
            try:
                if not (info := await self._request("INFO", self.name)):
                    if not starting and await self._is_being_restored():
                        raise _TryAgain("A restore has not finished")  # It brings the consumer back, with its place.
                    info = await self._save(self._wanted | self._start())
                config = await self._adopt(info["config"], starting)
                if config != info["config"]:  # A wider filter has more messages.
                    info = await self._request("INFO", self.name) or info
                self.backlog = info["num_pending"] + info["num_ack_pending"]
            except _TryAgain as error:
                if starting and isinstance(error, _NoStream):
                    raise CommandError("unavailable", f"{error}. Start `turnstream serve`, which makes it.") from None
                if not self._requester.nc.is_connected:
                    connected_since = outage.lasted_s
                elif starting and outage.lasted_s - connected_since >= self._requester.retry_for_s:
                    raise CommandError(
                        "unavailable", f"Cannot read the feed ({error}). Check JetStream, and its domain if it has one."
                    ) from None
                outage.goes_on(f"Cannot read the feed ({error}).")
                await asyncio.sleep(0.25)
            else:
                outage.ends()
                return config

    def passed(self, message: Msg) -> None:
        """NATS drops a temporary consumer during a long outage. The next one must not begin all over again."""
        if self._is_temporary:
            self._since = message.metadata.timestamp

    async def _is_being_restored(self) -> bool:
        try:
            await self._api.ask(f"STREAM.INFO.{self._requester.subjects.restoring_stream}", object, None, _REQUEST_S)
        except (NoAnswer, Refused):
            return False  # This user may not be allowed to ask. At worst, it reads some events twice.
        return True

    def _start(self) -> JsonObject:
        """Where a new consumer begins."""
        if self._since is None:
            return {"deliver_policy": "all"}
        return {"deliver_policy": "by_start_time", "opt_start_time": self._since.astimezone(UTC)}

    async def _adopt(self, config: JsonObject, starting: bool) -> JsonObject:
        """Go on from the consumer's place with our types, unless it is plainly another program's."""
        subject, earlier = config.get("filter_subject") or self._all_subjects, _recorded_types(config)
        hides_ours = subject not in (self._wanted["filter_subject"], self._all_subjects)
        if not hides_ours and (not starting or earlier == self._types):
            return config
        covers_all_sessions = subject.split(".")[-2:-1] == ["*"]
        if not covers_all_sessions or (earlier and self._types and earlier.isdisjoint(self._types)):
            raise CommandError(
                "conflict",
                f"The consumer {self.name!r} belongs to a reader of {_listed(earlier) if earlier else subject}, "
                "whose events this reader would use up. Use another durable name.",
            )
        changes = {"filter_subject": self._all_subjects} if hides_ours else {}
        if config.get("description", _TYPES_LABEL).startswith(_TYPES_LABEL):  # An operator's own is kept.
            changes["description"] = self._wanted["description"]
        try:
            saved: JsonObject = (await self._save(config | changes))["config"]
        except (CommandError, _TryAgain):
            if hides_ours:
                raise
            return config  # Only the record of types is missed, and a user who may only read cannot write it.
        if earlier != _recorded_types(saved) and "description" in config:
            _log.warning("The feed reader %s now reads %s, not %s.", self.name, _listed(self._types), _listed(earlier))
        return saved

    async def _save(self, config: JsonObject) -> JsonObject:
        body = {"stream_name": self.stream, "config": config}
        if not (info := await self._request("DURABLE.CREATE", config["durable_name"], body)):
            raise _TryAgain("the consumer was deleted meanwhile")
        return info

    async def _request(self, verb: str, name: str, body: JsonObject | None = None) -> JsonObject | None:
        """JetStream's reply, or None if there is no such consumer."""
        self._requester.check_open()
        call, earlier_error = f"CONSUMER.{verb}.{self.stream}.{name}", self._requester.nc.last_error
        try:
            return await self._api.ask(call, JsonObject, body, _REQUEST_S)
        except NoAnswer as error:
            self._requester.check_permitted(f"{self._api.prefix}.{call}", earlier_error)
            raise _TryAgain(error) from None
        except Refused as refusal:
            refused = refusal.error
        if refused.err_code == NO_CONSUMER:
            return None
        if refused.err_code == NO_STREAM:
            raise _NoStream(f"There is no stream {self.stream}")
        if refused.code >= 500:
            raise _TryAgain(refused.description)
        raise CommandError(
            "failed",
            f"NATS refused the feed's consumer {self.name!r}: {refused.description}. "
            "Check the account's JetStream limits, and delete consumers that nobody reads.",
        )


def _recorded_types(config: JsonObject) -> Types:
    """The types that the consumer was last read for. Without a description of ours, its filter is all that tells."""
    description: str = config.get("description", "")
    if description.startswith(_TYPES_LABEL):
        names = description.removeprefix(_TYPES_LABEL).split()
    else:
        names = [(config.get("filter_subject") or _ALL_TYPES).rpartition(".")[2]]
    return None if names in ([_ALL_TYPES], [">"]) else frozenset(names)


def _listed(types: Types) -> str:
    return ", ".join(sorted(types)) if types else "all types"
