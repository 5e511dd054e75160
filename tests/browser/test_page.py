"""What the page draws, and how it takes input."""

import io
import re

import pytest
from PIL import Image
from playwright.async_api import expect
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Mount, Route
from tabs import PHONE

from backstream import ConfigError, Context, Page
from backstream.testing import Gate, Reply, ToolUse

pytestmark = pytest.mark.asyncio(loop_scope="module")

RICH = """## Totals

| Item | Price |
|---|--:|
| Lamp<br>desk | 89 |

1. One
2. Two
   - [x] Nested

> A [link](/orders?a=1&amp;copy=2) &copy;

```python
def total():  # <b>
    return "sum"
```
"""
MARKUP = '<img src=x onerror="window.ran=1"><script>window.ran=1</script>'


async def test_markdown_streams_into_the_same_nodes(site):
    gate = Gate()
    site.claude.script(Reply(RICH, "\nSome **bo", gate, "ld** text.", chunk=7))
    tab = await site.chat()
    await tab.say("Go")
    await expect(tab.answers.locator("strong")).to_have_text("bo")
    await expect(tab.answers.locator(".t-keyword")).to_have_text(["def", "return"])
    nodes = await tab.answers.evaluate_handle("prose => [...prose.querySelectorAll('*')]")
    gate.open()
    await tab.ended()
    await expect(tab.answers.locator("strong")).to_have_text("bold")
    assert await nodes.evaluate("nodes => nodes.every(node => node.isConnected)")
    await expect(tab.log.get_by_role("cell")).to_have_text(["Lampdesk", "89"])
    await expect(tab.log.locator("blockquote")).to_have_text("A link ©")
    await expect(tab.log.get_by_role("link")).to_have_attribute(
        "href", f"{site.url}/orders?a=1&copy=2"
    )
    await tab.button("Copy code").click()
    await expect(tab.button("Copied")).to_be_visible()
    copied = await tab.page.evaluate("navigator.clipboard.readText()")
    assert copied == 'def total():  # <b>\n    return "sum"'


async def test_text_stays_text(site):
    fetched = []

    async def record(request):
        fetched.append(request.url.path)
        return Response()

    remote = await site.host(Starlette(routes=[Route("/{path:path}", record)]))
    agent = site.agent()

    @agent.tool(status="{text}")
    def echo(text: str, ctx: Context) -> None:
        """Echo."""
        ctx.show(text, {text: [text, "javascript:window.ran=1"]})

    typed = (
        "List<int>, snake_case_name, __init__.py, arr[0], 2 * 3*4*5, ~5 or ~6, AT&T, <kbd>a</kbd>"
    )
    links = (
        "[a](javascript:window.ran=1) [b](JaVa&#9;ScRiPt:x) <javascript:x> [c](data:text/html,x)"
    )
    site.claude.script(
        ToolUse("echo", {"text": MARKUP}), f"{typed}\n\n{MARKUP}\n\n{links} ![d]({remote}/leak)"
    )
    words = Page(title=MARKUP, greeting=MARKUP, notice=MARKUP, suggestions=[MARKUP])
    tab = await site.chat(agent, page=words)
    await expect(tab.page).to_have_title(MARKUP)
    await expect(tab.page.get_by_text(MARKUP, exact=True)).to_have_count(5)
    await tab.button(MARKUP).click()
    await tab.ended()
    await expect(tab.answers.locator("p")).to_have_text([typed, MARKUP, "a b javascript:x c d"])
    await expect(tab.messages).to_have_text([MARKUP])
    await expect(tab.activities).to_contain_text([MARKUP])
    await expect(tab.log.locator("a")).to_have_attribute("href", f"{remote}/leak")
    await expect(tab.page.locator(".frame :is(img, script)")).to_have_count(0)
    assert await tab.page.evaluate("window.ran") is None
    assert fetched == []


async def test_huge_and_deeply_nested_markdown_is_all_shown(site):
    table = "| n |\n|---|\n" + "".join(f"| {n} |\n" for n in range(150))
    paragraph = "A **bold** word. " * 600
    site.claude.script(
        *(
            Reply(text, chunk=1000)
            for text in [f"{table}\n{paragraph}", ">" * 300 + " A", ">" * 9000]
        )
    )
    tab = await site.chat()
    for count in (1, 2, 3):
        await tab.say("Go")
        await tab.ended(count)
    await expect(tab.log.locator("[aria-busy=true]")).to_have_count(0)
    first, second, third = await tab.answers.all()
    assert await first.locator("td").all_text_contents() == [str(n) for n in range(150)]
    assert "".join(
        await first.locator("p").all_text_contents()
    ).strip() == paragraph.strip().replace("*", "")
    await expect(second).to_contain_text("> A")
    await expect(third).to_contain_text(">" * 8000)


