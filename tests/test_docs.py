"""The manual's examples run, its links lead somewhere, and its list of limits is true."""

import ast
import dataclasses
import inspect
import re
from pathlib import Path

import pytest
from support import serving_process

from backstream import Limits
from backstream.testing import Reply, ToolUse

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("benchmarks/*.md")])


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


async def test_the_readme_agent_works_as_the_readme_serves_it(claude, tmp_path):
    (tmp_path / "shop.py").write_text(examples(ROOT / "README.md")[0])
    order = {"order_id": "1042"}
    claude.script(ToolUse("look_up_order", order), Reply(ToolUse("refund", order)), "Refunded.")
    async with serving_process(tmp_path, "shop:app", claude.env) as server:
        tab = await server.tab()
        await tab.send("Refund order 1042")
        question = await tab.until("activity", state="waiting", label="Refund order 1042?")
        await tab.command("decide", id=question.id, approved=True)
        await tab.done()
    assert tab.outline[1:] == [
        "[done] Looking up order 1042",
        "[done] Refunding",
        "Refunded.",
        "<complete>",
    ]
    assert (tmp_path / "backstream.db").exists()


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(code, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, code in enumerate(examples(page), 1)
    ],
)
async def test_an_example_runs(code, agent, claude, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    claude.respond = lambda request: "Hello."
    names = {"__name__": "example"}
    running = eval(compile(code, "example", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
    if inspect.isawaitable(running):
        await running
    for test in [value for name, value in names.items() if name.startswith("test_")]:
        await test()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings
            ]


def test_every_limit_is_listed_with_its_default():
    rows = re.findall(r"^\| `(\w+)` \| ([\d,.]+) \|", (ROOT / "docs/limits.md").read_text(), re.M)
    listed = {name: float(default.replace(",", "")) for name, default in rows}
    assert listed == dataclasses.asdict(Limits())
