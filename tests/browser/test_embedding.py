"""The widget on another origin, the guests recipe and the React example."""

import asyncio
import re
import subprocess

import pytest
from playwright.async_api import expect
from starlette.responses import HTMLResponse
from starlette.routing import Route, Router
from tabs import PHONE, ROOT, WEB

from backstream import Context
from backstream.testing import Gate, Reply, ToolUse

pytestmark = pytest.mark.asyncio(loop_scope="module")

MANUAL = (ROOT / "docs/web.md").read_text()


def example(holding):
    [code] = [code for code in re.findall(r"```\w+\n(.*?)```", MANUAL, re.S) if holding in code]
    return code


class Shop:
    """Another site, whose page holds `body`."""

    body = ""

    async def serve(self, site):
        self.url = await site.host(Router([Route("/", self._page)]))
        return self

    async def _page(self, request):
        return HTMLResponse(
            '<!doctype html><html lang="en"><meta name="viewport" content="width=device-width">'
            f"<title>Shop</title><main><h1>Shop</h1></main>{self.body}"
        )


async def test_one_tag_adds_the_launcher_to_another_site(site):
    shop, asked = await Shop().serve(site), []

    def auth(connection):
        asked.append(connection.cookies.get("user"))
        return asked[-1]

    url = await site.host(site.agent().app(auth=auth, store=site.store, origins=[shop.url]))
    shop.body = example("launcher.js").replace("https://chat.example.com", url)
    shop.body += "<script>document.cookie = 'user=ada'</script>"
    site.claude.script("```js\nconst a = 1;\n```")
    tab = await site.tab(shop.url)
    await expect(tab.button("Open chat")).to_be_visible()
    assert asked == []
    await tab.button("Open chat").click()
    await expect(tab.page.get_by_role("dialog", name="Acme")).to_be_visible()
    await expect(tab.box).to_be_focused()
    await tab.say("Hello")
    await expect(tab.answers.locator(".t-keyword")).to_have_text("const")
    await tab.page.reload()
    await expect(tab.messages).to_have_text(["Hello"])
    assert await tab.violations() == []
    await tab.button("Conversations").click()
    await expect(tab.page.get_by_role("link")).to_have_text(["Hello"])
    await tab.page.keyboard.press("Escape")
    await tab.page.keyboard.press("Escape")
    await expect(tab.box).to_be_hidden()
    await expect(tab.button("Open chat")).to_be_focused()
    assert tab.page.url == f"{shop.url}/"


TOKENS = """
window.token = "first";
chat.token = () => token;
chat.context = () => ({page: "shop"});
"""


async def test_the_inline_element_with_cards_and_a_token_that_expires(site):
    shop, agent, valid = await Shop().serve(site), site.agent(auth_recheck_s=0.05), {"Bearer first"}

    @agent.tool
    def look(ctx: Context) -> None:
        """Show an order."""
        ctx.show("order", {"id": 7, "status": ctx.message.context["page"]})

    def auth(connection):
        return "ada" if connection.headers.get("authorization") in valid else None

    url = await site.host(agent.app(auth=auth, store=site.store, origins=[shop.url]))
    shop.body = example("<backstream-chat").replace("https://chat.example.com", url)
    shop.body += f'<script type="module">{example("chat.cards")}{TOKENS}</script>'
    shop.body += "<style>.order { color: red } body { --backstream-accent: blue }</style>"
    gate = Gate()
    site.claude.script(ToolUse("look", {}), Reply("Before,", gate, " after."), "Replaced.")
    tab = await site.tab(shop.url)
    await tab.button("Where is my order?").click()
    await tab.shows("Before,")
    await expect(tab.page.get_by_text("Order 7: shop")).to_have_css("color", "rgb(255, 0, 0)")
    await expect(tab.button("Stop")).to_have_css("background-color", "rgb(0, 0, 255)")

    valid.clear()
    await expect(tab.page.get_by_role("status")).to_contain_text("signed out")
    gate.open()
    valid.add("Bearer second")
    await tab.page.evaluate("token = 'second'")
    await tab.shows("Before, after.")
    await tab.button("Regenerate").click()
    await tab.shows("Replaced.")
    await expect(tab.page.locator(".order")).to_have_count(0)


async def test_guests_are_kept_apart_and_share_one_budget(site, monkeypatch):
    shop = await Shop().serve(site)
    env = {"GUEST_SECRET": "secret", "SITE": shop.url, "DOLLARS_PER_DAY": "1"}
    site.claude.script(Reply("A dear answer.", usage={"output_tokens": 100_000}))
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    url = await site.example(ROOT / "examples/guests.py")
    shop.body = f'<script type="module" src="{url}/widget.js"></script>'
    tab = await site.tab(shop.url, **PHONE)
    await tab.button("Open chat").tap()
    await tab.box.fill("Hello")
    await expect(tab.button("Attach files")).to_have_count(0)
    await tab.button("Send").tap()
    await tab.ended()
    guest, _, signature = (await tab.page.evaluate("localStorage.backstreamGuest")).partition(".")
    for token, status in [
        (f"{guest}.{signature}", 200),
        (f"x{guest}.{signature}", 401),
        (guest, 401),
    ]:
        headers = {"authorization": f"Bearer {token}"}
        assert (
            await tab.page.request.get(f"{url}/conversations", headers=headers)
        ).status == status

    other = await site.tab(shop.url)
    await other.page.evaluate("localStorage.backstreamGuest = 'from an older secret'")
    await other.button("Open chat").click()
    await other.say("Me too")
    await expect(other.log.get_by_text("reached today's limit")).to_be_visible()
    await other.button("Conversations").click()
    await expect(other.page.get_by_role("link")).to_have_text(["Me too"])
    assert len(site.claude.requests) == 1


async def test_the_react_example(site):
    await asyncio.to_thread(subprocess.run, ["npm", "run", "-s", "example"], cwd=WEB, check=True)
    refund = ToolUse("refund", {"order_id": "7", "amount": "5"})
    site.claude.script(refund, Reply("It is refunded", Gate()))
    url = await site.example(ROOT / "examples/react/server.py")
    tab = await site.tab(url)
    await tab.say("Refund it")
    await tab.button("Approve").click()
    rows = ["Refund it", "Refunding order 7 (done)", "It is refunded"]
    await expect(tab.log.locator("p")).to_have_text(rows)
    await tab.page.reload()
    await tab.button("Stop").click()
    await expect(tab.button("Stop")).to_have_count(0)
    await expect(tab.log.locator("p")).to_have_text(rows)


async def test_the_manuals_page_and_client(site, tmp_path):
    (tmp_path / "manual.py").write_text(example("import Agent, Page"))
    site.claude.script("In Leeds.")
    url = await site.example("manual.py")
    tab = await site.tab(f"{url}/?conversation=my-conversation")
    await expect(tab.page).to_have_title("Acme support")
    code = example("new Backstream").replace('"/chat"', '"/"').split("\n", 1)[1]
    load = 'const {Backstream} = await import("/static/client.js");'
    await tab.page.evaluate(f"async () => {{ {load} {code} }}")
    await tab.shows("In Leeds.")
