"""How the devices of prepared claims are, for their holders. Pure.

A cordon or a drain takes a device out of its slice, and is no fault to the pods that have it.
"""

from collections.abc import Iterable

from agent.controllers.claims.model import Prepared
from agent.devices.claims import ClaimedDevice
from agent.devices.lists import DeviceList, Health


def claimed_devices(claims: Iterable[Prepared], device_list: DeviceList) -> list[ClaimedDevice]:
    healthy = {i: run.health is not Health.UNHEALTHY for run in device_list.runs for i in run.ids}
    reasons = {i: s.reason for s in device_list.states for held in s.allocations for i in held.ids}
    places = {
        device_id: (result.pool, result.grant.device)
        for claim in claims
        for group in claim.groups
        for device_id, result in zip(group.ids, group.results, strict=True)
    }
    return [
        ClaimedDevice(pool, name, healthy[i], "" if healthy[i] else reasons.get(i, ""))
        for i, (pool, name) in places.items()
        if i in healthy
    ]
