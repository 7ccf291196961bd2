"""Taking idle capacity back, on a real kubelet with its own credentials and real load."""

import contextlib
import json

import pytest

from tests.support.cluster.pods import Pod, container, pod_manifest
from tests.support.dashboard import wait_for_row
from tests.support.node_resource import BATCH_CPU, BATCH_MEMORY, KOORD, MID_CPU
from tests.support.pod_cgroups import SPIN, burn_rate, caps
from tests.support.small_node import MIB, SmallNode, holding
from tests.support.wait import wait_for_value, wait_until

BLOCKED, EVICTIONS = "device_agent_qos_eviction_blocked", "device_agent_qos_evictions_total"
SELLING = {
    "enable": True,
    "metricAggregateDurationSeconds": 4,
    "cpuReclaimThresholdPercent": 1000,
    "midReclaimMode": "static",
    "midStaticCPUReservedPercent": 50,
}
WHEN_TOLD = "until [ -e /tmp/go ]; do sleep 0.2; done"


def thresholds(**fields):
    return {"controllers": {"nodeResource": {"resourceThreshold": fields}}}


@pytest.fixture
def node(cluster, tmp_path):
    with contextlib.closing(SmallNode(cluster, tmp_path)) as node:
        yield node


@pytest.fixture
def agent(cluster, node, start_agent):
    section = {"enabled": True, "colocation": SELLING, "resourceThreshold": {"enable": True}}
    agent = start_agent({"host": {"proc": node.proc}, "controllers": {"nodeResource": section}})
    wait_until(lambda: cluster.allocatable(BATCH_CPU), timeout=60)
    return agent


def events(cluster, reason):
    found = cluster.list("Event", "default")
    return {e["involvedObject"]["name"]: e["message"] for e in found if e["reason"] == reason}


def staying(cluster):
    every = [each["metadata"] for each in cluster.list("Pod", "default")]
    return {each["name"] for each in every if "deletionTimestamp" not in each}


def test_a_main_pod_that_grows_has_the_right_batch_pod_evicted(
    cluster, node, agent, start_prometheus
):
    cluster.apply("""
        {apiVersion: scheduling.k8s.io/v1, kind: PriorityClass, metadata: {name: high}, value: 9}
    """)
    cluster.apply("""
        apiVersion: policy/v1
        kind: PodDisruptionBudget
        metadata: {name: all}
        spec: {minAvailable: 1, selector: {matchLabels: {protected: "yes"}}}
    """)
    asks = {BATCH_MEMORY: "128Mi"}
    template = pod_manifest("", asks, holding(75), metadata={"labels": {"app": "daemon"}})
    daemon_set = {"selector": {"matchLabels": {"app": "daemon"}}, "template": template}
    meta = {"name": "daemon"}
    cluster.create(
        {"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": meta, "spec": daemon_set}
    )
    main = container(script=f"{WHEN_TOLD}; {holding(80)}", resources={"requests": {"cpu": "50m"}})
    pods = [
        cluster.create_pod("main", containers=[main]),
        cluster.create_pod("large", asks, holding(60)),
        cluster.create_pod("small", asks, holding(20)),
        cluster.create_pod("important", asks, holding(70), priorityClassName="high"),
        cluster.create_pod(
            "protected", asks, holding(70), metadata={"labels": {"protected": "yes"}}
        ),
        cluster.create_pod("plain", None, holding(70)),
        Pod(cluster, wait_until(lambda: cluster.list("Pod", labels="app=daemon"))[0]),
    ]
    for each in pods:
        each.wait_running(timeout=120)
    wait_until(lambda: node.pods_memory() > 365 * MIB, timeout=120)
    everyone = staying(cluster)

    node.fill_to(64)
    pods[0].exec("touch", "/tmp/go")  # To 72 %, of which 4 must go.
    wait_until(lambda: pods[1].get() is None, timeout=120)
    assert staying(cluster) == everyone - {"large"}
    why = wait_until(lambda: events(cluster, "BatchEvicted"))
    assert why.keys() == {"large"}
    assert "of its 1000Mi of memory and the threshold is 70 %" in why["large"]
    assert events(cluster, "BatchEvictionBlocked").keys() == {"protected"}
    assert "pod default/large: evicted, because the node uses" in agent.cli("status").stdout
    assert agent.metric(BLOCKED) == 0

    cluster.kill("apiserver")
    node.fill_to(95)
    agent.wait_metric(BLOCKED, 1, reason="api_server")
    assert "eviction is blocked: the API server" in agent.cli("status", check=False).stdout
    cluster.start("apiserver")
    agent.wait_metric(BLOCKED, 1, reason="budget", timeout=120)
    assert staying(cluster) == everyone - {"large", "small", "important"}
    assert agent.metric(EVICTIONS, outcome="evicted") == 3
    wait_for_row(start_prometheus(agent), "Batch")
    assert [each.restarts() for each in pods if each.name in staying(cluster)] == [0] * 4


