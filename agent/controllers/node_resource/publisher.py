"""Reconciles each node whose inputs changed or whose timer is due, and writes the result."""

import asyncio
import time
from collections.abc import Callable

import msgspec
import structlog
from msgspec import Struct
from msgspec.structs import replace

from agent.cluster.errors import ApiError, NotFoundError
from agent.cluster.kinds import NODES
from agent.cluster.records import Node, timestamp
from agent.cluster.runtime.queue import WorkQueue
from agent.cluster.runtime.session import Cluster
from agent.controllers.node_resource.calculation import Calculation, calculate
from agent.controllers.node_resource.configuration import Configuration
from agent.controllers.node_resource.explanation import ReconcileResult
from agent.controllers.node_resource.input_cache import InputCache
from agent.controllers.node_resource.model import Inputs, Unknown
from agent.controllers.node_resource.names import enabled_plugins
from agent.controllers.node_resource.objects import NoUsage, Usage, node_facts
from agent.controllers.node_resource.settings import NodeResourceSettings
from agent.controllers.node_resource.writing import decide, patch_for
from agent.controllers.node_resource.zone_writer import ZoneWriter
from agent.controllers.node_resource.zones import have_moved
from agent.notice import Notice
from agent.telemetry.metrics import Metrics

log = structlog.get_logger()

# At 20 ms a write, 5,000 nodes are written within 15 s.
WORKERS = 8
# Both timers are due only once their time has been exceeded.
TIMER_SLACK_SECONDS = 0.1


class _StatusWrite(Struct, frozen=True):
    clock: float
    node_uid: str
    resources: frozenset[str]


class _Arrival(Struct, frozen=True):
    """When a usage report, known by its own time, was first seen: by the date and by the clock."""

    report_at: float
    date: float
    clock: float


