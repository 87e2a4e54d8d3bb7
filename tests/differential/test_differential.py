"""What both HAProxy and nginx pass, stickylb passes, in clean framing of its own.

Ambiguous framing is still refused.
"""

import re
from contextlib import ExitStack
from typing import NamedTuple

import pytest

from tests.differential import lenient, proxies, verdicts
from tests.differential.client import Outcome
from tests.differential.generator import messages
from tests.harness.balancers import ROOT
from tests.harness.workers import ENGINES

HEADING = "Differences from HAProxy and nginx"
# These are refused on purpose, alone or combined with others, although both rivals pass them.
DIFFERENCES = {
    "A bare LF in a request's chunks": [
        "request: a bare LF after a chunk size",
        "request: a bare LF after an extension",
        "request: a bare LF after a chunk",
        "request: a bare LF after the last chunk's size",
        "request: a bare LF after a trailer",
        "request: a bare LF after the trailers",
        "request: bare LFs throughout the chunks",
    ],
    "A response with both a length and a transfer coding": [
        "response: a length, then chunked",
        "response: chunked, then a length",
        "response: chunked and a length of zero",
        "response: an empty coding and a length",
    ],
    "A chunked response in HTTP/1.0": ["response: chunked in HTTP/1.0"],
    "A status that is not from 100 to 999": [
        "response: a status of two digits",
        "response: a status of four digits",
        "response: the status 000",
        "response: the status 099",
    ],
    "A response in another protocol": ["response: RTSP/1.0"],
    "A NUL in a response's head": ["response: a NUL in the reason"],
    "A Host with a URL's delimiters": [
        "request: the Host 'user@app.test'",
        "request: the Host 'app.test?a'",
        "request: the Host 'app.test#a'",
        r"request: the Host 'app.test\\a'",
        "request: 0x3f in Host",
        "request: 0x5c in Host",
    ],
    "An upgrade to h2c": ["request: h2c accepted"],
}
EXCUSED = {name for names in DIFFERENCES.values() for name in names}


class Trial(NamedTuple):
    haproxy: Outcome
    nginx: Outcome
    stickylb: Outcome

    @property
    def message(self):
        return self.stickylb.message

    @property
    def rivals_pass(self):
        return self.haproxy.passed and self.nginx.passed

    def describe(self, fault):
        return (
            f"{self.message.name}: {fault}\n"
            f"    {self.message.sent!r}\n"
            f"    HAProxy: {self.haproxy}; nginx: {self.nginx}; stickylb: {self.stickylb}"
        )


@pytest.fixture(scope="module")
def rivals(tmp_path_factory):
    """What each of the two makes of each message."""
    programs = proxies.haproxy, proxies.nginx
    # A program that is missing skips the tests here, before any is started.
    prepared = [program(tmp_path_factory.mktemp(program.__name__)) for program in programs]
    with ExitStack() as stack:
        clients = [stack.enter_context(each) for each in prepared]
        return [[client.outcome(message) for client in clients] for message in messages()]


@pytest.fixture(scope="module", params=ENGINES)
def trials(request, tmp_path_factory, rivals):
    with proxies.stickylb(tmp_path_factory.mktemp(request.param), request.param) as client:
        return [Trial(*theirs, client.outcome(theirs[0].message)) for theirs in rivals]


def expect_no_fault(trials, fault_of):
    assert trials
    faults = [trial.describe(fault) for trial in trials if (fault := fault_of(trial))]
    if faults:
        pytest.fail("\n".join([f"{len(faults)} of {len(trials)} messages:", *faults]), False)


def test_what_both_rivals_pass_is_passed(trials):
    def fault(trial):
        message = trial.message
        if not trial.stickylb.passed:
            excused = any(f"{message.kind}: {quirk}" in EXCUSED for quirk in message.quirks)
            return None if excused else "it is not passed"
        # Each rival rewrites an absolute target in its own way, and either will do as well.
        *theirs, ours = (outcome.requests[0].method_and_target for outcome in trial)
        sent = lenient.request(message.request).method_and_target
        return None if ours in (sent, *theirs) else f"the backend got {ours}"

    passed = [trial for trial in trials if trial.rivals_pass]
    # A rival that was set up wrongly would pass little, and so excuse nearly everything.
    assert len(passed) > len(trials) / 3
    expect_no_fault(passed, fault)


def test_whatever_is_sent_on_is_clean(trials):
    expect_no_fault(trials, lambda trial: verdicts.uncleanness(trial.stickylb))


def test_ambiguous_framing_is_refused(trials):
    ambiguous = [trial for trial in trials if trial.message.ambiguous]
    expect_no_fault(ambiguous, lambda trial: verdicts.acceptance(trial.stickylb))


def test_no_message_leaves_a_client_or_a_backend_waiting(trials):
    expect_no_fault(trials, lambda trial: trial.stickylb.hung and "it hangs")


def test_no_difference_is_stale(trials):
    """The rivals are not asked, as what they pass changes from one version to the next."""
    listed = [trial for trial in trials if trial.message.name in EXCUSED]
    assert {trial.message.name for trial in listed} == EXCUSED
    expect_no_fault(listed, lambda trial: trial.stickylb.passed and "it is no longer refused")


def test_every_difference_has_its_row_in_the_manual():
    page = (ROOT / "docs/reference/proxy.md").read_text()
    section = re.search(rf"^#+ {HEADING}\n(.*?)(?=^#|\Z)", page, re.M | re.S)
    assert section, f"docs/reference/proxy.md has no section called {HEADING!r}"
    rows = "\n".join(re.findall(r"^\|.*", section[1], re.M)).replace("`", "").lower()
    assert [name for name in DIFFERENCES if name.lower() not in rows] == []