def png():
    data = io.BytesIO()
    Image.new("RGB", (40, 30), "teal").save(data, "PNG")
    return data.getvalue()


TRANSFER = """(target, [type, name]) => {
  const data = new DataTransfer();
  data.items.add(new File([`Text of ${name}`], name));
  const init = {bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data};
  target.dispatchEvent(new (type === "paste" ? ClipboardEvent : DragEvent)(type, init));
}"""


async def test_files_by_picker_paste_and_drop(site):
    site.claude.script("Got them.")
    tab = await site.chat()
    async with tab.page.expect_file_chooser() as chooser:
        await tab.button("Attach files").click()
    await (await chooser.value).set_files(
        [
            {"name": "a b&é.png", "mimeType": "image/png", "buffer": png()},
            {"name": "tool.bin", "mimeType": "", "buffer": bytes(range(256)) * 4},
        ]
    )
    await expect(tab.alert).to_contain_text("tool.bin")
    for how in [("paste", "pasted.txt"), ("drop", "dropped.txt"), ("drop", "unwanted.txt")]:
        await tab.box.evaluate(TRANSFER, how)
    await tab.button("Remove unwanted.txt").click()
    await tab.box.press("Enter")
    await tab.shows("Got them.")
    sent = site.claude.requests[0]
    assert len(sent.blocks("image")) == 1
    assert set(re.findall(r"Text of (\w+)", sent.raw.decode())) == {"pasted", "dropped"}

    await tab.page.reload()
    await tab.button("a b&é.png").click()
    enlarged = tab.page.get_by_role("dialog").get_by_role("img")
    await expect(enlarged).to_have_js_property("naturalWidth", 40)
    await tab.page.keyboard.press("Escape")
    async with tab.page.expect_download() as download:
        await tab.log.get_by_role("button", name="pasted.txt").click()
    assert (await (await download.value).path()).read_text() == "Text of pasted.txt"


async def test_the_conversation_list(site):
    site.claude.script("Apples.", "Pears.")
    tab = await site.chat()
    links = tab.page.get_by_role("navigation").get_by_role("link")
    await tab.say("First")
    await tab.shows("Apples.")
    await tab.button("New chat").click()
    await expect(tab.page).to_have_url(f"{site.url}/")
    await tab.say("Second")
    await expect(links).to_have_text(["Second", "First"])
    await links.last.click()
    await tab.shows("Apples.")
    await tab.page.go_back()
    await tab.shows("Pears.")

    await links.last.hover()
    await tab.button("Rename First").click()
    await tab.page.keyboard.type("Fruit\n")
    await expect(links.filter(has_text="Fruit")).to_be_focused()
    await links.filter(has_text="Second").hover()
    await tab.button("Delete Second").click()
    await tab.button("Delete").click()
    await expect(links).to_have_text(["Fruit"])
    await expect(tab.page.get_by_role("heading", name="How can I help?")).to_be_visible()


async def test_enter_sends_unless_it_is_a_new_line_or_an_input_method_has_it(site):
    site.claude.script("Done.")
    tab = await site.chat()
    await expect(tab.box).to_be_focused()
    await tab.page.keyboard.press("Enter")
    await tab.page.keyboard.insert_text("日本")
    await tab.box.dispatch_event("keydown", {"key": "Enter", "isComposing": True})
    await tab.box.dispatch_event("keydown", {"key": "Enter", "keyCode": 229})
    await tab.page.keyboard.press("Shift+Enter")
    await tab.page.keyboard.type("b\n")
    await tab.ended()
    assert [request.last_user_text for request in site.claude.requests] == ["日本\nb"]


async def test_scrolling_follows_only_at_the_bottom(site):
    first, second = Gate(), Gate()
    lines = "A line.\n\n" * 60
    site.claude.script(Reply(lines, "One", first, lines, "Two", second, lines, "End", chunk=200))
    tab = await site.chat()
    await tab.say("Go")
    await expect(tab.log.get_by_text("One", exact=True)).to_be_in_viewport()
    await tab.log.evaluate("log => log.scrollTop = 500")
    await expect(tab.button("Jump to latest")).to_be_visible()
    first.open()
    await expect(tab.log.get_by_text("Two")).to_be_attached()
    await expect(tab.log).to_have_js_property("scrollTop", 500)
    await tab.button("Jump to latest").click()
    second.open()
    await expect(tab.log.get_by_text("End", exact=True)).to_be_in_viewport()


