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
from time import monotonic

_MOST_QUEUED = 10_000
_BARE = re.compile(r"[!#-<>-\[\]-~]+")  # visible ASCII but for quote, equals sign and backslash
_events = logging.getLogger("stickylb")
_access = logging.getLogger("stickylb.access")
_LEVELS = logging.getLevelNamesMapping()


def log(level: str, message: str, /, **fields: object) -> None:
    _events.log(_LEVELS[level.upper()], message, extra={"fields": fields})


def access(message: str, /, **fields: object) -> None:
    _access.info(message, extra={"fields": fields})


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
        self._queue: queue.Queue[str | threading.Event] = queue.Queue(_MOST_QUEUED)
        self._writer = threading.Thread(target=self._write, name="log", daemon=True)
        self._writer.start()

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        time, message = time.replace("+00:00", "Z"), record.getMessage()
        fields = dict(getattr(record, "fields", {}))
        if record.exc_info:
            fields["traceback"] = logging.Formatter().formatException(record.exc_info)
        if self._dropped:
            fields["lines_dropped"] = self._dropped
        if self.json:
            return json.dumps(
                {"time": time, "level": record.levelname.lower(), "message": message, **fields}
            )
        pairs = (f"{key}={_quoted(str(value))}" for key, value in fields.items())
        message = message if message.isprintable() else json.dumps(message)
        return " ".join((time, f"{record.levelname:7}", message, *pairs))

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._queue.put_nowait(self.format(record))
            self._dropped = 0
        except queue.Full:
            self._dropped += 1

    def flush(self) -> None:
        with suppress(queue.Full):
            self._queue.put(written := threading.Event(), timeout=1)
            written.wait(1)

    def _write(self) -> None:
        # One write a line, so that the lines of several processes do not mix.
        while True:
            if isinstance(line := self._queue.get(), threading.Event):
                line.set()
                continue
            with suppress(OSError):
                os.write(2, f"{line}\n".encode(errors="backslashreplace"))


def _quoted(text: str) -> str:
    return text if _BARE.fullmatch(text) else json.dumps(text)


def flush() -> None:
    for handler in logging.getLogger().handlers:
        handler.flush()


def configure(level: str, format: str) -> None:
    root = logging.getLogger()
    lines = next((each for each in root.handlers if isinstance(each, _Lines)), None) or _Lines()
    lines.json = format == "json"
    root.addHandler(lines)
    _events.setLevel(level.upper())
    _access.setLevel(logging.INFO)
