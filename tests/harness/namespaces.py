"""A network of one's own, with a firewall. It takes root on Linux.

The calling thread enters a fresh namespace, and so do the sockets and processes that it makes.
Nothing there can reach the machine's network, and the kernel removes it with its last user.
The firewall tells balancers apart by the group that each is run in.
"""

import ctypes
import os
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.harness.tools import tool, unavailable

_CLONE_NEWNET = 0x40000000
_FIRST_GROUP = 61000
# Each connection is marked with the group that opened it, so a rule holds for both directions.
# Packets are dropped on arrival: were it on leaving, the sender would be told.
_TABLE = """
add table inet test
add chain inet test marks { type filter hook output priority 0; }
add chain inet test faults { type filter hook input priority 0; }
"""


def port_of(balancer):
    """Its cluster port."""
    return int(str(balancer.config["cluster"]["listen"]).rpartition(":")[2])


class Network:
    def __init__(self):
        self._groups = {}
        subprocess.run([tool("ip"), "link", "set", "lo", "up"], check=True)
        self._nft(_TABLE)

    def add_address(self, ip):
        subprocess.run([tool("ip"), "address", "add", ip, "dev", "lo"], check=True)

    async def start(self, balancer):
        """Start a balancer that the firewall can tell from the others."""
        group = self._groups.setdefault(balancer, _FIRST_GROUP + len(self._groups))
        self._nft(f"add rule inet test marks ct state new meta skgid {group} ct mark set {group}")
        options = f"--regid={group}", "--clear-groups", "--pdeathsig=TERM"
        return await balancer.start((tool("setpriv"), *options))

    def block(self, balancer, port, how="drop", protocols="tcp, udp"):
        """Break what a balancer opens, or has opened, to a port. `how` is drop or reject."""
        match = f"meta l4proto {{ {protocols} }} ct mark {self._groups[balancer]}"
        match += " ct direction original" if how == "reject" else ""  # or the refusal is lost
        self._nft(f"add rule inet test faults {match} ct original proto-dst {port} {how}")

    def partition(self, some, others):
        for one in some:
            for other in others:
                self.block(one, port_of(other))
                self.block(other, port_of(one))

    def heal(self):
        self._nft("flush chain inet test faults")

    @staticmethod
    def _nft(script):
        subprocess.run([tool("nft"), "-f", "-"], input=script, text=True, check=True)


def _call(function, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


@contextmanager
def own_network(refused=unavailable):
    """`refused` is called with the reason, and must raise, if this system does not permit it."""
    if sys.platform != "linux":
        refused("network namespaces need Linux")
    with open("/proc/thread-self/ns/net") as home:
        try:
            _call("unshare", _CLONE_NEWNET)
        except OSError as error:
            refused(f"cannot make a network namespace: {error.strerror}")
        try:
            yield Network()
        finally:
            _call("setns", home.fileno(), _CLONE_NEWNET)


@pytest.fixture
def network():
    with own_network() as made:
        yield made
