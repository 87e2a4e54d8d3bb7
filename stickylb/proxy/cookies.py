"""Our own cookie, whose value is the token of the client's backend."""

import re
from collections.abc import Iterable

from stickylb.settings import Cookie

MANGLED = -1  # in place of a token
_TOKEN = re.compile(r'("?)([0-9a-f]{16})\1[ \t]*')


class CookieRules:
    def __init__(self, pool: str, cookie: Cookie) -> None:
        name = cookie.name.replace("POOL", pool)
        self._find = re.compile(rf"(?:^|[;,])[ \t]*{re.escape(name)}=([^;,]*)").findall
        attributes = [f"Path={cookie.path}", f"SameSite={cookie.same_site.title()}"]
        if cookie.domain:
            attributes.append(f"Domain={cookie.domain}")
        if cookie.max_age:
            attributes.append(f"Max-Age={max(1, round(cookie.max_age))}")
        if cookie.http_only:
            attributes.append("HttpOnly")
        self._before, self._after = f"\r\nSet-Cookie: {name}=", "; ".join(("", *attributes))
        # Browsers ignore these kinds of cookie unless they are Secure.
        must = cookie.same_site == "none" or name.lower().startswith(("__secure-", "__host-"))
        self._secure = True if must else cookie.secure

    def tokens(self, headers: Iterable[str]) -> list[int]:
        """From the Cookie headers. A browser may have several, for different paths or domains."""
        values = (value for header in headers for value in self._find(header))
        return [int(m[2], 16) if (m := _TOKEN.fullmatch(value)) else MANGLED for value in values]

    def header(self, token: int, https: bool) -> bytes:
        secure = https if self._secure is None else self._secure
        return f"{self._before}{token:016x}{self._after}{'; Secure' * secure}".encode()
