"""The adapter to aiohttp's server, which is imported only on hosts that serve webhooks."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from aiohttp import web

from agent.settings.types import Address

# The API server accepts objects of 3 MiB, and a review of an update holds two.
MAX_BODY_BYTES = 8 << 20
# The API server waits no longer than this for any webhook.
READ_SECONDS = 30.0
# Reviews take a millisecond, and SIGTERM must end the agent within 2 s.
SHUTDOWN_SECONDS = 0.25


@asynccontextmanager
async def serve(
    address: Address, context: ssl.SSLContext, answer: Callable[[str, bytes], tuple[int, bytes]]
) -> AsyncIterator[int]:
    """Answer POSTs with `answer(path, body)`, which gives a status and a body. Yields the port."""

    async def handle(request: web.Request) -> web.Response:
        # Checked here so that the answer need not wait for the body; aiohttp bounds a chunked one.
        if (request.content_length or 0) > MAX_BODY_BYTES:
            raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, request.content_length or 0)
        try:
            async with asyncio.timeout(READ_SECONDS):
                body = await request.read()
        except (TimeoutError, ConnectionError):
            raise web.HTTPRequestTimeout from None
        status, reply = answer(request.path, body)
        content_type = "application/json" if status == 200 else "text/plain"
        return web.Response(status=status, body=reply, content_type=content_type)

    application = web.Application(client_max_size=MAX_BODY_BYTES)
    application.router.add_post("/{path:.*}", handle)
    runner = web.AppRunner(
        application, access_log=None, handler_cancellation=True, shutdown_timeout=SHUTDOWN_SECONDS
    )
    await runner.setup()
    try:
        await web.TCPSite(runner, address.host, address.port, ssl_context=context).start()
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()
