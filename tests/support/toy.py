"""A plugin with no hardware behind it, and the device half of the agent around it."""

import asyncio
import contextlib

from agent.aio.topic import Topic
from agent.controllers.allocations.controller import Allocations
from agent.demo.kubelet import SimulatedKubelet
from agent.devices.holders import Holders
from agent.devices.model import Allocation, ContainerEdits, Device, DeviceShare, Inventory, mark
from agent.devices.publisher import ListPublisher
from agent.devices.registry import PluginRegistry, PluginRunner
from agent.devices.topics import Bus
from agent.errors import AllocationError
from agent.host.lock import NodeLock
from agent.kubelet.deviceplugin.manager import DevicePluginManager
from agent.manager.components import Components
from agent.telemetry.metrics import Metrics

TOYS = "example.com/toy"


def toy(name, count=2, resource=TOYS, **fields):
    """A device in `count` IDs, `<name>-<n>`."""
    ids = tuple(f"{name}-{n}" for n in range(count))
    return Device(name=name, resource=resource, ids=ids, terms=f"{count} parts", **fields)


def allocation(*ids, uid="pod-1", terms="2 parts", resource=TOYS, container="main"):
    answer = ContainerEdits(annotations={mark("toy", resource): terms} if terms else {})
    return Allocation(pod_uid=uid, container=container, resource=resource, ids=ids, answer=answer)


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
        return [DeviceShare(device=i.rpartition("-")[0], ids=(i,), terms=terms) for i in held.ids]

    async def allocate(self, resource, ids):
        devices = {device.name: device for device in self.found.value.devices}
        device = devices.get(ids[0].rpartition("-")[0])
        if device is None:
            raise AllocationError(f"there is no toy {ids[0]}")
        annotations = {mark(self.name, resource): device.terms}
        return ContainerEdits(envs={"TOYS": ",".join(ids)}, annotations=annotations)

    def fewer_ids(self, resource):
        return "lower plugins.toy.count"


class ToyNode:
    def __init__(self, root):
        self.root = root
        self.directory = root / "plugins"
        self.kubelet = SimulatedKubelet(self.directory, root / "pods.sock")
        self.components = Components()

    async def start_agent(self, *plugins, grace=300):
        self.bus, self.metrics, self.registry = Bus(), Metrics(), PluginRegistry()
        keep, bus, metrics = self.components.keep, self.bus, self.metrics
        self.allocations = await keep(
            "allocations",
            Allocations,
            self.directory,
            self.root / "pods.sock",
            self.root / "state",
            bus,
            metrics,
        )
        self.holders = await keep("holders", Holders, self.root / "state", bus)
        await keep("offers", ListPublisher, self.root / "run", grace, self.registry, bus)
        self.host = await keep(
            "host", DevicePluginManager, self.directory, NodeLock(), self.registry, bus, metrics
        )
        await self.allocations.loaded.wait()
        await self.holders.loaded.wait()
        for plugin in plugins:
            await self.run_plugin(plugin)

    async def run_plugin(self, plugin, *, enabled=True):
        recipe = (lambda: plugin, (), enabled, self.registry, self.bus)
        await self.components.keep(plugin.name, PluginRunner, *recipe)

    async def stop_agent(self):
        await asyncio.gather(*map(self.components.drop, list(self.components.built)))

    async def wait_list(self, expected, resource=TOYS):
        with contextlib.suppress(TimeoutError):
            await self.kubelet.until(lambda: self.kubelet.lists.get(resource) == expected)
        assert self.kubelet.lists.get(resource) == expected

    def sample(self, name, **labels):
        return self.metrics.registry.get_sample_value(f"device_agent_{name}", labels)
