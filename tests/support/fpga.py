"""FPGA cards for tests: trees that stand in for sysfs and /dev, and a stand-in for the ioctl."""

import os
import stat
import subprocess
from pathlib import Path

from agent.plugins.fpga.names import af_resource, region_resource
from agent.plugins.fpga.simulator import ARRIA10, NLB0, NLB3, FpgaTree, write_attribute
from tests.support.needs import need_programs

STRATIX10 = "bfac4d851ee856fe8c95865ce1bbaa2d"
CRASHED = "f" * 32
AF_NLB0 = af_resource(ARRIA10, NLB0)
AF_NLB3 = af_resource(ARRIA10, NLB3)
REGION = region_resource(ARRIA10)


class Fpgas(FpgaTree):
    """A tree of plain files, which is all that the agent needs."""

    @property
    def host(self):
        """The ``host`` section that makes an agent look here."""
        return {"sysfs": self.sysfs, "dev": self.dev}

    def add_card(self, interface_id, *afu_ids, numa_node=0):
        fme = super().add_card(interface_id, *afu_ids, numa_node=numa_node)
        for port in self.directories[fme].parent.glob("dfl-port.*"):
            self._wire(fme, port.name)
        return fme

    def add_opae_card(self, interface_id, afu_id):
        number = self._next("opae")
        base = self.sysfs / f"devices/pci0000:40/0000:{0x41 + number:02x}:00.0/fpga"
        base /= f"intel-fpga-dev.{number}"
        fme, port = self._add_node(base, "intel-fpga-fme"), self._add_node(base, "intel-fpga-port")
        write_attribute(fme / "pr/interface_id", interface_id)
        write_attribute(port / "afu_id", afu_id)
        write_attribute(port / "id", "0")
        self._wire(fme.name, port.name)
        self._enter("fpga", base)
        return fme.name

    def move_to_virtual_function(self, fme, port, numa_node=0):
        """Do what releasing a DFL port and enabling SR-IOV does."""
        physical = self.directories[fme].parents[2]
        virtual = physical.with_suffix(f".{self._next('vf') + 1}")
        write_attribute(virtual / "numa_node", str(numa_node))
        (virtual / "physfn").symlink_to(f"../{physical.name}")
        base = virtual / f"fpga_region/region{self._next('region')}"
        base.mkdir(parents=True)
        self.directories[port] = self.directories[port].rename(base / port)
        self._wire(fme, port)
        self._enter("fpga_region", base)

    def remove_card(self, fme):
        (self.sysfs / "class/fpga_region" / self.directories[fme].parent.name).unlink()

    def afu_id(self, port):
        return (self.directories[port] / "afu_id").read_text().strip()

    def hardware(self, fme):
        """The directory through which the stand-in ioctl acts on a card."""
        return self.dev / f"{fme}.hardware"

    def loads(self, fme):
        """Each load that the card has seen: the request's number, port index and payload size."""
        log = self.hardware(fme) / "loads"
        lines = log.read_text().splitlines() if log.exists() else []
        return [tuple(map(int, line.split())) for line in lines]

    def _wire(self, fme, port):
        directory = self.directories[port]
        link = self.hardware(fme) / f"port-{int((directory / 'id').read_text())}"
        link.parent.mkdir(exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(directory / "afu_id")

    def _enter(self, class_name, base):
        entry = self.sysfs / "class" / class_name / base.name
        entry.parent.mkdir(parents=True, exist_ok=True)
        entry.symlink_to("../.." / base.relative_to(self.sysfs))


class NodeFpgas(Fpgas):
    """A tree with character devices, which a container runtime insists on. Needs root.

    Each is a copy of /dev/null, so a container can open it.
    """

    def make_device_node(self, path):
        os.mknod(path, stat.S_IFCHR | 0o600, os.makedev(1, 3))


def one_card(root):
    """A node's tree with one card that holds NLB0: ``dfl-fme.0`` and ``dfl-port.0``."""
    fpgas = NodeFpgas(root)
    fpgas.add_card(ARRIA10, NLB0)
    return fpgas


def build_ioctl(directory):
    """Compile the stand-in for the drivers' ioctl, and return the library to preload."""
    need_programs("gcc")
    library = Path(directory) / "fpga_ioctl.so"
    source = Path(__file__).with_name("fpga_ioctl.c")
    subprocess.run(["gcc", "-shared", "-fPIC", "-Wall", "-o", library, source], check=True)
    return library