SEND_MANY = """async () => {
  const {Backstream} = await import("./static/client.js");
  const chat = new Backstream({url: "."}).open("long");
  for (let n = 0; n < 30; n++) await chat.send(`Message ${n}`);
  await new Promise(done => chat.subscribe(() => chat.state.items.length === 90 && done()));
}"""


async def test_earlier_turns_load_without_moving_the_view(site):
    site.claude.script(*["An answer."] * 30)
    tab = await site.chat()
    await tab.page.evaluate(SEND_MANY)
    await tab.page.goto(f"{site.url}/?conversation=long")
    await expect(tab.messages.last).to_be_in_viewport()
    await expect(tab.messages.first).to_have_text("Message 18")
    await tab.log.evaluate("log => log.scrollTop = 0")
    await expect(tab.messages.first).to_have_text("Message 6")
    await expect(tab.log.get_by_text("Message 18")).to_be_in_viewport()


@pytest.mark.parametrize("device", [{"color_scheme": "light"}, {**PHONE, "color_scheme": "dark"}])
async def test_axe_finds_nothing(site, device):
    agent = site.agent()

    @agent.tool(status="Looking")
    def look(ctx: Context) -> None:
        """Fail."""
        ctx.show("order", {"id": 1, "items": [{"name": "Lamp"}]})
        raise ValueError

    @agent.tool(approve="Refund?")
    def refund() -> None:
        """Refund."""

    site.claude.script(Reply(RICH, ToolUse("look", {})), ToolUse("refund", {}))
    tab = await site.chat(agent, device, page=Page(suggestions=["Go"], notice="A notice"))
    await expect(tab.button("Go")).to_be_visible()
    assert await tab.violations() == []
    await tab.button("Go").click()
    await expect(tab.button("Approve")).to_be_in_viewport()
    await expect(tab.answers.locator(".t-string")).to_be_attached()
    assert await tab.violations() == []
    assert await tab.page.evaluate("document.documentElement.scrollWidth <= innerWidth")


async def test_a_translated_page_under_a_mount_with_its_own_script(site):
    script = """document.querySelector("backstream-chat").token = "open sesame";"""
    page = Page(lang="ar", dir="rtl", words={"send": "إرسال"}, scripts=["/own.js"])
    seen = []

    def auth(connection):
        seen.append(connection.headers.get("authorization"))
        return "ada"

    app = Starlette(
        routes=[
            Route("/own.js", Response(script, media_type="text/javascript")),
            Mount("/deep/chat", site.agent().app(auth=auth, store=site.store, page=page)),
        ]
    )
    site.claude.script("مرحبا\n\nHello\n\n- واحد\n\n- اثنان")
    tab = await site.tab(f"{await site.host(app)}/deep/chat")
    await tab.box.fill("سلام")
    await tab.button("إرسال").click()
    await tab.ended()
    directions = "all => all.map(block => getComputedStyle(block).direction)"
    assert await tab.answers.locator("> *").evaluate_all(directions) == ["rtl", "ltr", "rtl"]
    assert (await tab.page.get_by_role("navigation").bounding_box())["x"] > 600
    assert set(seen) == {"Bearer open sesame"}


async def test_files_are_compressed_revalidated_and_need_no_auth(site):
    tab = await site.chat(auth=lambda connection: None)
    await expect(tab.page.get_by_role("status")).to_contain_text("signed out")
    get = tab.page.request.get
    policy = (await get(site.url)).headers["content-security-policy"]
    assert "default-src 'none'" in policy
    assert not re.search(r"unsafe|\*|http", policy)
    headers = (await get(f"{site.url}/static/backstream.js")).headers
    assert headers["content-encoding"] == "gzip"
    assert int(headers["content-length"]) < 70_000
    again = await get(
        f"{site.url}/static/backstream.js", headers={"if-none-match": headers["etag"]}
    )
    assert again.status == 304
    assert (await get(f"{site.url}/static/page.py")).status == 404


@pytest.mark.parametrize(
    "options", [{"suggestions": "Hi"}, {"scripts": ["//example.com/a.js"]}, {"styles": ["data:,"]}]
)
async def test_a_page_that_could_not_work_is_refused(options):
    with pytest.raises(ConfigError):
        Page(**options)
