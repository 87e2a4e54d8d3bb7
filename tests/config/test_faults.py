"""What a bad file is told."""

import json
import re
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from stickylb.config import loading, models
from stickylb.config.faults import ConfigError

SECRET = "hunter2" * 5

# A file of one line, then the start of its only fault.
MISTAKES = r"""
health: {intervall: 1s}                  | health.intervall: unknown key; did you mean interval?
log: {colour: red}                       | log.colour: unknown key; choose from level, format
backend: [a:1]                           | backend: unknown key; did you mean backends?
hold: 30m                                | hold: unknown key; indent it under sticky
sticky: {max_age: 1h}                    | sticky.max_age: unknown key; indent it under cookie
log: {level: warn}                       | log.level: unknown value; did you mean warning?
log: {access: 1}                         | log.access: must be true or false
log: debug                               | log: expected `key: value` pairs
log: {level: [info]}                     | log.level: takes one value
log: {level: info, level: info}          | log.level: also given on line 1
log: {<<: 3}                             | log: << takes a mapping
log: !include other.yaml                 | log: put a value that begins with !
workers: true                            | workers: must be a whole number from 1 to 256, or auto
workers: 257                             | workers: must be a whole number from 1 to 256
workers: 1.5                             | workers: must be a whole number
workers: ${N}                            | workers: the variable N is not set
workers: ${N-1}                          | workers: write a variable as ${NAME}
state_dir: $HOME/state                   | state_dir: a variable needs braces; write ${HOME}
timeouts: {idle: .inf}                   | timeouts.idle: not a duration
timeouts: {idle: off}                    | timeouts.idle: not a duration
limits: {head: 2MiB}                     | limits.head: must be from 1KiB to 1MiB
limits: {body: 10m}                      | limits.body: not a size
listen: []                               | listen: takes 1 to 64 addresses
listen: 70000                            | listen: the port '70000' is not
listen: http://a:80                      | listen: must be HOST:PORT or a port
listen: [80, 127.0.0.1:80]               | listen[1]: 127.0.0.1:80 is taken by listen[0]
listen: 9180                             | listen: *:9180 is taken by admin.listen
cluster: {listen: localhost:8080}        | cluster.listen: localhost:8080 is taken by listen
listen: {adress: 80}                     | listen.adress: unknown key; did you mean address?
listen: {address: 80, proxy_protocol: on} | listen.proxy_protocol: needs trusted_proxies
listen: {address: 1, tls: {cert: a.pem}} | listen.tls.key: is required
listen: {address: 1, tls: {cert: c, key: a.key}} | listen.tls.cert: cannot read
listen: {address: 1, tls: {cert: a.pem, key: b.key}} | listen.tls: cannot use
listen: {address: 1, redirect: https, tls: {cert: a.pem, key: a.key}} | listen.redirect: this
admin: {listen: {address: 1, redirect: https}} | admin.listen.redirect: unknown key
listen: {address: 1, tcp: default, redirect: https} | listen.redirect: a tcp listener reads no HTTP
listen: {address: 1, tcp: a/b}           | listen.tcp: a pool's name is 1 to 64
listen: [1, {address: 2, tcp: defualt}]  | listen[1].tcp: no pool is named defualt; did you mean def
{listen: {address: 1, tcp: cach}, pools: {cache: {backends: a:1}}} | listen.tcp: no pool is named
{listen: {address: 1, tcp: default}, pools: {a: {backends: a:1}}} | listen.tcp: no pool is named def
{listen: {address: x, tcp: a}, pools: {a: {backends: a:1}}} | listen.address: 'x' has no port
admin: {listen: {address: 1, tcp: default}} | admin.listen.tcp: unknown key
backends: [{address: a:1, send_proxy: v2}] | backends[0].send_proxy: must be true or false
admin: {listen: [1, 2]}                  | admin.listen: expected `key: value` pairs
admin: {token: false}                    | admin.token: is the token itself
admin: {token: $STICKYLB_TOKEN}          | admin.token: a variable needs braces
cluster: {secret: $A_SECRET_WHOSE_NAME_IS_LONG_ENOUGH} | cluster.secret: a variable needs braces
trusted_proxies: [cdn.example]           | trusted_proxies[0]: must be an IP address
backends: []                             | backends: a pool needs a backend
backends: [9001]                         | backends[0]: '9001' has no host
backends: [a:1, "HTTP://A:1/"]           | backends[1]: the name 'a:1' is also on line 1
backends: [dns: a:1, dns: A:1]           | backends[1]: the dns entry a:1 is also on line 1
backends: [name: a]                      | backends[0]: needs either `address` or `dns`
backends: [{address: a:1, dns: a:1}]     | backends[0]: needs either `address` or `dns`
backends: [{address: a:1, name: " a"}]   | backends[0].name: a name is 1 to 253
backends: [{address: a:1, name: "a\ab"}] | backends[0].name: a name is printable
backends: [{address: a:1, weight: 0}]    | backends[0].weight: must be a number above 0
backends: [{address: a:1, weight: nan}]  | backends[0].weight: must be a number above 0
backends: [{address: a:1, weight: 1e-9}] | backends[0].weight: gives no point
backends: [{address: a:1, ca: ca.pem}]   | backends[0].ca: is only for https://
backends: [{address: https://a, ca: a.key}] | backends[0].ca: /
backends: [{address: a:1, refresh: 1s}]  | backends[0].refresh: is only for `dns`
backends: [{dns: a:1, name: a}]          | backends[0].name: is for one backend
backends: [dns: unix:/a]                 | backends[0].dns: must be HOST:PORT
backends: [localhost:8080]               | backends[0]: localhost:8080 is where this balancer
{listen: 80, backends: ["[::1]:80"]}     | backends[0]: [::1]:80 is where this balancer
{listen: x, backends: [localhost:8080]}  | listen: 'x' has no port
ring: {layout: nginx, vnodes: 160}       | ring.vnodes: layout nginx has 160 points
{ring: {layout: nginx}, sticky: {ipv6_prefix: 64}, backends: a:1} | sticky.ipv6_prefix: layout
{ring: {layout: nginx}, backends: [{address: a:1, weight: 1.5}]} | backends[0].weight: must be a
sticky: {hold: 0}                        | sticky.hold: must be from 1s to 30d, or off
sticky: {hold: true}                     | sticky.hold: not a duration
sticky: {by: "header:a b"}               | sticky.by: must be ip, cookie, cookie:NAME, header:NAME
sticky: {by: "cookie:a=b"}               | sticky.by: must be ip, cookie, cookie:NAME, header:NAME
sticky: {by: path:/rooms/{key}}          | not valid YAML; inside [ ] or { }, put the path in quotes
sticky: {by: path:/rooms}                | sticky.by: must be a path with {key} as one whole segment
sticky: {by: "path:/room-{key}"}         | sticky.by: must be a path with {key} as one whole segment
sticky: {by: "path:/{key}/{key}"}        | sticky.by: must be a path with {key} as one whole segment
sticky: {by: header:k, learn: true}      | sticky.learn: `learn` needs sticky.hold; add one
sticky: {learn: true, hold: 1m}          | sticky.learn: needs `by: header:NAME` or
sticky: {by: cookie, learn: true}        | sticky.learn: needs `by: header:NAME` or
sticky: {place: least_requests}          | sticky.place: with `by: ip` the key decides; remove it
sticky: {by: none, place: least_sessions} | sticky.place: least_sessions counts learned sessions
sticky: {by: none, place: fewest}        | sticky.place:
sticky: {by: cookie, place: ip, cookie: {place: random}} | sticky.cookie.place: is the older
sticky: {cookie: {name: a=b}}            | sticky.cookie.name: not a cookie name
sticky: {cookie: {path: /a;b}}           | sticky.cookie.path: must begin with /
sticky: {cookie: {same_site: None, secure: no}} | sticky.cookie.secure: browsers refuse
health: {path: up, status: 200}          | health.path: must begin with /
health: {status: 200}                    | health.status: needs health.path
health: {path: /, status: []}            | health.status: no status would pass
health: {path: /, status: [299-200]}     | health.status[0]: must be a status
headers: {request: {a b: c}}             | headers.request.a b: not a header name
headers: {request: {"a\nb": c}}          | headers.request.'a\nb': remove the invisible
headers: {request: {"\ud800": c}}        | headers.request.'\ud800': remove the invisible
headers: {request: {A: "b\r\nC: d"}}     | headers.request.A: has a line break
headers: {request: {A: b, a: c}}         | headers.request.a: also given as A
headers: {request: {host: null}}         | headers.request.host: every request needs a Host
headers: {response: {Content-Length: }}  | headers.response.Content-Length: belongs to each
headers: {request: {"[key]": a}}         | headers.request.[key]: not a header name
headers: {response: [a]}                 | headers.response: expected `name: value` pairs
pools: {a: {backends: a:1}}              | pools.a: no route leads to this pool
pools: {a/b: {backends: a:1}}            | pools.a/b: a pool's name is 1 to 64
{pools: {a: }, routes: [pool: a], backends: a:1} | pools.a.backends: a pool needs a backend
{pools: {default: {backends: a:1}}, backends: b:1} | pools.default: the top-level backends
{pools: {chat: {backends: a:1}}, routes: [pool: cat]} | routes[0].pool: no pool is named cat; did
routes: [path: /a]                       | routes[0].pool: is required
routes: [{pool: default, host: a.*.com}] | routes[0].host: must be a host
routes: [{pool: default, path: /a/*}]    | routes[0].path: must be a prefix
cluster: {listen: 7946}                  | cluster.secret: is required off loopback
cluster: {listen: 7946, secret: short}   | cluster.secret: must be 32 characters or more
cluster: {listen: 7946, secrets: a}      | cluster.secrets: unknown key; did you mean secret?
cluster: {peers: lb-2, secret: "${S}"}   | cluster.listen: the peer lb-2 cannot reach
cluster: {secret: [&s "${S}", *s, *s, *s, *s]} | cluster.secret: takes at most 4
cluster: {advertise: 0.0.0.0}            | cluster.advertise: nobody can dial 0.0.0.0
"""


