"""Measures this node and its pods, and publishes the report that koordlet would write.

`usage` is `Unknown` until the first sample, so a restart of the agent takes nothing off the Node.
It is `NoUsage` once a whole window has had no sample: what cannot be measured is never 0.
"""

import asyncio
import contextlib
import math
import time
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from agent.aio.threads import SerialExecutor
from agent.aio.topic import Topic
from agent.cluster.records import Pod
from agent.controllers.node_resource.amounts import Amount
from agent.controllers.node_resource.config_map import HostApplication
from agent.controllers.node_resource.local import predictor
from agent.controllers.node_resource.local.cgroups import Layout, Patience, detect, must_have_cgroup
from agent.controllers.node_resource.local.predictor import History, ProdPod
from agent.controllers.node_resource.local.sampling import (
    Reading,
    Sample,
    Target,
    report,
    sample_between,
    take_reading,
)
from agent.controllers.node_resource.model import Unknown
from agent.controllers.node_resource.objects import NoUsage, Usage
from agent.controllers.node_resource.pod_facts import PROD, PodFacts
from agent.controllers.node_resource.strategy import Strategy
from agent.errors import describe
from agent.host.cgroups import CgroupError
from agent.host.store import Store, StoreError
from agent.notice import Notice
from agent.settings.types import Paths

# koordlet samples each second. CPU comes from counters, so its mean loses nothing by this.
SAMPLE_SECONDS = 10
READ_DEADLINE_SECONDS = 10
LEARN_SECONDS, SAVE_SECONDS = 60, 600
# A quarter of the time that the agent has to end.
LAST_SAVE_SECONDS = 0.5
INPUT_WAIT_SECONDS = 0.25


class Subject(Struct, frozen=True, kw_only=True):
    """What to measure, and how."""

    strategy: Strategy
    allocatable: Amount
    pods: tuple[tuple[Pod, PodFacts], ...]
    applications: tuple[HostApplication, ...] = ()


def sample_interval(strategy: Strategy) -> float:
    """Short windows get five samples, and long ones few enough to keep in memory."""
    window = strategy.metric_aggregate_duration_seconds
    usual = min(SAMPLE_SECONDS, window / 5, strategy.metric_report_interval_seconds)
    return max(1, usual, min(LEARN_SECONDS, window / 60))


