"""A real browser, which has six HTTP/1 connections for a site and no more."""

import pytest
from playwright.async_api import async_playwright

from tests.dashboard.browser import launch

TABS = 20
PROTOCOL = "performance.getEntriesByType('navigation')[0].nextHopProtocol"
LISTEN = """() => new Promise((resolve) => {
    window.heard = [];
    window.events = new EventSource("/events");
    events.onmessage = (event) => resolve(heard.push(event.data));
    events.onerror = () => events.close();
})"""
ECHO = """() => new Promise((resolve, reject) => {
    const socket = new WebSocket(`wss://${location.host}/ws`);
    socket.onopen = () => socket.send("hello");
    socket.onmessage = (event) => resolve(event.data);
    socket.onerror = () => reject(new Error("the WebSocket failed"));
})"""


@pytest.fixture
async def app(rig):
    return await rig.app("A")


@pytest.fixture
async def new_tab(rig, app, authority):
    """Opens a page of the app over HTTPS, always in the same browser."""
    balancer, certificate = (
        rig.prepare([app], sticky={"by": "cookie"}),
        authority.issue("127.0.0.1"),
    )
    tls = {"cert": certificate.cert, "key": certificate.key}
    balancer.config["listen"] = {"address": balancer.config["listen"], "tls": tls}
    await balancer.start()
    async with async_playwright() as playwright:
        browser = await launch(playwright)
        context = await browser.new_context(ignore_https_errors=True)

        async def new_tab():
            page = await context.new_page()
            await page.goto(f"https://127.0.0.1:{balancer.port}/reply?Content-Type=text/html")
            return page

        yield new_tab
        await browser.close()


async def test_twenty_tabs_hold_event_streams_and_a_page_and_a_websocket_still_work(app, new_tab):
    tabs = []
    for _ in range(TABS):
        tabs.append(await new_tab())
        await tabs[-1].evaluate(LISTEN)
    further = await new_tab()
    assert await further.evaluate(PROTOCOL) == "h2"
    assert await further.evaluate(ECHO) == "A hello"
    app.release.set()
    for tab in tabs:
        await tab.wait_for_function("heard.length === 2", polling=20)
