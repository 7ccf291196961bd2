"""Pods and their data outlive power cuts and reboots, under the shipped unit and in real time."""

import contextlib
import datetime
import re
import uuid

import pytest

from tests.guest.conftest import NEXT_VERSION
from tests.guest.machine import PATIENCE, Guest, wait
from tests.support.agent import Agent
from tests.support.hardware import DISK, GPU
from tests.support.volumes import DRIVER, claim, from_claim, make_leader, mounting, storage_class

pytestmark = pytest.mark.timeout(1800)

POOL = {"volumeGroup": "ssd", "volumes": True}
CONFIG = {"plugins": {"vgpu": {"splitCount": 4}, "lvm": {"pools": [POOL]}}}
BOOTS = [*[Guest.cut_power] * 20, *[Guest.reboot] * 2]
RECORDS = ("/claimed/record", "/scratch/record")


@pytest.fixture(scope="module")
def _leader(cluster, tmp_path_factory):
    directory = tmp_path_factory.mktemp("leader")
    leader = make_leader(cluster, lambda config: Agent(cluster.machine, directory, config))
    with contextlib.closing(leader.start()):
        yield


@pytest.fixture(scope="module")
def holders(cluster, guest, install, _leader):
    """One pod with a GPU slice, and one with LVM units, a scratch volume and a claim."""
    cluster.stop("kubelet")  # The emulator needs the CPU.
    guest.sh("vgcreate ssd /dev/vdb; sync")
    install(CONFIG)
    guest.cut_power()  # Only the installer's own writes to disk can have saved it.
    cluster.create(storage_class())
    cluster.create(claim("data"))
    scratch = {"csi": {"driver": DRIVER, "volumeAttributes": {"pool": "ssd"}}}
    volumes = mounting({DISK: 1}, claimed=from_claim("data"), scratch=scratch)
    pods = [guest.create_pod("gpu", {GPU: 1}), guest.create_pod("disk", **volumes)]
    return [pod.wait_running(timeout=PATIENCE) for pod in pods]


def assert_kept_through(boot, guest, holders):
    restarts, record = [pod.restarts() for pod in holders], uuid.uuid4().hex
    holders[1].exec("sh", "-c", f"echo {record} | tee {' '.join(RECORDS)}")
    guest.sh("sync")  # Also for the runtime, whose own files do not all outlast a cut.
    boot(guest)
    try:
        for pod, before in zip(holders, restarts, strict=True):
            pod.wait_running(before + 1, timeout=PATIENCE)
    finally:
        print(margins(guest))
    assert holders[1].exec("cat", *RECORDS).split() == [record, record]


def margins(guest):
    """Say how this boot's race went, by kubelet's own log."""
    lines = [entry["MESSAGE"] for entry in guest.journal("kubelet")]

    def seconds(pattern):
        found = (line.split()[1] for line in lines if re.search(pattern, line))
        clock = (datetime.datetime.strptime(f"{each} Z", "%H:%M:%S.%f %z") for each in found)
        return next((each.timestamp() for each in clock), float("nan"))

    socket = seconds("Starting device plugin registration server")
    listed = max(seconds(f"Processed device updates.*{each}") for each in (GPU, DISK))
    admitted = seconds('SyncLoop ADD.*source="api"')
    times = ("InactiveExitTimestampMonotonic", "ActiveEnterTimestampMonotonic")
    show = (guest.sh(f"systemctl show --value -p {each} device-agent") for each in times)
    began, ready = (int(each) / 1e6 for each in show)
    return (
        f"agent's start {ready - began:.1f} s, socket to lists {listed - socket:.2f} s, "
        f"lists to admission {admitted - listed:.2f} s"
    )


def test_a_claim_grows_while_it_is_mounted_and_stays_grown(cluster, guest, holders):
    def mib():
        return int(holders[1].exec("df", "-Pm", "/claimed").split()[-5])

    assert mib() < 64
    larger = {"spec": {"resources": {"requests": {"storage": "256Mi"}}}}
    cluster.patch("PersistentVolumeClaim", "data", larger)
    wait(lambda: mib() > 200)
    assert_kept_through(Guest.cut_power, guest, holders)
    assert mib() > 200


def test_an_upgrade_that_is_cut_short_costs_no_pod_and_can_be_finished(guest, holders, next_deb):
    def cut_during_upgrade(guest):
        guest.spawn("dpkg", "--install", next_deb.name, log=guest.directory / "dpkg.log")
        wait(lambda: guest.sh(f"ls /opt/device-agent/packaged/{NEXT_VERSION}-*/bin"))
        guest.cut_power()

    guest.copy(next_deb, next_deb.name)
    assert_kept_through(cut_during_upgrade, guest, holders)
    assert NEXT_VERSION not in guest.sh("device-agent --version")
    guest.sh(f"dpkg --install {next_deb.name}")
    assert NEXT_VERSION in guest.sh("device-agent status")
    assert_kept_through(Guest.cut_power, guest, holders)


@pytest.mark.parametrize("boot", BOOTS, ids=[f"{n}-{b.__name__}" for n, b in enumerate(BOOTS, 1)])
def test_pods_that_hold_devices_run_again(guest, holders, boot):
    assert_kept_through(boot, guest, holders)
