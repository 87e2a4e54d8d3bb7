"""A certificate authority for tests."""

import ssl

import trustme

from stickylb.settings import Certificate


class Authority:
    def __init__(self, directory):
        self._ca, self._directory, self._issued = trustme.CA(), directory, 0
        self.file = str(directory / "ca.pem")
        self._ca.cert_pem.write_to_path(self.file)

    def issue(self, *names, **dates):
        self._issued += 1
        leaf = self._ca.issue_cert(*names, **dates)
        cert, key = (str(self._directory / f"{self._issued}.{end}") for end in ("pem", "key"))
        leaf.cert_chain_pems[0].write_to_path(cert)
        leaf.private_key_pem.write_to_path(key)
        return Certificate(cert, key)

    def server(self, *names):
        context, certificate = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), self.issue(*names)
        context.load_cert_chain(certificate.cert, certificate.key)
        return context

    def demanding(self, *names):
        """A server that takes only clients with a certificate of ours."""
        context = self.server(*names)
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_verify_locations(self.file)
        return context

    def client(self):
        return ssl.create_default_context(cafile=self.file)
