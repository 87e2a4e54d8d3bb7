"""Gradio and a plain Flask app work in Chromium, each under its prefix on one HTTPS address.

    pip install . flask gradio playwright    # and, from the system: chromium, openssl
    cd examples/several-apps
    openssl req -x509 -newkey rsa:2048 -nodes -days 90 -keyout site.key -out site.pem \\
        -subj /CN=several-apps -addext subjectAltName=IP:127.0.0.1
    export GRADIO_ANALYTICS_ENABLED=False HF_HUB_OFFLINE=1 HF_HUB_DISABLE_TELEMETRY=1
    python lab.py 7860 &
    python shop.py 5000 &
    stickylb run 2> lb.log &
    python check.py                          # once `stickylb status` shows both backends up

The office's requests come from 127.0.10.7, which Linux has on loopback.
"""

import argparse
import json
import os
import re
import shutil
import ssl
import time
from contextlib import closing
from http.client import HTTPSConnection
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

OFFICE, ELSEWHERE = "127.0.10.7", "127.0.20.7"
# Gradio's page asks CDNs for extras that it can do without, so no name is resolved.
LOOPBACK_ONLY = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
# Flask serves its admin page for each of these,
ADMIN = ["/shop/admin", "/shop/%61dmin", "/shop//admin", "/shop/%2Fadmin", "/shop/admin?x=1"]
# and another server might for these.
NEARLY_ADMIN = ["/shop/ADMIN", "/shop/./admin", "/shop/x/%2e%2e/admin", "/shop/admin;x=1"]


def press(page, button):
    page.get_by_role("button", name=button, exact=True).click()


def open_lab(page):
    response = page.goto("/lab")
    expect(page).to_have_url("/lab/")
    assert response.headers["x-frame-options"] == "SAMEORIGIN"
    assert response.headers["x-content-type-options"] == "nosniff"
    for clicks in 1, 2, 3:
        press(page, "Count")
        expect(page.get_by_label("Answer")).to_have_value(f"{clicks} clicks")
    print("Gradio keeps its state")


def send_and_fetch_a_file(page):
    content = os.urandom(2 << 20)  # far more than the shop may be sent
    file = {"name": "file.bin", "mimeType": "application/octet-stream", "buffer": content}
    page.locator("input[type=file]").set_input_files(file)
    with page.expect_download() as download:
        page.locator("a[download='reversed.bin']").click()
    assert "/lab/" in download.value.url
    assert download.value.path().read_bytes() == content[::-1]
    print("Gradio takes an upload and gives a download")


def watch_the_stream(page):
    """It lasts two minutes, so these ticks cannot have waited for its end."""
    press(page, "Tick")
    ticks = page.get_by_label("Ticks")
    expect(ticks).to_have_value(re.compile(r"tick \d+"))
    expect(ticks).not_to_have_value(ticks.input_value())
    print("Gradio's events arrive as they happen")


def log_in(page):
    page.goto("/shop")
    page.get_by_role("link", name="Account").click()  # to /account/, and from there to /login
    expect(page).to_have_url("/shop/login")
    page.get_by_label("Name").fill("Ada")
    press(page, "Log in")
    expect(page).to_have_url("/shop/account/")
    response = page.reload()
    expect(page.get_by_role("heading")).to_have_text("Hello, Ada")
    assert response.headers["x-frame-options"] == "DENY"
    assert response.headers["x-content-type-options"] == "nosniff"
    assert "server" not in response.headers
    print("Flask's redirects and session cookie log a user in")


def wait_for_both(lab, shop):
    """Each app takes six seconds. Returns the id of the request that failed."""
    press(lab, "Think")
    response = shop.goto("/shop/report")
    assert response.status == 504
    expect(shop.get_by_role("heading")).to_have_text("Sorry, that did not work")
    expect(lab.get_by_label("Answer")).to_have_value("thought it over")
    print("a slow request passes in the lab, and gets the error page in the shop")
    return response.headers["x-request-id"]


def find_in_log(log, request_id):
    for _ in range(300):
        if lines := [line for line in log.read_text().split("\n")[:-1] if request_id in line]:
            break
        time.sleep(0.1)
    (line,) = map(json.loads, lines)
    assert (line["path"], line["pool"], line["status"]) == ("/shop/report", "shop", 504)
    print(f"the log has request {request_id}: {line['reason']}")


def try_the_admin_path(page, address, cert):
    tls = ssl.create_default_context(cafile=cert)

    def get(source, target):
        """The target is sent as it is spelled, whereas a browser would tidy it."""
        with closing(HTTPSConnection(address, source_address=(source, 0), context=tls)) as client:
            client.request("GET", target, headers={"X-Real-IP": OFFICE, "X-Forwarded-For": OFFICE})
            response = client.getresponse()
            return response.status, response.read().decode(), response.headers["Cache-Control"]

    assert page.goto("/shop/admin").status == 403
    for target in *ADMIN, *NEARLY_ADMIN:
        assert get(ELSEWHERE, target)[0] == 403, target
    for target in ADMIN:
        assert get(OFFICE, target)[:2] == (200, f"<h1>Admin, for {OFFICE}</h1>"), target
    for target in NEARLY_ADMIN:
        assert get(OFFICE, target)[0] == 404, target  # from Flask
    assert get(OFFICE, "/shop/admin")[2] == "no-store"
    assert get(ELSEWHERE, "/shop/")[0] == 200
    print("only the office reaches the admin page, however it is spelled")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--address", default="127.0.0.1:8443")
    parser.add_argument("--cert", default="site.pem", help="what vouches for the balancer")
    parser.add_argument("--log", default="lb.log", type=Path)
    options = parser.parse_args()
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        chromium = shutil.which("chromium")
        browser = playwright.chromium.launch(executable_path=chromium, args=LOOPBACK_ONLY)
        user = browser.new_context(base_url=f"https://{options.address}", ignore_https_errors=True)
        user.set_default_timeout(60_000)
        shop = user.new_page()
        log_in(shop)
        try_the_admin_path(shop, options.address, options.cert)
        lab = user.new_page()
        open_lab(lab)
        send_and_fetch_a_file(lab)
        find_in_log(options.log, wait_for_both(lab, shop))
        watch_the_stream(lab)
    print("both apps work")


if __name__ == "__main__":
    main()
