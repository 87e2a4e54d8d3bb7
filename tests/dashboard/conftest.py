"""One browser and one balancer for all these tests. Each test leaves the balancer as it was."""

from urllib.parse import quote, urlsplit

import pytest_asyncio
from playwright.async_api import async_playwright, expect

from tests.dashboard.browser import HURRY, MARKUP, launch
from tests.harness.balancers import QUICK_HEALTH
from tests.harness.rig import Rig

expect.set_options(timeout=30_000)  # only ends a test that has failed
shared = pytest_asyncio.fixture(scope="package", loop_scope="session")
each = pytest_asyncio.fixture(loop_scope="session")


@shared
async def browser():
    async with async_playwright() as playwright:
        browser = await launch(playwright)
        yield browser
        await browser.close()


@shared
async def site(tmp_path_factory):
    """A rig with `web` (apps by name), `lb` (running) and `peer` (not started)."""
    rig = Rig(tmp_path_factory.mktemp("dashboard"))
    rig.web = {app.name: app for app in await rig.apps(["web-1", "web-2", "web-3", "web-4"])}
    spare = await rig.app("spare")

    def pool(names, **more):
        backends = [spare.entry(name=name) for name in names]
        return {"backends": backends, "health": {"interval": "1m"}, **more}

    pools = {
        "held": pool(["a", "b"], sticky={"hold": "1h"}),
        "cookie": pool(["a", "b"], sticky={"by": "cookie"}),
        "many": pool([f"app-{i}" for i in range(200)], ring={"vnodes": 64}),
        "markup": pool([MARKUP, "plain"]),
    }
    routes = [{"path": f"/{name}", "pool": name} for name in pools]
    rig.lb, rig.peer = rig.prepare_cluster(
        2, rig.web.values(), health=QUICK_HEALTH, pools=pools, routes=routes
    )
    rig.lb.config["cluster"]["peers"] = []
    try:
        await rig.lb.start()
        yield rig
    finally:
        await rig.close()


@each
async def stranger(browser):
    """A page on which errors are expected."""
    context = await browser.new_context()
    yield await context.new_page()
    await context.close()


@each
async def page(browser, site):
    """Fails the test on a request to another origin, or on an error that it does not `excuse`."""
    context = await browser.new_context(viewport={"width": 1440, "height": 900})
    page, errors = await context.new_page(), []
    page.urls, excused = [], []
    page.excuse = excused.append
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(repr(error)))
    page.on("request", lambda request: page.urls.append(request.url))
    await page.add_init_script(HURRY)
    yield page
    await context.close()
    assert [error for error in errors if not any(text in error for text in excused)] == []
    assert len({urlsplit(url)[:2] for url in page.urls}) == 1


@each
async def lb(site):
    yield site.lb
    for app in site.web.values():
        app.healthy = True
    for pool, found in (await site.lb.status())["pools"].items():
        for backend in found["backends"]:
            if backend["overrides"]:
                name = quote(backend["name"], safe="")
                await site.lb.change("DELETE", f"{name}/overrides", pool=pool)
    for name in site.web:
        await site.lb.until_backend(name, usable=True)
