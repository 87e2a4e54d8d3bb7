"""A stand-in for a model server, which takes two seconds over each POST to /generate.

python examples/model-server/app.py 9001    # its port

docs/recipes/model-server.md has the balancer's file.
"""

import argparse
import asyncio

from aiohttp import web

SECONDS = 2.0


async def generate(request: web.Request) -> web.Response:
    prompt = await request.text()
    await asyncio.sleep(SECONDS)
    return web.Response(text=f"an answer to {prompt!r}\n")


async def health(request: web.Request) -> web.Response:
    return web.Response(text="ok\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("port", type=int)
    application = web.Application()
    application.router.add_post("/generate", generate)
    application.router.add_get("/healthz", health)
    web.run_app(application, host="127.0.0.1", port=parser.parse_args().port, print=None)