class Publisher:
    """Serves one term as leader. `measured` gives this node's usage, in place of NodeMetrics."""

    def __init__(
        self,
        settings: NodeResourceSettings,
        cluster: Cluster,
        configuration: Configuration,
        metrics: Metrics,
        measured: Callable[[], Usage | NoUsage | Unknown] | None,
    ) -> None:
        self.results: dict[str, ReconcileResult] = {}
        self.queue = WorkQueue("node_resource", metrics)
        self.input_cache = InputCache(
            settings,
            cluster,
            configuration,
            on_change=self.queue.add,
            on_metric_deleted=self._forget_write,
        )
        self.zone_writer = ZoneWriter(cluster.client)
        self._cluster, self._measured = cluster, measured
        self._plugins = enabled_plugins(settings.plugins)
        self._written: dict[str, _StatusWrite] = {}
        self._arrivals: dict[str, _Arrival] = {}
        self._problems: dict[str, Notice] = {}
        self._writes = metrics.counter(
            "node_resource_writes_total",
            "Writes to a Node, of its status or of its metadata alone.",
            ["part", "outcome"],
        )
        self._runs = metrics.counter(
            "node_resource_plugin_runs_total",
            "Runs of a plugin of the calculation: succeeded, skipped or failed.",
            ["plugin", "outcome"],
        )

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self.input_cache.run())
            group.create_task(self.queue.run(self._reconcile, workers=WORKERS))

    async def _reconcile(self, name: str) -> float | None:
        node = self.input_cache.nodes.get(name)
        if node is None:
            self.results.pop(name, None)
            self._problems.pop(name, None)
            self._arrivals.pop(name, None)
            self._forget_write(name)
            return None
        usage = self._measured() if self._measured else self.input_cache.usage(name)
        inputs = self.input_cache.inputs(node, usage, self._steady_now(name, usage))
        if inputs is None:
            return None  # The input cache queues the node again when the obstacle has gone.
        calculation = calculate(inputs, self._plugins)
        self._count(calculation)
        decision = decide(
            node, calculation, inputs.strategy, self._since_write(inputs, calculation)
        )
        earlier = self.results.get(name)
        this = ReconcileResult(
            at=time.time(),
            node=node,
            strategy=inputs.strategy,
            calculation=calculation,
            decision=decision,
            last_write=_last_write(earlier),
        )
        self._log_news(earlier, this)
        try:
            self.results[name] = await self._write(this) if decision.due else this
        except NotFoundError:
            return None
        except ApiError as error:
            self.results[name] = replace(this, error=str(error))
            raise
        # Small changes wait for the Node's next write, and so for its timer.
        threshold = 0 if decision.status else inputs.strategy.resource_diff_threshold
        if have_moved(inputs.zones, calculation.zones, threshold):
            await self.zone_writer.write(name, calculation.zones)
        return self._seconds_to_next_reconcile(inputs, calculation)

    async def _write(self, this: ReconcileResult) -> ReconcileResult:
        node, offer, status = this.node, this.calculation.offer, this.decision.status
        # Labels and annotations travel with the status, which saves a second write.
        values = {name: each.value for name, each in offer.resources.items()} if status else {}
        patch = patch_for(node, values, offer.labels, offer.annotations)
        part = "status" if status else "metadata"
        try:
            answer = await self._cluster.client.patch(
                NODES, node.name, patch, subresource="status" if status else ""
            )
        except ApiError:
            self._writes.labels(part, "failed").inc()
            raise
        self._writes.labels(part, "succeeded").inc()
        log.debug("node written", node=node.name, reason=status or this.decision.metadata)
        if status:
            self._written[node.name] = _StatusWrite(time.monotonic(), node.uid, frozenset(values))
        stored = node_facts(msgspec.convert(answer, Node))
        self.input_cache.wrote(node, stored)
        return replace(this, node=stored)

    def _steady_now(self, name: str, usage: Usage | NoUsage | Unknown) -> float:
        """The date as if it had not been set since the report came, so that a step ages none."""
        if not isinstance(usage, Usage):
            return time.time()
        arrival = self._arrivals.get(name)
        if arrival is None or arrival.report_at != usage.at:
            arrival = self._arrivals[name] = _Arrival(usage.at, time.time(), time.monotonic())
        return arrival.date + time.monotonic() - arrival.clock

    def _since_write(self, inputs: Inputs, calculation: Calculation) -> float | None:
        """A write made while a plugin was skipped does not count for that plugin's resources."""
        last = self._written.get(inputs.node.name)
        offered = calculation.offer.resources.keys()
        if last and offered and offered <= last.resources and last.node_uid == inputs.node.uid:
            return time.monotonic() - last.clock
        return None

    def _forget_write(self, name: str) -> None:
        self._written.pop(name, None)

    def _seconds_to_next_reconcile(self, inputs: Inputs, calculation: Calculation) -> float:
        """When the status is next due, or the usage grows too old, whichever is first."""
        period = inputs.strategy.update_time_threshold_seconds
        waits = [period - (self._since_write(inputs, calculation) or 0)]
        if isinstance(inputs.usage, Usage):
            expiry = inputs.usage.at + 60 * inputs.strategy.degrade_time_minutes
            if expiry >= inputs.now:
                waits.append(expiry - inputs.now)
        return max(0, min(waits)) + TIMER_SLACK_SECONDS

    def _log_news(self, earlier: ReconcileResult | None, this: ReconcileResult) -> None:
        name = this.node.name
        if warnings := this.warnings:
            notice = self._problems.setdefault(name, Notice("node resource problem", node=name))
            notice.set(*warnings)
        else:
            self._problems.pop(name, None)
        if this.degraded and not (earlier and earlier.degraded):
            log.warning("batch and mid withdrawn", node=name, reason=this.degraded)

    def _count(self, calculation: Calculation) -> None:
        outcomes = dict.fromkeys(calculation.skipped, "skipped")
        outcomes |= dict.fromkeys(calculation.failed, "failed")
        for plugin in self._plugins:
            self._runs.labels(plugin, outcomes.get(plugin, "succeeded")).inc()


def _last_write(earlier: ReconcileResult | None) -> str:
    if earlier is None:
        return ""
    if earlier.decision.due and not earlier.error:
        return f"{timestamp(earlier.at)}: {earlier.verdict}"
    return earlier.last_write
