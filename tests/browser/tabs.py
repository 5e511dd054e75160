"""A site under test, and a person's view of it."""

import json
import runpy
from pathlib import Path

from playwright.async_api import expect
from support import MODEL, serving

from backstream import Agent, Limits

ROOT = Path(__file__).parents[2]
WEB = ROOT / "web"
PHONE = {"viewport": {"width": 375, "height": 700}, "has_touch": True, "is_mobile": True}


class Site:
    def __init__(self, browser, claude, store, stack):
        self.claude = claude
        self.store = store
        self.faults = []  # Uncaught errors and policy violations, from any tab.
        self.app = self.url = None  # Those of `chat`.
        self._browser = browser
        self._stack = stack
        self._contexts = []

    def agent(self, tools=(), show_thinking=None, **limits):
        limits = Limits(retry_base_s=0.01, **limits)
        return Agent(MODEL, tools=tools, show_thinking=show_thinking, limits=limits)

    async def host(self, app):
        return (await self._stack.enter_async_context(serving(app))).url

    async def example(self, path):
        return await self.host(runpy.run_path(str(path))["app"])

    async def chat(self, agent=None, device=None, **options):
        """Serve an agent, and open its page."""
        self.app = (agent or self.agent()).app(**{"auth": "local", "store": self.store, **options})
        self.url = await self.host(self.app)
        return await self.tab(self.url, **device or {})

    async def tab(self, url, **options):
        context = await self._browser.new_context(reduced_motion="reduce", **options)
        self._contexts.append(context)
        await context.grant_permissions(["clipboard-read", "clipboard-write"])
        page = await context.new_page()
        page.on("pageerror", lambda error: self.faults.append(error))
        page.on("console", self._logged)
        await page.goto(url)
        return Tab(page)

    async def close_tabs(self):
        for context in self._contexts:
            await context.close()

    def _logged(self, message):
        if "Content Security Policy" in message.text:
            self.faults.append(message.text)


class Tab:
    def __init__(self, page):
        self.page = page
        self.box = page.get_by_role("textbox", name="Message", exact=True)
        self.log = page.get_by_role("log")
        self.messages = page.locator(".turn:not(.unsent) .bubble")
        self.answers = page.locator(".turn > .prose")
        self.activities = page.locator(".activity")
        self.alert = page.locator(".dock").get_by_role("alert")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    async def say(self, text):
        await self.box.fill(text)
        await self.box.press("Enter")

    async def ended(self, turns=1):
        await expect(self.page.locator(".turn > .end")).to_have_count(turns)

    async def shows(self, *answers):
        await expect(self.answers).to_have_text(list(answers))

    async def violations(self):
        """What axe-core finds, of any impact."""
        await self.page.evaluate((WEB / "node_modules/axe-core/axe.min.js").read_text() + ";0")
        found = await self.page.evaluate("axe.run({preload: false}).then(r => r.violations)")
        return [
            f"{rule['id']}: {json.dumps(node['target'])} {node['failureSummary']}"
            for rule in found
            for node in rule["nodes"]
        ]
