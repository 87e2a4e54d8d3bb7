"""The responses that we make ourselves. Each ends its connection."""

from collections.abc import Container
from email.utils import formatdate
from http import HTTPStatus


class Refusal(Exception):
    def __init__(self, status: int, reason: str, headers: bytes = b"") -> None:
        """`reason` is ours, never a client's or a backend's. Each header starts with CRLF."""
        super().__init__(reason)
        self.status, self.reason, self.headers = status, reason, headers

    def render(self, fixed_names: Container[bytes], fixed_lines: bytes, with_body: bool) -> bytes:
        body = f"{self.reason}\n".encode()
        head = (
            f"HTTP/1.1 {self.status} {HTTPStatus(self.status).phrase}\r\n"
            f"Date: {formatdate(usegmt=True)}\r\nContent-Type: text/plain; charset=utf-8\r\n"
            f"Content-Length: {len(body)}\r\nConnection: close"
        )
        lines = (head.encode() + self.headers).split(b"\r\n")
        kept = (line for line in lines if line.partition(b":")[0].lower() not in fixed_names)
        return b"\r\n".join(kept) + fixed_lines + b"\r\n\r\n" + body * with_body
