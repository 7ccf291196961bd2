"""The read-only HTTP port: /metrics, /healthz and /readyz. Every answer comes from memory."""

import asyncio
import contextlib
import os
import time

import structlog
from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from agent.aio.listener import Limits, Listener, listen
from agent.errors import AgentError
from agent.notice import Notice
from agent.status.overview import Overview
from agent.status.settings import HttpSettings
from agent.telemetry.metrics import Metrics
from agent.tls.serving import CertificateError, ServingCertificate

log = structlog.get_logger()

CERTIFICATE_CHECK_SECONDS = 10
IDLE_SECONDS = 120  # longer than the usual scrape intervals, so that Prometheus keeps its line
LIMITS = Limits(connections=64, idle_seconds=IDLE_SECONDS, request_bytes=2**15, total_bytes=2**21)


class HttpServer:
    def __init__(self, settings: HttpSettings, overview: Overview, metrics: Metrics) -> None:
        self._settings = settings
        self._overview = overview
        self._metrics = metrics
        self._listener = Listener(LIMITS)
        self._scraping = asyncio.Lock()

    async def run(self) -> None:
        settings = self._settings
        certificate = None
        if settings.cert_file and settings.key_file:
            certificate = ServingCertificate(settings.cert_file, settings.key_file)
        application = web.Application(client_max_size=1024)
        application.router.add_get("/", self._index)
        application.router.add_get("/metrics", self._scrape)
        application.router.add_get("/healthz", self._healthz)
        application.router.add_get("/readyz", self._readyz)
        application.on_response_prepare.append(self._on_answer)
        runner = web.AppRunner(
            application,
            access_log=None,
            shutdown_timeout=0.2,
            keepalive_timeout=IDLE_SECONDS,
            auto_decompress=False,
        )
        await runner.setup()
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(runner.cleanup)
            await stack.enter_async_context(await self._listen(runner, certificate))
            log.info("serving /metrics", listen=settings.listen, tls=certificate is not None)
            await (_follow(certificate) if certificate else asyncio.Event().wait())

    async def _listen(
        self, runner: web.AppRunner, certificate: ServingCertificate | None
    ) -> contextlib.AbstractAsyncContextManager[None]:
        address = self._settings.listen
        try:
            context = await certificate.refresh() if certificate else None
            sockets = await listen(address.host, address.port)
        except CertificateError as error:
            raise AgentError(f"{error}; correct http.certFile and http.keyFile") from error
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error
            raise AgentError(
                f"cannot listen on {address}: {cause}; free the port or change http.listen"
            ) from error
        assert runner.server
        return self._listener.serving(sockets, runner.server, context)

    async def _on_answer(self, request: web.Request, _response: web.StreamResponse) -> None:
        self._listener.answered(request.transport)

    async def _index(self, request: web.Request) -> web.Response:
        return web.Response(text="device-agent: /metrics /healthz /readyz\n")

    async def _scrape(self, request: web.Request) -> web.Response:
        async with self._scraping:  # however many ask, the loop is free half of the time
            began = time.monotonic()
            body = generate_latest(self._metrics.registry)
            await asyncio.sleep(time.monotonic() - began)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def _healthz(self, request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def _readyz(self, request: web.Request) -> web.Response:
        missing = self._overview.waiting_for()
        return web.Response(
            status=503 if missing else 200, text="\n".join(missing or ["ok"]) + "\n"
        )


async def _follow(certificate: ServingCertificate) -> None:
    problem = Notice("keeping the last certificate")
    while True:
        await asyncio.sleep(CERTIFICATE_CHECK_SECONDS)
        try:
            await certificate.refresh()
            problem.clear()
        except CertificateError as error:
            problem.set(str(error))
