"""A DNS server (RFC 1035) for a network namespace, and balancers that ask only it."""

import asyncio
import random
import socket
import struct
from collections import Counter
from typing import NamedTuple

import pytest

from tests.harness.tools import tool
from tests.harness.waiting import until

FAIL, HANG = "fail", "hang"
A, CNAME, AAAA = 1, 5, 28
_SERVER_FAILURE, _NO_SUCH_NAME = 2, 3
_THE_NAME_ASKED = b"\xc0\x0c"  # a pointer to the question
_ATTEMPTS = 5  # of 30 s each, so that a lookup that hangs outlasts any test
_FILES = "resolv.conf", "nsswitch.conf", "hosts"


class Alias(NamedTuple):
    """A CNAME record."""

    target: str


class DnsServer(asyncio.DatagramProtocol):
    """`names` gives each name a list of addresses, an Alias, FAIL or HANG. Answers are shuffled.

    A key may also be a wildcard such as "*.test", or a pair (name, A) for one type of query.
    """

    def __init__(self, directory):
        self.names = {}
        self.asked = Counter()
        self.hosts = directory / "hosts"
        self._directory = directory
        self._random = random.Random(1)
        self.search(".")
        self.hosts.write_text("")
        (directory / "nsswitch.conf").write_text("hosts: files dns\n")
        mounts = " && ".join(f'mount --bind "$0/{name}" /etc/{name}' for name in _FILES)
        self._prefix = tool("unshare"), "--mount", "sh", "-c", f'{mounts} && exec "$@"', directory

    def search(self, domains, ndots=1):
        options = f"timeout:30 attempts:{_ATTEMPTS} ndots:{ndots}"
        text = f"nameserver 127.0.0.1\nsearch {domains}\noptions {options}\n"
        (self._directory / "resolv.conf").write_text(text)

    async def start(self, balancer, **environment):
        return await balancer.start(self._prefix, **environment)

    async def looked_up(self, name):
        """Wait until a balancer has dealt with a lookup that began after this call."""
        enough = self.asked[name] + 4 * _ATTEMPTS + 1  # One lookup may ask twice.
        await until(lambda: self.asked[name] >= enough)

    def connection_made(self, transport):
        self._transport = transport

    def datagram_received(self, query, source):
        labels, at = [], 12
        while length := query[at]:
            labels.append(query[at + 1 : at + 1 + length].decode())
            at += 1 + length
        name, question = ".".join(labels), query[12 : at + 5]
        kind = int.from_bytes(question[-4:-2])
        self.asked[name] += kind == A
        known, owner, records = self._known(name, kind), _THE_NAME_ASKED, []
        if isinstance(known, Alias):
            records.append(_record(owner, CNAME, _encoded(known.target)))
            known, owner = self._known(known.target, kind), _encoded(known.target)
        if known == HANG:
            return
        code = _NO_SUCH_NAME if known is None else _SERVER_FAILURE if known == FAIL else 0
        ips = [] if code else [ip for ip in known if (":" in ip) == (kind == AAAA)]
        self._random.shuffle(ips)
        family = socket.AF_INET6 if kind == AAAA else socket.AF_INET
        records += [_record(owner, kind, socket.inet_pton(family, ip)) for ip in ips]
        head = query[:2] + struct.pack("!5H", 0x8580 | code, 1, len(records), 0, 0)
        self._transport.sendto(head + question + b"".join(records), source)

    def _known(self, name, kind):
        wildcards = [f"*{name[at:]}" for at, letter in enumerate(name) if letter == "."]
        keys = (name, kind), name, *wildcards
        return next((self.names[key] for key in keys if key in self.names), None)


def _encoded(name):
    return b"".join(bytes([len(label)]) + label.encode() for label in name.split(".")) + b"\0"


def _record(owner, kind, data):
    return owner + struct.pack("!2HIH", kind, 1, 0, len(data)) + data


@pytest.fixture
async def dns(network, tmp_path):
    transport, server = await asyncio.get_running_loop().create_datagram_endpoint(
        lambda: DnsServer(tmp_path), local_addr=("127.0.0.1", 53)
    )
    yield server
    transport.close()
