from ipaddress import ip_address, ip_network

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stickylb.routing.clients import (
    Networks,
    format_ip,
    forwarded_client,
    ip_key,
    parse_ip,
    parse_network,
)

SPELLINGS = {
    "203.0.113.7": [
        "203.0.113.7",
        " 203.0.113.7\t",
        "203.0.113.7:4711",
        '"203.0.113.7:4711"',
        "::ffff:203.0.113.7",
        "::FFFF:cb00:7107",
        "0:0:0:0:0:ffff:203.0.113.7",
        "[::ffff:203.0.113.7]:4711",
        "::ffff:203.0.113.7:4711",
    ],
    "2001:db8::17": [
        "2001:db8::17",
        "2001:0DB8:0000:0000:0000:0000:0000:0017",
        "[2001:db8::17]",
        "[2001:db8::17]:4711",
        '"[2001:db8::17]:4711"',
        "2001:db8:0:0:0:0:0:17:4711",
        "2001:db8::17%eth0",
        "[2001:db8::17%25eth0]:4711",
    ],
}
addresses = st.ip_addresses().filter(lambda ip: not getattr(ip, "ipv4_mapped", None))


@pytest.mark.parametrize(("ip", "text"), [(ip, t) for ip in SPELLINGS for t in SPELLINGS[ip]])
def test_every_spelling_is_one_address(ip, text):
    assert format_ip(parse_ip(text)) == ip


@pytest.mark.parametrize(
    "text",
    ["", "unknown", "_hidden", "unix:", "localhost:80", "1.2.3", "1.2.3.04", "1.2.3.4\0", "\udcff"],
)
def test_what_is_no_address_is_none(text):
    assert parse_ip(text) is None


@given(st.text('0123456789af.:[]%" \0é'))
def test_any_text_is_an_address_that_reads_back_or_is_none(text):
    address = parse_ip(text)
    assert address is None or parse_ip(format_ip(address)) == address


@given(addresses, st.integers(0, 32), st.integers(0, 128))
def test_a_key_is_the_clients_network(ip, ipv4_prefix, ipv6_prefix):
    network = ip_network((ip, ipv4_prefix if ip.version == 4 else ipv6_prefix), strict=False)
    assert ip_address(ip_key(ip.packed, ipv4_prefix, ipv6_prefix)) == network.network_address


def test_a_key_is_spelled_as_released():
    assert ip_key(parse_ip("2001:db8:0:1:a:b:c:d"), 32, 64) == "2001:db8:0:1::"


@given(st.lists(st.tuples(addresses, st.integers(0, 128)), max_size=4), addresses)
def test_networks_agree_with_the_standard_library(prefixes, other):
    networks = [ip_network((ip, n % (ip.max_prefixlen + 1)), strict=False) for ip, n in prefixes]
    ours = Networks(parse_network(str(each)) for each in networks)
    for ip in [other, *(each.broadcast_address for each in networks)]:
        assert (ip.packed in ours) == any(ip in each for each in networks)


@pytest.mark.parametrize(
    ("header", "client"),
    [
        ("203.0.113.7", "203.0.113.7"),
        ("198.51.100.1, 203.0.113.7", "203.0.113.7"),
        ("203.0.113.7,10.0.0.2 ,\t::ffff:10.0.0.3", "203.0.113.7"),
        ("203.0.113.7:4711, , 10.0.0.2,", "203.0.113.7"),
        ("10.0.0.3, 10.0.0.2", "10.0.0.3"),
        ("203.0.113.7, unknown, 10.0.0.2", "10.0.0.2"),
        ("", "10.0.0.1"),
    ],
)
def test_the_client_is_the_rightmost_entry_that_is_not_trusted(header, client):
    found = forwarded_client(header, parse_ip("10.0.0.1"), Networks([parse_network("10.0.0.0/8")]))
    assert format_ip(found) == client
