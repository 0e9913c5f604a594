import asyncio

import pytest

from tests.support.waiting import until
from turnstream.store.tables.shared_reads import SharedReads


class Source:
    """Each read waits until the test gives its result."""

    def __init__(self):
        self.shared, self.reads = SharedReads(), []

    def ask(self, key="key"):
        return asyncio.create_task(self.shared.get(key, self._read))

    async def _read(self):
        self.reads.append(result := asyncio.get_running_loop().create_future())
        return await result

    async def read(self, number):
        await until(lambda: len(self.reads) >= number)
        return self.reads[number - 1]


async def test_those_who_come_during_a_read_share_the_next_and_never_get_the_earlier_result():
    source = Source()
    first = source.ask()
    under_way = await source.read(1)
    later, other = [source.ask() for _ in range(5)], source.ask("other key")
    (await source.read(2)).set_result("other")

    under_way.set_result("old")
    (await source.read(3)).set_result("new")

    assert await asyncio.gather(first, other, *later) == ["old", "other", *["new"] * 5]
    assert len(source.reads) == 3


@pytest.mark.parametrize("how", ["fails", "is cancelled"])
async def test_if_a_shared_read_does_not_finish_the_next_caller_reads(how):
    source = Source()
    first, second, third = source.ask(), source.ask(), source.ask()
    (await source.read(1)).set_result("old")

    unfinished = await source.read(2)
    unfinished.set_exception(OSError()) if how == "fails" else second.cancel()
    (await source.read(3)).set_result("new")

    old, error, new = await asyncio.gather(first, second, third, return_exceptions=True)
    assert (old, new) == ("old", "new") and isinstance(error, OSError | asyncio.CancelledError)
