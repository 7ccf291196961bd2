"""Builds the sysfs and /dev entries that the DFL driver makes for a card, from plain files."""

from pathlib import Path

from agent.devices.simulator import Simulator
from agent.host.files import write_atomically
from agent.settings.types import Paths

# An Arria 10 card with the static image of Intel's DCP 1.2, and two of its sample functions.
ARRIA10 = "69528db6eb31577a8c3668f9faa081f6"
NLB0 = "d8424dc4a4a3c413f89e433683f9040b"
NLB3 = "f7df405cbd7acf7222f144b0b93acd18"


class FpgaSimulator(Simulator):
    """One card that is programmed already."""

    def __init__(self, paths: Paths) -> None:
        super().__init__(paths)
        FpgaTree(paths.sysfs.parent).add_card(ARRIA10, NLB0)


class FpgaTree:
    """Give the agent `sysfs` and `dev` as `host.sysfs` and `host.dev`."""

    def __init__(self, root: Path) -> None:
        self.sysfs = root / "sys"
        self.dev = root / "dev"
        self.directories: dict[str, Path] = {}
        """The sysfs directory of each FME and port, by name."""
        self._counts: dict[str, int] = {}
        self.sysfs.mkdir(parents=True, exist_ok=True)
        self.dev.mkdir(exist_ok=True)

    def add_card(self, interface_id: str, *afu_ids: str, numa_node: int = 0) -> str:
        """Add a card with one port for each function, and return the name of its FME."""
        function = self.sysfs / f"devices/pci0000:00/0000:{0x81 + self._next('card'):02x}:00.0"
        write_attribute(function / "numa_node", str(numa_node))
        base = function / f"fpga_region/region{self._next('region')}"
        fme = self._add_node(base, "dfl-fme")
        for index, afu_id in enumerate(afu_ids):
            region = fme / f"dfl-fme-region.{self._next('fme-region')}/fpga_region"
            write_attribute(region / f"region{self._next('region')}/compat_id", interface_id)
            port = self._add_node(base, "dfl-port")
            write_attribute(port / "id", str(index))
            write_attribute(port / "afu_id", afu_id)
        # Last, so that a scan sees the whole card or none of it.
        entry = self.sysfs / "class/fpga_region" / base.name
        entry.parent.mkdir(parents=True, exist_ok=True)
        entry.symlink_to("../.." / base.relative_to(self.sysfs))
        return fme.name

    def program(self, port: str, afu_id: str) -> None:
        write_attribute(self.directories[port] / "afu_id", afu_id)

    def make_device_node(self, path: Path) -> None:
        path.touch()

    def _add_node(self, base: Path, kind: str) -> Path:
        directory = base / f"{kind}.{self._next(kind)}"
        directory.mkdir(parents=True)
        self.directories[directory.name] = directory
        self.make_device_node(self.dev / directory.name)
        return directory

    def _next(self, counter: str) -> int:
        self._counts[counter] = self._counts.get(counter, -1) + 1
        return self._counts[counter]


def write_attribute(path: Path, value: str) -> None:
    write_atomically(path, f"{value}\n".encode())
