"""The stream that fills a pod's `allocatedResourcesStatus`. The scheduler does not heed it."""

import time
from collections.abc import AsyncIterator
from typing import Protocol

from agent.aio.topic import Wakeup
from agent.devices.claims import ClaimedDevice
from agent.kubelet.api import v1alpha1 as api

SERVICE = "v1alpha1.DRAResourceHealth"
# Kubelet takes a device's health for unknown once it has not heard of it for 30 s.
REPEAT_SECONDS = 10


class HealthSource(Protocol):
    def claimed_devices(self) -> list[ClaimedDevice]: ...

    def health_changes(self) -> Wakeup: ...


class HealthService(api.DraResourceHealthBase):
    def __init__(self, source: HealthSource) -> None:
        self._source = source

    async def node_watch_resources(
        self, node_watch_resources_request: api.NodeWatchResourcesRequest
    ) -> AsyncIterator[api.NodeWatchResourcesResponse]:
        changed = self._source.health_changes()
        while True:
            await changed.wait(REPEAT_SECONDS)
            yield api.NodeWatchResourcesResponse(list(map(_health, self._source.claimed_devices())))


def _health(device: ClaimedDevice) -> api.DeviceHealth:
    return api.DeviceHealth(
        device=api.DeviceIdentifier(device.pool, device.name),
        health=api.HealthStatus.from_string("HEALTHY" if device.healthy else "UNHEALTHY"),
        last_updated_time=int(time.time()),
        message=device.reason,
    )
