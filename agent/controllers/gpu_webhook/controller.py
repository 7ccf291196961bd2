"""Reviews pods, and creates their templates before it answers. Any number of agents may serve.

Kubernetes makes each pod's claims from the templates, owns them and deletes them.
"""

import asyncio
import contextlib
from collections.abc import Awaitable

from agent.cluster.errors import (
    ApiError,
    ConflictError,
    ForbiddenError,
    NotFoundError,
    UnavailableError,
)
from agent.cluster.kinds import CLAIM_TEMPLATES, Json
from agent.cluster.runtime.manifests import WEBHOOK_TIMEOUT_SECONDS
from agent.cluster.runtime.session import Cluster
from agent.controllers.gpu_webhook.manifests import PATH
from agent.controllers.gpu_webhook.patcher import convert
from agent.controllers.gpu_webhook.settings import GpuWebhookSettings
from agent.controllers.gpu_webhook.templates import SHAREABLE
from agent.controllers.gpu_webhook.wishes import RefusalError
from agent.manager.report import Report
from agent.notice import Notice
from agent.webhooks.admission import AdmissionResponse, Request
from agent.webhooks.server import WebhookServer

CREATE_SECONDS = WEBHOOK_TIMEOUT_SECONDS - 1


class GpuWebhook:
    def __init__(
        self, settings: GpuWebhookSettings, cluster: Cluster, webhooks: WebhookServer
    ) -> None:
        self._settings, self._client, self._webhooks = settings, cluster.client, webhooks
        self._problem = Notice("claim template not created")

    async def run(self) -> None:
        with self._webhooks.route(PATH, self._review):
            await asyncio.Event().wait()

    def report(self) -> Report:
        which = "every GPU limit" if self._settings.plain_limits else "HAMi's limits"
        warnings = tuple(f"the last GPU pod was refused: {text}" for text in self._problem.texts)
        return Report(summary=f"turning {which} into claims", warnings=warnings)

    def _review(self, request: Request) -> AdmissionResponse | Awaitable[AdmissionResponse]:
        try:
            conversion = convert(request, plain_limits=self._settings.plain_limits)
        except RefusalError as error:
            return AdmissionResponse(refusal=str(error))
        answer = AdmissionResponse(patch=conversion.patch, warnings=conversion.warnings)
        if request.dry_run or not conversion.templates:
            return answer
        return self._once_created(request.namespace, conversion.templates, answer)

    async def _once_created(
        self, namespace: str, templates: tuple[Json, ...], answer: AdmissionResponse
    ) -> AdmissionResponse:
        try:
            async with asyncio.timeout(CREATE_SECONDS):
                for template in templates:
                    with contextlib.suppress(ConflictError):
                        await self._client.create(CLAIM_TEMPLATES, template, namespace=namespace)
        except (ApiError, TimeoutError) as error:
            self._problem.set(_explain(error))
            return AdmissionResponse(refusal=self._problem.text)
        self._problem.clear()
        return answer


def _explain(error: Exception) -> str:
    if isinstance(error, TimeoutError | UnavailableError):
        cause = str(error) or f"no answer within {CREATE_SECONDS} s"
        return f"its ResourceClaimTemplate could not be created ({cause}); try again"
    if isinstance(error, NotFoundError):
        return f"claims need {CLAIM_TEMPLATES.api_version} ({error}); upgrade to Kubernetes 1.34"
    if isinstance(error, ForbiddenError):
        return f"{error}; apply what `device-agent manifests` prints, and use its identity"
    if SHAREABLE.partition(".")[2] in str(error):
        return (
            "this cluster cannot share a GPU by memory or cores; switch the feature gate "
            "DRAConsumableCapacity on, or ask for whole GPUs"
        )
    return f"{error}; correct the pod's GPU limits or annotations"
