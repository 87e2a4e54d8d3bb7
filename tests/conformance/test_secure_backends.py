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


def openssl(directory, words):
    command = tool("openssl"), *words.split()
    subprocess.run(command, cwd=directory, check=True, capture_output=True)


def server(chain, key):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(chain, key)
    return context


@pytest.mark.parametrize("self_signed", [False, True], ids=["under a CA", "its own CA"])
def test_certificates_from_plain_openssl_commands(stage, tmp_path, self_signed):
    new, names = "-newkey rsa:2048 -nodes", "-addext subjectAltName=IP:127.0.0.1"
    if self_signed:
        openssl(tmp_path, f"req -x509 {new} -keyout app.key -out app.pem -subj /CN=app {names}")
    else:
        openssl(tmp_path, f"req -x509 {new} -keyout ca.key -out ca.pem -subj /CN=ca")
        openssl(tmp_path, f"req {new} -keyout app.key -out app.csr -subj /CN=app")
        (tmp_path / "names").write_text("subjectAltName=IP:127.0.0.1")
        signing = "-CA ca.pem -CAkey ca.key -set_serial 1 -extfile names"
        openssl(tmp_path, f"x509 -req -in app.csr {signing} -out app.pem")
    ca = str(tmp_path / ("app.pem" if self_signed else "ca.pem"))
    assert is_served(stage, server(tmp_path / "app.pem", tmp_path / "app.key"), ca=ca)


AUTHORITY, NAME = "basicConstraints=critical,CA:TRUE", "subjectAltName=DNS:app.test"


def issued(directory, ca=AUTHORITY, ca_days=1, leaf=NAME, key="rsa:2048", signing=""):
    """A server's context and its authority's file. With no extensions, one is of version 1."""
    for name, extensions, words in (
        ("ca", ca, f"-signkey ca.key -days {ca_days}"),
        ("app.test", leaf, f"-CA ca.pem -CAkey ca.key {signing}"),
    ):
        (directory / "extensions").write_text(extensions)
        words += " -extfile extensions" * bool(extensions)
        openssl(directory, f"req -newkey {key} -nodes -keyout {name}.key -subj /CN={name} -out csr")
        openssl(directory, f"x509 -req -in csr {words} -out {name}.pem")
    return server(directory / "app.test.pem", directory / "app.test.key"), str(directory / "ca.pem")


@pytest.mark.parametrize(
    "kind",
    [
        {"leaf": ""},
        {"leaf": f"{NAME}\n{AUTHORITY}"},
        {"signing": "-sigopt rsa_padding_mode:pss"},
        {"key": "rsa-pss"},
    ],
    ids=["version 1", "marked as an authority", "signed with PSS", "a key for PSS"],
)
def test_what_only_private_authorities_issue_is_accepted(stage, tmp_path, kind):
    context, ca = issued(tmp_path, **kind)
    assert is_served(stage, context, ca=ca, host="app.test")


@pytest.mark.parametrize(
    "kind",
    [{"ca_days": -1}, {"ca": "basicConstraints=CA:FALSE"}, {"leaf": "subjectAltName=DNS:x.test"}],
    ids=["an expired authority", "no authority", "another name"],
)
def test_a_certificate_that_is_not_sound_is_refused(stage, tmp_path, kind):
    context, ca = issued(tmp_path, **kind)
    origin = stage.origin(tls=context)
    client = stage.start((origin, {"ca": ca, "server_name": "app.test"})).connect().send(GET)
    with pytest.raises((ssl.SSLError, ConnectionError)):
        origin.accept()
    assert (client.refusal()[0], stage.errors()) == (502, {"tls": 1})


def test_a_backend_that_has_only_cbc_ciphers_is_served(stage, authority):
    context = authority.server("127.0.0.1")
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    context.set_ciphers("ECDHE-ECDSA-AES128-SHA256")
    assert is_served(stage, context, ca=authority.file)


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
