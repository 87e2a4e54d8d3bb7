"""Either end of an HTTP/2 connection, frame by frame, so that a test can also break the rules.

Like a `Wire` it blocks, and reads only while the test waits for something. It answers SETTINGS
and PING as it reads them. It opens no window later than at the start, unless the test says so.
"""

import ssl
import struct
from contextlib import suppress
from enum import IntEnum
from typing import NamedTuple

import hpack
from h2.errors import ErrorCodes
from h2.settings import SettingCodes

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
END_STREAM = ACK = 0x1
END_HEADERS = 0x4
LARGEST = 2**31 - 1  # of a window, and of a stream's id
DEFAULT_WINDOW = 65_535
FRAME_SIZE = 16_384
HTTP2 = {"http2": True}  # a backend's fields


class Type(IntEnum):
    DATA = 0
    HEADERS = 1
    PRIORITY = 2
    RST_STREAM = 3
    SETTINGS = 4
    PING = 6
    GOAWAY = 7
    WINDOW_UPDATE = 8
    CONTINUATION = 9


class GoAway(NamedTuple):
    last_stream: int
    code: ErrorCodes


def frame(kind, payload=b"", stream=0, flags=0):
    return len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + payload


def fields(*headers, method="GET", path="/", authority="h", scheme="http"):
    """A request's header list. A pseudo-header that is None is left out."""
    pseudo = {":method": method, ":scheme": scheme, ":authority": authority, ":path": path}
    return [*((name, value) for name, value in pseudo.items() if value is not None), *headers]


def offering(context, *protocols):
    context.set_alpn_protocols(protocols)
    return context


class Fields(list):
    """A header list as it came, in text."""

    def all(self, name):
        return [value for each, value in self if each == name]

    def one(self, name):
        (value,) = self.all(name)
        return value

    @property
    def status(self):
        return int(self.one(":status"))


class Stream:
    def __init__(self, connection, number):
        self.connection, self.id = connection, number
        self.header_lists, self.data = [], bytearray()
        self.has_ended, self.reset_code = False, None
        self.credit = 0  # what its window has gained and lost since it opened

    # Sending.

    @property
    def window(self):
        """How much this end may send now."""
        initial = self.connection.settings.get(SettingCodes.INITIAL_WINDOW_SIZE, DEFAULT_WINDOW)
        return min(initial + self.credit, self.connection.window)

    def send_headers(self, headers, end=False):
        self.connection.wire.send(self.connection.header_frames(self.id, headers, end))
        return self

    def send(self, data=b"", end=False):
        """Waits for window as it needs to, and gives up if the stream is reset."""
        rest = memoryview(data)
        while True:
            if rest:
                self.connection.wait(lambda: self.window > 0 or self.reset_code is not None)
                if self.reset_code is not None:
                    return self
            size = min(self.window, FRAME_SIZE, len(rest))
            piece, rest = rest[:size], rest[size:]
            self.credit -= size
            self.connection.window -= size
            flags = END_STREAM if end and not rest else 0
            self.connection.wire.send(frame(Type.DATA, bytes(piece), self.id, flags))
            if not rest:
                return self

    def respond(self, *headers, status=200, body=b"ok", end=True):
        self.send_headers([(":status", str(status)), *headers], end and not body)
        return self.send(body, end) if body else self

    def grant(self, size):
        self.connection.wire.send(frame(Type.WINDOW_UPDATE, size.to_bytes(4), self.id))
        return self

    def reset(self, code=ErrorCodes.CANCEL):
        self.connection.wire.send(frame(Type.RST_STREAM, code.to_bytes(4), self.id))

    # Receiving.

    @property
    def is_over(self):
        return self.has_ended or self.reset_code is not None

    def head(self):
        """The next header list: a head, a 1xx response, or the trailers."""
        self.connection.wait(lambda: self.header_lists or self.is_over)
        assert self.header_lists, f"no header list came; the reset was {self.reset_code!r}"
        return self.header_lists.pop(0)

    def read(self, size):
        """Fewer bytes only if the stream is over."""
        self.connection.wait(lambda: len(self.data) >= size or self.is_over)
        data = bytes(self.data[:size])
        del self.data[:size]
        return data

    def rest(self):
        """All the data until an orderly end."""
        self.connection.wait(lambda: self.is_over)
        assert self.has_ended, f"the stream was reset with {self.reset_code!r}"
        return self.read(len(self.data))

    def response(self):
        return self.head().status, self.rest()

    def until_reset(self):
        """The code of its RST_STREAM."""
        self.connection.wait(lambda: self.reset_code is not None)
        return self.reset_code


