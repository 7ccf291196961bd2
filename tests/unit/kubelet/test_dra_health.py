from types import SimpleNamespace

from agent.aio.topic import Topic, subscribe
from agent.controllers.claims.health import claimed_devices
from agent.controllers.claims.model import Group, Prepared, Result, allocations_of
from agent.devices.claims import ClaimRef, Grant
from agent.devices.lists import derive_lists
from agent.devices.model import Device, DeviceShare, Inventory
from agent.kubelet.api.v1alpha1 import HealthStatus, NodeWatchResourcesRequest
from agent.kubelet.dra import health

PLUGIN = SimpleNamespace(
    name="vgpu", stakes=lambda held: [DeviceShare(device=i, ids=(i,)) for i in held.ids]
)


def claim(uid, device):
    group = Group((Result(request="r", pool="node", grant=Grant(device.lower())),), (device,))
    return Prepared(ref=ClaimRef("ns", uid, uid), groups=(group,), users=(), boot_id="")


async def test_each_claimed_device_is_told_once_and_again_before_kubelet_forgets(monkeypatch):
    claims, fault = [claim("1", "A"), claim("2", "A"), claim("3", "B")], Topic("")
    held = [each for c in claims for each in allocations_of("d", c.ref, c.groups, ())]

    def devices():
        a = Device(name="A", resource="d", ids=("A",), healthy=not fault.value, reason=fault.value)
        others = (Device(name=name, resource="d", ids=(name,)) for name in "BC")
        inventory = Inventory(devices=(a, *others))
        lists = derive_lists(PLUGIN, inventory, held, {"B"}, serves=bool, awaited=bool)
        return claimed_devices(claims, lists["d"])

    source = SimpleNamespace(claimed_devices=devices, health_changes=lambda: subscribe(fault))
    stream = health.HealthService(source).node_watch_resources(NodeWatchResourcesRequest())

    async def told():
        return [(d.device.device_name, d.health, d.message) for d in (await anext(stream)).devices]

    cordoned = ("b", HealthStatus.HEALTHY, "")
    assert await told() == [("a", HealthStatus.HEALTHY, ""), cordoned]
    fault.publish("XID 79")
    assert await told() == [("a", HealthStatus.UNHEALTHY, "XID 79"), cordoned]
    monkeypatch.setattr(health, "REPEAT_SECONDS", 0)
    assert await told() == [("a", HealthStatus.UNHEALTHY, "XID 79"), cordoned]
