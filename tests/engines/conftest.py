import subprocess

import pytest

from tests.harness.tools import tool


@pytest.fixture
def script(tmp_path):
    """Makes a program from a line of shell, to install in the native engine's place."""

    def make(line):
        path = tmp_path / "other-engine"
        path.write_text(f"#!/bin/sh\n{line}\n")
        path.chmod(0o755)
        return path

    return make


@pytest.fixture
def pair(tmp_path):
    """Makes a self-signed certificate for localhost, with a key as `openssl req` is asked for."""

    def make(kind, name="site"):
        cert, key = tmp_path / f"{name}.pem", tmp_path / f"{name}.key"
        algorithm, _, curve = kind.partition("/")
        options = ["-pkeyopt", f"ec_paramgen_curve:{curve}"] * bool(curve)
        names = "-subj", "/CN=localhost", "-addext", "subjectAltName=DNS:localhost"
        request = tool("openssl"), "req", "-x509", "-nodes", "-newkey", algorithm, *options, *names
        subprocess.run([*request, "-out", cert, "-keyout", key], check=True, capture_output=True)
        return {"cert": str(cert), "key": str(key)}

    return make