class Connection:
    def __init__(self, wire, preface, settings):
        self.wire = wire
        self.streams, self.goaways = {}, []
        self.settings, self.has_settings = {}, False  # the other end's
        self.window = DEFAULT_WINDOW
        self.is_closed = False
        self.answers_pings, self.unanswered_pings, self._pongs = True, [], 0
        self._encoder, self._decoder = hpack.Encoder(), hpack.Decoder(1 << 24)
        self._block = b""
        self._ends_with_block = False
        settings = {"initial_window_size": 1 << 30, **settings}
        pairs = (struct.pack(">HI", SettingCodes[k.upper()], v) for k, v in settings.items())
        wide_open = frame(Type.WINDOW_UPDATE, (LARGEST - DEFAULT_WINDOW).to_bytes(4))
        wire.send(preface + frame(Type.SETTINGS, b"".join(pairs)) + wide_open)

    def header_frames(self, stream, headers, end):
        block = self._encoder.encode(headers, huffman=False)
        starts = range(0, max(len(block), 1), FRAME_SIZE)
        frames = b""
        for start in starts:
            kind = Type.CONTINUATION if start else Type.HEADERS
            flags = END_STREAM if end and not start else 0
            flags |= END_HEADERS if start == starts[-1] else 0
            frames += frame(kind, block[start : start + FRAME_SIZE], stream, flags)
        return frames

    def send_anyway(self, data):
        """For what the other end may close the connection in the middle of."""
        with suppress(ConnectionError, ssl.SSLError):
            self.wire.send(data)

    def ping(self):
        """Wait until the other end has read all that was sent, and this end all that came."""
        expected = self._pongs + 1
        self.wire.send(frame(Type.PING, bytes(8)))
        self.wait(lambda: self._pongs >= expected)
        return self

    def answer_pings(self):
        self.answers_pings = True
        while self.unanswered_pings:
            self.send_anyway(frame(Type.PING, self.unanswered_pings.pop(0), flags=ACK))

    def go_away(self, last_stream, code=ErrorCodes.NO_ERROR):
        self.wire.send(frame(Type.GOAWAY, struct.pack(">II", last_stream, code)))

    def wait(self, condition):
        while not (result := condition()):
            assert not self.is_closed, f"the connection ended, after GOAWAY {self.goaways}"
            self._read_frame()
        return result

    def until_closed(self):
        """The last GOAWAY, or None."""
        self.wait(lambda: self.is_closed)
        return self.goaways[-1] if self.goaways else None

    def _read_frame(self):
        try:
            header = self.wire.read(9)
            payload = self.wire.read(int.from_bytes(header[:3]))
        except (ConnectionError, ssl.SSLEOFError):
            header = b""
        if len(header) < 9:
            self.is_closed = True
            return
        kind, flags, number = struct.unpack(">BBI", header[3:])
        if number:
            stream = self.streams.setdefault(number, Stream(self, number))
            self._take_for_stream(stream, kind, flags, payload)
        else:
            self._take_for_connection(kind, flags, payload)

    def _take_for_stream(self, stream, kind, flags, payload):
        match kind:
            case Type.DATA:
                stream.data += payload
                stream.has_ended = bool(flags & END_STREAM)
            case Type.HEADERS | Type.CONTINUATION:
                if kind == Type.HEADERS:
                    self._block, self._ends_with_block = b"", bool(flags & END_STREAM)
                self._block += payload
                if flags & END_HEADERS:
                    pairs = self._decoder.decode(self._block, raw=True)
                    texts = ((k.decode(), v.decode("latin-1")) for k, v in pairs)
                    stream.header_lists.append(Fields(texts))
                    stream.has_ended = self._ends_with_block
            case Type.RST_STREAM if stream.reset_code is None:
                stream.reset_code = ErrorCodes(int.from_bytes(payload))
            case Type.WINDOW_UPDATE:
                stream.credit += int.from_bytes(payload)

    def _take_for_connection(self, kind, flags, payload):
        match kind:
            case Type.SETTINGS if not flags & ACK:
                self.settings |= dict(struct.iter_unpack(">HI", payload))
                self.has_settings = True
                self.send_anyway(frame(Type.SETTINGS, flags=ACK))
            case Type.PING if flags & ACK:
                self._pongs += 1
            case Type.PING:
                self.unanswered_pings.append(payload)
                if self.answers_pings:
                    self.answer_pings()
            case Type.GOAWAY:
                last_stream, code = struct.unpack_from(">II", payload)
                self.goaways.append(GoAway(last_stream, ErrorCodes(code)))
            case Type.WINDOW_UPDATE:
                self.window += int.from_bytes(payload)


