"""Streamlit sessions in Chromium keep their state and upload files while backends change.

    pip install . streamlit playwright    # and, from the system: chromium, haproxy, iproute2
    sudo "$(which python)" examples/streamlit/check.py

All of it runs in a network namespace that has only loopback. HAProxy sends each request to the
next of three balancers. A user is known by the address that they browse to, 127.0.0.2 and up.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.request import urlopen

from playwright.sync_api import expect, sync_playwright

from stickylb import Ring

HERE = Path(__file__).resolve().parent
STICKYLB = sys.executable, "-m", "stickylb"
STREAMLIT = (
    *(sys.executable, "-m", "streamlit", "run", HERE / "app.py", "--server.headless=true"),
    "--browser.gatherUsageStats=false",
    "--server.address=127.0.0.1",  # given one, it does not look up its external address
    "--server.fileWatcherType=none",
)
PORTS = {"app-1": 8501, "app-2": 8502, "app-3": 8503}
FRONT = """
defaults
    mode http
    timeout connect 60s
    timeout client 10m
    timeout server 10m
listen front
    bind :8000
    balance roundrobin
    http-request set-header X-Forwarded-For %[dst]
    server lb-1 127.0.0.1:8081
    server lb-2 127.0.0.1:8082
    server lb-3 127.0.0.1:8083
"""


def get(url):
    """Waits for it to succeed."""
    for _ in range(600):
        with suppress(OSError), urlopen(url, timeout=10) as reply:
            return reply.read()
        time.sleep(0.2)
    sys.exit(f"{url} does not answer")


def start_all(stack, directory):
    def start(*command, **environment):
        environment = os.environ | {"XDG_STATE_HOME": directory} | environment
        process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
        stack.enter_context(process)
        stack.callback(process.terminate)

    for port in PORTS.values():
        start(*STREAMLIT, f"--server.port={port}")
    for port in PORTS.values():
        get(f"http://127.0.0.1:{port}/_stcore/health")
    for n in "123":
        start(*STICKYLB, "run", "-c", HERE / "lb.yaml", N=n)
    for n in "123":
        get(f"http://127.0.0.1:918{n}/readyz")
    Path(directory, "haproxy.cfg").write_text(FRONT)
    start("haproxy", "-db", "-f", Path(directory, "haproxy.cfg"))
    get("http://127.0.0.1:8000/_stcore/health")


def change(*arguments):
    subprocess.run([*STICKYLB, "backend", *arguments, "--admin=http://127.0.0.1:9181"], check=True)


def address_that_prefers(*order):
    """One whose preference list, once all three backends are in the pool, is this."""
    ring, addresses = Ring(list(PORTS)), (f"127.0.0.{i}" for i in range(2, 255))
    return next(each for each in addresses if tuple(ring.preference(each)) == order)


class User:
    def __init__(self, browser, address, backend):
        self.address, self.backend, self.clicks = address, backend, 0
        self.page = browser.new_page()
        self.page.goto(f"http://{address}:8000/")
        self.expect_state()

    def expect_state(self):
        state = f"port {PORTS[self.backend]}, clicks {self.clicks}"
        expect(self.page.get_by_text(state)).to_be_visible()

    def work(self):
        self.page.get_by_role("button", name="Count").click()
        self.clicks += 1
        self.expect_state()
        content = os.urandom(5 << 20)
        file = {"name": "file.bin", "mimeType": "application/octet-stream", "buffer": content}
        self.page.locator("input[type=file]").set_input_files(file)
        expect(self.page.get_by_text(hashlib.sha256(content).hexdigest())).to_be_visible()
        self.expect_state()
        print(f"{self.address} is on {self.backend}: click {self.clicks} and its upload arrived")


def check(browser):
    # A bare ring would move the first user at the join, and the second at the drain.
    users = [
        User(browser, address_that_prefers("app-3", "app-2", "app-1"), "app-2"),
        User(browser, address_that_prefers("app-1", "app-2", "app-3"), "app-1"),
    ]
    for user in users:
        user.work()
    change("add", "app-3", "127.0.0.1:8503")
    change("enable", "app-3", "--wait")
    for user in users:
        user.work()
    change("drain", "app-1")
    users.append(User(browser, address_that_prefers("app-1", "app-3", "app-2"), "app-3"))
    for user in users:
        user.work()


def main():
    if sys.argv[1:] != ["--inside"]:
        os.execvp("unshare", ["unshare", "--net", sys.executable, __file__, "--inside"])
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    expect.set_options(timeout=60_000)
    with ExitStack() as stack:
        start_all(stack, stack.enter_context(tempfile.TemporaryDirectory()))
        playwright = stack.enter_context(sync_playwright())
        check(playwright.chromium.launch(executable_path=shutil.which("chromium")))
    print("every session kept its state")


if __name__ == "__main__":
    main()
