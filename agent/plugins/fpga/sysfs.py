"""Finds the cards in sysfs, under the in-tree DFL driver and the older OPAE driver. Blocks.

A card has one management engine (FME), which can program it, and ports, which each hold one
function (AFU). The numbers in their names are independent counters that may change at reboot.

The hook uses this module too, so it needs nothing but the standard library.
"""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from agent.plugins.fpga.names import normalise


class Driver(NamedTuple):
    name: str
    class_dir: str
    entry: re.Pattern[str]
    fme: re.Pattern[str]
    port: re.Pattern[str]


DFL = Driver(
    "DFL",
    "class/fpga_region",
    re.compile(r"region[0-9]+"),
    re.compile(r"dfl-fme\.[0-9]+"),
    re.compile(r"dfl-port\.[0-9]+"),
)
OPAE = Driver(
    "OPAE",
    "class/fpga",
    re.compile(r"intel-fpga-dev\.[0-9]+"),
    re.compile(r"intel-fpga-fme\.[0-9]+"),
    re.compile(r"intel-fpga-port\.[0-9]+"),
)
DRIVERS = (DFL, OPAE)
_FME_REGION = re.compile(r"dfl-fme-region\.[0-9]+")


class Port(NamedTuple):
    name: str
    directory: Path
    numa_node: int | None
    afu_id: str | None
    """Empty if the port has none. None if it cannot be read now, as while it is programmed."""


class Card(NamedTuple):
    name: str
    """The name of its FME."""
    directory: Path
    driver: Driver
    address: str
    """The PCI address of its physical function, which outlasts a reboot."""
    numa_node: int | None
    interface_id: str | None
    """Names its static image. Empty if it has none, None if it cannot be read now."""
    ports: tuple[Port, ...]
    """Those of its virtual functions too, by number. Never empty."""


def scan(sysfs: Path) -> tuple[Card, ...]:
    """Return every card that has a visible port. Raise OSError if sysfs cannot be listed."""
    return tuple(card for driver in DRIVERS for card in _cards(sysfs, driver))


def is_port(name: str) -> bool:
    return any(driver.port.fullmatch(name) for driver in DRIVERS)


def read_afu_id(port: Path) -> str | None:
    return _read_id(port / "afu_id")


def read_port_index(port: Port) -> int:
    """The port's index within its card. Raise OSError or ValueError if there is none."""
    index = int(_read(port.directory / "id"))
    if not 0 <= index < 2**32:
        raise ValueError(f"{index} is out of range")
    return index


def read_load_errors(card: Card) -> list[str]:
    """What the DFL driver says about the last attempt to program the card."""
    errors = []
    for status in card.directory.glob("dfl-fme-mgr.*/fpga_manager/fpga*/status"):
        with contextlib.suppress(OSError):
            errors += _read(status).strip().splitlines()
    return errors


def with_last_known(cards: Iterable[Card], earlier: Iterable[Card]) -> tuple[Card, ...]:
    """Fill in the IDs that cannot be read now from an earlier scan."""
    # A directory holds the PCI address, so a name that has moved to another card finds nothing.
    known: dict[Path, str | None] = {}
    for card in earlier:
        known[card.directory] = card.interface_id
        known.update((port.directory, port.afu_id) for port in card.ports)

    def filled(found: str | None, directory: Path) -> str | None:
        return known.get(directory) if found is None else found

    return tuple(
        card._replace(
            interface_id=filled(card.interface_id, card.directory),
            ports=tuple(p._replace(afu_id=filled(p.afu_id, p.directory)) for p in card.ports),
        )
        for card in cards
    )


def _cards(sysfs: Path, driver: Driver) -> Iterator[Card]:
    engines: dict[Path, Path] = {}
    ports: dict[Path, list[Port]] = defaultdict(list)
    for entry in _children(sysfs / driver.class_dir, driver.entry):
        own_engines, own_ports = _children(entry, driver.fme), _children(entry, driver.port)
        if not own_engines and not own_ports:
            continue  # an FME's inner region, or another vendor's FPGA
        base = entry.resolve()
        function = base.parent.parent
        if own_engines:
            engines[function] = base / own_engines[0].name
        # Under SR-IOV a port moves to a virtual function, and its FME stays behind.
        physical = function / "physfn"
        ports[physical.resolve() if physical.exists() else function] += [
            Port(port.name, base / port.name, _numa_node(function), read_afu_id(port))
            for port in own_ports
        ]
    for function, engine in sorted(engines.items(), key=lambda item: _number(item[1].name)):
        if ports[function]:
            yield Card(
                name=engine.name,
                directory=engine,
                driver=driver,
                address=function.name,
                numa_node=_numa_node(function),
                interface_id=_interface_id(engine, driver),
                ports=tuple(sorted(ports[function], key=lambda port: _number(port.name))),
            )


def _interface_id(engine: Path, driver: Driver) -> str | None:
    if driver is OPAE:
        return _read_id(engine / "pr/interface_id")
    # There is one region for each port, and they all report the same ID.
    found = [
        _read_id(region / "compat_id")
        for fme_region in _children(engine, _FME_REGION)
        for region in _children(fme_region / "fpga_region", DFL.entry)
    ]
    return next(filter(None, found), None if None in found else "")


def _numa_node(function: Path) -> int | None:
    try:
        node = int(_read(function / "numa_node"))
    except (OSError, ValueError):
        return None
    return node if node >= 0 else None


def _read_id(path: Path) -> str | None:
    try:
        return normalise(_read(path))
    except (FileNotFoundError, NotADirectoryError):
        return ""
    except OSError:
        return None


def _read(path: Path) -> str:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, 4096).decode(errors="replace")  # an attribute fits one page
    finally:
        os.close(descriptor)


def _children(directory: Path, pattern: re.Pattern[str]) -> list[Path]:
    try:
        names = os.listdir(directory)  # noqa: PTH208 (a Path for every attribute triples the cost)
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [directory / name for name in sorted(names) if pattern.fullmatch(name)]


def _number(name: str) -> int:
    return int(name.rpartition(".")[2])
