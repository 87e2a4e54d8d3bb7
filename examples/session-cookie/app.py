"""An app that keeps sessions in its memory, under an id that it sends in a cookie.

python examples/session-cookie/app.py app-1 9001    # its name and port

GET /           counts a visit, and begins a session if the cookie names none
POST /login     takes the form field `user`, and gives the session a new id
POST /logout    ends the session, and deletes the cookie

It asks for no password and never expires a session, so it is only for trying the balancer.
"""

import argparse
import secrets
from dataclasses import asdict, dataclass

from aiohttp import web

COOKIE = "SESSIONID"


@dataclass
class Session:
    user: str | None = None
    visits: int = 0


class App:
    def __init__(self, name: str) -> None:
        self.name = name
        self.sessions: dict[str, Session] = {}

    async def visit(self, request: web.Request) -> web.Response:
        known = self.sessions.get(request.cookies.get(COOKIE, ""))
        session = known or Session()
        session.visits += 1
        response = self.describe(session, request)
        return response if known else self.issue_id(session, response)

    async def log_in(self, request: web.Request) -> web.Response:
        user = str((await request.post()).get("user", "guest"))
        # The id changes, so that one which somebody learned before the login is of no use.
        session = self.sessions.pop(request.cookies.get(COOKIE, ""), Session())
        session.user = user
        return self.issue_id(session, self.describe(session, request))

    async def log_out(self, request: web.Request) -> web.Response:
        session = self.sessions.pop(request.cookies.get(COOKIE, ""), Session())
        response = self.describe(session, request)
        response.del_cookie(COOKIE)
        return response

    async def health(self, request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    def describe(self, session: Session, request: web.Request) -> web.Response:
        address = request.headers.get("X-Forwarded-For", request.remote)
        return web.json_response({"backend": self.name, "address": address, **asdict(session)})

    def issue_id(self, session: Session, response: web.Response) -> web.Response:
        session_id = secrets.token_urlsafe()
        self.sessions[session_id] = session
        response.set_cookie(COOKIE, session_id, httponly=True, samesite="Lax")
        return response


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name")
    parser.add_argument("port", type=int)
    arguments = parser.parse_args()
    app, application = App(arguments.name), web.Application()
    application.router.add_get("/", app.visit)
    application.router.add_post("/login", app.log_in)
    application.router.add_post("/logout", app.log_out)
    application.router.add_get("/healthz", app.health)
    web.run_app(application, host="127.0.0.1", port=arguments.port, print=None)
