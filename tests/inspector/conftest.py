"""The page in real Chromium, on real services. One browser, and so one event loop, serves a whole module."""

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect

from tests.inspector.support import BROWSERS, TIMEOUT_MS, Site, find_browser
from tests.support.stack import caller


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    if not (path := find_browser()):
        pytest.skip(f"The inspector's tests need one of {', '.join(BROWSERS)} on PATH.")
    expect.set_options(timeout=TIMEOUT_MS)
    async with async_playwright() as playwright:
        yield await playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@pytest_asyncio.fixture(loop_scope="module")
async def site(browser, nats_url, namespace):
    """Fails its test if a page throws, or breaks the content security policy."""
    async with caller(nats_url, namespace) as api:
        site = Site(await browser.new_context(viewport={"width": 1280, "height": 900}), api)
        async with site.services, site.context:
            yield site
    assert site.faults == []
