"""The keys by which pools and routes treat their requests differently."""

from datetime import UTC, datetime, timedelta

import pytest

from stickylb.config import warnings
from stickylb.config.engines import Engine
from stickylb.control.compiler.policies import compile_policy
from stickylb.control.reloading import File
from stickylb.settings import Route
from tests.cli.running import cli

LEVELS = """
    backends: [127.0.0.1:9001]
    timeouts: {connect: 1s, response: 10s, tunnel: 1m}
    limits: {body: 1MB, client_rate: 5/s}
    headers: {request: {A: top, B: {from: Client}}}
    error_page: page.html
    pools:
      app:
        backends: [127.0.0.1:9002]
        timeouts: {connect: 3s, response: 20s}
        limits: {body: off}
        headers: {request: {a: null}}
        error_page: off
        maintenance: yes
    routes:
      - {path: /a/b/, pool: app, strip_prefix: /a/, allow: "10.0.0.0/8, ::1", limits: {body: 2}}
      - path: /a
        pool: app
        strip_prefix: "True"
        allow: []
        timeouts: {tunnel: 2m}
        limits: {client_rate: off}
"""


def test_each_level_gives_only_what_it_says(load, tmp_path):
    (tmp_path / "page.html").write_bytes(b"\xef\xbb\xbf<p>sorry\r\n")
    settings = load(LEVELS)
    policies = [compile_policy(settings, r, None) for r in (Route("default"), *settings.routes)]
    assert [
        (p.acknowledgement_timeout / 2, p.response_timeout, p.tunnel_timeout, p.body_limit)
        for p in policies
    ] == [(1, 10, 60, 10**6), (3, 20, 60, 2), (3, 20, 120, None)]
    assert [(p.client_rate, p.page, p.maintenance) for p in policies] == [
        ((5, 1), 0, False),
        ((5, 1), None, True),
        (None, None, True),
    ]
    assert policies[0].rate_scope == policies[1].rate_scope
    assert [p.request_headers.add for p in policies] == [((b"A", b"top"),), (), ()]
    assert [(r.prefix, r.allow) for r in settings.routes] == [
        ("/a", ("10.0.0.0/8", "::1/128")),
        ("/a", ()),
    ]
    assert list(settings.pages.values()) == [b"<p>sorry\r\n"]
    file = File(settings, {}, Engine())
    assert File.decode(file.encode()).settings == settings  # as at a restart


def route(keys):
    return f"routes: [{{path: /app, pool: default, {keys}}}]"


@pytest.mark.parametrize(
    ("text", "key", "mend"),
    [
        (route("strip_prefix: app"), "routes[0].strip_prefix", "such as /app"),
        (route("strip_prefix: /ap"), "routes[0].strip_prefix", "not the start of"),
        (route("allow: [10.0.0.0/33]"), "routes[0].allow[0]", "such as 10.0.0.0/8"),
        (route("timeouts: {connect: 1s}"), "routes[0].timeouts.connect", "in a pool"),
        (route("limits: {head: 1KiB}"), "routes[0].limits.head", "at the top level"),
        (route("maintenance: true"), "routes[0].maintenance", "in a pool"),
        (
            route("headers: {request: {Host: null}}"),
            "routes[0].headers.request.Host",
            "needs a Host",
        ),
        (route("headers: {response: {a: x, A: y}}"), "routes[0].headers.response.A", "keep one"),
        ("headers: {request: {A: {from: clinet}}}", "headers.request.A", "did you mean client"),
        ("headers: {request: {A: {form: client}}}", "headers.request.A", "{from: client}"),
        ("headers: {request: {A: {from: [a]}}}", "headers.request.A", "one value"),
        ("client_ip_header: X Real IP", "client_ip_header", "such as X-Real-IP"),
        ("client_ip_header: $http_x_real_ip", "client_ip_header", "such as X-Real-IP"),
        ("client_ip_header: proxy_protocol", "client_ip_header", "`proxy_protocol: true`"),
        ("sticky: {by: 'arg:'}", "sticky.by", "arg:NAME"),
        ("error_page: gone.html", "error_page", "No such file"),
        ("error_page: <h1>Sorry</h1>", "error_page", "not its content"),
        ("backends: [{address: 'https://a', cert: a.pem}]", "backends[0].cert", "needs `key`"),
        ("backends: [{dns: 'https://a', cert: a.pem, key: b.key}]", "backends[0]", "own private"),
        ("backends: [{address: 'a:1', key: a.key}]", "backends[0].key", "only for https://"),
    ],
)
def test_a_bad_value_gets_its_line_and_its_mend(faults, pems, text, key, mend):
    (fault,) = faults(f"workers: 1\n{text}")
    assert fault.startswith(f"lb.yaml:2: {key}: ")
    assert mend in fault


