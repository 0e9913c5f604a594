"""Reading a session's log, from a running service or from an export."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from turnstream.client import Session
from turnstream.client.commits import stored_commits
from turnstream.protocol.errors import TurnstreamError
from turnstream.protocol.wire import JsonObject
from turnstream.store.format.audit import BrokenChain, Verifier, read_export, split_export
from turnstream.store.format.commits import Commit, Envelopes, unpack

Source = Session | Path


class Skipped(TurnstreamError):
    """Why an answer, or a whole session, is not compared."""


def label(source: Source) -> str:
    return str(source) if isinstance(source, Path) else source.id


async def records_in(source: Source) -> AsyncIterator[JsonObject]:
    """The events and notes of a log whose chain of hashes holds. Use it under `reading`."""
    verifier, chain = Verifier(), list[Commit]()
    async for data in _exported(source) if isinstance(source, Path) else stored_commits(source._requester, source.id):
        chain.append(commit := verifier.add(data))
        whole = unpack(commit, Envelopes(chain, commit.number))
        if whole.missing:
            raise BrokenChain(f"Commit {commit.number} is malformed.")
        for record in whole.records:
            yield record
        await asyncio.sleep(0)  # Lets Ctrl-C in, and the answers that other sessions await.
    verifier.finish()


async def _exported(path: Path) -> AsyncIterator[bytes]:
    with path.open("rb") as file:
        for commit in split_export(read_export(file))[0]:
            yield commit


@contextmanager
def reading() -> Iterator[None]:
    """Turns whatever is wrong with one log into Skipped, so that the others are still compared."""
    try:
        yield
    except (TurnstreamError, OSError) as error:
        raise Skipped(f"The session cannot be read. {getattr(error, 'strerror', None) or error}") from None
    except (msgspec.MsgspecError, AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise Skipped("The session cannot be read. Its log is not one that turnstream writes.") from error
