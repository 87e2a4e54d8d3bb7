"""What a file's meaning takes from the machine: paths, certificates, pages and CPUs."""

import math
import os
import re
import ssl
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from stickylb.config.document import Node
from stickylb.settings import MAX_PAGE, Certificate


@dataclass(frozen=True)
class Files:
    """The files that a configuration file in `directory` refers to."""

    directory: str
    environ: Mapping[str, str]

    def absolute(self, path: str) -> str:
        if path == "~" or path.startswith("~/"):
            path = (self.environ.get("HOME") or os.path.expanduser("~")) + path[1:]
        return os.path.abspath(os.path.join(self.directory, path))

    def state_dir(self, path: str | None, at: Node) -> str:
        if path and (variable := re.match(r"\$(\w+)", path)):
            at.fault(f"a variable needs braces; write ${{{variable[1]}}}")
        systemd = self.environ.get("STATE_DIRECTORY", "").partition(":")[0]
        xdg = self.environ.get("XDG_STATE_HOME", "")
        home = xdg if os.path.isabs(xdg) else "~/.local/state"  # XDG ignores a relative path
        return self.absolute(path or systemd or f"{home}/stickylb")

    def authorities(self, path: str, at: Node) -> str:
        path = self.absolute(path)
        if _readable(path, at):
            try:
                ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
            except OSError:
                at.fault(f"{path} holds no certificate; give a PEM file")
        return path

    def certificate(self, pair: Certificate, at: Node) -> Certificate:
        cert, key = self.absolute(pair.cert), self.absolute(pair.key)
        if all([_readable(cert, at["cert"]), _readable(key, at["key"])]):
            try:
                ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, _no_password)
            except ValueError:
                at["key"].fault(f"{key} is encrypted; decrypt it with `openssl pkey`")
            except OSError as error:
                reason = getattr(error, "reason", None) or "not PEM"
                at.fault(
                    f"cannot use {cert} with {key} ({reason.replace('_', ' ').lower()}); "
                    "give a PEM certificate and its own private key"
                )
        return Certificate(cert, key)

    def page(self, path: str, at: Node) -> bytes:
        """An HTML file, without its byte order mark."""
        if path.startswith("<"):
            at.fault("takes the path of an HTML file, not its content")
            return b""
        path = self.absolute(path)
        try:
            with open(path, "rb") as file:
                content = file.read(MAX_PAGE + 1)
            if 0 < len(content) <= MAX_PAGE:
                return content.decode("utf-8-sig").encode()
            size = f"over {MAX_PAGE >> 10} KiB" if content else "empty"
            at.fault(f"{path} is {size}; give a small HTML file")
        except OSError as error:
            at.fault(f"cannot read {path}: {error.strerror}")
        except UnicodeDecodeError:
            at.fault(f"{path} is not UTF-8; save it as that")
        return b""


def _no_password() -> NoReturn:
    raise ValueError  # left to itself, OpenSSL would ask at the terminal


def _readable(path: str, at: Node) -> bool:
    if "-----BEGIN" in path:
        at.fault("takes the path of a PEM file, not its content")
        return False
    try:
        open(path, "rb").close()
    except OSError as error:
        at.fault(f"cannot read {path}: {error.strerror}")
        return False
    return True


def cpus(root: Path = Path("/")) -> int:
    """How many CPUs this process may use, by its affinity and any cgroup v2 quota above it."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()]
    with suppress(OSError):
        for own in re.findall(r"^0::/(.*)", (root / "proc/self/cgroup").read_text(), re.M):
            for group in (Path(own), *Path(own).parents):
                with suppress(OSError, ValueError):  # no such controller, or a quota of "max"
                    quota, period = (root / "sys/fs/cgroup" / group / "cpu.max").read_text().split()
                    counts.append(math.ceil(int(quota) / int(period)))
    return min(count or 1 for count in counts)
