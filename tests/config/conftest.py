from textwrap import dedent

import pytest
import trustme

from stickylb.config import loading
from stickylb.config.faults import ConfigError


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads text or bytes as lb.yaml. Text that never mentions `backend` gains one at its end."""
    monkeypatch.chdir(tmp_path)

    def load(content, **environ):
        if isinstance(content, str):
            extra = "" if "backend" in content else "\nbackends: [127.0.0.1:9001]\n"
            content = (dedent(content).removeprefix("\n") + extra).encode()
        (tmp_path / "lb.yaml").write_bytes(content)
        return loading.load("lb.yaml", {"HOME": "/home/lb"} | environ)

    return load


@pytest.fixture
def faults(load):
    def faults(content, **environ):
        with pytest.raises(ConfigError) as caught:
            load(content, **environ)
        return caught.value.faults

    return faults


@pytest.fixture
def pems(tmp_path):
    """Writes ca.pem, and the pairs a.pem, a.key and b.pem, b.key."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    for name in "ab":
        leaf = authority.issue_cert(f"{name}.localhost")
        leaf.cert_chain_pems[0].write_to_path(tmp_path / f"{name}.pem")
        leaf.private_key_pem.write_to_path(tmp_path / f"{name}.key")