def test_busy_batch_pods_give_way_and_are_never_left_held(cluster, agent):
    reserved = json.dumps({"resources": {"cpu": f"{1000 * cluster.capacity('cpu') - 600}m"}})
    annotations = {KOORD + "reservation": reserved}
    cluster.patch("Node", cluster.node_name, {"metadata": {"annotations": annotations}})
    agent.reload(thresholds(cpuSuppressThresholdPercent=100, cpuSuppressMinPercent=0))  # 600m
    script = f"{WHEN_TOLD}; while [ -e /tmp/go ]; do :; done; sleep 2147483647"
    main = cluster.create_pod("main", {"cpu": "400m"}, script)
    jobs = [cluster.create_pod(name, {BATCH_CPU: 1000}, SPIN) for name in ("a", "b")]
    plain, mid = cluster.create_pod("plain"), cluster.create_pod("mid", {MID_CPU: 700})
    for each in (main, *jobs, plain, mid):
        each.wait_running(timeout=120)

    def wait_quota(least, most):
        def within():
            quotas = [caps(cluster, job)[0] or 0 for job in jobs]
            assert least <= sum(quotas) <= most, quotas
            return True

        wait_until(within, timeout=90, interval=0.2)

    wait_quota(500, 630)
    assert sum(burn_rate(cluster, job) for job in jobs) < 750
    assert (caps(cluster, plain)[0], caps(cluster, mid)[0]) == (None, 700)
    main.exec("touch", "/tmp/go")
    wait_quota(100, 400)
    main.exec("rm", "/tmp/go")
    wait_quota(500, 630)

    for end in (agent.kill, agent.stop):
        end()
        wait_quota(2000, 2000)
        agent.start()
        wait_quota(500, 630)
    agent.reload(thresholds(enable=False))
    wait_quota(2000, 2000)
    assert "nothing takes it back" in agent.cli("doctor", check=False).stdout

    starved = {
        "cpuEvictBESatisfactionLowerPercent": 40,
        "cpuEvictBESatisfactionUpperPercent": 70,
        "cpuEvictBEUsageThresholdPercent": 1,  # On a busy machine they cannot use their quota.
        "cpuEvictTimeWindowSeconds": 3,
    }
    agent.reload(thresholds(enable=True, **starved))
    (why,) = wait_until(lambda: events(cluster, "BatchEvicted"), timeout=90).values()
    assert "batch pods request 2000m of CPU and get" in why
    assert len(staying(cluster) & {"a", "b"}) == 1
    assert "not capped" not in agent.log()

    agent.reload({"controllers": {"nodeResource": {"enabled": False}}})
    wait_for_value(lambda: cluster.allocatable(BATCH_CPU), 1000, timeout=60)
    (survivor,) = [job for job in jobs if job.name in staying(cluster)]
    assert caps(cluster, survivor)[0] == 1000
