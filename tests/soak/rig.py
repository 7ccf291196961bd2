"""The node under test: its hardware, its agent, and the clock on kubelet's list."""

import contextlib
import os
import time
from dataclasses import dataclass
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.soak import checks, evidence
from tests.soak.workload import Workload
from tests.support.agent import Agent
from tests.support.cluster.node import CHECKPOINT, PLUGIN_DIR
from tests.support.hardware import DISK, FPGA, GPU, Hardware
from tests.support.needs import ROOT, find_program, tool_path
from tests.support.nvml import write_limit_library
from tests.support.wait import wait_until

RESTART_LIMIT, FAULT_LIMIT = 5, 90
# For what has no limit of its own, such as kubelet's start on a busy machine.
PATIENCE = 180

SPLIT, CARDS = 8, 8  # Room for every pod, those on their way in or out included.
SELECTOR = {"nvidia.com/gpu.replicas": str(SPLIT)}
GROUP_GIB = 99  # 100, less LVM's own header
STATE_DIR, STATE_BYTES = "/var/lib/device-agent", 256 * 1024
POD_RESOURCES = "/var/lib/kubelet/pod-resources/kubelet.sock"

# The real lvm behind a gate. It hangs for as long as somebody else has the gate locked.
GATED_LVM = """\
#!/bin/sh
flock --shared --nonblock '{gate}' true || {{ : >'{gate}.reached'; flock --shared '{gate}' true; }}
exec '{lvm}' "$@"
"""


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
        self.hardware = Hardware(self.directory, disks, split=SPLIT, cards=CARDS)
        self.workload = Workload(cluster, random, SELECTOR)
        self.recoveries = []
        self.reserved_gib, self.volume_gib = 10, 0
        self.lvm_gate = self.directory / "bin/gate"
        self._write_gated_lvm()
        # PYTHONPATH makes the agent this copy of the project, wherever it was installed from.
        env = {"PATH": f"{self.lvm_gate.parent}:{tool_path()}", "PYTHONPATH": ROOT}
        self.agent = Agent(
            cluster.machine,
            self.directory,
            self.hardware.config,
            self.hardware.env | env,
        )
        vgpu = {
            "limitLibrary": write_limit_library(self.directory / "libvgpu.so"),  # uses stateDir
            "health": {"probeInterval": "1s"},
        }
        self.agent.configure({"stateDir": STATE_DIR, "plugins": {"vgpu": vgpu}})

    def start(self):
        for idle in ("scheduler", "controller-manager"):
            self.cluster.kill(idle)
        self.cluster.run("mkdir", "-p", STATE_DIR)
        self.cluster.run("mount", "-t", "tmpfs", "-o", f"size={STATE_BYTES}", "state", STATE_DIR)
        self.agent.start()
        self.wait_list()
        wait_until(
            lambda: SELECTOR.items() <= self.cluster.node()["metadata"]["labels"].items(),
            "the agent's labels",
            timeout=PATIENCE,
        )

    def expected(self):
        """Return how many healthy IDs each device should have while nothing is wrong."""
        disk = GROUP_GIB - self.reserved_gib - self.volume_gib
        return {**dict.fromkeys(self.hardware.gpus.uuids, SPLIT), DISK: disk, FPGA: CARDS}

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
            faults = [
                list(checks.wrong_list(checkpoint.healthy, counts, held))
                for counts in acceptable or [self.expected()]
            ]
            assert not all(faults), faults[0]
            return checkpoint.written_at

        return wait_until(right, "kubelet's list to be right", timeout=FAULT_LIMIT)

    def recover(self, ended=None):
        """Time the list from now. If the fault ``ended`` earlier, only a later list counts."""
        since = ended or time.time()
        written = self.wait_list(written_after=ended or 0)
        self.recoveries.append(Recovery(max(written - since, 0), FAULT_LIMIT))

    def restart_agent(self):
        """Kill the agent, and time it from its exec."""
        self.agent.kill()
        started = time.time()
        self.agent.start(wait=False)
        seconds = self.wait_list(written_after=started) - started
        without_cpu = evidence.seconds_without_cpu(self.agent.pid)
        self.recoveries.append(Recovery(seconds, RESTART_LIMIT, without_cpu))
        wait_until(lambda: "READY=1" in self.agent.notifications, "READY=1", timeout=PATIENCE)

    def stop_kubelet(self):
        self.random.choice([self.cluster.stop, self.cluster.kill])("kubelet")
        self.checkpoint()  # Its last word on who was admitted.

    def power_off(self):
        self.cluster.power_off()
        self.workload.note_power_cut(time.time())
        self.checkpoint()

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
        gpus = SPLIT * len(self.hardware.gpus.uuids)
        for resource, count in {GPU: gpus, DISK: self.expected()[DISK], FPGA: CARDS}.items():
            self.cluster.wait_allocatable(resource, count, timeout=PATIENCE)

    def wait_first_pods_judged(self):
        """Wait until a new kubelet has taken in the pods that were there when it started."""

        def judged():
            if self.pod_resources():
                return True
            return self.cluster.get("Pod", self.workload.resident)["status"]["phase"] == "Failed"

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

    def _write_gated_lvm(self):
        self.lvm_gate.parent.mkdir()
        self.lvm_gate.touch()
        program = self.lvm_gate.with_name("lvm")
        program.write_text(GATED_LVM.format(gate=self.lvm_gate, lvm=find_program("lvm")))
        program.chmod(0o755)