@pytest.mark.parametrize("row", MISTAKES.strip().splitlines(), ids=lambda row: row.split(" |")[0])
def test_one_mistake_is_one_fault(faults, pems, row):
    text, expected = (part.strip() for part in row.split(" | "))
    [fault] = faults(text, S=SECRET)
    assert fault.startswith(f"lb.yaml:1: {expected}")


def test_every_fault_is_reported_in_line_order(load):
    with pytest.raises(ConfigError) as caught:
        load("""
            routes:
              - {pool: nowhere}
            backends:
              - ftp://a
              - {name: web, address: a:1, weight: heavy}
              - name: web
                address: b:1
                ca: ca.pem
            workers: ${WORKERS}
            health:
              fall: 1
              fall: 2
              intervall: 1s
        """)
    assert [fault.split(": ")[:2] for fault in str(caught.value).splitlines()] == [
        ["lb.yaml:2", "routes[0].pool"],
        ["lb.yaml:4", "backends[0]"],
        ["lb.yaml:5", "backends[1].weight"],
        ["lb.yaml:6", "backends[2]"],
        ["lb.yaml:8", "backends[2].ca"],
        ["lb.yaml:9", "workers"],
        ["lb.yaml:12", "health.fall"],
        ["lb.yaml:13", "health.intervall"],
    ]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"", ":1: the file is empty"),
        (b"# only a comment\n---\n", ":1: the file is empty"),
        (b"- a:1\n", ":1: expected `key: value` lines"),
        (b"a: 1\nb: caf\xe9\n", ":2: not UTF-8"),
        ("a: 1".encode("utf-16"), ":1: not UTF-8"),
        (b"a: 1\nb: \x00\n", ":2: remove the control character U[+]0000"),
        (b"a: 1\n---\nb: 2\n", ":3: a second YAML document"),
        (b"health:\n\tpath: /\n", ":2: not valid YAML.*spaces, not tabs"),
        (b"a: 1\nb: [1,\nc: 2\n", ":2: not valid YAML.*brackets"),
        (b"a: 1\nb: 'open\nc: 2\n", ":2: not valid YAML.*quotes"),
        (b"a:\n  b: 1\n c: 2\n", ":3: not valid YAML.*indentation"),
        (b"a: 1\nlisten: [::]:80\n", ":2: not valid YAML.*IPv6 address in quotes"),
        (b"backends: [${A}]\n", ":1: not valid YAML.*variable in quotes"),
        (b"host: *.example.com\n", r":1: not valid YAML.*begins with \*"),
        (b"```yaml\na: 1\n```\n", ":1: not valid YAML.*remove the ```"),
        (b"a: 1\nb:\xc2\xa02\nc: 3\n", ":2: not valid YAML.*no-break space"),
        (b"a:\xc2\xa01\n\nb:\n", ":1: not valid YAML.*no-break space"),
        (b"%YAML 1.9\n---\na: 1\n", ":1: not valid YAML"),
        (b'a: "\\UFFFFFFFF"\n', ":1: not valid YAML"),
        (b"a: &a [*a]\n", ":1: .*too large or too deep"),
        pytest.param(b"[" * 600, ":1: nested too deeply", id="deep"),
        pytest.param(b"#" * (2**20 + 1), ": larger than 1 MiB", id="large"),
    ],
)
def test_a_file_that_is_no_configuration(faults, content, expected):
    [fault] = faults(content)
    assert re.match(f"lb.yaml{expected}", fault)


