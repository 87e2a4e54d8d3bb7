"""Generated exchanges for comparing the engines. Each function draws one from a `random.Random`."""

from tests.differential import generator, messages, request_quirks, response_quirks
from tests.differential.player import LAST, Exchange
from tests.harness.proxy_headers import SIGNATURE
from tests.harness.stage import closing

TRUSTED = ("127.10.0.0/16", "10.0.0.0/8", "fd00::/8")
PROXY, STRANGER, INSIDER = "127.10.0.1", "127.30.0.1", "127.20.0.1"
# These stand in headers only, and nothing is sent to them.
ADDRESSES = b"""
    203.0.113.7 203.0.113.200 198.51.100.1 10.0.0.1 10.1.2.3 127.20.0.9 0.0.0.0 203.0.113.07 1.2.3
    2001:db8::1 2001:DB8:0:0:0:0:0:1 2001:db8:0:1:: 2001:db8:1:0:0:1:0:0 1:2:3:4:5:6:7::
    fd00::1 :: ::1 ::ffff:203.0.113.7 ::FFFF:a00:1 ::203.0.113.7 ::1:0 ::ffff 64:ff9b::203.0.113.7
    ::ffff:0:203.0.113.7 1::2::3 02001:db8::1 1:0:2:3:4:5:6:7 unknown _hidden
""".split()
SPACES = [b"", b"", b"", b" ", b"\t", b"  "]
ODD_BYTES = [bytes([byte]) for byte in generator.BYTES] + [
    *(each.encode() for each in "\u00e9\u00a0\u0085\u2028\u212a\u017f\u0130\u0661\uff0f"),
    *b"+ - . & _ ' ] * %2F %00".split(),
]
# Those that leave a header or a target sound.
IN_A_VALUE = [each for each in ODD_BYTES if each not in b"\0\r"]
IN_A_TARGET = [each for each in ODD_BYTES if each > b" " and each != b"\x7f"]


def some(rng, choices, most, least=0):
    return rng.choices(choices, k=rng.randint(least, most))


def garbled(rng, text, chance=0.15, odd=IN_A_VALUE):
    """By chance, with a byte put in, taken out, replaced, or changed in its letter case."""
    while rng.random() < chance:
        at = rng.randint(0, len(text))
        old, new = text[at : at + 1], rng.choice(odd)
        text = text[:at] + rng.choice([new + old, new, b"", old.swapcase()]) + text[at + 1 :]
    return text


def listed(rng, members, mark=b","):
    return mark.join(rng.choice(SPACES) + each + rng.choice(SPACES) for each in members)


def header(rng, name, value):
    name = rng.choice([name, name, name.lower(), name.upper()])
    return name + b":" + rng.choice([b" ", *SPACES]) + garbled(rng, value)


def request(headers, target=b"/", method=b"GET", host=b"app.test"):
    line = b"%b %b HTTP/1.1" % (method, target)
    return b"\r\n".join([line, b"Host: " + host, *headers, b"Connection: close", b"\r\n"])


def response(headers, status=200):
    lines = [b"HTTP/1.1 %d OK" % status, *headers, b"Content-Length: 0", b"\r\n"]
    return closing(b"\r\n".join(lines))


# Framing.


def _quirky(rng, make, quirks):
    """Any quirk with a few sloppy ones, which may replace some of its parts."""
    table = rng.choice([quirks.SLOPPY, quirks.ODD, quirks.ODD, quirks.AMBIGUOUS])
    chosen = [rng.choice([*table.values()]), *some(rng, [*quirks.SLOPPY.values()], 2)]
    return make(**{part: value for quirk in reversed(chosen) for part, value in quirk.items()})


def _broken(rng, data):
    return garbled(rng, data, 0.4, [*ODD_BYTES, b"\n", b"\r\n", b"\r\n "])


def request_framing(rng):
    message = _quirky(rng, messages.request, request_quirks)
    answer = message.response if message.tunnel else closing(message.response)
    return Exchange(_broken(rng, message.request + message.held) + LAST, answer)


def response_framing(rng):
    message = _quirky(rng, messages.response, response_quirks)
    return Exchange(message.request + LAST, _broken(rng, message.response))


