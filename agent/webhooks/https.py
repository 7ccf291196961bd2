"""The adapter to aiohttp's server, which is imported only on hosts that serve webhooks."""

import asyncio
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from aiohttp import web

from agent.aio.listener import Limits, Listener, listen
from agent.settings.types import Address

# The API server accepts objects of 3 MiB, and a review of an update holds two.
MAX_BODY_BYTES = 8 << 20
# The API server waits no longer than this for any webhook.
READ_SECONDS = 30.0
# Reviews take a millisecond, and SIGTERM must end the agent within 2 s.
SHUTDOWN_SECONDS = 0.25
# The API server drops an idle connection after 90 s. A body past its limit still gets its 413.
LIMITS = Limits(
    connections=256, idle_seconds=120, request_bytes=MAX_BODY_BYTES * 2, total_bytes=64 << 20
)
# A review that took longer is followed by a pause as long, which leaves the loop to kubelet.
SLOW_REVIEW_SECONDS = 0.005

Answer = tuple[int, bytes]
"""A status and a body."""


@asynccontextmanager
async def serve(
    address: Address,
    context: ssl.SSLContext,
    answer: Callable[[str, bytes], Answer | Awaitable[Answer]],
) -> AsyncIterator[int]:
    """Answer POSTs with `answer(path, body)`, one at a time, and yield the port.

    An answer that must be awaited holds up no other.
    """
    listener, reviewing = Listener(LIMITS), asyncio.Lock()

    async def on_answer(request: web.Request, _response: web.StreamResponse) -> None:
        listener.answered(request.transport)

    async def handle(request: web.Request) -> web.Response:
        # Checked here so that the answer need not wait for the body; aiohttp bounds a chunked one.
        if (request.content_length or 0) > MAX_BODY_BYTES:
            raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, request.content_length or 0)
        try:
            async with asyncio.timeout(READ_SECONDS):
                body = await request.read()
        except (TimeoutError, ConnectionError):
            raise web.HTTPRequestTimeout from None
        async with reviewing:
            began = time.monotonic()
            outcome = answer(request.path, body)
            took = time.monotonic() - began
            await asyncio.sleep(took if took > SLOW_REVIEW_SECONDS else 0)
        status, reply = outcome if isinstance(outcome, tuple) else await outcome
        content_type = "application/json" if status == 200 else "text/plain"
        return web.Response(status=status, body=reply, content_type=content_type)

    application = web.Application(client_max_size=MAX_BODY_BYTES)
    application.router.add_post("/{path:.*}", handle)
    application.on_response_prepare.append(on_answer)
    runner = web.AppRunner(
        application,
        access_log=None,
        handler_cancellation=True,
        shutdown_timeout=SHUTDOWN_SECONDS,
        auto_decompress=False,  # the listener's limits count bytes as they were sent
    )
    await runner.setup()
    try:
        sockets = await listen(address.host, address.port)
        assert runner.server
        async with listener.serving(sockets, runner.server, context):
            yield sockets[0].getsockname()[1]
    finally:
        await runner.cleanup()
