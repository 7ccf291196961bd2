"""The `qos` component: samples once a second, holds batch to its CPU, and has pods evicted.

Suppression needs only the last known pods, so it goes on while the API server is away. Eviction
runs in a task of its own, so that a slow server delays no sample.
"""

import asyncio
import contextlib
import time
from collections.abc import Iterator

from prometheus_client.metrics_core import Metric

from agent.aio.threads import SerialExecutor
from agent.aio.topic import Wakeup
from agent.cluster.records import Node, Pod
from agent.cluster.runtime.cache import Cache
from agent.cluster.runtime.session import Cluster
from agent.controllers.node_resource.controller import NodeResource
from agent.controllers.node_resource.local.cgroups import Layout, Patience, detect
from agent.controllers.node_resource.names import BATCH_RESOURCES
from agent.controllers.node_resource.thresholds import ThresholdConfig
from agent.controllers.qos import explanation, victims
from agent.controllers.qos.batch_pods import BatchPod, batch_pod
from agent.controllers.qos.evictor import (
    API_SERVER,
    FRESH_SECONDS,
    NO_FRESH_FIGURES,
    Block,
    Evictor,
)
from agent.controllers.qos.quotas import Quotas
from agent.controllers.qos.sampling import (
    Reading,
    Sample,
    read_memory,
    sample_between,
    take_reading,
)
from agent.controllers.qos.subject import NodeLimits, Subject, node_limits, subject_of
from agent.controllers.qos.suppressor import Suppressor
from agent.errors import describe
from agent.host.cgroups import CgroupError
from agent.manager.report import Report
from agent.notice import Notice
from agent.settings.types import Paths
from agent.telemetry.metrics import Metrics

SAMPLE_SECONDS = 1
READ_DEADLINE_SECONDS = 10
# A quota that nothing can raise any more would starve batch for good.
LIFT_AFTER_SECONDS = 30


