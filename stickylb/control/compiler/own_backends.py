"""The keys of a backend that are not gossiped, so that only this balancer's own file counts."""

from stickylb import address
from stickylb.settings import Backend, Certificate, Discovery, Pool, client_certificate


class OwnBackends:
    """Looks up those keys. A backend that our file lacks, because it is leaving or was added by an
    operator or a peer, is assumed to be like the rest of its pool."""

    def __init__(self, own: Pool) -> None:
        self._by_name = {each.name: each for each in own.backends}
        self._by_source = {each.dns: each for each in own.discoveries}
        self._usual_cap = min((each.max_requests or 0 for each in own.entries), default=0) or None
        self._usual_certificate = next(filter(None, map(client_certificate, own.entries)), None)

    def _entry(self, backend: Backend) -> Backend | Discovery | None:
        return self._by_name.get(backend.name) or self._by_source.get(backend.source or "")

    def max_requests(self, backend: Backend) -> int | None:
        entry = self._entry(backend)
        return entry.max_requests if entry else self._usual_cap

    def certificate(self, backend: Backend) -> Certificate | None:
        if self._usual_certificate is None or not address.parse(backend.address).tls:
            return None
        entry = self._entry(backend)
        return client_certificate(entry) if entry else self._usual_certificate
