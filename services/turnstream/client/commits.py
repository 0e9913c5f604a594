"""A session's log, exactly as it is stored."""

from collections.abc import AsyncIterator, Callable

from turnstream.client.requests import Requester
from turnstream.protocol.errors import CommandError


async def stored_commits(
    requester: Requester, session_id: str, progress: Callable[[int, int], None] | None = None
) -> AsyncIterator[bytes]:
    """Yields the commits that existed at the start, so that the reading of a busy session ends."""
    done, total, redactions = 0, None, 0
    while total is None or done < total:
        page = await requester.request("get_commits", {"after": done}, session_id)
        if total is None:
            total, redactions = page["total"], page.get("redactions", 0)
        if page.get("redactions", 0) != redactions:
            raise CommandError("conflict", f"The log of {session_id} was redacted while it was read. Try again.")
        if not page["commits"] and done < total:
            raise CommandError("conflict", f"The log of {session_id} ended at commit {done} of {total}. Try again.")
        for commit in page["commits"][: total - done]:
            yield commit.encode()
            done += 1
        if progress:
            progress(done, total)
