"""Kubelet's two calls. Each claim has an answer of its own, so a refusal holds up no other."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol, TypeVar

import structlog

from agent.devices.claims import ClaimRef, PreparedDevice
from agent.errors import AgentError, describe
from agent.kubelet.api.k8s.io.kubelet.pkg.apis.dra import v1 as api
from agent.kubelet.dra.health import HealthSource
from agent.telemetry.metrics import Metrics

log = structlog.get_logger()

T = TypeVar("T")


class Preparer(HealthSource, Protocol):
    """Both calls are safe to repeat, and raise `AgentError`."""

    async def prepare(self, claim: ClaimRef) -> Sequence[PreparedDevice]: ...

    async def unprepare(self, claim: ClaimRef) -> None: ...

    def registered(self) -> None:
        """Hear that kubelet has just registered the driver."""


class DraService(api.DraPluginBase):
    def __init__(self, driver: str, preparer: Preparer, metrics: Metrics) -> None:
        self._driver, self._preparer = driver, preparer
        self._calls = metrics.counter(
            "dra_calls_total",
            "Claims that kubelet has asked to prepare or unprepare.",
            ["driver", "call", "result"],
        )
        self._seconds = metrics.histogram(
            "dra_call_duration_seconds",
            "Time to prepare or unprepare one claim, with any wait for room.",
            ["driver", "call"],
        )

    async def node_prepare_resources(
        self, node_prepare_resources_request: api.NodePrepareResourcesRequest
    ) -> api.NodePrepareResourcesResponse:
        claims = node_prepare_resources_request.claims
        outcomes = await asyncio.gather(
            *(self._call("prepare", self._preparer.prepare, claim) for claim in claims)
        )
        answers = {
            claim.uid: api.NodePrepareResourceResponse(list(map(_device, devices or ())), error)
            for claim, (devices, error) in zip(claims, outcomes, strict=True)
        }
        return api.NodePrepareResourcesResponse(answers)

    async def node_unprepare_resources(
        self, node_unprepare_resources_request: api.NodeUnprepareResourcesRequest
    ) -> api.NodeUnprepareResourcesResponse:
        answers = {}
        for claim in node_unprepare_resources_request.claims:
            _, error = await self._call("unprepare", self._preparer.unprepare, claim)
            answers[claim.uid] = api.NodeUnprepareResourceResponse(error)
        return api.NodeUnprepareResourcesResponse(answers)

    async def _call(
        self, name: str, call: Callable[[ClaimRef], Awaitable[T]], claim: api.Claim
    ) -> tuple[T | None, str]:
        ref, began = ClaimRef(claim.namespace, claim.name, claim.uid), time.perf_counter()
        result, error = None, ""
        try:
            result = await call(ref)
            log.info(f"claim {name}d", claim=str(ref), driver=self._driver)
        except Exception as failure:
            error, trace = describe(failure), not isinstance(failure, AgentError)
            log.warning(f"cannot {name} claim", claim=str(ref), reason=error, exc_info=trace)
        self._calls.labels(self._driver, name, "failed" if error else "succeeded").inc()
        self._seconds.labels(self._driver, name).observe(time.perf_counter() - began)
        return result, error


def _device(device: PreparedDevice) -> api.Device:
    return api.Device(
        request_names=[device.request],
        pool_name=device.pool,
        device_name=device.name,
        cdi_device_ids=list(device.cdi_names),
        share_id=device.share_id or None,
    )
