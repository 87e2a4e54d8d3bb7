"""A backend's Set-Cookie and Cache-Control are read as browsers and caches read them."""

import pytest

from stickylb.proxy.sticky import caching
from stickylb.proxy.sticky.set_cookie import SetCookies


def head(*lines):
    return b"\r\n".join([b"HTTP/1.1 200 OK", *lines])


@pytest.mark.parametrize(
    ("date", "deletes"),
    [
        (b"Thu, 01 Jan 1970 00:00:00 GMT", True),
        (b"Sunday, 06-Nov-94 08:49:37 GMT", True),
        (b"Sun Nov  6 08:49:37 1994", True),
        (b"1970/January/1st 0:0:0", True),
        (b"01 Jan 69 00:00:00", False),  # This is 2069.
        (b"01 Jan 1970 00:00", False),
        (b"31 Nov 1994 08:49:37", False),
        (b"01 Jan 1600 00:00:00", False),
        (b"0", False),
    ],
)
def test_only_a_past_date_that_a_browser_can_read_deletes_a_cookie(date, deletes):
    (cookie,) = SetCookies("id").of(head(b"Set-Cookie: id=a; Expires=" + date))
    assert cookie.deletes == deletes


def test_a_quote_left_open_hides_no_directive_of_the_next_header():
    sent = head(b'Cache-Control: a="b', b'Cache-Control: public, c="d"')
    assert caching.private(sent) == head(b'Cache-Control: private, a="b, c="d"')


def test_a_word_within_another_directive_invites_no_cache():
    assert caching.is_worth_sharing(head(b"Cache-Control: no-cache, public"))
    assert not caching.is_worth_sharing(head(b'Cache-Control: no-cache="public", x-max-age=1'))
