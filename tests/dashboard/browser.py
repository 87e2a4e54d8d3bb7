"""Chromium, kept on loopback."""

from tests.harness.tools import tool

REBOUND = "rebound.test"  # a stranger's name that resolves to 127.0.0.1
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
