"""A session's log, exactly as it is stored."""

from collections.abc import AsyncIterator, Callable

from turnstream.client.requests import Requester
from turnstream.protocol.errors import CommandError


async def stored_commits(
    requester: Requester, session_id: str, progress: Callable[[int, int], None] | None = None
) -> AsyncIterator[bytes]:
    """Yields the commits that existed at the start, so that the reading of a busy session ends."""
    done, total = 0, None
    while total is None or done < total:
        page = await requester.request("get_commits", {"after": done}, session_id)
        total = page["total"] if total is None else total
        if not page["commits"] and done < total:
            raise CommandError("conflict", f"The log of {session_id} ended at commit {done} of {total}. Try again.")
        for commit in page["commits"][: total - done]:
            yield commit.encode()
            done += 1
        if progress:
            progress(done, total)