@pytest.mark.parametrize(("name", "cause"), [("absent", "No such file"), (".", "Is a directory")])
def test_a_file_that_cannot_be_read(tmp_path, name, cause):
    with pytest.raises(ConfigError, match=f"cannot read the file: {cause}"):
        loading.load(tmp_path / name)


@pytest.mark.parametrize("leaf", ["x", "x" * 10_000], ids=["many values", "much text"])
def test_alias_expansion_is_bounded(faults, leaf):
    levels = [f"k{n}: &k{n} [{', '.join([f'*k{n - 1}'] * 9)}]" for n in range(1, 12)]
    [fault] = faults("\n".join([f"k0: &k0 {leaf}", *levels]))
    assert "too large or too deep" in fault


def test_the_mend_for_too_many_points_works(load, faults):
    backends = "backends: [{address: a:1, weight: 1000}, {address: b:1, weight: 333.3}]"
    [fault] = faults(backends)
    vnodes = int(re.search(r"lower ring.vnodes to (\d+)", fault)[1])
    assert load(f"{backends}\nring: {{vnodes: {vnodes}}}").pools["default"].ring.vnodes == 3750


def test_counts_are_bounded(load, faults):
    def hosts(count):
        return ",".join(f"h{n}.localhost" for n in range(count))

    ring, peers = "ring: {vnodes: 1}\nbackends: ${HOSTS}", "cluster:\n  peers: ${HOSTS}"
    assert len(load(ring, HOSTS=hosts(2000)).pools["default"].backends) == 2000
    assert "2001 backends are too many" in faults(ring, HOSTS=hosts(2001))[0]
    assert len(load(peers, HOSTS=hosts(256)).cluster.peers) == 256
    assert "at most 256 peers" in faults(peers, HOSTS=hosts(257))[0]
    pools = {f"p{n}": {"backends": "a:1"} for n in range(257)}
    assert "257 pools are too many" in faults(json.dumps({"pools": pools}))[0]


