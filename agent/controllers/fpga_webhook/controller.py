"""Keeps the mappings in memory and answers the API server from them.

It writes nothing, so it needs no election: every agent that serves watches for itself.
"""

import asyncio
from typing import Any

import structlog

from agent.cluster.runtime.cache import State
from agent.cluster.runtime.informer import Informer
from agent.cluster.runtime.session import Cluster
from agent.controllers.fpga_webhook.manifests import PATH
from agent.controllers.fpga_webhook.mappings import (
    FUNCTIONS,
    REGIONS,
    MappingObject,
    Mappings,
    read_function,
    read_region,
)
from agent.controllers.fpga_webhook.requests import RefusalError
from agent.controllers.fpga_webhook.review import review
from agent.controllers.fpga_webhook.settings import FpgaWebhookSettings
from agent.manager.report import Report
from agent.telemetry.metrics import Metrics
from agent.webhooks.admission import AdmissionResponse, Request
from agent.webhooks.server import WebhookServer

log = structlog.get_logger()

_PROBLEMS_SHOWN = 10


class FpgaWebhook:
    def __init__(
        self,
        settings: FpgaWebhookSettings,
        cluster: Cluster,
        webhooks: WebhookServer,
        metrics: Metrics,
    ) -> None:
        self._cluster = cluster
        self._webhooks = webhooks
        self._mappings = Mappings()
        self._informers: list[Informer[Any]] = []
        self._refusals = metrics.counter(
            "fpga_pod_refusals_total", "Pods that the FPGA webhook refused.", ["reason"]
        )

    async def run(self) -> None:
        self._mappings = Mappings()
        async with (
            self._cluster.informer(FUNCTIONS, MappingObject, transform=read_function) as functions,
            self._cluster.informer(REGIONS, MappingObject, transform=read_region) as regions,
        ):
            with (
                functions.subscribe(self._mappings.change),
                regions.subscribe(self._mappings.change),
                self._webhooks.route(PATH, self._review),
            ):
                self._informers = [functions, regions]
                try:
                    await asyncio.Event().wait()
                finally:
                    self._informers = []

    def report(self) -> Report:
        if waiting_for := self._waiting_for():
            return Report(summary="asking FPGA pods to retry", waiting_for=waiting_for)
        stale = [
            f"reviews use the last known mappings: {informer.problem}"
            for informer in self._informers
            if informer.problem
        ]
        problems = self._mappings.problems()
        return Report(
            summary=f"reviewing pods against {len(self._mappings)} mappings",
            warnings=(*dict.fromkeys(stale), *problems[:_PROBLEMS_SHOWN]),
            details={"mappings": len(self._mappings), "unusable": len(problems)},
        )

    def _review(self, request: Request) -> AdmissionResponse:
        try:
            return AdmissionResponse(
                patch=review(request, self._mappings, waiting_for=self._waiting_for())
            )
        except RefusalError as error:
            self._refusals.labels(error.reason).inc()
            log.debug("fpga pod refused", namespace=request.namespace, reason=str(error))
            return AdmissionResponse(refusal=str(error))

    def _waiting_for(self) -> str:
        for informer in self._informers:
            resource = informer.source.kind.resource
            if informer.state is State.ABSENT:
                return f"the CRD {resource}; apply what `device-agent manifests` prints"
            if informer.listed_at is None:
                cause = f" ({informer.problem})" if informer.problem else ""
                return f"the first list of {resource}{cause}"
        return "" if self._informers else "the first list of FPGA mappings"
