"""Writes batch per NUMA zone. The right to do so is optional, so a refusal fails nothing."""

import contextlib
import time

from agent.cluster.client import Client
from agent.cluster.errors import ForbiddenError, NotFoundError
from agent.controllers.node_resource.objects import TOPOLOGIES
from agent.controllers.node_resource.zones import ZoneValues, with_values
from agent.notice import Notice

# Or each change on each node would collect a refusal of its own.
REFUSED_PAUSE_SECONDS = 60


class ZoneWriter:
    def __init__(self, client: Client) -> None:
        self.problem = Notice("batch per NUMA zone not written")
        self._client = client
        self._paused_until = 0.0

    async def write(self, node: str, values: ZoneValues) -> None:
        """Raises `ApiError` if another try may work, as after a write by koordlet."""
        if time.monotonic() < self._paused_until:
            return
        try:
            with contextlib.suppress(NotFoundError):
                stored = await self._client.get(TOPOLOGIES, node)
                await self._client.update(TOPOLOGIES, with_values(stored, values))
        except ForbiddenError:
            self._paused_until = time.monotonic() + REFUSED_PAUSE_SECONDS
            self.problem.set(
                f"batch per NUMA zone is not written, as {TOPOLOGIES.resource} may not be "
                "updated; apply what `device-agent manifests` prints"
            )
        else:
            self.problem.clear()