class Meter:
    def __init__(self, paths: Paths, cgroup_root: Path) -> None:
        self.usage: Topic[Usage | NoUsage | Unknown] = Topic(Unknown("the first sample is to come"))
        self.layout: Layout | None = None
        self._not_measured = Notice("usage not measured")
        self._not_saved = Notice("usage history not saved")
        self._paths, self._cgroup_root = paths, cgroup_root
        self._patience = Patience(paths.sysfs, cgroup_root)
        self._executor = SerialExecutor("node-usage")
        self._store = Store(paths.state_dir / "usage-history.json", dict[str, History])
        self._histories: dict[str, History] = {}
        self._last: Reading | None = None
        self._samples: deque[Sample] = deque()
        self._reported_at = self._learned_at = -math.inf

    @property
    def problem(self) -> str:
        return self._not_measured.text

    @property
    def save_problem(self) -> str:
        return self._not_saved.text

    async def run(self, subject: Callable[[], Subject | None]) -> None:
        """`subject` gives None until the Node, its pods and the configuration have arrived."""
        self._histories = self._histories or await self._store.load() or {}
        self._patience.begin()
        saved_at = time.monotonic()
        try:
            while True:
                if (current := subject()) is None:
                    await asyncio.sleep(INPUT_WAIT_SECONDS)
                    continue
                await self.measure(current)
                if time.monotonic() - saved_at >= SAVE_SECONDS:
                    await self._save()
                    saved_at = time.monotonic()
                await asyncio.sleep(sample_interval(current.strategy))
        finally:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._save(), LAST_SAVE_SECONDS)

    async def measure(self, subject: Subject) -> None:
        """Take one reading, and publish a report if one is due."""
        strategy = subject.strategy
        try:
            found = await self._executor.call(
                lambda: self._read(subject), deadline=READ_DEADLINE_SECONDS
            )
        except (CgroupError, OSError, ValueError) as error:
            self._fail(f"usage cannot be measured: {describe(error)}", strategy)
            return
        if found is None:
            return
        self.layout, reading, pods = found
        self._not_measured.clear()
        before, self._last = self._last, reading
        if before is None:
            return
        page_cache = strategy.metric_memory_collect_policy == "usageWithPageCache"
        self._samples.append(sample_between(before, reading, page_cache=page_cache))
        self._forget_old_samples(strategy, reading.clock)
        # Half a sample early rather than a whole one late.
        clock = reading.clock + sample_interval(strategy) / 2
        if clock - self._learned_at >= LEARN_SECONDS:
            self._learned_at = reading.clock
            self._learn(pods)
        if clock - self._reported_at >= strategy.metric_report_interval_seconds:
            self._reported_at = reading.clock
            self._report(subject, pods)

    def _read(
        self, subject: Subject
    ) -> tuple[Layout, Reading, dict[Target, tuple[Pod, PodFacts]]] | None:
        """None while kubelet has yet to make its cgroups."""
        try:
            layout = detect(self._paths.sysfs, self._cgroup_root)
        except CgroupError:
            if self._patience.lasts():
                return None
            raise
        pods = {
            Target(path, facts.priority, facts.key): (pod, facts)
            for pod, facts in subject.pods
            if (path := layout.of_pod(pod))
        }
        applications = [
            Target(path, each.priority)
            for each in subject.applications
            if (path := layout.of_application(each))
        ]
        reading = take_reading(layout, self._paths.proc, [*pods, *applications])
        running = [target for target, (pod, _) in pods.items() if must_have_cgroup(pod)]
        if running and reading.cgroups.keys().isdisjoint(running) and not self._patience.lasts():
            raise CgroupError(
                f"no running pod has a readable cgroup in {layout.mount} ({layout}); "
                "set controllers.nodeResource.cgroupRoot to kubelet's cgroupRoot"
            )
        return layout, reading, pods

    def _fail(self, problem: str, strategy: Strategy) -> None:
        self._not_measured.set(problem)
        self._last = None
        self._forget_old_samples(strategy, time.monotonic())
        if not self._samples:
            self._reported_at = -math.inf
            self.usage.publish(NoUsage(problem))

    def _forget_old_samples(self, strategy: Strategy, clock: float) -> None:
        oldest = clock - strategy.metric_aggregate_duration_seconds
        while self._samples and self._samples[0].clock <= oldest:
            self._samples.popleft()

    def _learn(self, pods: Mapping[Target, tuple[Pod, PodFacts]]) -> None:
        sample = self._samples[-1]
        loads = {
            pod.metadata.uid: sample.cgroups[target]
            for target, (pod, _) in pods.items()
            if target.priority == PROD and target in sample.cgroups
        }
        self._histories = predictor.observe(
            self._histories, loads, sample.outside_pods, time.time()
        )

    def _report(self, subject: Subject, pods: Mapping[Target, tuple[Pod, PodFacts]]) -> None:
        now = time.time()
        prod = [
            ProdPod(meta.uid, meta.creation_timestamp.timestamp(), facts.request)
            for target, (pod, facts) in pods.items()
            if target.priority == PROD and target in self._samples[-1].cgroups
            if (meta := pod.metadata).creation_timestamp and not meta.deletion_timestamp
        ]
        spare = predictor.reclaimable(self._histories, prod, subject.allocatable, now)
        self.usage.publish(replace(report(self._samples, now), reclaimable=spare))

    async def _save(self) -> None:
        if not self._histories:
            return
        try:
            await self._store.save(self._histories)
            self._not_saved.clear()
        except StoreError as error:
            self._not_saved.set(str(error))
