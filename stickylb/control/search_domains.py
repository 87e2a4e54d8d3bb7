"""The full names that the system's resolver tries for a host name, by resolv.conf(5)."""

import os
import re
import socket
from pathlib import Path

_FILE = Path("/etc/resolv.conf")
_SEARCH = re.compile(r"^(?:search|domain)[ \t]+(.*)", re.MULTILINE)
_NDOTS = re.compile(r"^options\b.*\bndots:(\d+)", re.MULTILINE)


def full_names(host: str) -> list[str]:
    """In the order in which they are tried, and with no final dot."""
    if host.endswith("."):
        return [host[:-1]]
    try:
        text = _FILE.read_text(errors="replace")
    except FileNotFoundError:
        text = ""
    # The last setting wins, so each list starts with the default and ends with the environment.
    search = [socket.gethostname().partition(".")[2], *_SEARCH.findall(text)][-1]
    domains = os.environ.get("LOCALDOMAIN", search).lower().split()
    ndots = ["1", *_NDOTS.findall(f"{text}\noptions {os.environ.get('RES_OPTIONS', '')}")][-1]
    searched = [f"{host}.{domain.strip('.')}".rstrip(".") for domain in domains]
    names = [host, *searched] if host.count(".") >= int(ndots) else [*searched, host]
    return list(dict.fromkeys(names))
