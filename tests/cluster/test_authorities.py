"""The certificates of `ca` in gossip: how much of them travels, and whose apply."""

from pathlib import Path

import pytest
from msgspec.structs import replace

from stickylb import endpoints
from stickylb.cluster.authorities import MOST_SHARED
from stickylb.settings import Authorities, Backend
from tests.simulator import Cluster, pool


def secure(name, path="/ca", pem=b"pem"):
    """Without `pem`, it is as the first release lists it."""
    known = pem and Authorities.of(path, pem)
    return Backend(name, f"https://{name.lower()}:443", ca=path, authorities=known)


def cluster_of(*files, **options):
    cluster = Cluster()
    for backends in files:
        cluster.add(pools=pool(backends, **options))
    cluster.settle()
    return cluster


def trusted(cluster, name):
    return [each.backends[name].backend.authorities.pem for each in cluster]


def test_a_balancers_own_file_wins_and_then_the_first_that_has_shared_its_own():
    files = [secure("A", "/old", None)], [secure("A", pem=b"1")], [secure("A", pem=b"2")], ["B"]
    assert trusted(cluster_of(*files), "A") == [b"1", b"1", b"2", b"1"]


def test_one_path_may_hold_other_certificates_on_another_host():
    cluster = cluster_of([secure("A", pem=b"1")], [secure("B", pem=b"2")])
    assert (trusted(cluster, "A"), trusted(cluster, "B")) == ([b"1"] * 2, [b"2"] * 2)


@pytest.mark.parametrize(
    ("other", "drifts"),
    [
        (secure("A", "/elsewhere"), False),
        (secure("A", pem=None), False),
        (secure("A", pem=b"other"), True),
        (secure("A", "/elsewhere", None), True),
        (replace(secure("A", "/elsewhere"), weight=2.0), True),
        (secure("A", None, None), True),
    ],
)
def test_files_are_compared_by_their_certificates(other, drifts):
    cluster = cluster_of([secure("A")], [other])
    assert [bool(each.node.derived.drift) for each in cluster] == [drifts] * 2


def test_a_leaving_backend_keeps_its_authorities_when_their_owner_has_gone():
    cluster = cluster_of(["B"], [secure("A"), "B"], by="cookie")
    survivor, owner = cluster
    owner.leave()
    cluster.run(15)
    survivor.restart_in_place()
    cluster.run(1)
    cluster.add(pools=survivor.pools)
    cluster.settle()
    assert all(each.backends["A"].leaving for each in cluster)
    assert trusted(cluster, "A") == [b"pem"] * 2


def test_a_listing_has_each_file_once_and_no_more_than_the_bound():
    pems = [bytes([n]) * (MOST_SHARED // 2) for n in range(3)]
    backends = [secure(f"B{n}", f"/{n % 3}", pems[n % 3]) for n in range(60)]
    cluster = cluster_of(backends, ["A"])
    owner, peer = cluster
    assert len(peer.node.store.entries["listing", "lb0"].raw) < MOST_SHARED + 5000
    assert [trusted(cluster, f"B{n}")[1] for n in range(3)] == [*pems[:2], b""]
    assert [n.fields["file"] for n in owner.notices if "too large" in n.message] == ["/2"]
    listing = owner.node.store.listings["lb0"]
    owner.change("A", "update", 2, None, False)
    assert owner.node.store.listings["lb0"] is listing


def test_only_certificates_are_read_and_their_order_and_form_do_not_count(authority, tmp_path):
    issued = authority.issue("app.test")
    root, leaf, key = (Path(each).read_text() for each in (authority.file, issued.cert, issued.key))
    (plain := tmp_path / "plain.pem").write_text(root + leaf)
    (mixed := tmp_path / "mixed.pem").write_text(f"{leaf}{key}# ours\n{root}{root}", newline="\r\n")
    one, other = (endpoints.authorities(str(each)) for each in (plain, mixed))
    assert (one.digest, one.pem) == (other.digest, other.pem)
    assert other.pem.decode() in (root + leaf, leaf + root)
