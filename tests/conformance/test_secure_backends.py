"""Which certificates of a backend's are accepted. Python's own defaults differ by its version."""

import ssl
import subprocess

import pytest
import trustme

from tests.harness.stage import GET, OK
from tests.harness.tools import tool


def is_served(stage, context, **fields):
    origin = stage.origin(tls=context)
    if host := fields.pop("host", None):
        fields["address"] = f"https://{host}:{origin.port}"
    client = stage.start((origin, fields)).connect().send(GET)
    origin.asked().send(OK)
    return client.read(len(OK)) == OK


def server(chain, key):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(chain, key)
    return context


@pytest.mark.parametrize("self_signed", [False, True], ids=["under a CA", "its own CA"])
def test_certificates_from_plain_openssl_commands(stage, tmp_path, self_signed):
    def openssl(words):
        subprocess.run(
            [tool("openssl"), *words.split()], cwd=tmp_path, check=True, capture_output=True
        )

    new, names = "-newkey rsa:2048 -nodes", "-addext subjectAltName=IP:127.0.0.1"
    if self_signed:
        openssl(f"req -x509 {new} -keyout app.key -out app.pem -subj /CN=app {names}")
    else:
        openssl(f"req -x509 {new} -keyout ca.key -out ca.pem -subj /CN=ca")
        openssl(f"req {new} -keyout app.key -out app.csr -subj /CN=app")
        (tmp_path / "names").write_text("subjectAltName=IP:127.0.0.1")
        signing = "-CA ca.pem -CAkey ca.key -set_serial 1 -extfile names"
        openssl(f"x509 -req -in app.csr {signing} -out app.pem")
    ca = str(tmp_path / ("app.pem" if self_signed else "ca.pem"))
    assert is_served(stage, server(tmp_path / "app.pem", tmp_path / "app.key"), ca=ca)


def test_an_intermediate_authority_is_trusted_without_its_root(stage, tmp_path):
    intermediate, context = trustme.CA().create_child_ca(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    intermediate.issue_cert("127.0.0.1").configure_cert(context)
    intermediate.cert_pem.write_to_path(ca := str(tmp_path / "intermediate.pem"))
    assert is_served(stage, context, ca=ca)


def test_a_name_may_have_a_final_dot(stage, authority):
    context, asked = authority.server("app.test"), []
    context.sni_callback = lambda _, name, __: asked.append(name)
    assert is_served(stage, context, ca=authority.file, host="app.test.")
    assert asked == ["app.test"]


def test_authorities_that_cannot_be_read_are_named(stage, authority, tmp_path):
    origin = stage.origin(tls=authority.server("127.0.0.1"))
    client = stage.start((origin, {"ca": str(tmp_path / "gone.pem")})).connect().send(GET)
    assert client.refusal()[0] == 502
    assert "gone.pem: no such file" in stage.logged("cannot connect to a backend")[0]["reason"]
    assert not origin.was_dialled()
