"""Every certificate that the agent presents: does it load, and how long will it last?"""

import contextlib
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path

from agent.aio.threads import in_thread
from agent.cluster import credentials
from agent.config import Config
from agent.errors import AgentError
from agent.manager.findings import Check, Finding
from agent.tls import x509
from agent.tls.serving import ServingCertificate
from agent.webhooks.settings import WebhookServerSettings

NOTICE = timedelta(days=14)  # kubelet renews a one-year certificate with over a month to go

certificates = Check("certificates")

_ISSUE = "run `device-agent certificates`"


async def check(config: Config) -> list[Finding]:
    findings: list[Finding] = []
    with contextlib.suppress(AgentError):  # the check of the API server says so
        found = await in_thread(lambda: credentials.load(config.kubeconfig), name="credentials")
        subject = f"the client certificate of {found.source}"
        findings += _expiry(subject, found.certificate, "renew it; the agent picks it up by itself")
    http = config.http
    if http.cert_file and http.key_file:
        remedy = "put a valid pair at http.certFile and http.keyFile"
        findings += await _pair(http.cert_file, http.key_file, remedy)
    if server := config.running_webhook_server():
        findings += await _webhooks(server, needed=config.cannot_do_without("webhook_server"))
    return findings


async def _webhooks(server: WebhookServerSettings, *, needed: bool) -> list[Finding]:
    if not (server.cert_file and server.key_file):
        make = certificates.problem if needed else certificates.warning
        return [make("no webhook is served, as controllers.webhookServer has no certFile", _ISSUE)]
    findings = await _pair(server.cert_file, server.key_file, _ISSUE)
    if server.ca_file:
        with contextlib.suppress(FileNotFoundError):  # only `manifests` needs it on this host
            remedy = f"move it away, {_ISSUE}, and apply `device-agent manifests` again"
            findings += _expiry(str(server.ca_file), server.ca_file.read_bytes(), remedy)
    return findings


async def _pair(cert_file: Path, key_file: Path, remedy: str) -> list[Finding]:
    certificate = ServingCertificate(cert_file, key_file)
    try:
        await certificate.refresh()
    except AgentError as error:
        return [certificates.problem(str(error), remedy)]
    return list(_expiry(str(cert_file), certificate.pem, remedy))


def _expiry(subject: str, pem: bytes, remedy: str) -> Iterator[Finding]:
    try:
        end = x509.expiry(pem)
    except ValueError:
        yield certificates.problem(f"{subject} is not a certificate", remedy)
    else:
        if end:
            yield judge_expiry(subject, end, datetime.now(UTC), remedy)


def judge_expiry(subject: str, end: datetime, now: datetime, remedy: str) -> Finding:
    if end <= now:
        return certificates.problem(f"{subject} expired on {end:%Y-%m-%d}", remedy)
    if end - now < NOTICE:
        return certificates.warning(f"{subject} expires on {end:%Y-%m-%d}", remedy)
    return certificates.ok(f"{subject} is valid until {end:%Y-%m-%d}")
