"""The node under test: its hardware, its agent, and the clock on kubelet's list."""

import contextlib
import os
import time
from dataclasses import dataclass
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.soak import checks, evidence, records
from tests.soak.storage import POOL, SPACE, UNITS, XFS_UNITS, Storage
from tests.soak.workload import MIG, PROFILE, Workload
from tests.support import dra, volumes
from tests.support.agent import Agent, merged
from tests.support.cluster.control_plane import has_dra
from tests.support.cluster.node import CHECKPOINT, PLUGIN_DIR
from tests.support.hardware import DISK, FPGA, GPU, Hardware
from tests.support.needs import ROOT
from tests.support.nvml import FakeGpu, a100, write_limit_library
from tests.support.small_node import SmallNode
from tests.support.wait import wait_until

RESTART_LIMIT, FAULT_LIMIT = 5, 90
# For what has no limit of its own, such as kubelet's start on a busy machine.
PATIENCE = 180

SPLIT, CARDS = 8, 8  # Room for every pod, those on their way in or out included.
MIG_GPU, LAYOUT = 2, (PROFILE, PROFILE)
SELECTOR = {"nvidia.com/gpu.replicas": str(SPLIT)}
STATE_DIR, STATE_BYTES = "/var/lib/device-agent", 256 * 1024
POD_RESOURCES = "/var/lib/kubelet/pod-resources/kubelet.sock"
# Of two lists that arrive together, kubelet may write the earlier one's checkpoint last. So once
# the file has been still for this long, kubelet's memory counts too.
SETTLED_SECONDS = 1
# While claims' volumes come and go, this pool's count is known only roughly.
ROUGH_SPACE = range(UNITS - 6 * XFS_UNITS, UNITS + 1)
LENDING = {
    "enabled": True,
    "colocation": {"enable": True, "metricAggregateDurationSeconds": 4},
    "resourceThreshold": {"enable": True},
}


@dataclass(frozen=True)
class Recovery:
    seconds: float
    limit: float
    without_cpu: float = 0.0
    """How much of that time the agent was ready to run and had no processor."""

    @property
    def late(self):
        return self.seconds - self.without_cpu > self.limit


