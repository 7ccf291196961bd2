"""Source `local` on a real kubelet, with nothing but kubelet's credentials, and under systemd."""

import json
import os
import re
import sys

import pytest

from agent.quantity import parse_quantity
from tests.support.cluster.pods import container, pod_manifest
from tests.support.node_resource import BATCH_CPU, BATCH_MEMORY, KOORD, MID_CPU
from tests.support.pod_cgroups import SPIN, burn_rate, caps
from tests.support.systemd import UNIT_DIR
from tests.support.wait import wait_for_value, wait_until

TERM = "device_agent_node_resource_term"
LIMITED = "device_agent_node_resource_limited_pods"
MIB = 2**20
QUICK = {
    "enable": True,
    "metricAggregateDurationSeconds": 4,
    "metricReportIntervalSeconds": 1,
    "resourceDiffThreshold": 0.0001,
    "memoryReclaimThresholdPercent": 200,
}


def offered(cluster, resource):
    text = cluster.node()["status"]["allocatable"].get(resource)
    return text and parse_quantity(text)


def colocation(**fields):
    return {"controllers": {"nodeResource": {"enabled": True, "colocation": QUICK | fields}}}


@pytest.fixture
def idle(cluster):
    """What batch-cpu is on the node with no pods."""
    return 1000 * cluster.capacity("cpu")


@pytest.fixture
def agent(cluster, start_agent, idle):
    # System usage is that of the whole machine that runs the tests. A reservation above it makes
    # that term a constant, and the threshold gives as much back.
    times = os.cpu_count() + 1
    reserved = {KOORD + "reservation": json.dumps({"resources": {"cpu": f"{times * idle}m"}})}
    cluster.patch("Node", cluster.node_name, {"metadata": {"annotations": reserved}})
    agent = start_agent(colocation(cpuReclaimThresholdPercent=100 * (times + 1)))
    wait_for_value(lambda: offered(cluster, BATCH_CPU), idle)
    return agent


def test_a_busy_pod_lowers_batch_by_what_it_burns_until_it_ends(cluster, agent, idle):
    resources = {"requests": {"cpu": "100m"}, "limits": {"cpu": "300m"}}
    busy = cluster.run_pod("busy", containers=[container(script=SPIN, resources=resources)])

    def lowered():
        burning = burn_rate(cluster, busy)
        assert burning > 150, "well above its request"
        assert float(idle - offered(cluster, BATCH_CPU)) == pytest.approx(burning, rel=0.15)
        return True

    wait_until(lowered)
    assert offered(cluster, MID_CPU) == 0, "a pod is a day old before it adds to mid"
    busy.delete()
    wait_for_value(lambda: offered(cluster, BATCH_CPU), idle)

    assert agent.stop() == 0
    assert cluster.path("/var/lib/device-agent/usage-history.json").exists()


def test_a_static_pod_is_measured(cluster, agent, idle):
    resources = {"requests": {"cpu": "500m"}}
    manifest = pod_manifest("static", containers=[container(resources=resources)])
    cluster.path("/etc/kubernetes/manifests").mkdir()
    cluster.path("/etc/kubernetes/manifests/static.yaml").write_text(json.dumps(manifest))
    cluster.configure_kubelet(staticPodPath="/etc/kubernetes/manifests")

    wait_until(lambda: agent.metric(TERM, resource=BATCH_MEMORY, term="measured_pods"), timeout=60)
    assert agent.metric(TERM, resource=BATCH_CPU, term="unmeasured_pods") == 0
    wait_until(lambda: offered(cluster, BATCH_CPU) > idle - 100, "its request to stop counting")


def test_a_batch_pod_is_held_to_its_limit_and_survives_a_value_of_zero(cluster, agent, idle):
    bystander = cluster.create_pod("bystander")
    job = cluster.run_pod("job", {BATCH_CPU: 200, BATCH_MEMORY: "64Mi"}, SPIN)
    wait_for_value(lambda: caps(cluster, job), (200, 64 * MIB))
    assert 50 < burn_rate(cluster, job) < 230
    assert caps(cluster, bystander.wait_running()) == (None, None)
    assert offered(cluster, BATCH_CPU) == idle, "batch pods do not lower it"

    agent.reload(colocation(cpuReclaimThresholdPercent=0))
    wait_for_value(lambda: offered(cluster, BATCH_CPU), 200)
    assert agent.metric(TERM, resource=BATCH_CPU, term="floor") == 200
    cluster.restart("kubelet")
    cluster.run_pod("after")  # Kubelet has admitted the older pods anew by then.
    assert (job.phase(), job.restarts(), job.exec("echo", "alive")) == ("Running", 0, "alive\n")

    cluster.power_off()  # It removes every cgroup, and the API server still calls the pods Running.
    agent.start().wait_metric("device_agent_informer_synced", 1, resource="pods")
    agent.wait_metric(LIMITED, 0, state="uncapped")
    wait_until(lambda: "BatchResource is skipped" in agent.cli("status", check=False).stdout)
    cluster.power_on()
    job.wait_running(restarts=1)
    wait_for_value(lambda: caps(cluster, job), (200, 64 * MIB))
    job.delete()
    wait_for_value(lambda: offered(cluster, BATCH_CPU), 0)
    assert not re.search("cgroupRoot|withdrawn|not capped", agent.log())


def test_a_container_with_a_larger_cpu_limit_of_its_own_starts_under_the_cap(cluster, agent):
    limits = {BATCH_CPU: "100", "cpu": "300m"}
    job = cluster.run_pod("both", containers=[container(resources={"limits": limits})])
    wait_for_value(lambda: agent.metric(LIMITED, state="capped"), 1)
    unified = cluster.path("/sys/fs/cgroup/cgroup.controllers").exists()
    assert caps(cluster, job) == (100 if unified else 300, None)
    assert job.restarts() == 0


SLICE = "kubepods-besteffort-pod1_2.slice"
APPLY = f"""
from agent.controllers.node_resource.local import cgroups, limits
layout = cgroups.Layout(mount="/sys/fs/cgroup", unified=True, systemd=True, parents=())
limits.apply(layout, layout.kubepods("besteffort", "pod1-2"), limits.Cap(255, {64 * MIB}))
"""


def test_under_the_systemd_driver_caps_outlast_a_daemon_reload(systemd):
    # This systemd reads units from one directory; a host's also reads where properties are saved.
    systemd.run("ln", "--symbolic", UNIT_DIR, "/run/systemd/system.control")
    systemd.systemctl("start", SLICE)
    systemd.run(sys.executable, "-c", APPLY)
    systemd.systemctl("daemon-reload")
    assert systemd.show(SLICE, "CPUQuotaPerSecUSec") == "260ms"
    assert systemd.show(SLICE, "MemoryMax") == str(64 * MIB)
    assert systemd.show("kubepods-besteffort.slice", "MemoryMax") == "infinity"
