"""The header of HAProxy's PROXY protocol, versions 1 and 2."""

import re
from socket import AF_INET, AF_INET6, inet_ntop
from struct import Struct
from typing import NamedTuple

from stickylb.address import is_ip
from stickylb.routing.clients import MAPPED, parse_ip

_V1 = b"PROXY "
_V1_LONGEST = 107
_V1_LINE = re.compile(rb"PROXY (?:UNKNOWN.*|TCP([46]) ([!-~]+) ([!-~]+) (\d{1,5}) (\d{1,5}))\r\n")
_V2 = b"\r\n\r\n\x00\r\nQUIT\n"
_V2_FIXED = 16
_LOCAL, _PROXY = 0x20, 0x21  # the version and the command
_FAMILIES = {1: (AF_INET, 4), 2: (AF_INET6, 16)}
_TCP_OVER = {4: 0x11, 16: 0x21}  # the family and the transport, by the size of an address
_PORTS, _TLV = Struct("!HH"), Struct("!BH")
_TYPE_SSL, _CLIENT_SSL = 0x20, 0x01

# What a sender that speaks for itself sends, as a probe does.
LOCAL = _V2 + bytes([_LOCAL, 0, 0, 0])


class Ends(NamedTuple):
    """The two ends of a client's own connection, each an IP address and a port."""

    source: tuple[str, int]
    destination: tuple[str, int]
    tls: bool = False  # whether the client used TLS


def header_for(ends: Ends) -> bytes:
    """A header of version 2."""
    ips = [parse_ip(ip) or bytes(4) for ip, _ in (ends.source, ends.destination)]
    if len(ips[0]) != len(ips[1]):
        ips = [MAPPED + ip if len(ip) == 4 else ip for ip in ips]
    body = b"".join(ips) + _PORTS.pack(ends.source[1], ends.destination[1])
    return _V2 + bytes([_PROXY, _TCP_OVER[len(ips[0])]]) + len(body).to_bytes(2) + body


def length(start: bytes) -> int | None:
    """The length of the header that begins with `start`, or None if it is too soon to tell."""
    if _V2.startswith(start[: len(_V2)]):
        return _V2_FIXED + int.from_bytes(start[14:16]) if len(start) >= _V2_FIXED else None
    if not _V1.startswith(start[: len(_V1)]):
        raise ValueError("there is no PROXY header")
    end = start.find(b"\n", 0, _V1_LONGEST)
    if end < 0 and len(start) >= _V1_LONGEST:
        raise ValueError("the PROXY header is too long")
    return end + 1 if end >= 0 else None


def parse(header: bytes) -> Ends | None:
    """None if the sender speaks for itself, as its health checks do."""
    return _parse_v2(header) if header.startswith(_V2) else _parse_v1(header)


def _parse_v1(header: bytes) -> Ends | None:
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
    return Ends((ips[0], int(match[4])), (ips[1], int(match[5])))


def _parse_v2(header: bytes) -> Ends | None:
    command, family, transport = header[12], header[13] >> 4, header[13] & 0xF
    if command == _LOCAL:
        return None
    if command != _PROXY or family > 3 or transport > 2:
        raise ValueError("the PROXY header has an unknown version, command or protocol")
    if family not in _FAMILIES or not transport:
        return None
    kind, size = _FAMILIES[family]
    body = header[_V2_FIXED:]
    if len(body) < 2 * size + _PORTS.size:
        raise ValueError("the PROXY header is too short for its addresses")
    ports = _PORTS.unpack_from(body, 2 * size)
    source, destination = inet_ntop(kind, body[:size]), inet_ntop(kind, body[size : 2 * size])
    tls = _says_tls(body[2 * size + _PORTS.size :])
    return Ends((source, ports[0]), (destination, ports[1]), tls)


def _says_tls(tlvs: bytes) -> bool:
    at = 0
    while at + _TLV.size < len(tlvs):
        kind, size = _TLV.unpack_from(tlvs, at)
        if kind == _TYPE_SSL and size:
            return bool(tlvs[at + _TLV.size] & _CLIENT_SSL)
        at += _TLV.size + size
    return False