def _chunks(rng):
    def line(size):
        digits = rng.choice([b"%x", b"%X", b"%03x", b"%020x"]) % size
        extensions = some(rng, [b";a", b";a=b", b';a="b;c"', b" ; a = b", b";"], 2)
        return digits + rng.choice(SPACES) + b"".join(extensions) + b"\r\n"

    body = b"".join(line(size) + b"x" * size + b"\r\n" for size in some(rng, range(1, 10), 3))
    names = [b"X-Sum", b"Grpc-Status", b"Host", b"TE", b"Content-Length", b" X", b"X ", b"Trailer"]
    trailers = b"".join(header(rng, name, b"a b") + b"\r\n" for name in some(rng, names, 3))
    return _broken(rng, body + line(0) + trailers + b"\r\n")


def chunked_body(rng):
    head = b"\r\nTransfer-Encoding: chunked\r\n\r\n"
    if rng.random() < 0.5:
        return Exchange(b"POST / HTTP/1.1\r\nHost: h" + head + _chunks(rng) + LAST)
    asked = b"GET / HTTP/1.%d\r\nHost: h\r\n\r\n" % rng.choice([1, 1, 0])
    return Exchange(asked + LAST, b"HTTP/1.1 200 OK" + head + _chunks(rng))


def kept_connection(rng):
    """A whole exchange, after which either connection may or may not take another request."""

    def hop_by_hop():
        options = b"close Keep-Alive keep-alive upgrade x-a X-B te content-length host".split()
        names = b"Connection Connection Proxy-Connection Upgrade Keep-Alive TE X-A X-B".split()
        return [header(rng, x, listed(rng, some(rng, options, 2))) for x in some(rng, names, 3)]

    method, status = rng.choice([b"GET", b"HEAD", b"POST"]), rng.choice([200, 200, 204, 304, 426])
    logins = some(rng, [b"Authorization: NTLM a", b"Authorization: Basic a"], 1)
    asked = [method + b" / HTTP/1.%d" % rng.choice([1, 1, 0]), b"Host: h", *hop_by_hop(), *logins]
    framing, body = rng.choice([(b"Content-Length: 2", b"ok"), (messages.CHUNKED, b"0\r\n\r\n")])
    body = rng.choice([b"", b"", body]) if method == b"HEAD" or status in (204, 304) else body
    answer = [b"HTTP/1.%d %d OK" % (rng.choice([1, 1, 0]), status), *hop_by_hop(), framing, b""]
    sent = b"\r\n".join([*asked, b"", LAST])
    return Exchange(sent, b"\r\n".join([*answer, body + rng.choice([b"", b"", b"x"])]), stays=True)


def large_head(rng):
    """Near a limit of 1,024 bytes for a head, and half of that for a line."""
    sizes = rng.choice([[rng.randint(502, 516)], [480, rng.randint(450, 505)]])
    headers = [b"X-A:" + rng.choice(SPACES) + b"a" * size for size in sizes]
    return rng.choice(
        [
            Exchange(request(headers)),
            Exchange(request([]), response(headers)),
            Exchange(request([], b"/" + b"a" * rng.randint(495, 516))),
        ]
    )


# Who the client is.


def address(rng):
    forms = [b"%b"] * 6 + [b"%b:80", b"[%b]", b"[%b]:443", b'"[%b]"', b"%b%%eth0", b"[%b%%1]:1"]
    return rng.choice(forms) % rng.choice(ADDRESSES)


def _forwarded_element(rng):
    node = rng.choice([b"for=%b", b'for="%b"', b"For=%b", b"by=%b"]) % address(rng)
    pairs = [node, *some(rng, [b"proto=https", b'host="a,b;c"', b'x="\\""', b'y="', b"for="], 2)]
    return listed(rng, rng.sample(pairs, len(pairs)), b";")


_CLAIMS = {
    b"X-Forwarded-Proto": [b"https", b"http", b"HTTPS, http", b"wss", b"http,https", b""],
    b"X-Forwarded-Host": [b"public.test", b"public.test:8443, b", b"[::1]:1", b"a/b", b""],
    b"X-Forwarded-Port": [b"443", b"8443, 80", b"0080", b"123456", b""],
    b"X-Forwarded-Prefix": [b"/outer", b"/outer/", b"/a, /b", b"//a", b"/", b"a", b""],
    b"X-Request-Id": [b"abc", b"a b", b"a" * 200, b"a" * 201, b""],
    b"Connection": [b"X-Forwarded-For", b"x-real-ip, forwarded", b"X-Forwarded-Proto", b"X-User"],
    b"User-Agent": [b"curl/8", "\u00e9".encode() * 300, b'"\\\xff'],
}
_OTHER_CLAIMS = b"""
    X-Forwarded-Ssl X-Forwarded-User X-Forwarded X-Original-URL True-Client-IP Client-IP Proxy X-Set
    X_Forwarded_For X.Real.IP X-Forwarded_Proto CF_Connecting_IP X_Set X-User X_User X_Request_Id
""".split()


