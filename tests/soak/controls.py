"""The controls. Each gives the real node one defect, which one of the checks must find.

What a control puts on ``undo`` is run after the checks.
"""

import json
import mmap
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tests.soak import records
from tests.soak.faults.api import recover_api
from tests.soak.faults.batch import memory_short, quota_lowered
from tests.soak.faults.node import REGISTRY
from tests.soak.rig import RESTART_LIMIT
from tests.soak.workload import Shape
from tests.support import dra
from tests.support.cluster.control_plane import has_dra
from tests.support.cluster.node import CHECKPOINT
from tests.support.dra import vgpu
from tests.support.hardware import DISK, GPU
from tests.support.volumes import DRIVER
from tests.support.wait import wait_until

LATE_SECONDS = 3
LEAKY_AGENT = """
import asyncio, gc, signal, threading
from agent.cli.main import main
from agent.telemetry.metrics import Metrics

def leak(*_, kept=[]):
    metrics = next(each for each in gc.get_objects() if type(each) is Metrics)
    for n in range(50):
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        kept += [asyncio.create_task(asyncio.Event().wait()), b"x" * 2**18]
        metrics.gauge(f"leak_{n}", "")
        metrics.counter(f"leaks_{n}", "")

signal.signal(signal.SIGUSR2, leak)
main()
"""


def late_agent(rig, _undo):
    """The same reboot as the fault's, with the agent started after kubelet."""
    rig.power_off()
    rig.launch_kubelet()
    time.sleep(LATE_SECONDS)
    rig.agent.start()
    rig.recover()


def killed_container(rig, _undo):
    """A container ends without a reboot, and kubelet starts another in its place."""
    container = rig.wait_running(rig.workload.tenants[rig.workload.resident])
    os.kill(int(container.root.parent.name), signal.SIGKILL)


def abrupt_stop(rig, _undo):
    """A restart that counts as planned, in which the agent has no time to hold the scheduler."""
    rig.cluster.pause("kubelet")  # or it might lower the Node's counts before the pod is bound
    rig.agent.kill()
    name = rig.workload.arrive(Shape({GPU: 1})).name
    wait_until(lambda: rig.cluster.get("Pod", name)["spec"].get("nodeName"), "the pod's binding")
    rig.cluster.resume("kubelet")
    wait_until(lambda: rig.cluster.get("Pod", name)["status"].get("startTime"), "kubelet's word")
    rig.restart_agent()


def mislabelled_pod(rig, _undo):
    """The agent takes an ordinary pod for a batch pod, by a label unknown to the soak."""
    tenant = rig.workload.arrive(Shape({DISK: 1}))
    rig.wait_running(tenant)
    labels = {"koordinator.sh/priority-class": "koord-batch"}
    rig.cluster.patch("Pod", tenant.name, {"metadata": {"labels": labels}})
    with memory_short(rig):
        wait_until(lambda: not rig.cluster.get("Pod", tenant.name), "its eviction", timeout=60)


def kept_quota(rig, _undo):
    """The process that would lift the quotas is killed with the agent."""
    with quota_lowered(rig) as wait_lifted:
        rig.agent.process.send_signal(signal.SIGSTOP)
        for children in Path(f"/proc/{rig.agent.pid}/task").glob("*/children"):
            for pid in children.read_text().split():
                os.kill(int(pid), signal.SIGKILL)
        rig.agent.kill()
        wait_lifted()


