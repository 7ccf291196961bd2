"""Lends the webhook server its reviewer. It reads and writes nothing, so any agent may serve."""

import asyncio

from agent.controllers.sgx_webhook.manifests import PATH
from agent.controllers.sgx_webhook.patcher import review
from agent.manager.report import Report
from agent.webhooks.server import WebhookServer


class SgxWebhook:
    def __init__(self, webhooks: WebhookServer) -> None:
        self._webhooks = webhooks

    async def run(self) -> None:
        with self._webhooks.route(PATH, review):
            await asyncio.Event().wait()

    def report(self) -> Report:
        return Report(summary="reviewing pods that ask for SGX enclave memory")
