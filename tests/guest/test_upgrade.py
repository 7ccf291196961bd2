"""From release 0.1.0 to this one and back, by the manual's steps and under running pods."""

import json
import shlex

import pytest

from tests.guest.conftest import NVML, PYTHON
from tests.guest.machine import PATIENCE, wait
from tests.support import manual
from tests.support.hardware import DISK, FPGA, GPU
from tests.support.needs import ROOT
from tests.support.node_resource import BATCH_CPU
from tests.support.nvml import StandInNvml
from tests.support.packages import build_bundle, check_out
from tests.support.volumes import claim, from_claim, mounting, storage_class

pytestmark = pytest.mark.timeout(3600)

RELEASE_0_1_0 = "5900a95"
STATE, RUNTIME = "/var/lib/device-agent", "/run/device-agent"
LASTING = [f"{STATE}/{name}.json" for name in ("cordons", "fpga-mode", "usage-history")]
STORED = [*LASTING, f"{STATE}/ended-pods.json", f"{RUNTIME}/sightings.json", f"{RUNTIME}/vgpu.json"]
ADDED = [
    *(f"{STATE}/{name}.json" for name in ("holders", "last-good-config-*", "node-resources")),
    f"{RUNTIME}/cordons-copy.json",
]
DROP_IN = "/etc/device-agent/config.d/volumes.yaml"
LENDING = {"enabled": True, "colocation": {"enable": True, "cpuReclaimThresholdPercent": 1000}}
SPLIT, CORDONED, FAULTY = 4, 1, 2


@pytest.fixture(scope="module")
def gpus(tmp_path_factory):
    return StandInNvml(tmp_path_factory.mktemp("nvml"), 3)


@pytest.fixture(scope="module")
def _bundles(guest, tmp_path_factory):
    """Each in a directory of its own: ``old`` and ``new``."""
    directory = tmp_path_factory.mktemp("bundles")
    build_bundle(check_out(RELEASE_0_1_0, directory), directory / "old", PYTHON)
    build_bundle(ROOT, directory / "new", PYTHON)
    for name in ("old", "new"):
        guest.copy(directory / name, name)


@pytest.fixture(scope="module")
def holders(cluster, guest, gpus, fpga_host, _bundles):
    """Pods under release 0.1.0, which has written every file that it can."""
    cluster.stop("kubelet")  # The emulator needs the CPU.
    plugins = {
        "vgpu": {"splitCount": SPLIT},
        "lvm": {"pools": [{"volumeGroup": "ssd"}]},
        "fpga": {"mode": "region"},  # The Node's annotation overrides it.
    }
    config = {"host": fpga_host, "plugins": plugins, "controllers": {"nodeResource": LENDING}}
    guest.write("/etc/device-agent/config.yaml", json.dumps(config))
    cluster.kubectl("annotate", "node", guest.name, "fpga.intel.com/device-plugin-mode=af")
    guest.sh("vgcreate ssd /dev/vdb; cd old; tar xzf *.tar.gz; ./*/install")
    guest.sh(f"device-agent cordon {gpus.uuids[CORDONED]}")
    gpus.xid(FAULTY, 79)
    guest.copy(gpus.directory / "events", NVML)
    wait(lambda: offered(guest, GPU) == SPLIT and offered(guest, BATCH_CPU) >= 500)

    pods = [
        guest.create_pod("devices", {GPU: 1, DISK: 2, FPGA: 1}),
        guest.create_pod("batch", {BATCH_CPU: 500}),
    ]
    for pod in pods:
        pod.wait_running(timeout=PATIENCE)
    job = guest.create_pod("job", {GPU: 1}, "true", restartPolicy="Never")
    job.wait_phase("Succeeded", timeout=PATIENCE)
    cluster.kubectl("delete", "pod", job.name, timeout=PATIENCE)
    # The usage history is saved at a stop.
    wait(lambda: guest.sh(f"systemctl restart device-agent; sleep 20; ls {' '.join(STORED)}"))
    return pods


def offered(guest, resource):
    return int(guest.node()["status"]["allocatable"].get(resource, 0))


def running_release(guest):
    unit = guest.sh("cat /proc/$(systemctl show --value -p MainPID device-agent)/cmdline")
    return unit.split("/")[3]


def follow(guest, heading, release=""):
    """Run the commands of a section of the upgrade notes."""
    for line in manual.commands("docs/upgrading.md", heading):
        command = line.replace("$NODE", guest.name).replace("RELEASE", release)
        if command.startswith("kubectl "):
            guest.cluster.kubectl(*shlex.split(command)[1:])
        else:  # The guest has no container toolkit, and doctor says so.
            guest.sh(f"cd new; {command.removeprefix('sudo ')}", check="doctor" not in command)


def devices_of(pod):
    return pod.env()["NVIDIA_VISIBLE_DEVICES"], pod.exec("ls", "/opt/fpga/dev")


@pytest.mark.usefixtures("_leader")
def test_nothing_is_lost_in_an_upgrade_a_reboot_and_a_rollback(cluster, guest, holders):
    def stored():
        """What must last, without the figures that go on changing."""
        cordons, mode, usage = (json.loads(guest.sh(f"cat {file}"))["data"] for file in LASTING)
        return str(cordons).count("GPU-"), mode, usage.keys() & learnt

    def assert_kept(boots):
        """A boot restarts each container, and ends the fault of one GPU."""
        for pod in holders:
            assert pod.wait_running(boots, timeout=PATIENCE).restarts() == boots
        newcomer = guest.create_pod("newcomer", {GPU: 1, DISK: 1}).wait_running(timeout=PATIENCE)
        assert offered(guest, GPU) == (2 if boots else 1) * SPLIT
        assert (devices_of(holders[0]), stored()) == before
        assert not guest.sh(f"find {STATE} {RUNTIME} -name '*.damaged'")
        cluster.kubectl("delete", "pod", newcomer.name, timeout=PATIENCE)

    def roll_back():
        guest.sh(f"ls {' '.join(ADDED)}")  # The rollback meets files that 0.1.0 does not know.
        follow(guest, "Roll back", old)
        assert running_release(guest) == old

    def switch_volumes_on():
        pools = [{"volumeGroup": "ssd", "volumes": True}]
        guest.write(DROP_IN, json.dumps({"plugins": {"lvm": {"pools": pools}}}))
        guest.sh("systemctl reload device-agent")
        pod = guest.create_pod("database", **mounting(data=from_claim("data")))
        return pod.wait_running(timeout=PATIENCE)

    learnt = json.loads(guest.sh(f"cat {STATE}/usage-history.json"))["data"].keys()
    old, before = running_release(guest), (devices_of(holders[0]), stored())
    assert all(before[1])

    follow(guest, "Upgrade")
    new = running_release(guest)
    assert new != old
    assert_kept(boots=0)
    roll_back()
    assert_kept(boots=0)

    follow(guest, "Upgrade")
    cluster.create(storage_class())
    cluster.create(claim("data"))
    database = switch_volumes_on()
    database.exec("sh", "-c", "echo kept >/data/record")
    guest.reboot()
    assert running_release(guest) == new
    assert_kept(boots=1)

    cluster.kubectl("delete", "pod", database.name, timeout=PATIENCE)
    guest.sh(f"rm {DROP_IN}; systemctl reload device-agent")
    roll_back()
    assert_kept(boots=1)

    follow(guest, "Upgrade")
    assert switch_volumes_on().exec("cat", "/data/record") == "kept\n"
    assert_kept(boots=1)
