from contextlib import suppress
from ipaddress import ip_address

from hypothesis import given
from hypothesis import strategies as st

from stickylb import proxy_protocol
from stickylb.address import is_ip
from stickylb.routing.clients import parse_ip
from tests.harness.proxy_headers import v1, v2


@given(st.sampled_from([v1, v2]), st.ip_addresses(), st.binary(max_size=300), st.binary())
def test_a_header_gives_its_address_and_its_exact_length(version, ip, extra, behind):
    header = version(str(ip), extra)
    assert ip_address(proxy_protocol.parse(header).source[0]) == ip
    assert proxy_protocol.length(header + behind) == len(header)
    assert {proxy_protocol.length(header[:i]) for i in range(len(header))} <= {None, len(header)}


@given(st.sampled_from([v1, v2]), st.ip_addresses(), st.integers(0, 60), st.binary(max_size=9))
def test_a_damaged_header_gives_an_address_or_a_value_error(version, ip, at, damage):
    header = version(str(ip))
    data = header[:at] + damage + header[at + 1 :] + bytes(65536)
    with suppress(ValueError):
        ends = proxy_protocol.parse(data[: proxy_protocol.length(data)])
        assert ends is None or is_ip(ends.source[0])


@given(*[st.tuples(st.ip_addresses().map(str), st.integers(0, 65535))] * 2)
def test_a_header_of_ours_gives_back_both_ends_whatever_their_families(source, destination):
    ends = proxy_protocol.parse(proxy_protocol.header_for(proxy_protocol.Ends(source, destination)))
    for (ip, port), given_end in zip(ends[:2], (source, destination), strict=True):
        assert (parse_ip(ip), port) == (parse_ip(given_end[0]), given_end[1])