class Client(Connection):
    """`settings` are named as in RFC 9113, such as `initial_window_size`."""

    def __init__(self, wire, preface=PREFACE, **settings):
        super().__init__(wire, preface, settings)
        self._next_id = 1
        self.wait(lambda: self.has_settings)

    def new_stream(self):
        """Nothing is sent yet."""
        stream = self.streams[self._next_id] = Stream(self, self._next_id)
        self._next_id += 2
        return stream

    def get(self, path="/", *headers, **pseudo):
        return self.new_stream().send_headers(fields(*headers, path=path, **pseudo), end=True)

    def post(self, path="/", *headers, method="POST", **pseudo):
        """The head alone."""
        return self.new_stream().send_headers(fields(*headers, method=method, path=path, **pseudo))


class Server(Connection):
    """A backend's end of the next connection that an origin accepts."""

    def __init__(self, origin, **settings):
        super().__init__(origin.accept().expect(PREFACE), b"", settings)
        self._taken = 0

    def stream(self):
        """The next one that the balancer opens."""
        self.wait(lambda: len(self.streams) > self._taken)
        self._taken += 1
        return list(self.streams.values())[self._taken - 1]

    def asked(self):
        """The next stream, with its head taken from it."""
        stream = self.stream()
        stream.head()
        return stream


def connect(stage, listener=0, source="127.0.0.1", **settings):
    """A client that knows beforehand that the listener speaks HTTP/2."""
    return Client(stage.connect(listener, source), **settings)


def start_with_http2_backend(stage, **settings):
    """As `Stage.start` does with no backends, but `stage.backend` is spoken to in HTTP/2."""
    origin = stage.origin()
    stage.start((origin, HTTP2), **settings)
    stage.backend = origin
    return stage


def is_served(stage, client):
    """Whether a new stream gets its answer from an HTTP/1 backend, on a new connection."""
    stream = client.get()
    backend = stage.backend.asked()
    backend.send(b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 2\r\n\r\nok").close()
    return stream.response() == (200, b"ok")


def fill(stage, stream, most=64 << 20):
    """Send zeros until the worker gives no more window, and return how many it took."""
    sent = 0
    while sent < most:
        if not stream.window:
            stream.connection.ping()
        if not stream.window:
            stage.worker.beats(2)
            stream.connection.ping()
        if not (size := stream.window):
            break
        stream.send(bytes(size))
        sent += size
    return sent