def claims(rng):
    def addresses(name):
        return header(rng, name, listed(rng, [address(rng) for _ in range(rng.randint(0, 3))]))

    names = [b"X-Forwarded-For", b"X-Forwarded-For", b"X-Real-IP", b"CF-Connecting-IP"]
    elements = listed(rng, [_forwarded_element(rng) for _ in range(rng.randint(1, 3))])
    headers = [
        *map(addresses, some(rng, names, 4)),
        *some(rng, [header(rng, b"Forwarded", elements)], 2),
        *(header(rng, name, rng.choice(_CLAIMS[name])) for name in some(rng, [*_CLAIMS], 4)),
        *(header(rng, name, b"1") for name in some(rng, _OTHER_CLAIMS, 2)),
    ]
    source = rng.choice([PROXY, PROXY, PROXY, STRANGER])
    answer = response(some(rng, [b"X-Request-Id: theirs", b"x-set: theirs", b"Server: a"], 2))
    return Exchange(request(rng.sample(headers, len(headers))), answer, source)


def proxy_header(rng):
    if rng.random() < 0.5:
        family = rng.choice([b"TCP4", b"TCP4", b"TCP6", b"TCP6", b"TCP6", b"UNKNOWN", b"UDP4"])
        fitting = [each for each in ADDRESSES if (b":" in each) == (family == b"TCP6")]
        ports = rng.choices([b"1", b"80", b"443", b"0", b"65535", b"00080", b"65536"], k=2)
        ends = rng.choices(rng.choice([fitting, fitting, fitting, ADDRESSES]), k=2)
        sent = garbled(rng, b" ".join([b"PROXY", family, *ends, *ports]) + b"\r\n", 0.2, ODD_BYTES)
    else:
        protocol = rng.choice([0x11, 0x11, 0x21, 0x21, 0x12, 0x10, 0x00, 0x31, 0x41, 0x13])
        starts = [bytes(10) + b"\xff\xff", bytes(12), b"\xfd" + bytes(11), rng.randbytes(12)]
        start = rng.choice(starts) if protocol >> 4 == 2 else b""
        fields = [
            b"\x20\0\5\1\0\0\0\0",
            b"\x20\0\1\0",
            b"\x20\0\0",
            b"\4\0\1x",
            b"\x20\0\7\1",
            b"\1",
        ]
        body = b"".join([start, rng.randbytes(4), start, rng.randbytes(8), *some(rng, fields, 3)])
        body = body[: rng.choice([None, None, None, rng.randrange(40)])]
        command = rng.choice([0x21] * 6 + [0x20, 0x22, 0x11])
        sent = SIGNATURE + bytes([command, protocol]) + len(body).to_bytes(2) + body
    asked = request(some(rng, [b"X-Forwarded-For: 203.0.113.7", b"X-Forwarded-Proto: https"], 2))
    return Exchange(sent + asked, source=rng.choice([PROXY] * 9 + [STRANGER]))


# Sessions.

HELD_KEYS = ["held-1", "held 2", "h\u00e9ld"]


def _key(rng):
    fresh = b"%x" % rng.getrandbits(40)
    held = rng.choice(HELD_KEYS).encode()
    return rng.choice([fresh, fresh, held, b'"%b"' % held, b"", fresh + b"%2B+%c3%a9%ff%", b'"'])


def _cookies(rng, names, value):
    pairs = [name + rng.choice([b"="] * 6 + [b" = ", b""]) + value() for name in names]
    return header(rng, b"Cookie", listed(rng, pairs, rng.choice([b";"] * 5 + [b","])))


def keyed(rng):
    """It may carry a key called `id` in each place where one can be."""

    def in_target():
        return garbled(rng, _key(rng).replace(b" ", rng.choice([b"%20", b"+"])), odd=IN_A_TARGET)

    names = [b"id", b"id", b"id", b"ID", b"%69d", b"xid", b"a"]
    query = b"&".join(x + rng.choice([b"="] * 5 + [b""]) + in_target() for x in some(rng, names, 3))
    start = rng.choice([b"/rooms/"] * 5 + [b"/%72ooms/", b"/Rooms/", b"//rooms/", b"/rooms"])
    path = start + in_target() + rng.choice([b"", b"/", b"/ws"])
    headers = [
        *(header(rng, b"Id", _key(rng)) for _ in range(rng.randint(0, 2))),
        *(_cookies(rng, some(rng, names, 4), lambda: _key(rng)) for _ in range(rng.randint(0, 2))),
        b"X-Forwarded-For: " + address(rng),
    ]
    target = path + rng.choice([b"?"] * 8 + [b"#?", b"??"]) + query
    return Exchange(request(headers, target), source=PROXY)


