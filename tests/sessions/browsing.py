"""Users in Chromium, for whom every name under .test is a site of its own on loopback."""

from contextlib import asynccontextmanager
from typing import NamedTuple

from tests.dashboard.browser import FLAGS
from tests.harness.tools import tool

_NAMES = "--host-resolver-rules"
_FOLLOW = """([method, url]) => {
    const link = Object.assign(document.createElement("a"), {href: url});
    const form = Object.assign(document.createElement("form"), {method, action: url});
    document.body.append(link, form);
    method === "GET" ? link.click() : form.submit();
}"""
_FETCH = """async (url) => {
    const response = await fetch(url, {cache: "no-store"});
    await response.arrayBuffer();
    return [response.status, Object.fromEntries(response.headers)];
}"""


async def launch(playwright):
    flags = [flag for flag in FLAGS if not flag.startswith(_NAMES)]
    flags.append(f"{_NAMES}=MAP *.test 127.0.0.1, MAP * ~NOTFOUND")
    return await playwright.chromium.launch(executable_path=tool("chromium"), args=flags)


class Visit(NamedTuple):
    backend: str
    sent: dict  # The request's headers as the backend got them, with their names in lower case.
    set_cookie: str | None


class User:
    def __init__(self, page):
        self.page = page

    async def open(self, url):
        """As if the address were typed."""
        return await _visit(await self.page.goto(url))

    async def follow(self, method, url):
        """Leave the page that is open by a link (GET) or by a form (POST)."""
        async with self.page.expect_navigation(url=url) as navigation:
            await self.page.evaluate(_FOLLOW, [method, url])
        return await _visit(await navigation.value)

    async def fetch(self, url):
        """The status and headers that a script on the page gets, past the browser's cache."""
        return await self.page.evaluate(_FETCH, url)

    async def cookies(self):
        return {each["name"]: each["value"] for each in await self.page.context.cookies()}


async def _visit(response):
    headers, seen = await response.all_headers(), await response.json()
    sent = {name.lower(): value for name, value in seen["headers"]}
    return Visit(headers["x-backend"], sent, headers.get("set-cookie"))


@asynccontextmanager
async def new_user(browser, **options):
    context = await browser.new_context(ignore_https_errors=True, **options)
    try:
        yield User(await context.new_page())
    finally:
        await context.close()