def test_an_encrypted_key_is_a_fault_and_no_prompt(faults, pems):
    key = serialization.load_pem_private_key(Path("a.key").read_bytes(), None)
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    Path("a.key").write_bytes(key.private_bytes(*form, serialization.BestAvailableEncryption(b"x")))
    [fault] = faults("listen: {address: 443, tls: {cert: a.pem, key: a.key}}")
    assert "a.key is encrypted" in fault


@pytest.mark.parametrize(
    "text",
    [
        "cluster: SECRET",
        "cluster: {secret: hunter2}",
        "cluster: {secret:SECRET}",
        "cluster: {secrett: SECRET}",
        "cluster: {secret: {SECRET: 1}}",
        "cluster: {secret: SECRET, secret: SECRET}",
        "cluster:\n  listen: 127.0.0.1:7946\n    secret:SECRET",
        "admin: {token: a,SECRET}",
        "admin: {token: SECRET SECRET}",
        "admin:\n  token: *SECRET",
        "admin:\n  token: &SECRET",
        "admin:\n  token: !SECRET",
        "admin:\n  token: !SECRET!x y",
        "admin:\n  token: 'SECRET",
        "admin:\n  token: |SECRET",
        "admin:\n  token: SECRET: x",
        "admin:\n  token: ${SECRET",
        "headers: {request: {Authorization:Bearer SECRET}}",
        "backends: [http://user:SECRET@a:1]",
        "listen: {address: 1, tls: {cert: a, key: '-----BEGIN PRIVATE KEY----- SECRET'}}",
    ],
)
def test_no_fault_shows_a_secret(faults, text):
    assert "hunter2" not in "".join(faults(text.replace("SECRET", SECRET)))


KEYS = sorted({key for s in models.json_schema()["$defs"].values() for key in s["properties"]})
WORDS = ["a:1", "https://a", "unix:a", "80", "0", "/", "", "off", "nginx", "default", "${X}", "\n"]
TREES = st.recursive(
    st.none() | st.sampled_from(WORDS) | st.text(max_size=4),
    lambda tree: st.lists(tree, max_size=3) | st.dictionaries(st.sampled_from(KEYS), tree),
    max_leaves=8,
)


@settings(suppress_health_check=list(HealthCheck), max_examples=100)
@given(
    st.dictionaries(st.sampled_from(list(models.json_schema()["properties"])), TREES, max_size=4)
)
def test_any_tree_loads_or_has_faults_of_one_line_each(load, tree):
    try:
        pools, faults = load(json.dumps({"backends": "a:1"} | tree)).pools, []
    except ConfigError as error:
        pools, faults = {}, error.faults
    assert pools or faults
    assert all(re.fullmatch(r"lb\.yaml:1: .+", fault) and fault.isprintable() for fault in faults)
