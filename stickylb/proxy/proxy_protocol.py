"""The header of HAProxy's PROXY protocol, versions 1 and 2."""

import re
from socket import AF_INET, AF_INET6, inet_ntop

from stickylb.address import is_ip

_V1 = b"PROXY "
_V1_LONGEST = 107
_V1_LINE = re.compile(rb"PROXY (?:UNKNOWN.*|TCP([46]) ([!-~]+) ([!-~]+) (\d{1,5}) (\d{1,5}))\r\n")
_V2 = b"\r\n\r\n\x00\r\nQUIT\n"
_V2_FIXED = 16
_LOCAL, _PROXY = 0x20, 0x21  # the version and the command
_FAMILIES = {1: (AF_INET, 4), 2: (AF_INET6, 16)}


def length(start: bytes) -> int | None:
    """The length of the header that begins so, or None if it is too soon to tell."""
    if _V2.startswith(start[: len(_V2)]):
        return _V2_FIXED + int.from_bytes(start[14:16]) if len(start) >= _V2_FIXED else None
    if not _V1.startswith(start[: len(_V1)]):
        raise ValueError("there is no PROXY header")
    end = start.find(b"\n", 0, _V1_LONGEST)
    if end < 0 and len(start) >= _V1_LONGEST:
        raise ValueError("the PROXY header is too long")
    return end + 1 if end >= 0 else None


def source(header: bytes) -> str | None:
    """The client's address, or None if the sender speaks for itself, as its health checks do."""
    return _source_v2(header) if header.startswith(_V2) else _source_v1(header)


def _source_v1(header: bytes) -> str | None:
    match = _V1_LINE.fullmatch(header)
    if match is None:
        raise ValueError("the PROXY header is malformed")
    if match[1] is None:
        return None
    ips = match[2].decode(), match[3].decode()
    if not all(is_ip(ip) and (":" in ip) == (match[1] == b"6") for ip in ips):
        raise ValueError("the PROXY header has a malformed address")
    if max(int(match[4]), int(match[5])) > 65535:
        raise ValueError("the PROXY header has a malformed port")
    return ips[0]


def _source_v2(header: bytes) -> str | None:
    command, family, transport = header[12], header[13] >> 4, header[13] & 0xF
    if command == _LOCAL:
        return None
    if command != _PROXY or family > 3 or transport > 2:
        raise ValueError("the PROXY header has an unknown version, command or protocol")
    if family not in _FAMILIES or not transport:
        return None
    kind, size = _FAMILIES[family]
    if len(header) < _V2_FIXED + 2 * size + 4:
        raise ValueError("the PROXY header is too short for its addresses")
    return inet_ntop(kind, header[_V2_FIXED : _V2_FIXED + size])
