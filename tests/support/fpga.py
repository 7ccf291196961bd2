"""FPGA cards for tests: trees that stand in for sysfs and /dev."""

import os
import stat

from agent.demo.fpga_tree import ARRIA10, NLB0, NLB3, FpgaTree
from agent.plugins.fpga.names import af_resource, region_resource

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

    def afu_id(self, port):
        return (self.directories[port] / "afu_id").read_text().strip()

    def remove_card(self, fme):
        (self.sysfs / "class/fpga_region" / self.directories[fme].parent.name).unlink()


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
