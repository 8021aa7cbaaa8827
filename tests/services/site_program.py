"""The web server that the tests run as a service: `site_program.py PORT VERSION`."""

import asyncio
import os
import sys

import uvicorn
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route, WebSocketRoute


async def file_exists(name):
    while not os.path.exists(name):
        await asyncio.sleep(0.02)


async def describe(request):
    """Say who answers and what it was sent. With `until`, first wait for that file."""
    body = await request.body()
    if name := request.query_params.get("until"):
        with open("holding", "a") as file:
            print(os.getpid(), file=file)
        await file_exists(name)
    seen = {"url": request.url.path, "query": request.url.query, "headers": dict(request.headers), "size": len(body)}
    return JSONResponse(seen | {"pid": os.getpid(), "version": sys.argv[2], "port": os.environ["PORT"]})


async def health(request):
    return Response(status_code=503 if os.path.exists("sick") else 200)


async def stream(request):
    async def lines():
        yield "first\n"
        await file_exists("go")
        yield "second\n"

    return StreamingResponse(lines())


async def with_headers(request):
    return Response("<script></script>", 307, dict(request.query_params), "text/html")


async def echo(socket):
    await socket.accept()
    async for text in socket.iter_text():
        await socket.send_text(text.upper())


routes = [Route("/health", health), Route("/stream", stream), Route("/headers", with_headers)]
routes += [WebSocketRoute("/echo", echo), Route("/{rest:path}", describe, methods=["GET", "POST"])]
uvicorn.run(Starlette(routes=routes), port=int(sys.argv[1]), log_level="error", ws="websockets-sansio")
