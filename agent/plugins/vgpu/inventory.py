"""Puts what is known of the GPUs into the words of the device model. Does no I/O."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import Any, Generic, TypeVar

from agent.devices.model import Allocation, Device, Inventory
from agent.plugins.vgpu.edits import CDI_KIND
from agent.plugins.vgpu.host import Host
from agent.plugins.vgpu.partitioning import HIDDEN, Partition, idle_overrides, node_labels
from agent.plugins.vgpu.settings import VgpuSettings
from agent.plugins.vgpu.shares import held_without_limits
from agent.plugins.vgpu.state import GpuState

T = TypeVar("T")


class InventoryBuilder:
    """Builds the whole inventory, and works out again only the pieces whose inputs have changed.

    So a fault on one GPU makes one new `Device`. The others, and the tuples of IDs, stay the same
    objects, which lets kubelet's side compare two inventories without reading the IDs.
    """

    def __init__(
        self,
        settings: VgpuSettings,
        gpu_state: GpuState,
        allocations: Callable[[], Sequence[Allocation]],
    ) -> None:
        self._settings = settings
        self._gpu_state = gpu_state
        self._allocations = allocations
        self._devices: dict[str, _LastCall[Device]] = defaultdict(lambda: _LastCall(device_of))
        self._advice_and_labels = _LastCall(self._describe_node)
        self._held_without_limits = _LastCall(held_without_limits)

    def build(
        self,
        partitions: Mapping[str, Partition],
        host: Host,
        *,
        surplus: Set[str],
        notes: Sequence[str],
        standby: bool,
        pending: bool,
    ) -> Inventory:
        """`partitions` are by UUID, and are never changed in place. Empty `notes` are dropped."""
        problem, gpu_state = host.limits_problem, self._gpu_state
        spared = self._held_without_limits.get(self._allocations()) if problem else ()
        devices = []
        for uuid, partition in partitions.items():
            reason = gpu_state.unhealthy_reason(uuid)
            if uuid in spared:
                # A starting kubelet would fail its pods over a library that they never use.
                obstacle = problem
            else:
                reason = reason or problem
                obstacle = "waiting for its first answer" if uuid in gpu_state.unconfirmed else ""
            devices.append(self._devices[uuid].get(partition, reason, obstacle, surplus))
        hints, labels = self._advice_and_labels.get(partitions, host)
        return Inventory(
            devices=tuple(devices),
            notes=(*filter(None, notes), *hints),
            labels=labels,
            standby=standby,
            pending=pending,
        )

    def _describe_node(
        self, by_uuid: Mapping[str, Partition], host: Host
    ) -> tuple[list[str], dict[str, str]]:
        partitions = list(by_uuid.values())
        return list(advice(self._settings, partitions, host)), node_labels(partitions)


class _LastCall(Generic[T]):
    """Remembers a pure function's last result. `functools.cache` would hash every slice's ID."""

    _result: T

    def __init__(self, function: Callable[..., T]) -> None:
        self._function = function
        self._arguments: tuple[Any, ...] | None = None

    def get(self, *arguments: Any) -> T:
        if arguments != self._arguments:
            self._result = self._function(*arguments)
        self._arguments = arguments  # next time, the same objects compare at once
        return self._result


def device_of(
    partition: Partition, unhealthy_reason: str, obstacle: str, surplus: Set[str]
) -> Device:
    """Describe one GPU.

    An `obstacle` keeps new pods off it and, unlike an `unhealthy_reason`, costs its holders
    nothing. `surplus` are the virtual IDs of legacy mode that no slice is left for.
    """
    gpu, ids, reason = partition.gpu, partition.ids, partition.left_out
    withheld: tuple[str, ...] = ()
    if partition.left_out:
        unhealthy_reason = ""  # its faults are no concern of Kubernetes
    elif obstacle:
        ids, withheld, reason = (), ids, obstacle
    elif surplus and (withheld := tuple(i for i in ids if i in surplus)):
        ids = tuple(i for i in ids if i not in surplus)
        reason = f"{len(withheld)} of its slices are in use under the IDs of a withdrawn GPU"
    return Device(
        name=gpu.uuid,
        resource=partition.resource,
        ids=ids,
        withheld=withheld,
        healthy=not unhealthy_reason,
        reason=unhealthy_reason or reason,
        terms="left out" if partition.left_out else str(partition.partitioning),
        numa_nodes=() if gpu.numa_node is None else (gpu.numa_node,),
        description=f"{gpu.model}, {gpu.memory_mib} MiB, {gpu.pci_address}",
        aliases=(gpu.pci_address,),
    )


def advice(settings: VgpuSettings, partitions: Sequence[Partition], host: Host) -> Iterator[str]:
    """Say what an operator should know about the settings, given these GPUs."""
    served = [partition for partition in partitions if partition.ids]
    if host.limits_problem:
        yield f"no GPU is served: {host.limits_problem}"
    elif host.limits_warning:
        yield host.limits_warning
    if not settings.limit_library and any(partition.partitioning.split > 1 for partition in served):
        yield (
            "slices only time-share: any container can take all of a GPU's memory; "
            "set plugins.vgpu.limitLibrary to limit them"
        )
    for partition in partitions:
        if partition.left_out and partition.left_out != HIDDEN:
            yield f"{partition.gpu.uuid} is left out: {partition.left_out}"
    yield from idle_overrides(settings, [partition.gpu for partition in partitions])
    if deaf := [partition.gpu.uuid for partition in served if not partition.gpu.reports_events]:
        yield f"no XID events from {', '.join(deaf)}; only probes can find a fault there"
    if settings.device_list_strategy == "cdi" and (
        unnamed := [
            partition.gpu.uuid for partition in served if partition.gpu.uuid not in host.cdi_specs
        ]
    ):
        yield (
            f"no CDI spec of kind {CDI_KIND} names {', '.join(unnamed)}, so containers cannot "
            "start there; run `nvidia-ctk cdi generate --output /var/run/cdi/nvidia.yaml`"
        )
