"""TLS: versions 1.2 and 1.3 for clients, with a certificate chosen by SNI."""

import logging
import ssl
import sys
from functools import lru_cache

from stickylb import dialling
from stickylb.ipc.snapshot import Certificate
from stickylb.proxy import tickets


@lru_cache(maxsize=16)  # so that the sockets of one listener share a context
def server_context(
    certificates: tuple[Certificate, ...], http: bool, ticket_secret: bytes = b""
) -> ssl.SSLContext:
    """The first certificate is the default."""
    contexts = [_load(certificate, http) for certificate in certificates]
    by_name: dict[str, ssl.SSLContext] = {}
    for certificate, context in zip(certificates, contexts, strict=True):
        for name in certificate.names:
            by_name.setdefault(name, context)

    def choose(connection: ssl.SSLObject, name: str | None, _: ssl.SSLContext) -> None:
        name = (name or "").lower().removesuffix(".")
        if context := by_name.get(name) or by_name.get("*." + name.partition(".")[2]):
            connection.context = context

    if len(contexts) > 1:
        contexts[0].sni_callback = choose
    if ticket_secret:
        # OpenSSL uses the first context's keys, whichever context SNI chooses. The keys depend on
        # the certificates, so that no TLS session outlives the certificate that it began with.
        tickets.set_keys(contexts[0], b"".join((ticket_secret, *(c.chain for c in certificates))))
    return contexts[0]


def report_unraisable(event: "sys.UnraisableHookArgs") -> None:
    """For sys.unraisablehook. Python refuses a server name that is not ASCII, and by default also
    prints a traceback, with which any client could fill the log."""
    if not (
        isinstance(event.exc_value, UnicodeDecodeError) and event.exc_value.encoding == "ascii"
    ):
        sys.__unraisablehook__(event)


def is_worth_logging(record: logging.LogRecord) -> bool:
    """A filter for asyncio's logger, which drops two harmless messages about TLS connections.

    One turn of the loop may read one side of a tunnel many times before it reports the loss of the
    other side, and it warns of each write in between. It also logs a fatal error when it cannot
    write to a connection whose loss it is about to report.
    """
    error = record.exc_info[1] if record.exc_info else None
    if isinstance(error, RuntimeError) and str(error).endswith("the handler is closed"):
        return not str(record.msg).startswith("Fatal error on SSL protocol")
    return record.msg != "SSL connection is closed"


def _load(certificate: Certificate, http: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.options |= ssl.OP_NO_RENEGOTIATION
    context.num_tickets = 1
    if http:
        context.set_alpn_protocols(["http/1.1"])
    dialling.present(certificate, context)
    return context
