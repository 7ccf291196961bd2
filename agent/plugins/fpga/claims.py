"""Ports as DRA devices, and what a claim for one gives its container.

A port is named for its card's PCI address, because the kernel numbers ports anew at each boot.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from agent.devices.claims import ClaimError, Grant, ObstacleError, Preparation
from agent.devices.model import Claimable, Device, mark
from agent.plugins.fpga import modes
from agent.plugins.fpga.settings import DRIVER
from agent.plugins.fpga.sysfs import Card, Port

_FUNCTIONS = mark(DRIVER.plugin, DRIVER.name)
_NAME = re.compile(r"port(-[0-9a-f]+){5}")


def as_claimable(devices: Iterable[Device], cards: Sequence[Card]) -> Iterator[Device]:
    ports = {port.name: (name, card, port) for name, card, port in _ports(cards)}
    for device in devices:
        name, card, port = ports[device.name]
        claimable = Claimable(
            names={device.name: name},
            attributes={
                "type": "port",
                "afuId": port.afu_id or "",
                "interfaceId": card.interface_id or "",
                "resource.kubernetes.io/pciBusID": card.address,
                "resource.kubernetes.io/numaNode": -1 if port.numa_node is None else port.numa_node,
            },
        )
        yield replace(device, resource=DRIVER.name, claimable=claimable)


class FpgaClaims:
    def __init__(self, cards: Callable[[], Sequence[Card]], dev: Path) -> None:
        self._cards, self._dev = cards, dev

    def id_of(self, device: str) -> str | None:
        found = (port.name for name, _, port in _ports(self._cards()) if name == device)
        return next(found, device if _NAME.fullmatch(device) else None)

    def check_parameters(self, parameters: Mapping[str, Any]) -> None:
        if parameters:
            names = ", ".join(sorted(parameters))[:200]
            raise ClaimError(f"an FPGA takes no opaque parameters; take out {names}")

    async def prepare(self, grants: Sequence[Grant], earlier: Preparation | None) -> Preparation:
        units = {unit.device.name: unit for unit in modes.partition(self._cards(), "af").units}
        chosen = []
        for grant in grants:
            unit = units.get(self.id_of(grant.device) or "")
            if unit is None:
                raise ObstacleError(f"{grant.device} has not been found; see `device-agent status`")
            if not unit.device.healthy:
                raise ObstacleError(f"{grant.device} is unhealthy: {unit.device.reason}")
            chosen.append(unit)
        functions = {_FUNCTIONS: ",".join(unit.device.resource for unit in chosen)}
        if earlier and earlier.edits.annotations != functions:
            raise ObstacleError(
                f"{', '.join(grant.device for grant in grants)} no longer holds the function that "
                "was claimed; program it again, or delete the pod"
            )
        return Preparation(replace(modes.edits(chosen, "af", self._dev), annotations=functions))


def _ports(cards: Iterable[Card]) -> Iterator[tuple[str, Card, Port]]:
    for card in cards:
        for number, port in enumerate(card.ports):
            yield f"port-{re.sub('[:.]', '-', card.address)}-{number}", card, port
