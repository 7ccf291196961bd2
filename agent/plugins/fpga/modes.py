"""How each mode partitions cards into devices, and what a container gets for them. Pure.

A port and its card are aliases of one another, so whoever holds one keeps the other from being
offered, under any resource and in any mode.
"""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePath

from msgspec import Struct
from msgspec.structs import replace

from agent.devices.model import Allocation, ContainerEdits, Device, DeviceNode, DeviceShare
from agent.errors import AllocationError
from agent.plugins.fpga import cdi
from agent.plugins.fpga.names import PREFIX, Mode, af_resource, is_uuid, region_resource
from agent.plugins.fpga.sysfs import DFL, Card, Port, is_port

REGION_ANNOTATIONS = {"com.intel.fpga.mode": f"{PREFIX}region"}

# Reads from a card that has fallen off the bus return all ones.
_CRASHED = "f" * 32


class Unit(Struct, frozen=True):
    """What one ID stands for."""

    device: Device
    nodes: tuple[str, ...]
    """The names, under /dev, that its holder gets."""


class Partition(Struct, frozen=True):
    units: tuple[Unit, ...]
    left_out: tuple[str, ...]
    """For each card or port that is not offered, why."""


def partition(cards: Iterable[Card], mode: Mode) -> Partition:
    units, left_out = [], []
    for card in cards:
        if not is_uuid(card.interface_id or ""):
            left_out.append(_why_no_interface(card))
        elif mode != "af":
            units.append(_whole_card(card, mode))
        else:
            for port in card.ports:
                if is_uuid(port.afu_id or ""):
                    units.append(_one_port(card, port))
                else:
                    left_out.append(_why_no_function(card, port))
    return Partition(tuple(units), tuple(left_out))


def pick(units: Sequence[Unit], resource: str, ids: Iterable[str]) -> list[Unit]:
    """Return the units with these IDs, in the order of the scan. Each must be fit for use."""
    by_name = {unit.device.name: unit.device for unit in units}
    wanted = set(ids)
    for name in sorted(wanted):
        device = by_name.get(name)
        if device is None:
            raise AllocationError(f"{name[:63]!r} is not a device of {resource} on this node")
        if not device.healthy:
            raise AllocationError(f"{name} is unhealthy: {device.reason}")
        if device.resource != resource:
            raise AllocationError(f"{name} is now {device.resource}, and not {resource}")
    return [unit for unit in units if unit.device.name in wanted]


def edits(units: Sequence[Unit], mode: Mode, dev: Path) -> ContainerEdits:
    paths = [str(dev / node) for unit in units for node in unit.nodes]
    nodes = tuple(DeviceNode(path, path) for path in paths)
    if mode != "region":
        return ContainerEdits(device_nodes=nodes)
    return ContainerEdits(
        device_nodes=nodes,
        annotations=REGION_ANNOTATIONS,
        cdi_devices=tuple(cdi.qualified_name(unit.device.name) for unit in units),
    )


def shares(allocation: Allocation) -> list[DeviceShare]:
    annotated = REGION_ANNOTATIONS.items() <= allocation.answer.annotations.items()
    card_mode: Mode = "region" if annotated else "regiondevel"
    return [
        DeviceShare(
            device=name, ids=(name,), terms=_partitioning("af" if is_port(name) else card_mode)
        )
        for name in allocation.ids
    ]


def devices(units: Iterable[Unit], allocations: Iterable[Allocation]) -> Iterator[Device]:
    """Withhold each device with a port that a pod holds under the name of another card.

    After a reboot kubelet hands a pod the paths in its stored container edits, but the kernel may
    have paired those ports with other FMEs.
    """
    held = [(set(allocation.ids), _node_names(allocation.answer)) for allocation in allocations]
    for unit in units:
        device = unit.device
        strayed = sorted(
            node for ids, nodes in held if not ids & device.names for node in nodes & {*unit.nodes}
        )
        if strayed:
            reason = f"a pod got {strayed[0]} before the cards were renumbered; delete that pod"
            device = replace(device, ids=(), withheld=device.ids, reason=reason)
        yield device


def _one_port(card: Card, port: Port) -> Unit:
    crashed = port.afu_id == _CRASHED
    device = Device(
        name=port.name,
        resource=af_resource(card.interface_id or "", port.afu_id or ""),
        ids=(port.name,),
        healthy=not crashed,
        reason=_why_crashed("AFU") if crashed else "",
        terms=_partitioning("af"),
        numa_nodes=_numa_nodes([port]),
        description=f"function {port.afu_id} on the card at {card.address}",
        aliases=(card.name,),
        lasting_name=card.address,
    )
    return Unit(device, (port.name,))


def _whole_card(card: Card, mode: Mode) -> Unit:
    parts: list[Card | Port] = [*card.ports, card] if mode == "regiondevel" else [*card.ports]
    ports = tuple(port.name for port in card.ports)
    crashed = card.interface_id == _CRASHED
    device = Device(
        name=card.name,
        resource=region_resource(card.interface_id or ""),
        ids=(card.name,),
        healthy=not crashed,
        reason=_why_crashed("interface") if crashed else "",
        terms=_partitioning(mode),
        numa_nodes=_numa_nodes(parts),
        description=f"the card at {card.address} with {', '.join(ports)}",
        aliases=ports,
        lasting_name=card.address,
    )
    return Unit(device, tuple(part.name for part in parts))


def _partitioning(mode: Mode) -> str:
    return f"mode {mode}"


def _numa_nodes(parts: Iterable[Card | Port]) -> tuple[int, ...]:
    return tuple(sorted({part.numa_node for part in parts if part.numa_node is not None}))


def _node_names(stored: ContainerEdits) -> set[str]:
    return {PurePath(node.host_path).name for node in stored.device_nodes}


def _why_crashed(kind: str) -> str:
    return f"its {kind} ID reads as all f: the card has crashed; reset it or power-cycle the node"


def _why_no_interface(card: Card) -> str:
    if card.interface_id is None:
        cause = "its interface ID cannot be read; see the kernel's log"
    elif card.interface_id:
        cause = f"its interface ID {card.interface_id[:40]!r} is not 32 hex digits"
    elif card.driver is DFL:
        cause = (
            "it has no interface ID; load the modules dfl_fme_mgr, dfl_fme_br and dfl_fme_region"
        )
    else:
        cause = "it has no interface ID, so it does not support partial reconfiguration"
    return f"{card.name} at {card.address} is not offered: {cause}"


def _why_no_function(card: Card, port: Port) -> str:
    if port.afu_id is None:
        cause = "its AFU ID cannot be read while it is being programmed, or after a failed load"
    elif port.afu_id:
        cause = f"its AFU ID {port.afu_id[:40]!r} is not 32 hex digits"
    else:
        cause = "it has no AFU ID; the modes region and regiondevel need none"
    return f"{port.name} at {card.address} is not offered: {cause}"
