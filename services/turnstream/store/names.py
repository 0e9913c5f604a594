"""The private streams and subjects, and new ids."""

import secrets
from typing import Literal, NamedTuple

from turnstream.protocol.subjects import Subjects

Shared = Literal[
    "catalog",
    "index",
    "registry",
    "requests",
    "blobs",
    "transfers",
    "turns",
    "compaction",
    "fanout",
    "reminders",
    "due",
    "line",
]

_AS_BASE32 = b"abcdefghijklmnopqrstuvwxyz234567" * 8

_ADJECTIVES = (
    "able bold brave brisk calm clear cool deft eager fair fine fond glad grand keen kind "
    "light lucky merry mild neat noble proud quick quiet rare ready sunny swift tidy warm wise"
)
_NOUNS = (
    "ant bear bee crane crow deer dove eagle elk finch fox hare hawk heron ibis koala "
    "lark lynx mole moose moth newt otter owl panda robin seal stork swan tern whale wren"
)


def nonce(length: int = 8) -> str:
    return secrets.token_bytes(length).translate(_AS_BASE32).decode()


def salt() -> str:
    return nonce(20)  # 100 bits.


def new_session_id() -> str:
    return f"{secrets.choice(_ADJECTIVES.split())}-{secrets.choice(_NOUNS.split())}-{nonce(10)}"


class Generation(NamedTuple):
    """One stream of a session's log. The token is random, so that no name is ever used twice."""

    session_id: str
    number: int
    token: str


class Names(Subjects):
    def stream(self, shared: Shared) -> str:
        return f"{self.namespace.upper()}_{shared.upper()}"

    def subject(self, shared: Shared, *tokens: str) -> str:
        return ".".join((self.namespace, shared, *tokens))

    def log_stream(self, generation: Generation) -> str:
        return f"{self.namespace.upper()}_LOG_{generation.session_id}_{generation.number}_{generation.token}"

    def generation_of(self, log_stream: str) -> Generation:
        session_id, number, token = log_stream.split("_", 2)[2].rsplit("_", 2)
        return Generation(session_id, int(number), token)

    def log(self, token: str) -> str:
        """Short, since the subject is stored with every commit."""
        return f"{self.namespace}.log.{token}"

    def head(self, session_id: str) -> str:
        """Carries the number of each new commit."""
        return f"{self.namespace}.head.{session_id}"

    @property
    def restoring(self) -> str:
        """The subject of that stream."""
        return f"{self.namespace}.restoring"

    @property
    def line_news(self) -> str:
        """Where changes of the tenants' line are announced."""
        return f"{self.namespace}.workers"

    @property
    def guard_news(self) -> str:
        """Where a worker says that it has registered an agent, whose guards may have changed."""
        return f"{self.namespace}.guards"

    def guard(self, agent: str, hook: str) -> str:
        """Where those of an agent's workers answer that have this hook."""
        return f"{self.namespace}.guard.{agent}.{hook}"

    def worker(self, worker_id: str) -> str:
        return f"{self.namespace}.worker.{worker_id}"

    def agent(self, name: str) -> str:
        """Where an agent's workers answer for its slash commands."""
        return f"{self.namespace}.agent.{name}"
