"""GPUs for tests: a stand-in libnvidia-ml.so.1 (nvml.c) under the real pynvml.

    gpus = StandInNvml(tmp_path / "nvml", [FakeGpu(), FakeGpu(memory_mib=24576)])
    agent = start_agent(config, env=gpus.env)
    gpus.xid(0, 79)

Every method takes effect at once, also in an agent that is already running.
"""

import ctypes
import fcntl
import functools
import hashlib
import os
import shutil
import subprocess
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

from tests.support.mig import PROFILES, FakeInstance, place
from tests.support.needs import need_programs

SOURCE = Path(__file__).with_name("nvml.c")
LIBRARY = "libnvidia-ml.so.1"
MIB = 1 << 20

HANG, NOT_SUPPORTED, GPU_IS_LOST, UNKNOWN = -1, 3, 15, 999
SWITCH, NO_INSTANCE = 1000, 0xFFFFFFFF
SINGLE_BIT, DOUBLE_BIT, XID = 0x1, 0x2, 0x8


@dataclass
class FakeGpu:
    """A fact that is None is not supported. UUID, address and minor default by position."""

    model: str = "Tesla T4"
    memory_mib: int = 16384
    uuid: str = ""
    pci_address: str = ""
    minor: int | None = None
    numa_node: int = -1
    mig: bool | None = None
    utilization: int | None = 0
    temperature: int | None = 40
    power_milliwatts: int | None = 25_000
    recovery_action: int | None = None
    event_types: int = SINGLE_BIT | DOUBLE_BIT | XID
    processes: dict[int, int] = field(default_factory=dict)
    """Bytes of GPU memory, by process ID."""
    reserved_mib: int = 0
    architecture: int | None = 6
    brand: int | None = 2
    compute_major: int | None = 7
    compute_minor: int | None = 5
    remapping_failed: int | None = None
    uncorrected_errors: int = 0
    fabric_state: int = 0
    fabric_status: int = 0
    switch_links: int = 0
    cold_milliseconds: int = 0
    """How long its first handle takes, each time that NVML is opened."""
    keeps_mig_mode: bool = True
    """Through a reboot, as Ampere does and Hopper does not."""
    instances: dict[int, FakeInstance] = field(default_factory=dict)
    """By MIG index."""


def a100(**facts):
    usual = {"model": "NVIDIA A100-SXM4-40GB", "memory_mib": 40960, "mig": False}
    return FakeGpu(**usual | {"architecture": 7, "compute_major": 8, "compute_minor": 0} | facts)


def gpu_uuid(index):
    return f"GPU-{0xA0 + index:02x}5e1ec7-0000-4000-8000-{index:012x}"


@functools.cache
def build_library(version=1):
    """Compile the stand-in, once per version of its source."""
    digest = hashlib.sha256(SOURCE.read_bytes()).hexdigest()[:12]
    directory = Path(tempfile.gettempdir()) / f"stand-in-nvml-{os.getuid()}-{digest}-{version}"
    if not (directory / LIBRARY).exists():
        need_programs("gcc")
        directory.mkdir(exist_ok=True)
        draft = directory / f"draft-{os.getpid()}"
        flags = ["-O1", "-Wall", "-Werror", "-shared", "-fPIC", "-pthread", f"-DVERSION={version}"]
        subprocess.run(["gcc", *flags, f"-Wl,-soname,{LIBRARY}", "-o", draft, SOURCE], check=True)
        draft.replace(directory / LIBRARY)
    return directory / LIBRARY


