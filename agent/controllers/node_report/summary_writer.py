"""Keeps the summary and the heartbeat on the Node, and tells of cordons and drains in Events."""

import asyncio
import time

from agent.aio.topic import subscribe
from agent.cluster.client import Patch
from agent.cluster.errors import ApiError
from agent.cluster.kinds import NODES, Json
from agent.cluster.records import Node, timestamp
from agent.cluster.runtime.informer import Informer
from agent.cluster.runtime.session import Cluster
from agent.cluster.summary import ANNOTATION, CONDITION, HEARTBEAT_SECONDS, Summary, read_summary
from agent.controllers.node_report.summary import encode_bounded, summarise
from agent.devices.topics import Bus
from agent.notice import Notice

# A lower allocatable is more urgent and goes first, and a burst of pods costs one write.
SETTLE_SECONDS = 1.0
RETRY_SECONDS = 10.0

# By state: the Event's reason when it begins, and when it ends.
_EVENTS = {
    "cordoned": ("DeviceCordoned", "DeviceUncordoned"),
    "draining": ("DeviceDraining", "DeviceDrained"),
    "withheld": ("CapacityWithheld", ""),
}


class SummaryWriter:
    def __init__(self, cluster: Cluster, bus: Bus) -> None:
        self.problem = Notice("the summary on the Node is out of date")
        self._cluster = cluster
        self._bus = bus
        self._announced: dict[tuple[str, str], str] | None = None
        self._beat_due = 0.0

    async def run(self, nodes: Informer[Node]) -> None:
        bus = self._bus
        changed = subscribe(bus.device_lists, bus.cordons, bus.config_problem)
        with nodes.subscribe(lambda _old, _new: changed.set()):
            while True:
                await changed.wait(max(self._beat_due - time.monotonic(), RETRY_SECONDS))
                await asyncio.sleep(SETTLE_SECONDS)
                for node in list(nodes.records.values()):
                    problems = [bus.config_problem.value, bus.cordons_problem.value]
                    summary = summarise(bus.device_lists.value, bus.cordons.value, problems)
                    self._announce(node, summary)
                    await self._write(node, encode_bounded(summary))

    async def _write(self, node: Node, text: str) -> None:
        if text == node.metadata.annotations.get(ANNOTATION) and time.monotonic() < self._beat_due:
            return
        patch: Json = {"metadata": {"annotations": {ANNOTATION: text}}}
        if any(condition.type == CONDITION for condition in node.status.conditions):
            beat = {"type": CONDITION, "lastHeartbeatTime": timestamp(time.time())}
            patch["status"] = {"conditions": [beat]}
        try:
            await self._cluster.client.patch(
                NODES, node.metadata.name, patch, subresource="status", style=Patch.STRATEGIC
            )
        except ApiError as error:
            self.problem.set(str(error))
            self._beat_due = 0.0
        else:
            self.problem.clear()
            self._beat_due = time.monotonic() + HEARTBEAT_SECONDS

    def _announce(self, node: Node, summary: Summary) -> None:
        if self._announced is None:  # a restart is no news
            self._announced = _states(read_summary(node.metadata.annotations.get(ANNOTATION, "")))
        before, now = self._announced, _states(summary)
        record = self._cluster.recorder.record
        for (device, state), reason in now.items():
            # What is withheld changes with every volume, but a cordon's new reason is news.
            is_news = state == "cordoned" and before.get((device, state)) != reason
            if is_news or (device, state) not in before:
                subject = "has capacity withheld" if state == "withheld" else f"is {state}"
                message = ": ".join(filter(None, [f"{device} {subject}", reason]))
                record(NODES, node.metadata, "Normal", _EVENTS[state][0], message)
        for device, state in sorted(before.keys() - now.keys()):
            if ended := _EVENTS[state][1]:
                record(NODES, node.metadata, "Normal", ended, f"{device} is no longer {state}")
        self._announced = now


def _states(summary: Summary | None) -> dict[tuple[str, str], str]:
    resources = summary.resources if summary else ()
    whys = (why for resource in resources for why in resource.why)
    return {(why.device, why.state): why.reason for why in whys if why.state in _EVENTS}
