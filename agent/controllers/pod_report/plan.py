"""Decides what each pod should be told about its devices, and which must go. Pure."""

from collections import defaultdict
from collections.abc import Mapping

from msgspec import Struct

from agent.cluster.records import Pod
from agent.devices.lists import DeviceList

# Kubelet's words for a resource of which it has no list, followed by the resource's name.
_NO_LIST = (
    "no healthy devices present; cannot allocate unhealthy devices",
    "cannot allocate unregistered device",
)


class Trouble(Struct, frozen=True):
    """One unhealthy device, as its holder sees it."""

    device: str
    reason: str
    evict: bool

    @property
    def message(self) -> str:
        return f"{self.device}, which this pod holds, is unhealthy: {self.reason}"


def troubles(device_lists: Mapping[str, DeviceList]) -> dict[str, set[Trouble]]:
    """By the UID under which kubelet knows the holder."""
    found = defaultdict(set)
    for device_list in device_lists.values():
        for state in device_list.states:
            if not state.device.healthy:
                name = f"{device_list.plugin} device {state.device.name}"
                for allocation in state.allocations:
                    trouble = Trouble(name, state.reason, state.device.evict_holders)
                    found[allocation.pod_uid].add(trouble)
    return dict(found)


def can_be_evicted(pod: Pod) -> bool:
    """A static pod runs on when its mirror is evicted."""
    return not (pod.ended or pod.metadata.deletion_timestamp or pod.metadata.annotations.mirror)


def lost_race(pod: Pod, device_lists: Mapping[str, DeviceList]) -> str:
    """Explain a pod that kubelet has refused for lack of a list, although its devices are well."""
    if pod.status.reason != "UnexpectedAdmissionError":
        return ""
    for resource, device_list in device_lists.items():
        unlisted = any(f"{words} {resource}," in pod.status.message for words in _NO_LIST)
        if unlisted and device_list.healthy:
            return (
                f"Kubelet decided on this pod before it had device-agent's list of {resource}. "
                "That can happen while either of them starts, and the devices are not at fault. "
                "Kubelet does not try again: delete the pod, unless its controller replaces it"
            )
    return ""
