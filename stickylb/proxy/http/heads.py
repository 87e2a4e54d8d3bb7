"""From a request's head to a `Request`. aiohttp's message type goes no further than this file.

aiohttp parses each head. It is stricter than HAProxy and nginx, so a head that it refuses is parsed
again by `stickylb.http1`, which decides. tests/proxy/test_assumptions.py checks what we assume of
aiohttp.
"""

import asyncio
import re
from collections.abc import Sequence

from aiohttp import EMPTY_PAYLOAD, HttpVersion11
from aiohttp.base_protocol import BaseProtocol
from aiohttp.http import HttpRequestParser
from multidict import istr

from stickylb.http1 import request
from stickylb.http1.request import Request
from stickylb.http1.syntax import Field

_HOST, _LENGTH, _CODING = map(istr, ("Host", "Content-Length", "Transfer-Encoding"))
_PROXY_CONNECTION = istr("Proxy-Connection")
_is_plain_length = re.compile(r"[1-9]\d{0,17}").fullmatch


class HeadParser:
    """One parser serves all of a worker's connections, which is safe because it is given only whole
    heads.

    A parser for each connection would keep that connection's last headers in memory, and be cold in
    the CPU's caches.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        # The parser needs a protocol for bodies, though it is never given one.
        self._protocol = BaseProtocol(self._loop)
        # A parser that is between requests, and so can be reused.
        self._ready: HttpRequestParser | None = None

    def parse(self, head: bytes) -> tuple[Request, Sequence[Field]]:
        """Raises Malformed."""
        parser, self._ready = self._ready or self._new_parser(), None
        try:
            ((message, body),) = parser.feed_data(head)[0]
        except Exception:  # not only aiohttp's own errors: yarl raises IndexError for some targets
            return request.interpret(head, *request.split_head(head))
        method, target, headers = message.method, message.path, message.headers
        # aiohttp also accepts RTSP as HTTP, reads a line with no version as HTTP/0.9, and treats
        # Proxy-Connection as Connection. Our own parser handles those heads.
        is_http = head.startswith(b" HTTP/", len(method) + 1 + len(target))
        if not is_http or (message.should_close and _PROXY_CONNECTION in headers):
            return request.interpret(head, *request.split_head(head))
        if message.version is HttpVersion11 and target[0] == "/" and not message.upgrade:
            keep_alive, stated = not message.should_close, headers.get(_LENGTH, "0")
            if stated == "0" and body is EMPTY_PAYLOAD and _CODING not in headers:
                self._ready = parser if keep_alive else None
                return Request(
                    method, target, headers[_HOST], head, keep_alive
                ), message.raw_headers
            if _is_plain_length(stated) and _CODING not in headers:
                parsed = Request(method, target, headers[_HOST], head, keep_alive, int(stated))
                return parsed, message.raw_headers
        return request.interpret(head, method, target, message.version, message.raw_headers)

    def _new_parser(self) -> HttpRequestParser:
        return HttpRequestParser(self._protocol, self._loop, limit=1, auto_decompress=False)
