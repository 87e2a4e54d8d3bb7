"""The bench must not call a target met when it is not, nor count a run that did the wrong work."""

from types import SimpleNamespace

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.hashes import SHA256

from bench import handshakes
from bench.certificate import write_certificate
from bench.compare import throughput
from bench.report import Run
from bench.rig import NATIVE


@pytest.mark.parametrize(
    ("rate", "cpu_us", "faults", "result"),
    [(50, 10, [], "met"), (500, 19, [], "missed"), (500, 10, ["1 read errors"], "FLAGGED")],
)
def test_the_native_engine_is_judged_by_cpu_time_and_not_by_rate(rate, cpu_us, faults, result):
    runs = {
        NATIVE: [Run({"rate": rate, "cpu_us": cpu_us}, faults)],
        "HAProxy": [Run({"rate": 100, "cpu_us": 20})],
    }
    report = throughput(SimpleNamespace(releases=[]), "", runs, [(NATIVE, "HAProxy", 1.2)])
    assert [verdict.result for verdict in report.verdicts] == [result]


@pytest.mark.parametrize(
    ("resume", "kinds", "group", "fault"),
    [
        (True, ["full", "resumed"], "X25519", None),
        (False, ["full", "full"], "X25519", None),
        (True, ["full", "full"], "X25519", "were not resumed"),
        (False, ["full", "resumed"], "X25519", "were resumed"),
        (True, ["full"], "X25519", "there were 1 handshakes"),
        (True, ["full", "resumed"], "secp384r1", "agreed on TLSv1.3 secp384r1"),
    ],
)
def test_handshakes_of_another_kind_are_a_fault(tmp_path, monkeypatch, resume, kinds, group, fault):
    monkeypatch.setattr(handshakes, "compiled", lambda *_: "recorder")
    file = write_certificate(tmp_path)
    instance = SimpleNamespace(
        setup=SimpleNamespace(certificate=file), rig=SimpleNamespace(directory=lambda: tmp_path)
    )
    record = handshakes.Handshakes(instance, resume)
    digest = x509.load_pem_x509_certificate(file.read_bytes()).fingerprint(SHA256()).hex()
    with open(record.env["HANDSHAKES_FILE"], "w") as lines:
        lines.writelines(f"{kind} TLSv1.3 {group} {handshakes.CIPHER} {digest}\n" for kind in kinds)
    faults = record.faults(least=2, most_full=1 if resume else None)
    assert [fault in each for each in faults] == [True] * bool(fault)
