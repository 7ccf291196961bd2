"""The TLS server that all admission webhooks share.

A controller lends it a `Reviewer` for a path. Reviewers run on the loop and answer from memory.
Without a certificate in the settings the server stays off; one that is not there yet is waited for.
"""

import asyncio
import ssl
import time
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import structlog

from agent.aio.threads import import_aside
from agent.errors import AgentError
from agent.manager.report import Report
from agent.notice import Notice
from agent.telemetry.metrics import Metrics
from agent.tls import x509
from agent.tls.serving import CertificateError, ServingCertificate
from agent.webhooks import admission
from agent.webhooks.admission import AdmissionResponse, Request, Reviewer
from agent.webhooks.settings import WebhookServerSettings

log = structlog.get_logger()

RELOAD_SECONDS = 1.0
EXPIRY_WARNING = timedelta(days=30)
FAILED = AdmissionResponse(refusal="device-agent failed to review this; its log says why")


class WebhookServer:
    def __init__(self, settings: WebhookServerSettings, metrics: Metrics) -> None:
        self.port: int | None = None
        """The port, while the server listens."""
        self._settings = settings
        self._metrics = metrics
        self._reviewers: dict[str, Reviewer] = {}
        self._expiry: datetime | None = None
        self._problem = Notice("webhook certificate not loaded", field="error")
        self._reviews = metrics.counter(
            "webhook_reviews_total", "Admission reviews, by their outcome.", ["path", "outcome"]
        )
        self._durations = metrics.histogram(
            "webhook_review_duration_seconds", "Time of one admission review.", ["path"]
        )

    @contextmanager
    def route(self, path: str, reviewer: Reviewer) -> Iterator[None]:
        """Answer `POST path` with `reviewer` for as long as the block lasts."""
        self._reviewers[path] = reviewer
        try:
            yield
        finally:
            del self._reviewers[path]

    async def run(self) -> None:
        cert_file, key_file = self._settings.cert_file, self._settings.key_file
        if cert_file is None or key_file is None:
            await asyncio.Event().wait()
            return
        await import_aside("cryptography.x509")  # `x509.expiry` would import it on the loop
        certificate = ServingCertificate(cert_file, key_file)
        while (context := await self._refresh(certificate)) is None:
            await asyncio.sleep(RELOAD_SECONDS)
        https = await import_aside("agent.webhooks.https")
        try:
            async with https.serve(self._settings.listen, context, self._answer) as self.port:
                log.info("serving webhooks", port=self.port)
                while True:
                    await asyncio.sleep(RELOAD_SECONDS)
                    await self._refresh(certificate)
        except OSError as error:
            raise AgentError(
                f"cannot listen on {self._settings.listen}: {error.strerror}; "
                "free the port or change controllers.webhookServer.listen"
            ) from error
        finally:
            self.port = None

    def report(self) -> Report:
        if self._settings.cert_file is None:
            return Report(summary="off: it has no certFile; `device-agent certificates` makes one")
        warnings = list(self._problem.texts)
        if self._expiry and self._expiry - datetime.now(UTC) < EXPIRY_WARNING:
            warnings.append(
                f"{self._settings.cert_file} is valid until {self._expiry:%Y-%m-%d %H:%M} UTC; "
                "renew it with `device-agent certificates`"
            )
        if self.port is None:
            missing = self._problem.text or f"listening on {self._settings.listen}"
            return Report(summary="not serving", waiting_for=missing, warnings=tuple(warnings))
        return Report(
            summary=f"serving on port {self.port}",
            warnings=tuple(warnings),
            details={"port": self.port, "paths": sorted(self._reviewers)},
        )

    async def _refresh(self, certificate: ServingCertificate) -> ssl.SSLContext | None:
        try:
            context = await certificate.refresh()
        except CertificateError as error:
            self._problem.set(f"{error}; `device-agent certificates` makes a matching pair")
            return None
        self._problem.clear()
        try:
            expiry = x509.expiry(certificate.pem)
        except ValueError:  # OpenSSL serves some certificates that a strict parser refuses.
            expiry = None
        if expiry and expiry != self._expiry:
            self._expiry = expiry
            self._metrics.gauge(
                "webhook_certificate_expiry_timestamp_seconds",
                "When the webhook server's certificate expires.",
            ).set(expiry.timestamp())
            log.info("webhook certificate loaded", expires=str(expiry))
        return context

    def _answer(self, path: str, body: bytes) -> tuple[int, bytes] | Awaitable[tuple[int, bytes]]:
        if path not in self._reviewers:
            return 404, b"no enabled controller of this agent serves that path\n"
        began = time.perf_counter()
        try:
            request = admission.decode_request(body)
        except ValueError as error:
            self._reviews.labels(path, "malformed").inc()
            return 400, f"not an AdmissionReview: {error}\n".encode()
        try:
            decision = admission.refuse_if_too_large(body) or self._reviewers[path](request)
        except Exception:
            return self._reply(path, request, None, began)
        if isinstance(decision, AdmissionResponse):
            return self._reply(path, request, decision, began)
        return asyncio.ensure_future(self._reply_later(path, request, decision, began))

    async def _reply_later(
        self, path: str, request: Request, decision: Awaitable[AdmissionResponse], began: float
    ) -> tuple[int, bytes]:
        try:
            return self._reply(path, request, await decision, began)
        except Exception:
            return self._reply(path, request, None, began)

    def _reply(
        self, path: str, request: Request, decision: AdmissionResponse | None, began: float
    ) -> tuple[int, bytes]:
        """Without a `decision`, the reviewer has raised the exception that is being handled."""
        if decision is None:
            log.exception(
                "review failed", path=path, namespace=request.namespace, name=request.name
            )
        answer = admission.encode_response(request, decision or FAILED)
        self._reviews.labels(path, decision.outcome if decision else "error").inc()
        self._durations.labels(path).observe(time.perf_counter() - began)
        return 200, answer