def flipped_bit(rig, _undo):
    """One bit of one record changes on the disk, beneath the file system and its cache."""
    record = rig.workload.volumes()[0].record
    with rig.storage.disk_file.open("r+b") as opened, mmap.mmap(opened.fileno(), 0) as disk:
        at = disk.find(record)
        assert at >= 0, "the record is not on the disk"
        disk[at + records.SIZE // 2] ^= 1


def no_wipe(rig, undo):
    """With `wipe: false`, a new block volume comes to lie where one of two with records was."""
    shape = Shape({DISK: 1}, volumes=("block",))
    _empty(rig)  # In an empty group, LVM begins at the same extent both times.
    for _ in range(2):
        rig.wait_running(tenant := rig.workload.arrive(shape))
        rig.renew_records(tenant)
    rig.agent.reload(rig.storage.config(wipe=False))
    undo.callback(_wipe_free_space, rig)
    undo.callback(rig.agent.reload, rig.storage.config())
    _empty(rig)
    _plain_pods(rig, undo)
    rig.wait_running(rig.workload.arrive(shape))


def kept_volume(rig, undo):
    """A PersistentVolume gets the policy Retain just before its claim is deleted."""
    tenant = rig.workload.arrive(Shape({DISK: 1}, volumes=("claim",)))
    rig.wait_running(tenant)

    def set_policy(policy):
        change = {"spec": {"persistentVolumeReclaimPolicy": policy}}
        rig.cluster.patch("PersistentVolume", f"pvc-{tenant.volumes[0].uid}", change)

    set_policy("Retain")
    undo.callback(set_policy, "Delete")
    rig.workload.remove(tenant.name, keep_claim=False)


def overcommit(rig, undo):
    """With `memoryScaling: 4`, three slices are more than a GPU."""
    _empty(rig)
    rig.agent.reload(vgpu(memoryScaling=4))
    undo.callback(rig.agent.reload, vgpu(memoryScaling=None))
    rig.wait_node_counts()
    rig.wait_running(rig.workload.arrive(Shape({GPU: 5})))


def own_variable(rig, _undo):
    """A pod of the device plugin names the claims' GPU in its own NVIDIA_VISIBLE_DEVICES."""
    env = [{"name": "NVIDIA_VISIBLE_DEVICES", "value": rig.claimable[0]}]
    rig.wait_running(rig.workload.arrive(Shape({DISK: 1}, main={"env": env})))


def forged_slice(rig, undo):
    """A ResourceSlice offers a GPU that the device plugin lists."""
    device = {"name": "forged", "attributes": {"uuid": {"string": rig.sliced[0]}}}
    pool = {"name": "forged", "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": dra.GPU, "allNodes": True, "pool": pool, "devices": [device]}
    kind = {"apiVersion": dra.API, "kind": "ResourceSlice"}
    _plain_pods(rig, undo)
    rig.cluster.create({**kind, "metadata": {"name": "forged"}, "spec": spec})
    undo.callback(rig.cluster.delete, "ResourceSlice", "forged")


def shared_port(rig, _undo):
    """A second container has the node of a held FPGA port."""
    (port,) = rig.wait_running(rig.workload.tenants[rig.workload.resident]).ports
    other = rig.wait_running(rig.workload.arrive(Shape({DISK: 1})))
    dev = Path(f"{other.root}{rig.hardware.fpgas.dev}")
    dev.mkdir(parents=True)
    rig.hardware.fpgas.make_device_node(dev / port)


def forged_booking(rig, undo):
    """The checkpoint gives one pod's IDs to another too. Kubelet is frozen, or it would mend it."""
    rig.wait_departed()
    rig.cluster.pause("kubelet")
    undo.callback(rig.cluster.resume, "kubelet")
    path = rig.cluster.path(CHECKPOINT)
    undo.callback(path.write_bytes, path.read_bytes())
    checkpoint = json.loads(path.read_text())
    entries = checkpoint["Data"]["PodDeviceEntries"]
    first, second, *_ = (each.uid for each in rig.workload.tenants.values())
    entries += [each | {"PodUID": second} for each in entries if each["PodUID"] == first]
    path.write_text(json.dumps(checkpoint))


def forgotten_booking(rig, _undo):
    """Kubelet starts without its checkpoint, and so forgets what its running pods hold."""
    _empty(rig)
    rig.wait_running(rig.workload.arrive(Shape({DISK: 1})))
    rig.stop_kubelet()
    rig.cluster.path(CHECKPOINT).unlink()
    rig.start_kubelet()
    rig.wait_node_counts()
    rig.workload.arrive(Shape({GPU: 1}))  # by whose booking the checks know that kubelet is at work


def silent_cordon(rig, undo):
    """A device is withdrawn, and the soak is not told."""
    rig.agent.cli("cordon", rig.sliced[0])
    undo.callback(rig.agent.cli, "uncordon", rig.sliced[0])
    rig.wait_list(rig.expected_without(0))
    rig.recover()


def missing_slice(rig, undo):
    """The same for the GPU of the claims."""
    rig.agent.cli("cordon", *rig.claimable)
    undo.callback(rig.agent.cli, "uncordon", *rig.claimable)
    _plain_pods(rig, undo)


def frozen_agent(rig, _undo):
    """The agent is frozen as kubelet restarts, and for longer than the limit."""
    rig.agent.process.send_signal(signal.SIGSTOP)  # first, or its lease would make kubelet wait
    rig.stop_kubelet()
    thaw = threading.Timer(2 * RESTART_LIMIT, rig.agent.process.send_signal, [signal.SIGCONT])
    thaw.start()
    rig.start_kubelet()


def open_connections(rig, undo):
    with rig.cluster.network():
        for _ in range(20):
            undo.enter_context(socket.create_connection(rig.agent.address.split(":")))


def leaky_agent(rig, undo):
    undo.callback(setattr, rig.agent, "command", rig.agent.command)
    rig.agent.command = (sys.executable, "-c", LEAKY_AGENT)
    rig.restart_agent()
    rig.agent.process.send_signal(signal.SIGUSR2)


def crashed_component(rig, undo):
    """A directory lies where the volume driver's socket belongs."""
    path = rig.cluster.path(f"{REGISTRY}/{DRIVER}.sock")
    path.unlink()
    path.mkdir()
    undo.callback(path.rmdir)
    _plain_pods(rig, undo)
    wait_until(lambda: rig.agent.metric("device_agent_component_restarts_total"), "the crash")


def no_report(rig, undo):
    """The agent writes nothing to the Node, as if it had never found the API server again."""
    rig.agent.reload({"controllers": {"nodeReport": {"enabled": False}}})
    undo.callback(rig.agent.reload, {"controllers": {"nodeReport": None}})
    recover_api(rig)


def _plain_pods(rig, undo):
    """Let the new pod of the checks be one that can run."""
    rig.wait_departed()
    undo.callback(setattr, rig.workload, "plain", rig.workload.plain)
    rig.workload.plain = True


def _empty(rig):
    rig.workload.clear()
    rig.wait_departed()
    rig.wait_volumes_removed()


def _wipe_free_space(rig):
    _empty(rig)
    group = rig.storage.group
    group.lvm("lvcreate", "-an", "-Zn", "--name=rest", "--extents=100%FREE", group.name)
    rig.cluster.run("blkdiscard", "--force", group.device("rest"))
    group.lvm("lvremove", "--yes", f"{group.name}/rest")


@dataclass(frozen=True)
class Control:
    apply: Callable
    findings: str
    """Words of each violation that it must cause, with bars between them."""
    planned: bool = False

    def is_caught(self, outcome):
        return all(each in "\n".join(outcome.violations) for each in self.findings.split("|"))


CONTROLS = {
    "late-agent": Control(late_agent, "was lost"),
    "killed-container": Control(killed_container, "was lost"),
    "abrupt-stop": Control(abrupt_stop, "a planned step refused a pod", planned=True),
    "mislabelled-pod": Control(mislabelled_pod, "was wrongly evicted"),
    "kept-quota": Control(kept_quota, "s for the quota to be lifted"),
    "flipped-bit": Control(flipped_bit, "does not read back; it has damaged bytes"),
    "no-wipe": Control(no_wipe, "shows old data|was not wiped"),
    "kept-volume": Control(kept_volume, "has leaked"),
    "overcommit": Control(overcommit, "is promised beyond its size"),
    "shared-port": Control(shared_port, "is in the containers of"),
    "forged-booking": Control(forged_booking, "is held by the pods"),
    "forgotten-booking": Control(forgotten_booking, "kubelet has booked 0"),
    "silent-cordon": Control(silent_cordon, "has 0 healthy IDs"),
    "frozen-agent": Control(frozen_agent, "too slow"),
    "open-connections": Control(open_connections, "descriptors: "),
    "leaky-agent": Control(leaky_agent, "tasks: |threads: |gauge series: |counter series: |MiB: "),
    "crashed-component": Control(crashed_component, "component_restarts_total|logged a crash"),
    "no-report": Control(no_report, "to put its label back"),
}
if has_dra():
    CONTROLS["own-variable"] = Control(own_variable, "is sold through both front ends")
    CONTROLS["forged-slice"] = Control(forged_slice, "although the other front end has it")
    CONTROLS["missing-slice"] = Control(missing_slice, "the ResourceSlices offer []")
