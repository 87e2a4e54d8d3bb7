"""Fuzz targets. Each takes any bytes, and raises only on a fault of ours."""

from tests.fuzz import clients, framing, gossip, state

# Each with the inputs that it starts from.
TARGETS = {
    "node": (gossip.node, gossip.SCRIPTS),
    "state": (state.files, state.FILES),
    "wire": (gossip.datagram_and_frame, gossip.MESSAGES),
    "records": (gossip.record, gossip.RECORDS),
    "holds": (gossip.holds, gossip.HOLDS),
    "requests": (framing.requests, framing.REQUESTS),
    "responses": (framing.responses, framing.RESPONSES),
    "chunks": (framing.chunked, framing.CHUNKS),
    "proxy_header": (clients.proxy_header, clients.PROXY_HEADERS),
    "forwarded": (clients.forwarded, clients.FORWARDED),
    "cookies": (clients.cookies, clients.COOKIES),
    "response_headers": (clients.response_headers, clients.RESPONSE_HEADERS),
}
