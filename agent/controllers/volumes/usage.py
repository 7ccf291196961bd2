"""Shows each of the node's volumes with its claim, pods, size and fullness."""

import asyncio
from collections.abc import Callable, Iterator, Mapping

from prometheus_client.metrics_core import Metric

from agent.devices.volumes import Provisioner, VolumeState
from agent.manager.report import Report
from agent.quantity import approximate_bytes
from agent.telemetry.metrics import Metrics, gauge_family

LABELS = ["volume", "pool", "namespace", "claim", "pod"]


class VolumeUsage:
    def __init__(
        self, provisioner: Provisioner, pod_names: Callable[[], Mapping[str, str]], metrics: Metrics
    ) -> None:
        self._provisioner, self._pod_names, self._metrics = provisioner, pod_names, metrics

    async def run(self) -> None:
        with self._metrics.collecting(self._collect):
            await asyncio.Event().wait()

    def report(self) -> Report:
        described = list(self._described())
        return Report(
            summary=f"volumes on this node: {len(described)}",
            lines=tuple(_line(*each) for each in described),
            details={"volumes": [_details(*each) for each in described]},
        )

    def _described(self) -> Iterator[tuple[VolumeState, list[str]]]:
        """Yield each volume with its pods, as `namespace/name`."""
        names = self._pod_names()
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