def _date(rng):
    forms = [
        b"Thu, %(day)b %(month)b %(year)b %(time)b GMT",
        b"Thursday, %(day)b-%(month)b-%(year)b %(time)b GMT",
        b"Thu %(month)b %(day)b %(time)b %(year)b",
        b"%(day)b %(month)b %(year)b %(time)b +0100",
        b"%(year)b/%(month)b/%(day)b %(time)b",
        b"%(day)b %(month)b %(year)b",
        b"0",
    ]
    parts = {
        b"day": [b"01", b"1", b"28", b"31", b"0", b"1st"],
        b"month": [b"Jan", b"Jan", b"feb", b"DECEMBER", b"01"],
        b"year": [b"1970", b"1970", b"2001", b"2999", b"70", b"69", b"01", b"1600", b"99999"],
        b"time": [b"00:00:01", b"00:00:01", b"23:59:59", b"0:0:0", b"24:00:00", b"00:00"],
    }
    return rng.choice(forms) % {name: rng.choice(each) for name, each in parts.items()}


def _set_cookie(rng, name, value):
    ages = [b"0", b"-1", b"00", b"60", b"", b"+0", b"-", b"1e3", b"9" * 30]
    attributes = [
        *[b"Expires=" + _date(rng), b"expires = " + _date(rng), b"Max-Age=" + rng.choice(ages)] * 2,
        *b"Path=/ Path=/ path=/app Path=/app/ Path=app Path Domain=.App.test Domain=".split(),
    ]
    pair = name + rng.choice([b"="] * 8 + [b" = ", b""]) + value
    return header(rng, b"Set-Cookie", listed(rng, [pair, *some(rng, attributes, 3)], b";"))


def learned(rng, key):
    """The client may send `key`, and the backend may repeat it, replace it or end it."""

    def value():
        return rng.choice([key, key, key, b'"%b"' % key, b"", b"%x" % rng.getrandbits(40)])

    names = [b"id"] * 5 + [b"ID", b"a"]
    headers = [
        _cookies(rng, some(rng, names, 3, 1), value),
        header(rng, b"Mcp-Session-Id", value()),
        *some(rng, [b"X-Forwarded-Prefix: /app/"], 1),
    ]
    answer = [
        *(_set_cookie(rng, name, value()) for name in some(rng, names, 2, 1)),
        *(header(rng, b"Mcp-Session-Id", value()) for _ in range(rng.randint(0, 2))),
    ]
    target, method = rng.choice([b"/", b"/app", b"/app/a", b"/b"]), rng.choice([b"GET", b"DELETE"])
    status = rng.choice([200, 200, 302, 404])
    return Exchange(request(headers, target, method), response(answer, status), PROXY)


_SITES = b"""
    app.test www.app.test APP.test:8080 app.test. other.test u@app.test app.test@other.test test
    127.0.0.1 127.1.0.1 [::1] [::1]:80 [::1 public.test
""".split()
_DIRECTIVES = b"""
    public Public private no-store no-cache max-age=60 max-age=0 max-age=007 s-maxage=60 immutable
    private="a,b" no-cache="public" max-age="60" x-public a="b publicity
""".split()


