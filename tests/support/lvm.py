"""Real lvm2 on loop devices of our own. Its filter hides every other disk.

Device-mapper is not used, so volumes are made inactive: they take space and have no node.
"""

import os
from pathlib import Path

from tests.support.machine import Machine


class Disks:
    """Sparse disks in ``directory``. Give ``env`` to whatever should see them."""

    def __init__(self, directory):
        self.directory = Path(directory)
        self.env = {"LVM_SYSTEM_DIR": str(self.directory)}
        self._machine = Machine()
        self._files = {}
        self._hidden = set()
        self._write_settings()

    def add_disk(self, size="100G", copy_of=None):
        """Attach an empty disk, or a clone of another, and return its device path."""
        file = self.directory / f"disk-{len(self._files)}"
        if copy_of:
            self._machine.run("cp", "--sparse=always", self._files[copy_of], file)
        else:
            self._machine.run("truncate", "--size", size, file)
        device = self._machine.run("losetup", "--find", "--show", file).stdout.strip()
        self._files[device] = file
        self._write_settings()
        return device

    def hide(self, *devices):
        """Have lvm see every disk but these, as if they were lost."""
        self._hidden = set(devices)
        self._write_settings()

    def destroy(self, device):
        """Shrink a disk to one sector behind lvm's back. Only a uevent tells of it."""
        os.truncate(self._files[device], 512)
        self._machine.run("losetup", "--set-capacity", device)

    def lvm(self, *arguments, **options):
        return self._machine.run("lvm", *arguments, env=self.env, **options)

    def create_group(self, name, *sizes):
        """Make a volume group on new disks, one of 100 GiB by default; return the disks."""
        devices = [self.add_disk(size) for size in sizes or ["100G"]]
        self.lvm("vgcreate", name, *devices)
        return devices

    def create_volume(self, group, name, size, pod_uid=None):
        tag = ["--addtag", f"pod={pod_uid}"] if pod_uid else []
        self.lvm("lvcreate", "--activate=n", "--zero=n", "-n", name, "-L", size, *tag, group)

    def close(self):
        for device, file in self._files.items():
            self._machine.run("losetup", "--detach", device)
            file.unlink()

    def _write_settings(self):
        accepted = "".join(f'"a|^{each}$|", ' for each in self._files if each not in self._hidden)
        new = self.directory / "lvm.conf.new"
        new.write_text(f"""\
devices {{
    global_filter = [{accepted}"r|.*|"]
    hints = "none"
    use_devicesfile = 0
    obtain_device_list_from_udev = 0
}}
global {{
    activation = 0
    locking_dir = "{self.directory}/lock"
}}
""")
        new.replace(self.directory / "lvm.conf")
