"""Puts an Event on each pod whose device turns unhealthy, and evicts where the device says so.

An eviction respects the pod's disruption budget, and is tried again for as long as that forbids it.
"""

import asyncio
import time

import structlog

from agent.aio.topic import subscribe
from agent.cluster.errors import BudgetError, ConflictError, NotFoundError
from agent.cluster.kinds import PODS
from agent.cluster.records import Pod
from agent.cluster.runtime.queue import WorkQueue
from agent.cluster.runtime.session import Cluster
from agent.controllers.pod_report import plan
from agent.devices.topics import Bus
from agent.manager.report import Report
from agent.telemetry.metrics import Metrics

log = structlog.get_logger()

BUDGET_RETRY_SECONDS = 5  # as `kubectl drain` does
# A refused pod stays until somebody deletes it. Only a recent start of kubelet explains it.
RECENT_START_SECONDS = 600


class PodReport:
    def __init__(self, cluster: Cluster, bus: Bus, metrics: Metrics) -> None:
        self._cluster, self._bus, self._metrics = cluster, bus, metrics
        self._queue: WorkQueue | None = None
        self._told: set[tuple[str, str]] = set()
        """Each pod's UID, with the device or the reason that it has an Event about."""
        self._doomed: dict[str, tuple[Pod, str]] = {}
        """The pods to evict and why, by key."""
        self._protected: set[str] = set()

    async def run(self) -> None:
        queue = self._queue = WorkQueue("pod_report", self._metrics)
        self._doomed = {}
        changed = subscribe(self._bus.device_lists)
        async with self._cluster.own_pods() as pods, asyncio.TaskGroup() as tasks:
            tasks.create_task(queue.run(self._evict))
            with pods.subscribe(lambda _old, _new: changed.set()):
                while await changed.wait():
                    before = self._doomed
                    self._look_at(list(pods.records.values()))
                    for key, doom in self._doomed.items():
                        if key not in before or before[key][0].metadata.uid != doom[0].metadata.uid:
                            queue.add(key)

    def report(self) -> Report:
        obstacles = dict.fromkeys(self._protected, "its disruption budget does not allow that yet")
        obstacles |= self._queue.errors if self._queue else {}
        return Report(
            warnings=tuple(f"pod {key} must be evicted: {why}" for key, why in obstacles.items())
        )

    def _look_at(self, pods: list[Pod]) -> None:
        device_lists, kubelet = self._bus.device_lists.value, self._bus.kubelet.value
        recent_start = kubelet and time.monotonic() < kubelet.at + RECENT_START_SECONDS
        troubles = plan.troubles(device_lists)
        told, self._told, self._doomed = self._told, set(), {}

        def tell_once(pod: Pod, subject: str, reason: str, message: str) -> None:
            key = pod.metadata.uid, subject
            if key not in told and key not in self._told:
                self._cluster.recorder.record(PODS, pod.metadata, "Warning", reason, message)
            self._told.add(key)

        for pod in pods:
            for trouble in troubles.get(pod.kubelet_uid, ()):
                tell_once(pod, trouble.device, "HeldDeviceUnhealthy", trouble.message)
                if trouble.evict and plan.can_be_evicted(pod):
                    self._doomed[pod.metadata.key] = pod, trouble.message
            if recent_start and (explanation := plan.lost_race(pod, device_lists)):
                tell_once(pod, "refusal", "AdmittedBeforeDevices", explanation)
        self._protected &= self._doomed.keys()

    async def _evict(self, key: str) -> float | None:
        if key not in self._doomed:
            return None
        pod, why = self._doomed[key]
        about, record = pod.metadata, self._cluster.recorder.record
        try:
            await self._cluster.client.evict(about.namespace, about.name, uid=about.uid)
        except BudgetError:
            if key in self._doomed and key not in self._protected:
                self._protected.add(key)
                message = f"{why}. Its disruption budget does not allow its eviction yet"
                record(PODS, about, "Warning", "EvictionBlocked", message)
            return BUDGET_RETRY_SECONDS
        except NotFoundError:
            return None
        except ConflictError:  # the name is another pod's, which the informer is about to show
            return BUDGET_RETRY_SECONDS
        log.warning("pod evicted", pod=key, reason=why)
        record(PODS, about, "Warning", "Evicted", why)
        return None
