"""One line per event on stderr, as text or JSON.

A thread does the writing, so that a reader who stalls cannot stall traffic or probes. Lines
past the queue's bound are dropped, and a later line says how many.
"""

import json
import logging
import os
import queue
import re
import threading
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache, lru_cache
from select import PIPE_BUF
from time import monotonic, sleep, time

_MOST_QUEUED = 10_000
_GATHER_FOR = 0.005  # after a line of the access log, so that the next ones share a write
_BARE = re.compile(r"[!#-<>-\[\]-~]+")  # visible ASCII but for quote, equals sign and backslash
_events = logging.getLogger("stickylb")
_LEVELS = logging.getLevelNamesMapping()


def log(level: str, message: str, /, **fields: object) -> None:
    _events.log(_LEVELS[level.upper()], message, extra={"fields": fields})


def access(message: str, /, **fields: object) -> None:
    """Write a line of the access log. This bypasses `logging`, whose record would cost half as much
    as the request itself."""
    _lines().add(time(), "INFO", message, fields, is_urgent=False)


class Throttle:
    """Logs each message at most once a period, for events that others can cause at will."""

    def __init__(self, period: float = 60.0) -> None:
        self._period = period
        self._seen: dict[str, tuple[float, int]] = {}

    def is_due(self, message: str) -> bool:
        return monotonic() >= self._seen.get(message, (0.0, 0))[0]

    def log(self, level: str, message: str, /, **fields: object) -> None:
        quiet_until, skipped = self._seen.get(message, (0.0, 0))
        if monotonic() < quiet_until:
            self._seen[message] = quiet_until, skipped + 1
            return
        self._seen[message] = monotonic() + self._period, 0
        log(level, message, **fields, **({"repeats_not_logged": skipped} if skipped else {}))


class _Lines(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.json = False
        self._dropped = 0
        # Each line says whether it is urgent.
        self._queue = queue.SimpleQueue[tuple[str, bool] | threading.Event]()
        threading.Thread(target=self._write, name="log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        fields = dict(getattr(record, "fields", {}))
        if record.exc_info:
            fields["traceback"] = logging.Formatter().formatException(record.exc_info)
        self.add(record.created, record.levelname, record.getMessage(), fields, is_urgent=True)

    def add(
        self, when: float, level: str, message: str, fields: dict[str, object], is_urgent: bool
    ) -> None:
        if self._queue.qsize() >= _MOST_QUEUED:
            self._dropped += 1
            return
        if self._dropped:
            fields["lines_dropped"], self._dropped = self._dropped, 0
        stamp = f"{_second(int(when))}.{int(when % 1 * 1000):03}Z"
        if self.json:
            line = json.dumps({"time": stamp, "level": level.lower(), "message": message, **fields})
        else:
            pairs = [f"{key}={_quoted(str(value))}" for key, value in fields.items()]
            message = message if message.isprintable() else json.dumps(message)
            line = " ".join((stamp, f"{level:7}", message, *pairs))
        self._queue.put((line, is_urgent))

    def flush(self) -> None:
        self._queue.put(written := threading.Event())
        written.wait(1)

    def _write(self) -> None:
        """Write whole lines, and at most PIPE_BUF bytes of them at once. A pipe takes such a write
        atomically, so the lines of several processes do not mix."""
        lines = bytearray()
        while True:
            if isinstance(item := self._queue.get(), threading.Event):
                _send(lines)
                item.set()
                continue
            line = f"{item[0]}\n".encode(errors="backslashreplace")
            if len(lines) + len(line) > PIPE_BUF:
                _send(lines)
            lines += line
            if self._queue.empty():
                _send(lines)
                sleep(0 if item[1] else _GATHER_FOR)


_lines = cache(_Lines)


def _send(lines: bytearray) -> None:
    if lines:
        with suppress(OSError):
            os.write(2, lines)
        lines.clear()


@lru_cache(maxsize=1)
def _second(when: int) -> str:
    return f"{datetime.fromtimestamp(when, UTC):%Y-%m-%dT%H:%M:%S}"


def _quoted(text: str) -> str:
    return text if _BARE.fullmatch(text) else json.dumps(text)


def flush() -> None:
    for handler in logging.getLogger().handlers:
        handler.flush()


def configure(level: str, format: str) -> None:
    _lines().json = format == "json"
    logging.getLogger().addHandler(_lines())
    _events.setLevel(level.upper())
