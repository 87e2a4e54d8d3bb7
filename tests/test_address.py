import pytest
from hypothesis import given
from hypothesis import strategies as st

from stickylb.address import Address, is_loopback, join, parse, split


@pytest.mark.parametrize(
    ("text", "expected", "spelled"),
    [
        ("127.0.0.1:9001", Address("127.0.0.1", 9001), "127.0.0.1:9001"),
        ("My_App", Address("my_app", 80), "my_app:80"),
        ("HTTP://App:81/", Address("app", 81), "app:81"),
        ("https://app", Address("app", 443, tls=True), "app:443"),
        ("[2001:DB8:0::1]:80", Address("2001:db8::1", 80), "[2001:db8::1]:80"),
        ("unix:/run/App.sock", Address(path="/run/App.sock"), "unix:/run/App.sock"),
        ("UNIX:///run/a.sock", Address(path="/run/a.sock"), "unix:/run/a.sock"),
    ],
)
def test_an_address_has_one_spelling(text, expected, spelled):
    assert parse(text) == expected
    assert str(expected) == spelled


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "has no host"),
        ("9001", "write it as 127.0.0.1:9001"),
        (":9001", "write it as 127.0.0.1:9001"),
        ("::1:80", "goes in brackets"),
        ("[1.2.3.4]:80", "not an IPv6 address"),
        ("256.0.0.1:80", "not an IPv4 address"),
        ("127.1:80", "not an IPv4 address"),
        ("a b:80", "not a host name"),
        ("a:0", "from 1 to 65535"),
        ("a:65536", "from 1 to 65535"),
        ("a:\N{FULLWIDTH DIGIT EIGHT}", "from 1 to 65535"),
        ("ftp://a", "not http or https"),
        ("http://a/app", "has a path"),
        ("http://a/?next=http://b", "has a path"),
        ("unix:", "has no path"),
        ("unix:/" + "a" * 103, "at most 103 bytes"),
    ],
)
def test_a_bad_address_names_its_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse(text)


@pytest.mark.parametrize("text", ["http://me:hunter2@a", "me:hunter2@a", "me:hunter2://@a"])
def test_a_password_is_refused_and_not_shown(text):
    with pytest.raises(ValueError, match=r"^an address takes no user name or password$"):
        parse(text)


def test_split_needs_a_port_or_a_default():
    assert split("a", 7946) == ("a", 7946)
    with pytest.raises(ValueError, match="has no port"):
        split("a")


@given(st.ip_addresses(), st.integers(1, 65535))
def test_join_undoes_split(ip, port):
    host, found = split(join(ip.exploded, port))
    assert (type(ip)(host), found) == (ip, port)
    assert split(join(host, port)) == (host, port)


def test_loopback():
    assert all(map(is_loopback, ["127.9.0.1", "::1", "::ffff:127.0.0.1", "a.localhost."]))
    assert not any(map(is_loopback, ["", "0.0.0.0", "::", "127.example.com", "notlocalhost"]))
