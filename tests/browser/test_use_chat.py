"""The example on the AI SDK's own `useChat`, served directly and through nginx."""

import contextlib
import runpy
import shutil

import pytest
from frontends import CLIENTS, esbuild
from nginx import nginx
from playwright.async_api import expect
from starlette.middleware.gzip import GZipMiddleware
from support import serving

from backstream.testing import Gate, Reply, StreamError, ToolUse

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    source, folder = CLIENTS.parents[1] / "examples/use_chat", tmp_path_factory.mktemp("use_chat")
    options = ("--tsconfig=tsconfig.json", "--format=esm", "--loader:.html=copy")
    esbuild(source / "app.tsx", source / "index.html", *options, f"--outdir={folder}/build")
    return shutil.copy(source / "server.py", folder)


@pytest.mark.parametrize("proxied", [False, True], ids=["gzip", "nginx"])
async def test_approval_retry_refresh_and_stop(example, site, proxied, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name, value in site.claude.env.items():
        monkeypatch.setenv(name, value)
    retry, refresh = Gate(), Gate()
    site.claude.script(
        Reply("One moment.", ToolUse("refund", {"order_id": "7", "amount": "5"})),
        Reply("Wrong", retry, StreamError()),
        Reply("It is", refresh, " refunded", Gate()),
    )
    module = runpy.run_path(example)
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(module["agent"].aclose)
        app = module["app"] if proxied else GZipMiddleware(module["app"], minimum_size=1)
        url = (await stack.enter_async_context(serving(app))).url
        tab = await site.tab(stack.enter_context(nginx(url)) if proxied else url)
        stack.push_async_callback(tab.page.close)
        lines, start = tab.log.locator("p"), ["Refund it", "One moment.", "Refunding order 7"]

        await tab.say("Refund it")
        await expect(lines.last).to_contain_text("Refund 5 on order 7?")
        await tab.page.reload()
        await tab.button("Approve").click()
        await expect(lines).to_have_text([*start, "Wrong"])
        retry.open()
        await expect(lines).to_have_text([*start, "It is"])
        await tab.page.reload()
        refresh.open()
        await expect(lines).to_have_text([*start, "It is refunded"])
        await tab.button("Stop").click()
        await expect(tab.button("Send")).to_be_enabled()
        await site.claude.idle()
        await tab.page.reload()
        await expect(lines).to_have_text([*start, "It is refunded"])
        await expect(tab.page.get_by_role("alert")).to_have_count(0)
    assert len(site.claude.requests) == 3
