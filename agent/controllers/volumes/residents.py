"""Matches the node's volumes with its pods: for `status` and metrics, and to end scratch volumes.

Kubelet can forget a volume, as in a power cut, and then never unpublishes it.
"""

import asyncio
import time
from collections.abc import Iterator

from prometheus_client.metrics_core import Metric

from agent.aio.topic import subscribe
from agent.cluster.records import Pod
from agent.cluster.runtime.informer import Informer
from agent.cluster.runtime.session import Cluster
from agent.devices.topics import Bus
from agent.devices.volumes import Provisioner, VolumeError, VolumeState
from agent.manager.report import Report
from agent.notice import Notice
from agent.quantity import approximate_bytes
from agent.telemetry.metrics import Metrics, gauge_family

SWEEP_SECONDS = 5.0  # between looks, while there are scratch volumes
LABELS = ["volume", "pool", "namespace", "claim", "pod"]


class Residents:
    def __init__(
        self, provisioner: Provisioner, cluster: Cluster, bus: Bus, metrics: Metrics
    ) -> None:
        self._provisioner, self._cluster = provisioner, cluster
        self._bus, self._metrics = bus, metrics
        self._pods: Informer[Pod] | None = None

    async def run(self) -> None:
        with self._metrics.collecting(self._collect):
            async with self._cluster.own_pods() as self._pods, asyncio.TaskGroup() as tasks:
                await self._keep_sweeping(self._pods, tasks)

    def report(self) -> Report:
        described = list(self._described())
        return Report(
            summary=f"volumes on this node: {len(described)}",
            lines=tuple(_line(*each) for each in described),
            details={"volumes": [_details(*each) for each in described]},
        )

    async def _keep_sweeping(self, pods: Informer[Pod], tasks: asyncio.TaskGroup) -> None:
        changed = subscribe(self._provisioner.volumes)
        missed_at: dict[str, float] = {}
        removals: dict[str, asyncio.Task[None]] = {}
        scratch: list[VolumeState] = []
        while True:
            await changed.wait(SWEEP_SECONDS if scratch else None)
            scratch = [each for each in self._provisioner.volumes.value if each.scratch_of]
            # Kubelet's own record covers a static pod, which the API server may not know.
            live = {each.pod_uid for each in self._bus.allocations.value}
            live |= {pod.kubelet_uid for pod in pods.records.values() if not pod.ended}
            missed_at = {
                each.handle: missed_at.get(each.handle, time.monotonic())
                for each in scratch
                if each.scratch_of not in live and each.state in ("new", "idle")
            }
            removals = {handle: task for handle, task in removals.items() if not task.done()}
            for handle, at in missed_at.items():
                # Only a list that began after we missed the pod proves that it is gone.
                if pods.listed_at is None or pods.listed_at <= at:
                    pods.request_list(at)
                elif pods.synced and handle not in removals:
                    removals[handle] = tasks.create_task(self._remove(handle))

    async def _remove(self, handle: str) -> None:
        try:
            await self._provisioner.remove(handle)
        except VolumeError as error:
            Notice("cannot remove a scratch volume", volume=handle).set(str(error))
            await asyncio.sleep(60)  # as long as this task lasts, no other attempt is made

    def _described(self) -> Iterator[tuple[VolumeState, list[str]]]:
        """Yield each volume with its pods, as `namespace/name`."""
        known = self._pods.records.values() if self._pods else ()
        names = {pod.kubelet_uid: pod.metadata.key for pod in known}
        for volume in self._provisioner.volumes.value:
            # Kubelet's paths have the pod's UID in them.
            uids = {volume.scratch_of, *(part for each in volume.targets for part in each.parts)}
            yield volume, sorted(names[uid] for uid in uids if uid in names)

    def _collect(self) -> Iterator[Metric]:
        labelled = [(_labels(volume, pods), volume) for volume, pods in self._described()]
        usages = [(labels, volume.usage) for labels, volume in labelled if volume.usage]
        yield gauge_family(
            "volume_size_bytes",
            "Size of a volume that the agent has made or adopted.",
            LABELS,
            ((labels, volume.size) for labels, volume in labelled),
        )
        yield gauge_family(
            "volume_used_bytes",
            "Space in use in a volume's file system, while that is mounted.",
            LABELS,
            ((labels, usage.space.used) for labels, usage in usages),
        )
        yield gauge_family(
            "volume_available_bytes",
            "Space that a pod can still write in a volume's file system, while that is mounted.",
            LABELS,
            ((labels, usage.space.available) for labels, usage in usages),
        )


def _labels(volume: VolumeState, pods: list[str]) -> list[str]:
    namespace, _, claim = volume.claim.partition("/")
    pods_namespace, _, pod = next(iter(pods), "").partition("/")
    return [volume.handle, volume.pool, namespace or pods_namespace, claim, pod]


def _line(volume: VolumeState, pods: list[str]) -> str:
    words = [approximate_bytes(volume.size), volume.state]
    if volume.usage:
        space = volume.usage.space
        words.append(f"{space.used / max(1, space.used + space.available):.0%} full")
    if volume.claim or volume.scratch_of:
        words.append(f"claim {volume.claim}" if volume.claim else "scratch")
    words += [f"pod {pod}" for pod in pods]
    return f"{volume.handle}: {', '.join(words)}"


def _details(volume: VolumeState, pods: list[str]) -> dict[str, object]:
    return {
        "handle": volume.handle,
        "pool": volume.pool,
        "state": volume.state,
        "claim": volume.claim,
        "scratch": bool(volume.scratch_of),
        "pods": pods,
        "sizeBytes": volume.size,
        "usedBytes": volume.usage.space.used if volume.usage else None,
        "availableBytes": volume.usage.space.available if volume.usage else None,
    }