@pytest.mark.parametrize(
    ("content", "mend"), [(b"", "empty"), (b"caf\xe9", "not UTF-8"), (bytes(300_000), "256 KiB")]
)
def test_a_page_that_cannot_be_served_is_one_fault_however_many_inherit_it(
    faults, tmp_path, content, mend
):
    (tmp_path / "page.html").write_bytes(content)
    (fault,) = faults(LEVELS.replace("error_page: off", ""))
    assert fault.startswith("lb.yaml:5: error_page: ")
    assert mend in fault


def test_a_bad_route_does_not_shift_the_faults_of_the_next(faults):
    found = faults("""
        routes:
          - {path: /a}
          - {path: /b, pool: default, headers: {request: {Host: null}}, strip_prefix: /c}
    """)
    assert [fault.split(":")[1] for fault in found] == ["2", "3", "3"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("headers: {request: {X-Real-IP: $remote_addr}}", "X-Real-IP: $remote_addr is sent as"),
        (route("headers: {request: {A: 'a://$host'}}"), "write {from: host}"),
        ("headers: {request: {A: $proxy_add_x_forwarded_for}}", "remove it"),
        ("headers: {response: {A: '%[src]'}}", "write {from: client}"),
        ("client_ip_header: X-Real-IP", "list the proxies"),
        ("headers: {response: {set-cookie: a=b}}", "replaces every cookie"),
        ("routes: [{path: /a, pool: default}, {pool: default, allow: ::1}]", "`allow: []`"),
        (route("allow: '${NETS:-}'"), "`allow` has no value"),
        ("headers: {request: {A: '{from: client}'}}", "remove its quotes"),
        (route("strip_prefix: true, allow: ::1"), "anyone reaches the same under /;"),
        (route("allow: ::1") + "\nlisten: [80, {address: 81, tcp: default}]", "tcp listener"),
        ("maintenance: true", "pool default is in maintenance"),
        ("routes: [{host: a, pool: default, strip_prefix: true}]", "nothing to strip"),
        ("routes: [{host: a, pool: default, allow: ::1}]", "anyone who names another"),
        *(
            (
                f"routes: [{{path: /a/b, pool: default, strip_prefix: {inner}}}, "
                "{path: /a, pool: default, strip_prefix: true}]",
                "for /b, write `strip_prefix: /a`",
            )
            for inner in ("true", "false")
        ),
    ],
)
def test_a_doubt_is_a_warning(load, text, words):
    (warning,) = warnings.about(load(text))
    assert words in warning


@pytest.mark.parametrize("value", ["US$5", "$2b$10$abcdef", "Basic a$b", "$hosting", "100%"])
def test_a_dollar_alone_is_no_variable(load, value):
    assert not list(warnings.about(load(f"headers: {{request: {{A: '{value}'}}}}")))


@pytest.mark.parametrize(
    ("begins", "ends", "words"),
    [
        (-90, -1, "expired on"),
        (-80, 10, "expires soon"),
        (1, 90, "not valid until"),
        (-1, 20, ""),
        (-4, 2, ""),
        (-5.5, 0.5, "expires soon"),
    ],
)
def test_check_tells_of_a_certificates_dates(tmp_path, authority, begins, ends, words):
    begins, ends = (datetime.now(UTC) + timedelta(days) for days in (begins, ends))
    pair = authority.issue("a", not_before=begins, not_after=ends)
    keys, file = f"cert: {pair.cert}, key: {pair.key}", tmp_path / "lb.yaml"
    for text in (
        f"backends: [a:1]\nlisten: {{address: 443, tls: {{{keys}}}}}",
        f"backends: [{{address: 'https://a', {keys}}}]",
    ):
        file.write_text(text)
        status, _, said = cli("check", "-c", file)
        assert status == 0
        assert (words in said and pair.cert in said) if words else not said
