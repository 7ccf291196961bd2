"""Asks kubelet which pods it runs and which IDs they hold. It gives names but no UIDs."""

import asyncio
from pathlib import Path

from msgspec import Struct

from agent.devices.model import Allocation
from agent.errors import AgentError
from agent.kubelet.api import v1
from agent.kubelet.sockets import CALL_FAILURES, call, explain_failure

LIST_SECONDS = 5

PodName = tuple[str, str]
"""Namespace and name."""


class PodResourcesError(AgentError):
    pass


class PodListing(Struct, frozen=True):
    pods: frozenset[PodName]
    holders: dict[tuple[str, str], PodName]
    """By resource and ID. What only an ordinary init container held is not listed."""

    def as_allocations(self) -> list[Allocation]:
        """For want of a checkpoint. These have no container edits, and names in place of UIDs."""
        ids: dict[tuple[PodName, str], list[str]] = {}
        for (resource, device_id), pod in sorted(self.holders.items()):
            ids.setdefault((pod, resource), []).append(device_id)
        return [
            Allocation(pod_uid="/".join(pod), container="", resource=resource, ids=tuple(held))
            for (pod, resource), held in ids.items()
        ]


class PodResources:
    def __init__(self, socket: Path) -> None:
        self.socket = socket
        self._last = (b"", PodListing(frozenset(), {}))

    async def list(self) -> PodListing:
        try:
            async with asyncio.timeout(LIST_SECONDS):
                request = bytes(v1.ListPodResourcesRequest())
                reply = await call(self.socket, "/v1.PodResourcesLister/List", request)
        except CALL_FAILURES as error:
            raise PodResourcesError(
                f"{self.socket} does not answer ({explain_failure(error)}); "
                "if kubelet runs, correct kubelet.podResourcesSocket"
            ) from error
        if reply != self._last[0]:
            self._last = (reply, await asyncio.to_thread(_decode, reply))
        return self._last[1]


def _decode(reply: bytes) -> PodListing:
    try:
        pods = v1.ListPodResourcesResponse().parse(reply).pod_resources
        holders = {
            (devices.resource_name, device_id): (pod.namespace, pod.name)
            for pod in pods
            for container in pod.containers
            for devices in container.devices
            for device_id in devices.device_ids
        }
    except Exception as error:  # betterproto has no error type of its own
        raise PodResourcesError(f"kubelet's pod list is undecodable ({error!r})") from error
    return PodListing(frozenset((pod.namespace, pod.name) for pod in pods), holders)
