"""`qos` under cgroup v2 and the systemd driver, with the machine's real memory and one CPU."""

import json

import pytest

from tests.guest.machine import NODE, running_guest
from tests.support.cluster.pods import container
from tests.support.node_resource import BATCH_CPU, BATCH_MEMORY
from tests.support.pod_cgroups import SPIN
from tests.support.small_node import holding
from tests.support.wait import wait_until

pytestmark = pytest.mark.timeout(1800)

SECTION = {
    "enabled": True,
    "colocation": {"enable": True, "cpuReclaimThresholdPercent": 1000},
    "resourceThreshold": {"enable": True},
}
THRESHOLD, LIMIT = 650, 700  # Millicores: of the node, and of each of two batch pods.
REQUESTS = {"requests": {"cpu": "300m"}}


def wait(condition):
    return wait_until(condition, timeout=400, interval=2)


@pytest.fixture(scope="module")
def guest(tmp_path_factory):
    with running_guest(tmp_path_factory.mktemp("guest")) as guest:
        config = json.dumps({"controllers": {"nodeResource": SECTION}}).encode()
        guest.sh("cat >/etc/device-agent/config.yaml; systemctl start device-agent", stdin=config)
        wait(lambda: BATCH_CPU in guest.get("node", NODE)["status"]["allocatable"])
        assert "cgroup v2, systemd driver" in guest.sh("device-agent status")
        yield guest


def pods(guest):
    return {each["metadata"]["name"]: each for each in guest.get("pods")["items"]}


def wait_running(guest):
    wait(lambda: {each["status"]["phase"] for each in pods(guest).values()} == {"Running"})


def test_a_main_pod_that_grows_has_the_right_batch_pod_evicted(guest):
    kind = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass"}
    guest.create(kind | {"metadata": {"name": "high"}, "value": 9})
    grow = f"until [ -s /flags/grow ]; do sleep 1; done; {holding('$(cat /flags/grow)')}"
    guest.create_pod("grows", containers=[container(script=grow, resources=REQUESTS)])
    guest.create_pod("large", {BATCH_MEMORY: "200Mi"}, holding(150))
    guest.create_pod("small", {BATCH_MEMORY: "100Mi"}, holding(50))
    guest.create_pod("important", {BATCH_MEMORY: "250Mi"}, holding(200), priorityClassName="high")
    wait_running(guest)

    def mib(name):
        return int(guest.sh(f"grep ^{name}: /proc/meminfo").split()[1]) // 1024

    pods_memory = "cat /sys/fs/cgroup/kubepods.slice/memory.current"
    wait(lambda: int(guest.sh(pods_memory)) > 400 * 2**20)
    guest.sh(f"echo {mib('MemAvailable') - mib('MemTotal') * 27 // 100} >/run/flags/grow")  # 73 %
    wait(lambda: "large" not in pods(guest))
    (event,) = guest.get("events", "--field-selector=reason=BatchEvicted")["items"]
    assert event["involvedObject"]["name"] == "large"
    assert pods(guest).keys() == {"grows", "small", "important"}
    assert guest.sh("grep oom_kill /proc/vmstat").split() == ["oom_kill", "0"]
    print(event["message"])
    guest.kubectl("delete", "pods", "--all")


def test_busy_batch_pods_stay_held_whatever_systemd_and_kubelet_do(guest):
    busy = "while sleep 1; do while [ -e /flags/busy ]; do :; done; done"
    guest.create_pod("main", containers=[container(script=busy, resources=REQUESTS)])
    for name in "ab":
        guest.create_pod(name, {BATCH_CPU: LIMIT}, SPIN)
    wait_running(guest)
    uids = [pods(guest)[name]["metadata"]["uid"].replace("-", "_") for name in "ab"]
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
