"""One of each kind of hardware: stand-in GPUs, a real volume group and an FPGA's sysfs tree."""

from tests.support.fpga import AF_NLB0, ARRIA10, NLB0, NodeFpgas
from tests.support.nvml import StandInNvml

GPU, DISK, FPGA = "nvidia.com/gpu", "carina.storage.io/ssd", AF_NLB0


class Hardware:
    def __init__(self, directory, disks, *, gpus=2, split=4, cards=1):
        self.gpus = StandInNvml(directory / "nvml", gpus)
        self.disks = disks
        disks.create_group("ssd", "100G")
        self.fpgas = NodeFpgas(directory)
        self.cards = [self.fpgas.add_card(ARRIA10, NLB0) for _ in range(cards)]
        self.env = self.gpus.env | disks.env
        self.config = {
            "host": self.fpgas.host,
            "plugins": {"vgpu": {"splitCount": split}, "lvm": {"pools": [{"volumeGroup": "ssd"}]}},
        }
        # 100 GiB, less LVM's own header and the default reserve of 10.
        self.offered = {GPU: gpus * split, DISK: 89, FPGA: cards}
