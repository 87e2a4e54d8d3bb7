"""Which changed `ca` files are fit to use, and when a chain expires soon."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from stickylb import endpoints
from stickylb.control import renewed_files
from stickylb.validity import Validity


@pytest.fixture
def issue(authority):
    def issue(begins=-1, ends=90):
        begins, ends = (datetime.now(UTC) + timedelta(days) for days in (begins, ends))
        return Path(authority.issue("a", not_before=begins, not_after=ends).cert).read_bytes()

    return issue


@pytest.fixture
def read(tmp_path):
    def read(old, new):
        (file := tmp_path / "ca.pem").write_bytes(new)
        in_use = endpoints.parse_authorities(str(file), old)
        found = renewed_files.read_authorities(in_use, renewed_files.stamp(str(file)))
        return found and found.pem.count(b"-----BEGIN")

    return read


@pytest.mark.parametrize("after", [b"", b"---\nServer certificate\n---\n"])
def test_a_file_that_only_gains_is_taken_at_once(read, issue, after):
    old = issue()
    assert read(old, issue() + old + after) == 2


def test_a_file_that_drops_a_certificate_must_stand_for_a_while(read, issue, monkeypatch):
    assert read(issue(), issue()) is None
    monkeypatch.setattr(renewed_files, "WHOLE_WITHIN", 0)
    assert read(issue(), issue()) == 1
    with pytest.raises(OSError, match="none of its certificates is valid now"):
        read(issue(), issue(begins=1))


@pytest.mark.parametrize("size", [3, 20, 200])
def test_a_file_that_is_cut_short_is_refused(read, issue, size):
    old = issue()
    with pytest.raises(OSError, match="cut short"):
        read(old, old + issue()[:size])


def test_a_file_with_one_damaged_certificate_is_refused(read, issue):
    old, other = issue(), issue()
    with pytest.raises(OSError, match="damaged"):
        read(old, old + other[:100] + bytes(20) + other[120:] + issue())


def test_each_certificate_of_a_chain_expires_soon_by_its_own_life(issue):
    assert Validity.of(issue(-10, 80) + issue(-1800, 3)).state() == "expiring"
    assert Validity.of(issue(-1, 5) + issue(-1800, 30)).state() == "valid"
