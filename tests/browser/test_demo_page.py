"""The demo's own additions to the page."""

import pytest
from playwright.async_api import expect

from backstream.demo import demo_app

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest.fixture
def demo():
    with demo_app(pace=0) as app:
        yield app


async def test_the_card_and_the_raw_stream_beside_it(demo, site):
    tab = await site.tab(await site.host(demo))
    await expect(tab.page.get_by_text("Replies are scripted")).to_be_visible()
    await tab.button("Where is order 1042?").click()
    await tab.shows("Let me check.", "Order 1042, the storm umbrella, has been shipped.")
    await expect(tab.page.locator(".demo-order [aria-current]")).to_have_text("Shipped")
    await expect(tab.page.get_by_role("complementary")).to_contain_text("look_up_order")
    await expect(tab.log).not_to_contain_text("look_up_order")
    assert await tab.violations() == []
