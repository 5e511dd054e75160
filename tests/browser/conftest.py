"""Chromium, from PATH, against real servers. One browser serves a module's tests."""

import os
import shutil
from contextlib import AsyncExitStack

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect
from support import PATIENCE_S
from tabs import Site

QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    "--disable-quic",
]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    names = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, names)), None)
    if not path:
        pytest.fail("Chromium is not on PATH. ./run test installs it.")
    expect.set_options(timeout=1000 * PATIENCE_S)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=path, args=QUIET)
        yield browser
        await browser.close()


@pytest_asyncio.fixture(loop_scope="module")
async def site(browser, claude, store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # For the examples, which keep their stores where they run.
    for name, value in claude.env.items():
        monkeypatch.setenv(name, value)
    async with AsyncExitStack() as stack:
        site = Site(browser, claude, store, stack)
        try:
            yield site
        finally:
            await site.close_tabs()
    assert site.faults == []