class Rig:
    def __init__(self, cluster, disks, directory, random):
        self.cluster, self.directory, self.random = cluster, Path(directory), random
        self.workload = Workload(cluster, random, SELECTOR)
        self.limit = FAULT_LIMIT
        self.reboots = 0
        self.recoveries, self.findings, self.choices = [], [], []
        """Of the fault in hand: its times, what was seen amiss, and which variant it is."""
        models = [FakeGpu(), FakeGpu(), a100(), *[FakeGpu()] * has_dra()]
        self.hardware = Hardware(self.directory, disks, gpus=models, split=SPLIT, cards=CARDS)
        self.gpus = self.hardware.gpus
        self.sliced, self.claimable = self.gpus.uuids[:MIG_GPU], self.gpus.uuids[MIG_GPU + 1 :]
        self.instances = self.gpus.create_instances(MIG_GPU, *LAYOUT)
        self.storage = Storage(cluster.machine, disks, self.directory)
        (self.directory / "proc").mkdir()
        self.memory = SmallNode(cluster, self.directory / "proc")
        cgroups = self.hardware.fpgas.sysfs / "fs/cgroup"
        cgroups.parent.mkdir()
        cgroups.symlink_to("/sys/fs/cgroup")
        self._agents, self._remains = [], set()
        self.agent = self._make_agent(self._config(), self.hardware.env | self.storage.env)
        self.leader = volumes.make_leader(cluster, self._make_agent)

    def close(self):
        with contextlib.ExitStack() as stack:  # Each step is taken, even if one before it fails.
            stack.callback(self.storage.close)
            stack.callback(self.cluster.power_off)
            for part in (*self._agents, self.memory):
                stack.callback(part.close)

    def start(self):
        self.cluster.apply(volumes.storage_class(POOL, {"pool": POOL}))
        as_xfs = {"pool": POOL, "csi.storage.k8s.io/fstype": "xfs"}
        self.cluster.apply(volumes.storage_class("xfs", as_xfs))
        if has_dra():
            dra.apply_classes(self.cluster, self.agent)
        self.leader.start()
        self.cluster.run("mkdir", "-p", STATE_DIR)
        self.cluster.run("mount", "-t", "tmpfs", "-o", f"size={STATE_BYTES}", "state", STATE_DIR)
        self.agent.start()
        self.wait_list()
        wait_until(
            lambda: SELECTOR.items() <= self.cluster.node()["metadata"]["labels"].items(),
            "the agent's labels",
            timeout=PATIENCE,
        )

    def overrides(self, claimable):
        """Return the GPUs' overrides, with these GPUs shared through DRA."""
        shared = [{"uuid": uuid, "frontEnd": "dra", "splitCount": 1} for uuid in claimable]
        mig = self.gpus.uuids[MIG_GPU]
        return shared if mig in claimable else [{"uuid": mig, "splitCount": SPLIT}, *shared]

    def choose(self, *steps):
        """Draw one of these functions, and note its name."""
        step = self.random.choice(steps)
        self.choices.append(step.__name__)
        return step

    def expected(self):
        """Return how many healthy IDs each device should have while nothing is wrong."""
        slices = dict.fromkeys((*self.sliced, *self.instances), SPLIT)
        return {**slices, DISK: self.storage.units, SPACE: ROUGH_SPACE, FPGA: CARDS}

    def expected_without(self, index):
        """The same while one GPU is unhealthy."""
        devices = self.instances if index == MIG_GPU else [self.gpus.uuids[index]]
        return self.expected() | dict.fromkeys(devices, 0)

    def offered(self):
        """Return the GPUs in the ResourceSlices."""
        devices = dra.offered(self.cluster).values() if has_dra() else ()
        return {each["attributes"]["uuid"]["string"] for each in devices}

    def containers(self):
        return evidence.read_containers(self.cluster.machine.cgroups, self.hardware.fpgas.dev)

    def watch(self):
        """Look for what must never be, not even for a moment, and add it to the findings."""
        checkpoint = self.checkpoint()
        sizes = {gpu.uuid: gpu.memory_mib for gpu in self.gpus.gpus}
        seen = (
            *checks.double_bookings(self.workload.live(checkpoint.bookings) if checkpoint else []),
            *checks.broken_promises(self.containers(), self.workload.claimants, sizes),
        )
        self.findings += [each for each in seen if each not in self.findings]

    def renew_records(self, *tenants):
        roots = {each.pod: each.root for each in self.containers()}
        for tenant in tenants:
            assert tenant.name in roots, f"{tenant.name} has no container"
            for volume in tenant.volumes:
                self.workload.counts["records read back"] += volume.record is not None
                self.findings += records.renew(volume, roots[tenant.name])

    def look_for_remains(self):
        """A new volume seldom lands on an old one, so the whole disk is searched too."""
        gone = records.owners(self.storage.disk_file) - {v.name for v in self.workload.volumes()}
        self.findings += [f"the removed {name} was not wiped" for name in gone - self._remains]
        self._remains = gone

    def wait_running(self, tenant):
        """Return its main container."""

        def runs():
            self.watch()
            own = (each for each in self.containers() if each.pod == tenant.name)
            return next((each for each in own if not each.init), None)

        return wait_until(runs, f"{tenant.name} to run", timeout=PATIENCE, interval=0.1)

    def wait_departed(self):
        wait_until(self.workload.all_departed, "pods to go", timeout=PATIENCE, interval=0.2)

    def wait_volumes_removed(self):
        def removed():
            return len(self.storage.group.volumes()) == len(self.workload.volumes())

        wait_until(removed, "volumes to go", timeout=PATIENCE, interval=0.3)

    def file_time(self):
        """Return the time as a file written now would have it, which lags the clock a little."""
        stamp = self.directory / "now"
        stamp.touch()
        return stamp.stat().st_mtime

    def checkpoint(self):
        checkpoint = evidence.read_checkpoint(self.cluster.path(CHECKPOINT))
        if checkpoint:
            self.workload.note_bookings(checkpoint.bookings)
        return checkpoint

    def pod_resources(self):
        return evidence.read_pod_resources(self.cluster.path(POD_RESOURCES))

    def metric_families(self):
        response = self.agent.get("/metrics")
        return list(text_string_to_metric_families(response.text)) if response.status else []

    def wait_list(self, *acceptable, written_after=0):
        """Wait for kubelet's list to be one of these, or as expected. Return when it wrote it."""

        def right():
            checkpoint = self.checkpoint()
            assert checkpoint, "the checkpoint is unreadable"
            assert checkpoint.written_at >= written_after, "no list has reached kubelet"
            held = self.workload.live(checkpoint.bookings)
            lists = [checkpoint.healthy]
            if time.time() > checkpoint.written_at + SETTLED_SECONDS:
                lists.append(evidence.read_allocatable(self.cluster.path(POD_RESOURCES)))
            faults = [
                list(checks.wrong_list(healthy, counts, held))
                for healthy in lists
                for counts in acceptable or [self.expected()]
            ]
            assert not all(faults), faults[0]
            return checkpoint.written_at

        return wait_until(right, "kubelet's list to be right", timeout=self.limit)

    def recover(self, ended=None):
        """Time the list from now. If the fault ``ended`` earlier, only a later list counts."""
        since = ended or time.time()
        written = self.wait_list(written_after=ended or 0)
        self.recoveries.append(Recovery(max(written - since, 0), FAULT_LIMIT))

    def restart_agent(self, *acceptable, limit=RESTART_LIMIT):
        """Kill the agent, and time it from its exec."""
        self.agent.kill()
        self.storage.wait_programs_ended()
        started = time.time()
        self.agent.start(wait=False)
        seconds = self.wait_list(*acceptable, written_after=started) - started
        without_cpu = evidence.seconds_without_cpu(self.agent.pid)
        self.recoveries.append(Recovery(seconds, limit, without_cpu))
        wait_until(lambda: "READY=1" in self.agent.notifications, "READY=1", timeout=PATIENCE)

    def stop_kubelet(self):
        self.random.choice([self.cluster.stop, self.cluster.kill])("kubelet")
        self.checkpoint()  # Its last word on who was admitted.

    def power_off(self, *, instances_return=True):
        """The leader stays up, as on another host. Mig-parted makes the instances again."""
        self.cluster.power_off(spare=[self.leader.process])
        self.reboots += 1
        self.workload.note_power_cut(time.time())
        self.checkpoint()
        self.storage.power_off()
        self.gpus.reboot()
        if instances_return:
            self.gpus.create_instances(MIG_GPU, *LAYOUT)

    def launch_kubelet(self):
        """Start kubelet, and return the time at which it made its socket."""
        socket, launched = self.cluster.path(f"{PLUGIN_DIR}/kubelet.sock"), time.time()

        def made():
            with contextlib.suppress(FileNotFoundError):
                return (at := socket.stat().st_mtime) > launched and at

        self.cluster.start("containerd")
        self.cluster.start("kubelet")
        return wait_until(made, "kubelet's socket", timeout=PATIENCE)

    def start_kubelet(self, *acceptable):
        """Start kubelet, and time the agent from the first moment at which it could register."""
        waited_before = evidence.seconds_without_cpu(self.agent.pid)
        opened = self.launch_kubelet()
        seconds = self.wait_list(*acceptable, written_after=opened) - opened
        without_cpu = evidence.seconds_without_cpu(self.agent.pid) - waited_before
        self.recoveries.append(Recovery(seconds, RESTART_LIMIT, without_cpu))

    def wait_node_counts(self):
        counts = {GPU: SPLIT * len(self.sliced), MIG: SPLIT * len(self.instances), FPGA: CARDS}
        counts |= {DISK: self.storage.units, SPACE: ROUGH_SPACE}

        def right():
            found = self.cluster.node()["status"]["allocatable"]
            for resource, count in counts.items():
                assert checks.is_as_expected(int(found.get(resource, 0)), count), found
            return True

        wait_until(right, "the Node's counts", timeout=PATIENCE, interval=0.1)

    def wait_first_pods_judged(self):
        """Wait until a new kubelet has taken in the pods that were there when it started."""

        def judged():
            if self.pod_resources():
                return True
            resident = self.cluster.get("Pod", self.workload.resident)
            return resident["status"]["phase"] in ("Failed", "Succeeded")

        wait_until(judged, "kubelet to judge its pods", timeout=PATIENCE, interval=0.1)

    @contextlib.contextmanager
    def state_disk_full(self):
        directory = self.cluster.path(STATE_DIR)
        disk = os.statvfs(directory)
        assert disk.f_blocks * disk.f_frsize == STATE_BYTES, "this is not the disk made for it"
        try:
            (directory / "filler").write_bytes(bytes(disk.f_bavail * disk.f_frsize))
            yield
        finally:
            (directory / "filler").unlink()

    def _config(self):
        vgpu = {
            "limitLibrary": write_limit_library(self.directory / "libvgpu.so"),  # uses stateDir
            "health": {"probeInterval": "1s"},
            "migStrategy": "mixed",
            "overrides": self.overrides(self.claimable),
        }
        own = {
            "stateDir": STATE_DIR,
            "host": {"proc": self.memory.proc},
            "plugins": {"vgpu": vgpu},
            "controllers": {"nodeResource": LENDING},
        }
        return merged(merged(self.hardware.config, self.storage.config()), own)

    def _make_agent(self, config, env=None):
        directory = self.directory / f"agent-{len(self._agents)}"
        directory.mkdir()
        # PYTHONPATH makes the agent this copy of the project, wherever it was installed from.
        env = (env or {}) | {"PYTHONPATH": ROOT}
        self._agents.append(Agent(self.cluster.machine, directory, config, env))
        return self._agents[-1]