def write_limit_library(path):
    """Put a shared library where `limitLibrary` can name it. It limits nothing."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".draft")
    shutil.copy(build_library(), draft)
    return draft.replace(path)


class StandInNvml:
    """`gpus` is a count or a list of `FakeGpu`. With `driver=False` the driver comes later."""

    def __init__(self, directory, gpus=2, *, driver=True):
        self.directory = Path(directory)
        self.gpus = [FakeGpu() for _ in range(gpus)] if isinstance(gpus, int) else list(gpus)
        for index, gpu in enumerate(self.gpus):
            gpu.uuid = gpu.uuid or gpu_uuid(index)
            gpu.pci_address = gpu.pci_address or f"0000:{0x1A + index:02x}:00.0"
            gpu.minor = len(self.gpus) - 1 - index if gpu.minor is None else gpu.minor
        self.uuids = [gpu.uuid for gpu in self.gpus]
        self.env = {"LD_LIBRARY_PATH": str(self.directory), "STAND_IN_NVML": str(self.directory)}
        self._facts = {"driver": time.time_ns() if driver else 0}
        self._nvlinks = [[] for _ in self.gpus]

        self.directory.mkdir(parents=True, exist_ok=True)
        (self.directory / "events").touch()
        (self.directory / "open").touch()
        self.install_version(1)

    def use_in_this_process(self, monkeypatch):
        """Once a library of that name is loaded, loading it by name finds it."""
        ctypes.CDLL(str(build_library()))
        monkeypatch.setenv("STAND_IN_NVML", str(self.directory))

    def write_sysfs(self, sysfs):
        """Give the GPUs their NUMA nodes, in the tree that `host.sysfs` names."""
        for gpu in self.gpus:
            device = Path(sysfs, "bus/pci/devices", gpu.pci_address)
            device.mkdir(parents=True, exist_ok=True)
            (device / "numa_node").write_text(f"{gpu.numa_node}\n")

    def is_open(self):
        """Say whether any process has NVML initialised, which would block a reset."""
        with (self.directory / "open").open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def load_driver(self):
        """Load the driver, or load it anew. Sessions from before fail from now on."""
        self._set({"driver": time.time_ns()})

    def unload_driver(self):
        self._set({"driver": 0})

    def install_version(self, version):
        """Replace both library and driver. A library of another version refuses the driver."""
        shutil.copy(build_library(version), self.directory / "draft.so")
        (self.directory / "draft.so").replace(self.directory / LIBRARY)
        self._set({"version": version})

    def create_instances(self, gpu, *profiles, new_uuids=False):
        """Do as mig-parted does, and return the UUIDs. The same layout gives the same ones."""
        self.gpus[gpu].mig = True
        salt = time.time_ns() if new_uuids else 0
        made = [place(self.gpus[gpu], profile, salt) for profile in profiles]
        self._set({})
        return [instance.uuid for instance in made]

    def destroy_instance(self, uuid):
        gpu, index = self._find(uuid)
        self.gpus[gpu].instances[index].check_idle()
        del self.gpus[gpu].instances[index]
        self._set({})

    def instance(self, uuid):
        gpu, index = self._find(uuid)
        return self.gpus[gpu].instances[index]

    def reboot(self):
        """End all instances, and the MIG mode of the GPUs that forget it."""
        for gpu in self.gpus:
            gpu.instances, gpu.mig = {}, gpu.mig and gpu.keeps_mig_mode
        self.load_driver()

    def xid(self, gpu, number, *, gi=NO_INSTANCE, ci=NO_INSTANCE):
        self._event(gpu, XID, number, gi, ci)

    def ecc_error(self, gpu, *, double_bit):
        self._event(gpu, DOUBLE_BIT if double_bit else SINGLE_BIT, 0)

    def fail(self, gpu=None, call="*", code=UNKNOWN):
        """Fail one C function, or with "*" all of them, for one GPU. `gpu=None` needs a name."""
        self._set({f"fail.{call}" if gpu is None else f"{gpu}.fail.{call}": code})

    def hang(self, gpu=None, call="*"):
        self.fail(gpu, call, HANG)

    def lose(self, gpu):
        self.fail(gpu, code=GPU_IS_LOST)

    def heal(self):
        """End every failure, and let hung calls return."""
        self._facts = {key: value for key, value in self._facts.items() if "fail." not in key}
        self._set({})

    def change(self, gpu, **facts):
        """Change fields of a `FakeGpu`: `change(0, mig=True, processes={pid: size})`."""
        vars(self.gpus[gpu]).update(facts)
        self._set({})

    def link(self, a, b, *, nvlinks=0, ancestor=50):
        """`ancestor` is NVML's level: 0 one board, 10 one switch, up to 50 across CPUs."""
        self._nvlinks[a] += [b] * nvlinks
        self._nvlinks[b] += [a] * nvlinks
        self._set({f"{a}.ancestor.{b}": ancestor, f"{b}.ancestor.{a}": ancestor})

    def _find(self, uuid):
        return next(
            (position, index)
            for position, gpu in enumerate(self.gpus)
            for index, instance in gpu.instances.items()
            if instance.uuid == uuid
        )

    def _event(self, gpu, kind, data, gi=NO_INSTANCE, ci=NO_INSTANCE):
        with (self.directory / "events").open("a") as events:
            events.write(f"{gpu} {kind} {data} {gi} {ci}\n")

    def _set(self, changes):
        self._facts |= changes
        facts = {"count": len(self.gpus), **self._facts}
        facts |= {f"profile.{each.index}": each.id for each in PROFILES.values()}
        for index, gpu in enumerate(self.gpus):
            facts |= {f"{index}.{key}": value for key, value in self._facts_of(index, gpu).items()}
        lines = (f"\n{key} {value}" for key, value in facts.items() if value is not None)
        draft = self.directory / "draft"
        draft.write_text("".join(lines) + "\n")
        os.utime(draft, ns=(time.time_ns(),) * 2)  # the kernel's own stamp is too coarse
        draft.replace(self.directory / "state")

    def _facts_of(self, index, gpu):
        facts = vars(gpu) | {
            "bus_id": f"0000{gpu.pci_address.upper()}",
            "memory": gpu.memory_mib * MIB,
            "memory_used": sum(gpu.processes.values()),
            "mig": None if gpu.mig is None else int(gpu.mig),
            "instances": None,
        }
        processes = [(pid, size, None, None) for pid, size in gpu.processes.items()]
        for slot, each in gpu.instances.items():
            facts |= {f"mig{slot}.{key}": value for key, value in each.facts().items()}
            processes += [(pid, size, each.gi, each.ci) for pid, size in each.processes.items()]
        for position, process in enumerate(processes):
            keys = (f"{key}.{position}" for key in ("pid", "bytes", "gi", "ci"))
            facts |= dict(zip(keys, process, strict=True))
        peers = self._nvlinks[index] + [SWITCH] * gpu.switch_links
        links = {f"nvlink.{link}": peer for link, peer in enumerate(peers)}
        return facts | links | {"processes": len(processes)}
