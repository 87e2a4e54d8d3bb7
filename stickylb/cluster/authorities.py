"""How the certificates of a backend's `ca` travel with a listing, and whose of them apply.

A path means nothing on another host. In memory each backend has its authorities by value. On the
wire a listing has each set of them once, in a field that the first release passes over.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from msgspec.structs import replace

from stickylb.cluster.records import BackendId, ListedPool, Listing, Trust
from stickylb.settings import Authorities, Backend

MOST_SHARED = 64 << 10  # bytes of certificates in one listing


def pack(pools: Mapping[str, ListedPool]) -> tuple[dict[str, ListedPool], tuple[Trust, ...]]:
    """The pools as they travel, and their authorities. Those that do not fit lose their `pem`."""
    users: dict[Authorities, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for pool, backend in _backends(pools):
        if backend.authorities is not None:
            users[backend.authorities][pool].append(backend.name)
    trusts, room = [], MOST_SHARED
    for authorities, names in users.items():
        fitting = authorities if len(authorities.pem) <= room else replace(authorities, pem=b"")
        room -= len(fitting.pem)
        trusts.append(Trust(fitting, {pool: tuple(each) for pool, each in names.items()}))
    return _given(pools, {}) if trusts else dict(pools), tuple(trusts)


def unpack(listing: Listing) -> Listing:
    """The listing with each backend's authorities put back."""
    found: dict[BackendId, Authorities] = {}
    for trust in listing.trusts:
        for pool, names in trust.backends.items():
            for name in names:
                found.setdefault((pool, name), trust.authorities)
    return replace(listing, pools=_given(listing.pools, found)) if found else listing


def _backends(pools: Mapping[str, ListedPool]) -> Iterator[tuple[str, Backend]]:
    """The file's own come first, so that those that are leaving cannot take their room."""
    yield from ((name, backend) for name, pool in pools.items() for backend in pool.backends)
    yield from ((name, backend) for name, pool in pools.items() for backend in pool.leaving)


def _given(
    pools: Mapping[str, ListedPool], found: Mapping[BackendId, Authorities]
) -> dict[str, ListedPool]:
    def give(pool: str, backends: tuple[Backend, ...]) -> tuple[Backend, ...]:
        return tuple(replace(each, authorities=found.get((pool, each.name))) for each in backends)

    return {
        name: replace(pool, backends=give(name, pool.backends), leaving=give(name, pool.leaving))
        for name, pool in pools.items()
    }


def choose(ruling: dict[str, Backend], own: Iterable[Backend], others: Iterable[Backend]) -> None:
    """Give each ruling backend the authorities that this balancer verifies it with.

    Our own file's come first. Next are the ruling file's or, if it names a `ca` that it has not
    shared, those of another file. No client's placement depends on the choice.
    """
    for backend in others:
        first = ruling.get(backend.name) if _is_shared(backend) else None
        if first and first.ca and first.address == backend.address and not _is_shared(first):
            ruling[backend.name] = replace(first, authorities=backend.authorities)
    for backend in own:
        first = ruling.get(backend.name) if backend.authorities else None
        if first and first.address == backend.address:
            ruling[backend.name] = replace(first, authorities=backend.authorities)


def _is_shared(backend: Backend) -> bool:
    return bool(backend.authorities and backend.authorities.pem)


def of_all(backends: Iterable[Backend]) -> Authorities | None:
    """All that these backends trust, as one set."""
    pems = {each.authorities.pem for each in backends if each.authorities} - {b""}
    return Authorities.of("", b"".join(sorted(pems))) if pems else None


def are_alike(one: Backend, other: Backend) -> bool:
    """Whether two files say the same. Paths are compared only if the certificates cannot be."""
    if one.authorities and other.authorities:
        if one.authorities.digest != other.authorities.digest:
            return False
        other = replace(other, ca=one.ca)
    return replace(other, authorities=one.authorities) == one
