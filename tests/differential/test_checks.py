"""The checks on what a proxy sends can fail, and each for its own reason."""

import pytest

from tests.differential import lenient, strict, verdicts
from tests.differential.client import Outcome
from tests.differential.messages import BODY, CHUNKS, OK, SECOND, SECOND_OK, request, response
from tests.differential.request_quirks import SMUGGLED as SMUGGLED_REQUEST
from tests.differential.response_quirks import SMUGGLED as SMUGGLED_RESPONSE

POST = b"POST /a HTTP/1.1\r\nHost: app.test\r\n"
STATUS = b"HTTP/1.1 200 OK\r\n"
CHUNKED = b"Transfer-Encoding: chunked\r\n\r\n"
PLAIN = request().request
REFUSAL = b"HTTP/1.1 400 Bad Request\r\nContent-Length: 0\r\n\r\n"


def outcome(to_backend=PLAIN, to_client=OK, make=request):
    first = lenient.request(to_backend)
    requests = [first] if first and first.body is not None else []
    return Outcome(make(), requests, lenient.response(to_client), [to_backend], to_client, False)


def test_clean_messages_are_read_to_their_ends():
    requests, rest = strict.requests(POST + CHUNKED + CHUNKS + PLAIN + SECOND + b"GET")
    assert ([each.body for each in requests], rest) == ([BODY, BODY, b""], b"GET")
    interim = b"HTTP/1.1 100 \r\n\r\n"
    responses, rest = strict.responses(interim + OK[:-10] + STATUS + b"\r\nall", to_head=True)
    assert ([each.body for each in responses], rest) == ([b"", b"all"], b"")
    assert verdicts.uncleanness(outcome(PLAIN + SECOND, OK + SECOND_OK)) is None


@pytest.mark.parametrize(
    ("data", "fault"),
    [
        (b"X-A: b\n\r\n", "a bare LF"),
        (b"X-A: b\r\n\n", "a bare LF"),
        (b"X-A: b\rc\r\n\r\n", "a bad field"),
        (b"X-A: b\x00\r\n\r\n", "a bad field"),
        (b"X-A: b\r\n c: d\r\n\r\n", "a bad field"),
        (b"X-A : b\r\n\r\n", "a bad field"),
        (b"Content-Length: 0\r\ncontent-length: 0\r\n\r\n", "framed twice"),
        (b"Content-Length: 5\r\n" + CHUNKED + b"0\r\n\r\n", "framed twice"),
        (b"Content-Length: +0\r\n\r\n", "a bad length"),
        (b"Content-Length: 0, 0\r\n\r\n", "a bad length"),
        (b"Transfer-Encoding: gzip, chunked\r\n\r\n", "a bad coding"),
        (CHUNKED + b"0;a=b\r\n\r\n", "a bad chunk line"),
        (CHUNKED + b"0 \r\n\r\n", "a bad chunk line"),
        (CHUNKED + b"0\n\r\n", "a bare LF"),
        (CHUNKED + b"1\r\naXX0\r\n\r\n", "a bad end of a chunk"),
        (CHUNKED + b"0\r\nX-A\r\n\r\n", "a bad field"),
        (CHUNKED + b"0\r\nContent-Length: 1\r\n\r\n", "a bad trailer"),
    ],
)
def test_unclean_fields_and_bodies_are_found_in_either_direction(data, fault):
    assert fault in verdicts.uncleanness(outcome(to_backend=POST + data))
    assert fault in verdicts.uncleanness(outcome(to_client=STATUS + data))


@pytest.mark.parametrize(
    ("sent", "fault"),
    [
        ({"to_backend": PLAIN.replace(b" /a", b"  /a")}, "a bad start line"),
        ({"to_backend": PLAIN.replace(b"1.1", b"1.0")}, "a bad start line"),
        ({"to_backend": b"\r\n" + PLAIN}, "a bad start line"),
        ({"to_backend": POST + b"Host: other.test\r\n\r\n"}, "not exactly one Host"),
        ({"to_backend": PLAIN + b"GET"}, "behind a request"),
        ({"to_backend": PLAIN + PLAIN}, "the extra request"),
        ({"to_backend": SMUGGLED_REQUEST}, "the extra request"),
        ({"to_backend": SECOND[:-2] + b"X-Trailer: late\r\n\r\n"}, "a trailer became a header"),
        ({"to_backend": SECOND[:-2] + CHUNKED + CHUNKS}, "gained a body"),
        ({"to_client": OK.replace(b" OK", b"  OK")}, "a bad start line"),
        ({"to_client": OK.replace(b" OK", b"")}, "a bad start line"),
        ({"to_client": OK.replace(b"1.1", b"1.0")}, "a bad start line"),
        ({"to_client": OK + b"more"}, "behind a response"),
        ({"to_client": OK + SMUGGLED_RESPONSE}, "an extra response"),
        ({"to_client": OK + STATUS + b"X-Trailer: late\r\n\r\n"}, "a trailer became a header"),
    ],
)
def test_unclean_start_lines_and_extras_are_found(sent, fault):
    assert fault in verdicts.uncleanness(outcome(**sent))


def test_a_refusal_is_an_error_with_no_whole_request_or_else_a_response_that_is_cut():
    assert verdicts.acceptance(outcome(PLAIN[:-1], REFUSAL)) is None
    assert "a whole request" in verdicts.acceptance(outcome(PLAIN, REFUSAL))
    assert "no refusal" in verdicts.acceptance(outcome(b"", b""))
    assert verdicts.acceptance(outcome(to_client=OK[:-1], make=response)) is None
    assert "looks whole" in verdicts.acceptance(outcome(make=response))
