"""An app that keeps sessions in memory, and its users, who send back what they are given."""

import re
from itertools import count

from stickylb.routing.clients import parse_ip
from stickylb.routing.layout import learned_key

HEADER, APP_COOKIE = "header:mcp-session-id", "cookie:SID"
_SET_COOKIE = re.compile(r"\r\nSet-Cookie: (\w+)=([^;\r]*)")
_SESSION_ID = re.compile(r"\r\nMcp-Session-Id: ([^\r]*)")


class App:
    """`by` is the `sticky.by` that suits it. With HEADER and APP_COOKIE its backends issue keys."""

    def __init__(self, by):
        self.by, self.issues = by, by in (HEADER, APP_COOKIE)
        self._keys, self._users = count(1), count(1)
        self._ended = set()

    def user(self):
        """Users share one address, unless the address is all that tells them apart."""
        number = next(self._users) if self.by == "ip" else 1
        return User(self, parse_ip(f"127.2.{number // 256}.{number % 256}"))

    def respond(self, backend, request):
        """The status and the head. A key says who issued it, and no other backend knows it."""
        status, line = 200, ""
        if self.issues:
            status, line = self._keep_session(backend, request)
        return status, f"HTTP/1.1 {status} -{line}".encode()

    def _keep_session(self, backend, request):
        cookie = re.search(r"\bSID=([^;]*)", request.header("Cookie") or "")
        sent = cookie[1] if cookie else request.header("Mcp-Session-Id")
        key = sent or f"{backend}-{next(self._keys)}"
        status = 200 if key.startswith(f"{backend}-") and key not in self._ended else 404
        if ends := request.method == "DELETE" and status == 200:
            self._ended.add(key)
        if self.by == HEADER:
            return status, f"\r\nMcp-Session-Id: {key}"
        if ends:
            return status, "\r\nSet-Cookie: SID=; Max-Age=0"
        return status, "" if sent else f"\r\nSet-Cookie: SID={key}; Path=/"


class User:
    def __init__(self, app, address):
        self.app, self.address = app, address
        self.key = None  # the one that a backend issued
        self.cookie = None  # the value of ours
        self.path = []  # each backend that has answered, without repeats in a row

    @property
    def filed_under(self):
        return learned_key(self.key)

    def headers(self):
        if self.key and self.app.by == HEADER:
            return {"Mcp-Session-Id": self.key}
        if self.key:
            return {"Cookie": f"SID={self.key}"}
        return {"Cookie": f"stickylb_default={self.cookie}"} if self.cookie else {}

    def ask(self, balancer, method="GET", then=lambda backend: None):
        """`then` gets the backend's name as the response arrives, if it ever does."""

        def answered(backend, head):
            self._remember(head.decode())
            if self.path[-1:] != [backend]:
                self.path.append(backend)
            then(backend)

        balancer.worker.serve(self, method, answered)

    def go_round(self, balancers):
        """Ask each of these, the moment that the one before has answered."""
        if balancers:
            self.ask(balancers[0], then=lambda backend: self.go_round(balancers[1:]))

    def _remember(self, head):
        cookies = dict(_SET_COOKIE.findall(head))
        found = _SESSION_ID.search(head)
        self.key = self.key or cookies.get("SID") or (found and found[1])
        self.cookie = cookies.get("stickylb_default", self.cookie)