def own_cookie(rng, name, tokens):
    def value():
        token = rng.choice(tokens)
        return rng.choice([token, token, token, b'"%b"' % token, token.upper(), b"x", b"", b'""'])

    def url():
        forms = [b"https://%b", b"https://%b/a?b", b"http://%b#a", b"//%b", b"%b", b"a b://%b"]
        return rng.choice([b"null", b"", *(form % rng.choice(_SITES) for form in forms)])

    names = [name, name, name, b"stickylb_default_2", b"other", b"x" + name]
    headers = {
        b"Origin": url(),
        b"Referer": url(),
        b"Sec-Fetch-Site": rng.choice([b"cross-site", b"same-site", b"None", b""]),
        b"Sec-Fetch-Dest": rng.choice([b"document", b"Document", b"iframe", b""]),
        b"Upgrade-Insecure-Requests": b"1",
        b"X-Forwarded-Proto": b"https",
        b"X-Forwarded-Host": rng.choice(_SITES),
        b"X-Forwarded-Prefix": rng.choice([b"/app", b"/app//"]),
    }
    asked = [
        *(header(rng, each, headers[each]) for each in some(rng, [*headers], 4)),
        *(_cookies(rng, some(rng, names, 3), value) for _ in range(rng.choice([0, 0, 1, 1, 2]))),
        b"X-Forwarded-For: " + rng.choice(ADDRESSES[:3]),
    ]
    caching = b"CDN-Cache-Control X.CDN-Cache-Control Surrogate-Control Expires Last-Modified"
    answer = [
        *(
            header(rng, each, listed(rng, some(rng, _DIRECTIVES, 3)))
            for each in some(rng, [b"Cache-Control"] * 8 + caching.split(), 3)
        ),
        *(_set_cookie(rng, each, value()) for each in some(rng, names, rng.choice([0, 2]))),
    ]
    target, method = (
        rng.choice([b"/", b"/app", b"/app/a", b"/apple"]),
        rng.choice([b"GET", b"POST"]),
    )
    host = rng.choice([b"app.test"] * 8 + _SITES)
    return Exchange(request(asked, target, method, host), response(answer), PROXY)


# Routes.

_HOSTS = b"""
    app.test app.test app.test app.test APP.Test:80 app.test. a.wild.test a.b.wild.test:1 wild.test
    inner.test INNER.test.: inner.test:x inner.test.. inner%2Etest [::1] .wild.test
""".split()
_SEGMENTS = ["admin", "admin", "health", "app", "app", "v2", "secrets", "file", "x", "..", ".", ""]
_LOOKALIKES = {
    "a": "A\uff41\u00aa\u00e1\U0001d41a",
    "s": "S\u017f\u00df\u1e9e",
    "i": "I\u0131\u0130\u2170",
    "f": "F\ufb01",
    "/": "\\\uff0f\uff3c\u2100",
    ".": "\uff0e\u2024\u2025",
}
_ENDINGS = [";a", ";a/b", *". ?#\0\t\x1f\x85\xa0\u3000\ufeff\u200b\uff1b\u0301"]


def _spelled(rng, path):
    def character(plain):
        if plain in _LOOKALIKES and rng.random() < 0.06:
            plain = rng.choice(_LOOKALIKES[plain])
        data = plain.encode()
        if data <= b" " or rng.random() < (0.04 if data.isascii() else 0.5):
            escape = b"%" + b"25" * rng.choice([0, 0, 0, 0, 1, 3, 4])
            return b"".join(escape + rng.choice([b"%02x", b"%02X"]) % byte for byte in data)
        return data

    return garbled(rng, b"".join(map(character, path)), odd=IN_A_TARGET)


def _location(rng):
    start = rng.choice([b"", b"", b"", b"http://", b"HTTPS://", b"//", b"ftp://", b"http:"])
    hosts = b"app.test APP.test:80 app.test.:443 app.test:81 backend.test public.test u@app.test"
    paths = b"/ /login /app /app/a /apple /app?a login ../a ?a #a //a /outer/app/a a:b /\\a".split()
    return start + (rng.choice(hosts.split()) if start else b"") + rng.choice([b"", *paths])


def routed(rng):
    ends = [""] * 60 + _ENDINGS
    segments = [each + rng.choice(ends) for each in some(rng, _SEGMENTS, 3, 1)]
    path = "/".join([*some(rng, ["app", "v2"], 1), *segments][: rng.choice([1, 4, 4, 4])])
    host = garbled(rng, rng.choice(_HOSTS), 0.05)
    target = b"/" + _spelled(rng, path) + rng.choice([b"", b"", b"", b"/", b"?a=/admin", b"?"])
    if rng.random() < 0.1:
        target = b"http://" + rng.choice(_HOSTS) + target
    names = [b"X-Forwarded-Proto", b"X-Forwarded-Host", b"X-Forwarded-Prefix"]
    headers = [
        *(header(rng, name, rng.choice(_CLAIMS[name])) for name in some(rng, names, 2)),
        *some(rng, [b"Accept: text/html", b"Accept: */*", b"Sec-Fetch-Dest: document"], 2),
    ]
    answer = [header(rng, b"Location", _location(rng)) for _ in range(rng.randint(1, 2))]
    asked = request(headers, target, rng.choice([b"GET", b"GET", b"HEAD", b"POST"]), host)
    return Exchange(asked, response(answer, 302), rng.choice([STRANGER, PROXY, PROXY, INSIDER]))
