"""A backend connection that NTLM or Negotiate has logged in serves nobody else."""

import pytest

from stickylb.settings import Sticky
from tests.harness.stage import GET, OK, forwarded, post, request

LOGIN = request(b"Authorization: NTLM TlRMTVNTUAADAAAA")
CHALLENGE = b"HTTP/1.1 401 Unauthorized\r\nWWW-Authenticate: NTLM\r\nContent-Length: 0\r\n\r\n"
TRUSTED = ("127.0.0.1/32",)


def logged_in(stage, sent=LOGIN):
    client, backend = stage.ask(sent)
    backend.send(OK)
    return client.expect(OK), backend


def behind_a_proxy(head, client):
    return head[:-2] + b"X-Forwarded-For: %b\r\n\r\n" % client


@pytest.mark.parametrize("trusted", [(), TRUSTED], ids=["directly", "through a trusted proxy"])
@pytest.mark.parametrize(
    "credentials",
    [
        [b"Authorization: NTLM TlRMTVNTUAADAAAA"],
        [b"authorization:\tnegotiate YIIG"],
        [b"Authorization: Basic eA==", b"AUTHORIZATION: Kerberos YIIG"],
    ],
    ids=["NTLM", "Negotiate", "a second header"],
)
def test_another_client_gets_a_connection_of_its_own(stage, credentials, trusted):
    user, theirs = logged_in(stage.start(trusted_proxies=trusted), request(*credentials))
    for _ in range(2):  # the user's later requests carry no credentials
        stranger = stage.connect().send(GET)
        stage.backend.asked().send(CHALLENGE.replace(b"Content", b"Connection: close\r\nContent"))
        stranger.expect(CHALLENGE)
        user.send(GET)
        theirs.expect(forwarded(GET)).send(OK)
        user.expect(OK)
    user.close()
    assert theirs.ended() == b""


def test_a_shared_connection_that_a_login_takes_is_shared_no_more(stage):
    first, backend = logged_in(stage.start(), GET)
    user = stage.connect().send(LOGIN)
    backend.expect(forwarded(LOGIN)).send(OK)
    user.expect(OK)
    first.send(GET)
    stage.backend.asked()


def test_other_credentials_leave_the_connection_shared(stage):
    _, backend = logged_in(stage.start(), request(b"Authorization: Bearer NTLM"))
    stage.connect().send(GET)
    backend.expect(forwarded(GET))


def test_clients_that_a_proxy_carries_on_one_connection_are_kept_apart(stage):
    user, stranger = b"203.0.113.7", b"203.0.113.8"
    proxy, theirs = logged_in(stage.start(trusted_proxies=TRUSTED), behind_a_proxy(LOGIN, user))
    proxy.send(behind_a_proxy(GET, stranger))
    stage.backend.asked().send(CHALLENGE)
    proxy.expect(CHALLENGE).send(behind_a_proxy(GET, user))
    assert user in theirs.head()


def test_a_login_keeps_its_connection_for_an_upload(stage):
    user, theirs = logged_in(stage.start())
    user.send(post(2) + b"a")
    theirs.expect(forwarded(post(2)) + b"a")


def test_a_challenge_that_comes_during_an_upload_keeps_both_connections(stage):
    user, theirs = stage.start().ask(post(2, b"Authorization: NTLM TlRMTVNTUAAB") + b"a")
    stage.feed(theirs.expect(b"a"), [CHALLENGE])
    user.send(b"b").expect(CHALLENGE).send(LOGIN)
    theirs.expect(b"b" + forwarded(LOGIN))


def test_a_login_whose_connection_the_backend_has_closed_starts_afresh(stage):
    user, theirs = logged_in(stage.start())
    theirs.close()
    stage.settle()
    user.send(post(0))
    stage.backend.asked().send(CHALLENGE)
    user.expect(CHALLENGE)


def test_a_login_stays_on_its_backend_where_any_would_do(stage):
    a, b = stage.origin(), stage.origin()
    stage.start(a, b, sticky=Sticky("none").placing("least_requests"))
    stage.change(a, (b, {"draining": True}))
    user = stage.connect().send(LOGIN)
    theirs = a.asked().send(OK)
    user.expect(OK)
    stage.change(a, b)
    for _ in range(20):
        user.send(GET)
        theirs.expect(forwarded(GET)).send(OK)
        user.expect(OK)


def test_one_client_connection_keeps_eight_at_most(stage):
    proxy, kept = stage.start(trusted_proxies=TRUSTED).connect(), []
    for number in range(9):
        proxy.send(behind_a_proxy(LOGIN, b"203.0.113.%d" % number))
        kept.append(stage.backend.asked().send(OK))
        proxy.expect(OK)
    assert kept[0].ended() == b""
    proxy.send(behind_a_proxy(GET, b"203.0.113.1"))
    kept[1].head()
