"""Who the client is, and what a backend is told of that."""

import socket

import pytest

from stickylb.settings import Headers, Listener, Sticky
from tests.harness.stage import FORWARDED, GET, OK, forwarded, request

TRUSTED = ("127.0.0.1/32", "10.0.0.0/8")
CLAIMS = (
    b"X-Forwarded-For: 203.0.113.7",
    b"x-forwarded-proto: https",
    b"X-Forwarded-Host: example.com",
    b"X-Real-IP: 203.0.113.7",
    b"Forwarded: for=203.0.113.7",
    b"X-Forwarded-Port: 443",
)
DISGUISED = tuple(name.replace(b"-", b"_", 1) for name in CLAIMS if b"-" in name)


def seen(stage, sent):
    """The head that the backend gets, and the address that the request is placed by."""
    client, backend = stage.connect().send(sent), stage.backend.accept()
    head = backend.head()
    backend.send(OK)
    client.expect(OK)
    return head, stage.logged("request")[-1]["client"]


def test_a_stranger_can_claim_nothing(stage):
    sent = request(*CLAIMS, *DISGUISED, b"X_FORWARDED_FOR: 1.1.1.1", b"Transfer_Encoding: chunked")
    assert seen(stage.start(trusted_proxies=TRUSTED[1:]), sent) == (forwarded(GET), "127.0.0.1")


SPOOFS = (
    *(b"X-Forwarded-%b: a" % x for x in (b"Prefix", b"Server", b"Uri", b"Client-Cert")),
    *(b"X-Client-IP: a", b"X-Original-URL: /admin", b"x-rewrite-url: /admin"),
)
OF_A_CDN = b"X-Forwarded-User: a", b"CF-Connecting-IP: a", b"True-Client-IP: a"
FROM_NOBODY = b"Proxy: a", b"X.Forwarded.For: a", b"X~Client_IP: a", b"Content.Length: 1"


@pytest.mark.parametrize(
    ("trusted", "crossing"),
    [((), OF_A_CDN), (TRUSTED[1:], ()), (TRUSTED, SPOOFS + OF_A_CDN)],
    ids=["no proxy is named", "a stranger", "a trusted proxy"],
)
def test_what_only_a_proxy_may_say(stage, trusted, crossing):
    sent = request(*SPOOFS, *OF_A_CDN, *FROM_NOBODY)
    assert seen(stage.start(trusted_proxies=trusted), sent)[0] == forwarded(request(*crossing))


@pytest.mark.parametrize("name", [b"X-Client-IP", b"CF-Connecting-IP", b"X_Forwarded_User"])
def test_the_header_that_is_the_key_always_crosses(stage, name):
    stage.start(trusted_proxies=TRUSTED[1:], sticky=Sticky(f"header:{name.decode().lower()}"))
    sent = request(name + b": a", b"X-Original-URL: /admin")
    assert seen(stage, sent)[0] == forwarded(request(name + b": a"))


def test_a_reload_that_ends_a_proxys_trust_applies_to_its_open_connections(stage):
    client, backend = stage.start(trusted_proxies=TRUSTED).ask(request(*CLAIMS))
    backend.send(OK)
    client.expect(OK)
    stage.change(trusted_proxies=())
    client.send(request(*CLAIMS))
    backend.expect(forwarded(GET))


def test_a_trusted_proxys_claims_cross_and_it_joins_the_chain(stage):
    head, client = seen(stage.start(trusted_proxies=TRUSTED), request(*CLAIMS, *DISGUISED))
    assert head == request(*CLAIMS[1:], b"X-Forwarded-For: 203.0.113.7, 127.0.0.1")
    assert client == "203.0.113.7"


def test_what_a_trusted_proxy_leaves_out_is_filled_in(stage):
    sent = request(b"X-Real-IP: 203.0.113.7")
    assert seen(stage.start(trusted_proxies=TRUSTED), sent) == (forwarded(sent), "127.0.0.1")


@pytest.mark.parametrize(
    ("values", "client"),
    [
        ([b"198.51.100.9, 203.0.113.7, 10.0.0.1"], "203.0.113.7"),
        ([b"198.51.100.9", b"203.0.113.7", b"", b"10.0.0.1"], "203.0.113.7"),
        ([b"203.0.113.7:4711"], "203.0.113.7"),
        ([b"::ffff:203.0.113.7"], "203.0.113.7"),
        ([b"[2001:DB8:0::1]:4711"], "2001:db8::1"),
        ([b"203.0.113.7, unknown"], "127.0.0.1"),
        ([b"\xff"], "127.0.0.1"),
    ],
)
def test_the_client_is_the_rightmost_untrusted_entry(stage, values, client):
    sent = request(*(b"X-Forwarded-For: " + value for value in values))
    chain = b", ".join((*filter(None, values), b"127.0.0.1"))
    expected = forwarded(GET).replace(b"127.0.0.1", chain)
    assert seen(stage.start(trusted_proxies=TRUSTED), sent) == (expected, client)


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="this system has no IPv6")
def test_a_dual_stack_listener_still_trusts_an_ipv4_proxy(stage):
    stage.start(listeners=[Listener("::ffff:127.0.0.1", 0)], trusted_proxies=TRUSTED)
    head, client = seen(stage, request(CLAIMS[0]))
    assert head == forwarded(GET).replace(b"127.0.0.1", b"203.0.113.7, 127.0.0.1")
    assert client == "203.0.113.7"


def test_fixed_request_headers_replace_and_remove_in_every_spelling(stage):
    stage.start(headers=Headers(request={"X-Env": "live", "X-Admin": None, "A_B": None}))
    sent = request(b"x-env: test", b"X-ADMIN: 1", b"X_Admin: 1", b"X_Env: test", b"A-B: 1")
    assert seen(stage, sent)[0] == GET[:-2] + FORWARDED + b"X-Env: live\r\n\r\n"


def test_fixed_response_headers_are_on_a_backends_responses_and_on_our_own(stage):
    fixed = {"Strict-Transport-Security": "max-age=9", "Server": None}
    client, backend = stage.start(headers=Headers(response=fixed)).ask()
    theirs = b"server: x\r\nServer-Timing: a\r\nSTRICT-TRANSPORT-SECURITY: max-age=1\r\n"
    ours = b"\r\nStrict-Transport-Security: max-age=9\r\n\r\n"
    backend.send(b"HTTP/1.1 204 No Content\r\n%b\r\n" % theirs)
    client.expect(b"HTTP/1.1 204 No Content\r\nServer-Timing: a" + ours)
    assert client.send(b"nonsense\r\n").head().endswith(ours)


def test_fixed_response_headers_replace_and_remove_our_own(stage):
    stage.start(headers=Headers(response={"content-type": "text/x-ours", "Date": None}))
    head = stage.connect().send(b"nonsense\r\n").head().lower()
    assert [line for line in head.splitlines() if line.startswith((b"content-type", b"date"))] == [
        b"content-type: text/x-ours"
    ]
