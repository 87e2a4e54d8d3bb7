"""Chromium, kept on loopback, and what a user does in it."""

from playwright.async_api import expect

from tests.harness.tools import tool

REBOUND = "rebound.test"  # a stranger's name that resolves to 127.0.0.1
MARKUP = "<img src=x onerror=alert(1)>"
# The page waits a second between polls, and a test need not.
HURRY = "{ const real = setTimeout; window.setTimeout = (f, ms) => real(f, ms / 4); }"
FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
    "--disable-gpu",
    "--no-proxy-server",
    f"--host-resolver-rules=MAP {REBOUND} 127.0.0.1, MAP * ~NOTFOUND, "
    "EXCLUDE 127.0.0.1, EXCLUDE localhost",
]


async def launch(playwright):
    return await playwright.chromium.launch(executable_path=tool("chromium"), args=FLAGS)


async def visit(page, balancer, pool="default"):
    await page.goto(f"{balancer.admin}/#pool={pool}")
    await expect(page.locator("#contact")).to_have_text("Live")


def row(page, name):
    return page.locator("#backends tr").filter(has=page.get_by_text(name, exact=True))


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


async def look_up(page, key):
    await page.get_by_role("textbox", name="Client").fill(key)
    await page.keyboard.press("Enter")
