"""A plugin with no hardware behind it, and the device half of the agent around it."""

import asyncio
import contextlib

from agent.controllers.allocations.controller import Allocations
from agent.core.bus import Topic
from agent.core.devices import Answer, Device, Holding, Inventory, Stake, mark
from agent.core.errors import AllocationError
from agent.core.lock import NodeLock
from agent.core.offering import Offering, PluginRunner, Roster
from agent.core.parts import Parts
from agent.core.topics import Bus
from agent.demo.kubelet import SimulatedKubelet
from agent.kubelet.host import PluginHost
from agent.telemetry.metrics import Metrics

TOYS = "example.com/toy"


def toy(name, count=2, resource=TOYS, **fields):
    """A device cut into `count` IDs, `<name>-<n>`."""
    ids = tuple(f"{name}-{n}" for n in range(count))
    return Device(name=name, resource=resource, ids=ids, terms=f"{count} parts", **fields)


def holding(*ids, uid="pod-1", terms="2 parts", resource=TOYS, container="main"):
    answer = Answer(annotations={mark("toy", resource): terms} if terms else {})
    return Holding(pod_uid=uid, container=container, resource=resource, ids=ids, answer=answer)


class ToyPlugin:
    """Publishes whatever a test puts in `found`: nothing for None, a crash for an exception."""

    def __init__(self, *devices, name="toy", resource=TOYS):
        self.name = name
        self.resource = resource
        self.found = Topic(Inventory(devices=devices) if devices else None)

    def find(self, *devices):
        self.found.publish(Inventory(devices=devices))

    async def run(self, publish):
        async for found in self.found:
            if isinstance(found, Exception):
                raise found
            if found:
                publish(found)

    def serves(self, resource):
        return resource == self.resource

    def stakes(self, held):
        terms = held.answer.annotations.get(mark(self.name, held.resource), "")
        return [Stake(device=i.rpartition("-")[0], ids=(i,), terms=terms) for i in held.ids]

    async def allocate(self, resource, ids):
        devices = {device.name: device for device in self.found.value.devices}
        device = devices.get(ids[0].rpartition("-")[0])
        if device is None:
            raise AllocationError(f"there is no toy {ids[0]}")
        annotations = {mark(self.name, resource): device.terms}
        return Answer(envs={"TOYS": ",".join(ids)}, annotations=annotations)

    def fewer_ids(self, resource):
        return "lower plugins.toy.count"


class ToyNode:
    def __init__(self, root):
        self.root = root
        self.directory = root / "plugins"
        self.kubelet = SimulatedKubelet(self.directory, root / "pods.sock")
        self.parts = Parts()

    async def start_agent(self, *plugins, grace=300):
        self.bus, self.metrics, self.roster = Bus(), Metrics(), Roster()
        keep, bus, metrics = self.parts.keep, self.bus, self.metrics
        self.allocations = await keep(
            "allocations",
            Allocations,
            self.directory,
            self.root / "pods.sock",
            self.root / "state",
            bus,
            metrics,
        )
        await keep("offers", Offering, self.root / "run", grace, self.roster, bus)
        self.host = await keep(
            "host", PluginHost, self.directory, NodeLock(), self.roster, bus, metrics
        )
        await self.allocations.loaded.wait()
        for plugin in plugins:
            await self.run_plugin(plugin)

    async def run_plugin(self, plugin, *, enabled=True):
        recipe = (lambda: plugin, (), enabled, self.roster, self.bus)
        await self.parts.keep(plugin.name, PluginRunner, *recipe)

    async def stop_agent(self):
        await asyncio.gather(*map(self.parts.drop, list(self.parts.built)))

    async def wait_list(self, expected, resource=TOYS):
        with contextlib.suppress(TimeoutError):
            await self.kubelet.until(lambda: self.kubelet.lists.get(resource) == expected)
        assert self.kubelet.lists.get(resource) == expected

    def sample(self, name, **labels):
        return self.metrics.registry.get_sample_value(f"device_agent_{name}", labels)
