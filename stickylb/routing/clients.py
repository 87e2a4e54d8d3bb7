"""Who a client is: one address, and so one key, however a proxy spelled it.

Addresses are packed: four bytes for IPv4, including IPv4-mapped addresses, and sixteen for IPv6.
"""

import re
from collections.abc import Iterable
from socket import AF_INET, AF_INET6, inet_ntop, inet_pton

MAPPED = bytes(10) + b"\xff\xff"
_QUOTED_BACKWARDS = re.compile(r'"(?:[^"]|"(?=\\))*+"?')
_DECORATED = re.compile(
    r"\[(?P<bracketed>[^\]%]+)(?:%[^\]]*)?\](?::\d+)?|(?P<zoned>[^%]+)%.*|(?P<ported>.+):\d+"
)


def _pack(text: str) -> bytes | None:
    try:
        return inet_pton(AF_INET6 if ":" in text else AF_INET, text)
    except (OSError, ValueError):
        return None


def parse_ip(text: str) -> bytes | None:
    """The address in `text`, which may have quotes, brackets, a zone or a port round it."""
    try:
        return inet_pton(AF_INET, text)
    except (OSError, ValueError):
        address = _pack(text)
    if address is None:
        text = text.strip(' \t"')
        address = _pack(text)
        if address is None and (match := _DECORATED.fullmatch(text)):
            address = _pack(match["bracketed"] or match["zoned"] or match["ported"])
    return None if address is None else unmapped(address)


def unmapped(address: bytes) -> bytes:
    return address[12:] if address[:12] == MAPPED else address


def format_ip(address: bytes) -> str:
    return inet_ntop(AF_INET if len(address) == 4 else AF_INET6, address)


def ip_key(address: bytes, ipv4_prefix: int, ipv6_prefix: int) -> str:
    """The text that is hashed for a client: its address, masked to its prefix."""
    if ipv4_prefix == 32 and len(address) == 4:
        return inet_ntop(AF_INET, address)
    return format_ip(masked(address, ipv4_prefix if len(address) == 4 else ipv6_prefix))


def masked(address: bytes, prefix: int) -> bytes:
    spare = len(address) * 8 - prefix
    return (int.from_bytes(address) >> spare << spare).to_bytes(len(address))


def parse_network(text: str) -> tuple[bytes, int]:
    """From ADDRESS/LENGTH."""
    host, _, length = text.partition("/")
    return inet_pton(AF_INET6 if ":" in host else AF_INET, host), int(length)


class Networks:
    """A set of networks. A lookup costs one step for each distinct prefix length."""

    def __init__(self, networks: Iterable[tuple[bytes, int]]) -> None:
        """Each is an address and a prefix's length."""
        self._prefixes: dict[int, dict[int, set[int]]] = {4: {}, 16: {}}
        for address, length in networks:
            spare = len(address) * 8 - length
            prefixes = self._prefixes[len(address)].setdefault(spare, set())
            prefixes.add(int.from_bytes(address) >> spare)

    def __contains__(self, address: bytes) -> bool:
        number = int.from_bytes(address)
        for spare, prefixes in self._prefixes[len(address)].items():
            if number >> spare in prefixes:
                return True
        return False


def forwarded_nodes(forwarded: str) -> str:
    """The clients in a Forwarded header (RFC 7239 5.2), as X-Forwarded-For would list them.

    Quotes are paired from the right, as a client may have left one open on the left.
    """
    plain = _QUOTED_BACKWARDS.sub(lambda text: re.sub("[,;]", "_", text[0]), forwarded[::-1])[::-1]
    return ",".join(map(_node, plain.split(",")))


def _node(element: str) -> str:
    pairs = (pair.strip(" \t").partition("=") for pair in element.split(";"))
    return next((value for name, _, value in pairs if name.lower() == "for" and value), "unknown")


def forwarded_client(forwarded_for: str, proxy: bytes, trusted: Networks) -> bytes:
    """The client behind a trusted `proxy`: the rightmost entry that is not itself trusted.

    Anybody could have written the entries to the left of that one, or of one that is not an
    address.
    """
    if "," not in forwarded_for:
        return parse_ip(forwarded_for) or proxy
    client = proxy
    for entry in reversed(forwarded_for.split(",")):
        if entry := entry.strip(" \t"):
            address = parse_ip(entry)
            if address is None:
                break
            client = address
            if client not in trusted:
                break
    return client
