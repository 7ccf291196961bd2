"""`qos` under cgroup v2 and the systemd driver, with the machine's real memory and one CPU."""

import pytest

from tests.guest.conftest import UNIT_DROP_INS
from tests.guest.machine import COUNTED_TIME, PATIENCE, wait
from tests.support.cluster.pods import container
from tests.support.node_resource import BATCH_CPU, BATCH_MEMORY
from tests.support.pod_cgroups import SPIN
from tests.support.small_node import holding

pytestmark = [pytest.mark.timeout(1800), pytest.mark.usefixtures("_agent")]

CLOCK = COUNTED_TIME
SECTION = {
    "enabled": True,
    "colocation": {"enable": True, "cpuReclaimThresholdPercent": 1000},
    "resourceThreshold": {"enable": True},
}
THRESHOLD, LIMIT = 650, 700  # Millicores: of the node, and of each of two batch pods.


@pytest.fixture(scope="module")
def _agent(cluster, guest, install):
    cluster.stop("kubelet")  # The emulator needs the CPU.
    guest.write(f"{UNIT_DROP_INS}/stay-dead.conf", "[Service]\nRestart=no\n")
    install({"controllers": {"nodeResource": SECTION}})
    wait(lambda: BATCH_CPU in guest.node()["status"]["allocatable"])
    assert "cgroup v2, systemd driver" in guest.sh("device-agent status")


def create_main_pod(guest, name, script):
    """The pod sees the machine's /run/flags as /flags."""
    flags = {"name": "flags", "hostPath": {"path": "/run/flags", "type": "DirectoryOrCreate"}}
    main = container(
        script=script,
        resources={"requests": {"cpu": "300m"}},
        volumeMounts=[{"name": "flags", "mountPath": "/flags"}],
    )
    return guest.create_pod(name, containers=[main], volumes=[flags])


def test_a_main_pod_that_grows_has_the_right_batch_pod_evicted(cluster, guest):
    kind = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass"}
    cluster.create(kind | {"metadata": {"name": "high"}, "value": 9})
    grow = f"until [ -s /flags/grow ]; do sleep 1; done; {holding('$(cat /flags/grow)')}"
    large = guest.create_pod("large", {BATCH_MEMORY: "200Mi"}, holding(150))
    others = [
        create_main_pod(guest, "grows", grow),
        guest.create_pod("small", {BATCH_MEMORY: "100Mi"}, holding(50)),
        guest.create_pod("kept", {BATCH_MEMORY: "250Mi"}, holding(200), priorityClassName="high"),
    ]
    for pod in (large, *others):
        pod.wait_running(timeout=PATIENCE)

    def mib(name):
        return int(guest.sh(f"grep ^{name}: /proc/meminfo").split()[1]) // 1024

    def evictions():
        return [e for e in cluster.list("Event", "default") if e["reason"] == "BatchEvicted"]

    pods_memory = "cat /sys/fs/cgroup/kubepods.slice/memory.current"
    wait(lambda: int(guest.sh(pods_memory)) > 400 * 2**20)
    guest.sh(f"echo {mib('MemAvailable') - mib('MemTotal') * 27 // 100} >/run/flags/grow")  # 73 %
    wait(lambda: large.get() is None)
    (event,) = wait(evictions)
    assert event["involvedObject"]["name"] == "large"
    assert [(pod.phase(), pod.restarts()) for pod in others] == [("Running", 0)] * 3
    assert guest.sh("grep oom_kill /proc/vmstat").split() == ["oom_kill", "0"]
    print(event["message"])
    cluster.kubectl("delete", "pods", "--all", timeout=PATIENCE)


def test_busy_batch_pods_stay_held_whatever_systemd_and_kubelet_do(guest):
    busy = "while sleep 1; do while [ -e /flags/busy ]; do :; done; done"
    main = create_main_pod(guest, "main", busy)
    batch = [guest.create_pod(name, {BATCH_CPU: LIMIT}, SPIN) for name in "ab"]
    for pod in (main, *batch):
        pod.wait_running(timeout=PATIENCE)
    uids = [pod.uid.replace("-", "_") for pod in batch]
    slices = [f"/sys/fs/cgroup/kubepods.slice/*/*{uid}.slice" for uid in uids]
    usage = f"grep -h usage_usec {' '.join(f'{each}/cpu.stat' for each in slices)}"

    def quota():
        words = guest.sh(f"cat {' '.join(f'{each}/cpu.max' for each in slices)}").split()
        return sum(10**6 if word == "max" else int(word) // 100 for word in words[::2])

    def assert_held_through(command):
        """By the kernel's account and the machine's own clock."""
        look = f"cut -d' ' -f1 /proc/uptime; {usage} | cut -d' ' -f2"
        output = guest.sh(f"{look}; {command}; sleep 5; {look}")
        began, *before, ended, a, b = map(float, output.split())
        millicores = (a + b - sum(before)) / (ended - began) / 1000
        print(f"{command}: batch used {millicores:.0f}m over {ended - began:.0f} s")
        assert 0 < millicores < THRESHOLD
        assert quota() <= THRESHOLD

    def wait_for_share():
        wait(lambda: 250 <= quota() <= THRESHOLD)

    wait_for_share()
    assert_held_through("true")
    guest.sh("touch /run/flags/busy")
    wait(lambda: quota() <= 30)
    guest.sh("rm /run/flags/busy")
    wait_for_share()

    assert_held_through("systemctl daemon-reload")
    guest.create_pod("another")  # Kubelet updates its cgroups for each pod, and once a minute.
    assert_held_through("sleep 60")
    assert_held_through("systemctl restart kubelet; sleep 10")

    crash = "systemctl kill --signal=KILL --kill-whom={} device-agent".format
    for end in (crash("main"), "systemctl stop device-agent"):
        guest.sh(end)
        wait(lambda: quota() == 2 * LIMIT)
        guest.sh("systemctl start device-agent")
        wait(lambda: quota() <= THRESHOLD)
    guest.sh(f"{crash('all')}; sleep 1; systemctl start device-agent; sleep 5")
    guest.sh("systemctl stop device-agent")
    assert quota() == 2 * LIMIT
    assert "not capped" not in guest.sh("journalctl -u device-agent")
