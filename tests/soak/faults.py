"""The faults. Each strikes, waits until it has had its effect, ends, and times the recovery."""

import contextlib
import fcntl
import os
import shutil
import socket
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass

from tests.soak import checks
from tests.soak.rig import FAULT_LIMIT, PATIENCE, SPLIT, STATE_DIR, Recovery
from tests.support.agent import Agent
from tests.support.cluster.node import CHECKPOINT, PLUGIN_DIR
from tests.support.hardware import GPU
from tests.support.wait import wait_until

CONTROL_DELAY_SECONDS = 3
BRIEF_SILENCE_SECONDS = 2
IDLE_CONNECTIONS = 800  # far more than the agent keeps, and within the soak's own descriptors
PASSING_XID = 61
AGENTS_LABEL = "nvidia.com/gpu.product"


def reboot(rig):
    rig.power_off()
    rig.agent.start()
    rig.start_kubelet()


def control(rig):
    """The same reboot with the agent late. It must lose pods, or the others prove nothing."""
    rig.power_off()
    rig.launch_kubelet()
    time.sleep(CONTROL_DELAY_SECONDS)
    rig.agent.start()
    rig.recover()


def restart_kubelet(rig, *acceptable):
    rig.stop_kubelet()
    rig.start_kubelet(*acceptable)


def kill_agent(rig):
    rig.restart_agent()


def stop_agent(rig):
    assert rig.agent.stop() == 0
    rig.restart_agent()


def reboot_with_bad_file(rig):
    rig.agent.config_file.write_text("statedir: /misspelt\n")
    try:
        reboot(rig)
        assert rig.agent.metric("device_agent_config_last_reload_successful") == 0
    finally:
        rig.agent.reload({})


def second_agent(rig):
    """One with every plugin off, as for the cluster-wide controllers. It must serve nothing."""
    plugins = {name: {"enabled": False} for name in ("vgpu", "lvm", "fpga")}
    config = {"runtimeDir": "/run/second", "stateDir": "/run/second", "plugins": plugins}
    directory = tempfile.mkdtemp(dir=rig.directory, prefix="")
    with contextlib.closing(Agent(rig.cluster.machine, directory, config, rig.agent.env)) as second:
        second.start()
        rig.random.choice([kill_agent, restart_kubelet])(rig)
        assert second.metric("device_agent_registered") is None


def idle_connections(rig):
    with contextlib.ExitStack() as idle:
        with rig.cluster.network():
            for _ in range(IDLE_CONNECTIONS):
                idle.enter_context(socket.create_connection(rig.agent.address.split(":")))
        restart_kubelet(rig)


def damage_state(rig):
    """Start the agent on a file of its own that is cut short, or whose read hangs."""
    name = rig.random.choice(["cordons.json", "ended-pods.json", "holders.json"])
    path = rig.cluster.path(f"{STATE_DIR}/{name}")
    rig.agent.kill()
    path.unlink(missing_ok=True)
    if rig.random.random() < 0.5:
        path.write_text('{"version": 1, "da')
    else:
        os.mkfifo(path)
    try:
        rig.restart_agent()
    finally:
        if path.is_fifo():
            path.unlink()
    rig.restart_agent()  # which also ends the thread that hangs


def reload(rig):
    """Change settings that take effect at once. They stay changed."""
    rig.reserved_gib = rig.random.choice([n for n in (5, 10, 20) if n != rig.reserved_gib])
    pool = {"volumeGroup": "ssd", "reserved": f"{rig.reserved_gib}Gi"}
    policy = rig.random.choice(["spread", "pack"])
    sent = _file_time(rig)
    rig.agent.reload({"plugins": {"lvm": {"pools": [pool]}, "vgpu": {"policy": policy}}})
    rig.recover(sent)