class Qos:
    def __init__(
        self, node_resource: NodeResource, cluster: Cluster, paths: Paths, metrics: Metrics
    ) -> None:
        self._lender, self._cluster = node_resource, cluster
        self._paths, self._metrics = paths, metrics
        self._patience = Patience(paths.sysfs, node_resource.settings.cgroup_root)
        self._executor, self._sampled = SerialExecutor("qos-samples"), Wakeup()
        self._quotas, self._suppressor = Quotas(paths.runtime_dir), Suppressor()
        self._evictor = Evictor(cluster, metrics)
        self._not_measured = Notice("batch pods not watched")
        self._pods: Cache[Pod] = Cache()
        self._batch: dict[str, BatchPod] = {}
        self._inputs: tuple[Node | None, ThresholdConfig | None] = (None, None)
        self._node: NodeLimits | None = None
        self._layout: Layout | None = None
        self._subject: Subject | None = None
        self._reading: Reading | None = None
        self._last: tuple[Subject, Sample] | None = None
        self._caps = node_resource.caps
        self._caps.held_lower = lambda path: path in self._quotas.wanted

    async def run(self) -> None:
        self._patience.begin()
        self._batch = {}
        self._let_go()
        with self._metrics.collecting(self._collect):
            async with asyncio.TaskGroup() as group:
                group.create_task(self._quotas.run())
                group.create_task(self._keep_evicting())
                async with self._cluster.own_node() as nodes, self._cluster.own_pods() as pods:
                    self._pods = pods
                    with pods.subscribe(self._pod_changed):
                        await self._keep_sampling(nodes)

    def report(self) -> Report:
        if not self._is_on():
            node = self._inputs[0]
            on_sale = node and not node.status.allocatable.keys().isdisjoint(BATCH_RESOURCES)
            return explanation.report_while_off(on_sale=bool(self._node and on_sale))
        problems = (*self._not_measured.texts, *self._quotas.problem.texts)
        return explanation.report(
            self._last, self._suppressor, self._evictor.decisions, self._blocks(), problems
        )

    def _collect(self) -> Iterator[Metric]:
        if self._is_on():
            sample = self._last[1] if self._last else None
            yield from explanation.families(sample, self._suppressor, self._blocks())

    def _is_on(self) -> bool:
        if self._node:
            return self._node.thresholds.enable
        config = self._lender.configuration.thresholds
        return bool(config and config.cluster_strategy.enable)

    def _blocks(self) -> list[Block]:
        if not self._pods.synced:
            why = self._pods.problem or "the pods have not been listed yet"
            return [Block(API_SERVER, f"the API server is away ({why})")]
        if self._not_measured.text:
            return [NO_FRESH_FIGURES]
        return list(dict.fromkeys(self._evictor.blocks.values()))

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if old:
            self._batch.pop(old.metadata.key, None)
        if new and (pod := batch_pod(new)):
            self._batch[pod.key] = pod
        self._subject = None

    async def _keep_sampling(self, nodes: Cache[Node]) -> None:
        while True:
            inputs = (
                next(iter(nodes.records.values()), None),
                self._lender.configuration.thresholds,
            )
            if inputs != self._inputs:
                node, config = self._inputs = inputs
                self._node = node_limits(node, config) if node and config else None
                self._subject = None
            if self._node and self._node.thresholds.enable and self._pods.listed_at is not None:
                await self._sample(self._node)
            else:
                self._let_go()
            await asyncio.sleep(SAMPLE_SECONDS)

    async def _sample(self, node: NodeLimits) -> None:
        try:
            subject, reading = await self._read(node)
        except (CgroupError, OSError, ValueError) as error:
            await self._fail(error)
            return
        self._not_measured.clear()
        before, self._reading = self._reading, reading
        if before:
            sample = sample_between(before, reading)
            self._suppressor.step(subject, sample, self._caps.in_force)
            held = self._suppressor.held
            self._quotas.hold(subject.layout, {subject.paths[key]: held[key] for key in held})
            self._last = subject, sample
            self._sampled.set()

    async def _read(self, node: NodeLimits) -> tuple[Subject, Reading]:
        sysfs, proc, root = self._paths.sysfs, self._paths.proc, self._lender.settings.cgroup_root
        layout = self._layout = self._layout or await self._executor.call(
            lambda: detect(sysfs, root), deadline=READ_DEADLINE_SECONDS
        )
        subject = self._subject = self._subject or subject_of(
            node, layout, self._batch, self._pods.records
        )
        return subject, await self._executor.call(
            lambda: take_reading(layout, proc, subject.paths), deadline=READ_DEADLINE_SECONDS
        )

    async def _fail(self, error: Exception) -> None:
        self._layout = self._subject = self._reading = None
        self._suppressor.history.clear()
        if self._last and time.monotonic() - self._last[1].clock > LIFT_AFTER_SECONDS:
            self._let_go()
        with contextlib.suppress(OSError):
            if isinstance(error, CgroupError) and await self._executor.call(
                self._patience.lasts, deadline=READ_DEADLINE_SECONDS
            ):
                return
        self._not_measured.set(f"usage cannot be measured: {describe(error)}")

    def _let_go(self) -> None:
        if self._last:
            self._quotas.hold(self._last[0].layout, {})
        self._suppressor, self._reading, self._last = Suppressor(), None, None
        self._evictor.blocks.clear()

    async def _keep_evicting(self) -> None:
        while await self._sampled.wait():
            if not self._pods.synced:
                self._evictor.excuse_silence()
            if self._may_evict("memory"):
                await self._relieve_memory()
            if self._may_evict("cpu"):
                await self._relieve_cpu()

    def _may_evict(self, resource: victims.Resource) -> bool:
        return self._pods.synced and not self._evictor.is_resting(resource)

    async def _relieve_memory(self) -> None:
        if self._last is None:
            return
        (subject, sample), shortage = self._last, None
        thresholds, began = subject.node.thresholds, time.monotonic()
        if sample.memory.percent >= thresholds.memory_evict_threshold_percent:
            with contextlib.suppress(OSError, ValueError):  # The next sample reports it.
                memory, used = await self._executor.call(
                    lambda: read_memory(subject.layout, self._paths.proc, subject.paths),
                    deadline=FRESH_SECONDS,
                )
                shortage = victims.memory_shortage(memory, used, self._present(subject), thresholds)
        await self._evictor.cover("memory", shortage, began)

    async def _relieve_cpu(self) -> None:
        if self._last is None:
            return
        (subject, sample), shortage = self._last, None
        if (thresholds := subject.node.thresholds).cpu_evict_lower_percent:
            history, pods = self._suppressor.history, self._present(subject)
            shortage = victims.cpu_shortage(history, sample.batch, pods, thresholds)
        await self._evictor.cover("cpu", shortage, sample.clock)

    def _present(self, subject: Subject) -> list[BatchPod]:
        """The pods that were measured, as they are now."""
        measured = {pod.record.metadata.uid for pod in subject.pods.values()}
        pods = self._evictor.marking_evicted(self._batch.values())
        return [pod for pod in pods if pod.record.metadata.uid in measured]
