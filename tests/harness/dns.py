"""A DNS server (RFC 1035) for a network namespace, and balancers that ask only it."""

import asyncio
import random
import socket
import struct
from collections import Counter

import pytest

from tests.harness.tools import tool
from tests.harness.waiting import until

FAIL, HANG = "fail", "hang"
_A, _AAAA = 1, 28
_SERVER_FAILURE, _NO_SUCH_NAME = 2, 3
_ATTEMPTS = 5  # of 30 s each, so that a lookup that hangs outlasts any test
_FILES = {
    "resolv.conf": f"nameserver 127.0.0.1\nsearch .\noptions timeout:30 attempts:{_ATTEMPTS}\n",
    "nsswitch.conf": "hosts: dns\n",
}


class DnsServer(asyncio.DatagramProtocol):
    """`names` gives each name a list of addresses, or FAIL or HANG. Answers are shuffled."""

    def __init__(self, directory):
        self.names = {}
        self.asked = Counter()
        self._random = random.Random(1)
        for name, text in _FILES.items():
            (directory / name).write_text(text)
        mounts = " && ".join(f'mount --bind "$0/{name}" /etc/{name}' for name in _FILES)
        self._prefix = tool("unshare"), "--mount", "sh", "-c", f'{mounts} && exec "$@"', directory

    async def start(self, balancer):
        return await balancer.start(self._prefix)

    async def looked_up(self, name):
        """Wait until a balancer has dealt with a lookup that began after this call."""
        enough = self.asked[name] + 2 * _ATTEMPTS + 1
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
        self.asked[name] += kind == _A
        known = self.names.get(name)
        if known == HANG:
            return
        code = _NO_SUCH_NAME if known is None else _SERVER_FAILURE if known == FAIL else 0
        ips = [] if code else [ip for ip in known if (":" in ip) == (kind == _AAAA)]
        self._random.shuffle(ips)
        reply = query[:2] + struct.pack("!5H", 0x8580 | code, 1, len(ips), 0, 0) + question
        for ip in ips:
            data = socket.inet_pton(socket.AF_INET6 if ":" in ip else socket.AF_INET, ip)
            reply += struct.pack("!3HIH", 0xC00C, kind, 1, 0, len(data)) + data
        self._transport.sendto(reply, source)


@pytest.fixture
async def dns(network, tmp_path):
    transport, server = await asyncio.get_running_loop().create_datagram_endpoint(
        lambda: DnsServer(tmp_path), local_addr=("127.0.0.1", 53)
    )
    yield server
    transport.close()