def reload_split(rig):
    """Partition the GPUs anew under their holders, and then as before.

    A new count alone would go on selling. Without the limit library, held GPUs also drain.
    """
    library = rig.agent.config["plugins"]["vgpu"]["limitLibrary"]
    held = _held_slices(rig)
    recut = dict.fromkeys(rig.hardware.gpus.uuids, SPLIT // 2)
    draining = rig.expected() | recut | dict.fromkeys(held, 0)
    try:
        rig.agent.reload({"plugins": {"vgpu": {"splitCount": SPLIT // 2, "limitLibrary": None}}})
        rig.wait_list(draining)
        if rig.random.random() < 0.5:
            # A starting kubelet is shown the held IDs as healthy, those of a departing pod too.
            wait_until(rig.workload.all_departed, timeout=PATIENCE, interval=0.2)
            restart_kubelet(rig, draining | held, draining)
            rig.wait_list(draining)
    finally:
        sent = _file_time(rig)
        rig.agent.reload({"plugins": {"vgpu": {"splitCount": SPLIT, "limitLibrary": library}}})
    rig.recover(sent)


def api_outage(rig):
    rig.cluster.kill("apiserver")
    try:
        _wait_informer_unsynced(rig)
        _maybe_restart_something(rig)
    finally:
        rig.cluster.start("apiserver")
    _recover_api(rig)


def api_pause(rig):
    with _api_frozen(rig):
        time.sleep(BRIEF_SILENCE_SECONDS)
        if rig.random.random() < 0.5:
            rig.restart_agent()
    _recover_api(rig)


def api_silence(rig):
    """Keep the connections open and silent until the agent has given them up."""
    with _api_frozen(rig):
        _wait_informer_unsynced(rig)
        rig.wait_list()
    _recover_api(rig)


def rotate_credentials(rig):
    rig.cluster.rotate_kubelet_certificate()
    _recover_api(rig)


def delete_socket(rig):
    ours = _our_sockets(rig)
    doomed = rig.random.sample(ours, rig.random.randint(1, len(ours)))
    deleted = _file_time(rig)
    for path in doomed:
        path.unlink()
    wait_until(lambda: len(_our_sockets(rig)) == len(ours), "new sockets", timeout=FAULT_LIMIT)
    rig.recover(deleted)


def delete_directory(rig):
    """Kubelet's own socket goes too, and only a new kubelet makes another."""
    with _checkpoint_kept(rig):
        shutil.rmtree(rig.cluster.path(PLUGIN_DIR), ignore_errors=True)  # Kubelet writes on.
        rig.agent.wait_metric("device_agent_registered", 0, timeout=FAULT_LIMIT)
        rig.stop_kubelet()
    rig.start_kubelet()


def corrupt_checkpoint(rig):
    """The agent has to make kubelet write the file anew, by sending it a list."""
    path = rig.cluster.path(CHECKPOINT)
    with _checkpoint_kept(rig):
        damage = rig.random.choice(
            [path.read_bytes()[:200], b"", b"\0" * 4096, b"{}", b'{"Data": {}}', None]
        )
        damaged = _file_time(rig)
        if damage is None:
            path.unlink()
        else:
            path.write_bytes(damage)
        rig.recover(damaged)


def hang_lvm(rig):
    """Change the group while lvm hangs, so that only a later scan can get the list right."""
    reached = rig.lvm_gate.with_suffix(".reached")
    reached.unlink(missing_ok=True)
    failures = "device_agent_lvm_scan_failures_total"
    before, failed = rig.expected(), rig.agent.metric(failures)
    with rig.lvm_gate.open() as gate:
        fcntl.flock(gate, fcntl.LOCK_EX)
        _make_or_remove_volume(rig)
        wait_until(reached.exists, "the agent to run lvm", timeout=FAULT_LIMIT)
        if rig.random.random() < 0.5:
            restart_kubelet(rig, before, rig.expected())
        else:
            wait_until(
                lambda: rig.agent.metric(failures) > failed,
                "the agent to give lvm up",
                timeout=FAULT_LIMIT,
                interval=0.5,
            )
    rig.recover()


def hang_nvml(rig):
    gpus = rig.hardware.gpus
    index = rig.random.randrange(len(gpus.uuids))
    gpus.hang(index)
    try:
        rig.wait_list(rig.expected() | {gpus.uuids[index]: 0})
    finally:
        gpus.heal()
    rig.recover()


def passing_xid(rig):
    """Restart kubelet within the quiet period of every GPU."""
    gpus = rig.hardware.gpus
    try:
        for index in range(len(gpus.uuids)):
            gpus.xid(index, PASSING_XID)
        _start_kubelet_while_gpus_drain(rig, rig.stop_kubelet)
    finally:
        rig.agent.cli("uncordon", *gpus.uuids)
    rig.recover()


def missing_library(rig):
    """Reboot with a `limitLibrary` that does not exist. The file that holders mount is intact."""

    def reboot_agent():
        rig.power_off()
        rig.agent.start()

    library = rig.agent.config["plugins"]["vgpu"]["limitLibrary"]
    try:
        rig.agent.reload({"plugins": {"vgpu": {"limitLibrary": "/nowhere/libvgpu.so"}}})
        _start_kubelet_while_gpus_drain(rig, reboot_agent)
    finally:
        rig.agent.reload({"plugins": {"vgpu": {"limitLibrary": library}}})
    rig.recover()


def late_driver(rig):
    """Reboot, and load the driver only when kubelet has taken its pods back without it."""
    gpus = rig.hardware.gpus
    rig.power_off()
    gpus.unload_driver()
    try:
        rig.agent.start()
        rig.launch_kubelet()
        rig.wait_first_pods_judged()
    finally:
        gpus.load_driver()
    rig.recover()


def fill_state_disk(rig):
    with rig.state_disk_full():
        refusal = rig.agent.cli("cordon", "vgpu", check=False)
        assert "No space left" in refusal.stderr, f"a cordon that cannot be saved gave {refusal}"
        rig.random.choice([kill_agent, reload, restart_kubelet])(rig)
    rig.recover()


def _file_time(rig):
    """Return the time as a file written now would have it, which lags the clock a little."""
    stamp = rig.directory / "now"
    stamp.touch()
    return stamp.stat().st_mtime


def _our_sockets(rig):
    return sorted(rig.cluster.path(PLUGIN_DIR).glob("*-*.sock"))


def _held_slices(rig):
    bookings = rig.workload.live(rig.checkpoint().bookings)
    ids = {each for booking in bookings if booking.resource == GPU for each in booking.ids}
    return dict(checks.count_by_device(GPU, ids))


def _start_kubelet_while_gpus_drain(rig, stop):
    draining = rig.expected() | dict.fromkeys(rig.hardware.gpus.uuids, 0)
    rig.wait_list(draining)
    wait_until(rig.workload.all_departed, timeout=PATIENCE, interval=0.2)
    held = _held_slices(rig)
    stop()
    rig.start_kubelet(draining | held, draining)
    rig.wait_first_pods_judged()
    rig.wait_list(draining)


def _make_or_remove_volume(rig):
    disks = rig.hardware.disks
    if rig.volume_gib:
        disks.lvm("lvremove", "--yes", "ssd/other")
        rig.volume_gib = 0
    else:
        disks.create_volume("ssd", "other", "5G")
        rig.volume_gib = 5


def _maybe_restart_something(rig):
    if restart := rig.random.choice([None, kill_agent, restart_kubelet]):
        restart(rig)


def _wait_informer_unsynced(rig):
    wait_until(
        lambda: not rig.agent.metric("device_agent_informer_synced", resource="pods"),
        "the agent to miss the API server",
        timeout=PATIENCE,
        interval=0.5,
    )


def _recover_api(rig):
    """Take a label of the agent's off the Node. It must both see that and write it back."""
    cluster, ended = rig.cluster, time.time()
    rig.recover()
    cluster.patch("Node", cluster.node_name, {"metadata": {"labels": {AGENTS_LABEL: None}}})
    wait_until(
        lambda: AGENTS_LABEL in cluster.node()["metadata"]["labels"],
        "the agent to put its label back",
        timeout=FAULT_LIMIT,
        interval=0.1,
    )
    rig.recoveries.append(Recovery(time.time() - ended, FAULT_LIMIT))


@contextlib.contextmanager
def _api_frozen(rig):
    rig.cluster.pause("apiserver")
    try:
        yield
    finally:
        rig.cluster.resume("apiserver")


@contextlib.contextmanager
def _checkpoint_kept(rig):
    """Put the checkpoint back unless kubelet has, since no kubelet starts well without it."""
    path = rig.cluster.path(CHECKPOINT)
    saved = path.read_bytes()
    try:
        yield
    finally:
        if not rig.checkpoint():
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(saved)


@dataclass(frozen=True)
class Fault:
    apply: Callable
    weight: int
    """Its share of a hundred mixed faults. Those that take long have less."""
    arrivals: bool = True
    """Whether a pod may arrive as it strikes. Not if the fault must know who holds what."""


FAULTS = {
    "reboot": Fault(reboot, 3),
    "kubelet-restart": Fault(restart_kubelet, 7),
    "agent-kill": Fault(kill_agent, 7),
    "agent-stop": Fault(stop_agent, 4),
    "bad-file": Fault(reboot_with_bad_file, 2),
    "second-agent": Fault(second_agent, 3),
    "idle-connections": Fault(idle_connections, 3),
    "damaged-state": Fault(damage_state, 4),
    "reload": Fault(reload, 5),
    "reload-split": Fault(reload_split, 7, arrivals=False),
    "api-outage": Fault(api_outage, 3),
    "api-pause": Fault(api_pause, 4),
    "api-silence": Fault(api_silence, 1),
    "rotated-credentials": Fault(rotate_credentials, 5),
    "deleted-socket": Fault(delete_socket, 5),
    "deleted-directory": Fault(delete_directory, 6, arrivals=False),
    "corrupt-checkpoint": Fault(corrupt_checkpoint, 7, arrivals=False),
    "hung-lvm": Fault(hang_lvm, 5),
    "hung-nvml": Fault(hang_nvml, 5),
    "passing-xid": Fault(passing_xid, 3, arrivals=False),
    "missing-library": Fault(missing_library, 2, arrivals=False),
    "late-driver": Fault(late_driver, 4, arrivals=False),
    "full-state-disk": Fault(fill_state_disk, 5),
    "control": Fault(control, 0, arrivals=False),
}


def plan(random, reboots, kubelet_restarts, mixed):
    """Name the faults in order. The mixed ones are dealt, not drawn, so that no kind is missed.

    The kubelet restarts come in a row, which one process of the agent has to live through.
    """
    # Each kind is due at once, and then at even steps that its weight sets.
    due = sorted(
        (turn / fault.weight, name)
        for name, fault in FAULTS.items()
        for turn in range(mixed if fault.weight else 0)
    )
    dealt = [name for _, name in due[:mixed]]
    random.shuffle(dealt)
    return ["kubelet-restart"] * kubelet_restarts + dealt + ["reboot"] * reboots
