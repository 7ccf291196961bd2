import pytest

from agent.controllers.node_resource.pod_facts import pod_facts
from tests.support.node_resource import BATCH_CPU, container, pod, record_of_pod

CLASS, QOS = "koordinator.sh/priority-class", "koordinator.sh/qosClass"
BOTH = {"cpu": "1", "memory": "1G"}


def facts(*arguments, labels=None, **fields):
    return pod_facts(
        record_of_pod(pod("p", *arguments, metadata={"labels": labels or {}}, **fields))
    )


@pytest.mark.parametrize(
    ("found", "qos", "priority"),
    [
        pytest.param(facts(), "BE", "batch", id="best-effort-is-batch"),
        pytest.param(facts({BATCH_CPU: "1"}), "BE", "batch", id="batch-resources-are-best-effort"),
        pytest.param(facts({"cpu": "0"}), "BE", "batch", id="zero-is-no-request"),
        pytest.param(facts({"cpu": "1"}), "LS", "prod", id="burstable"),
        pytest.param(facts(BOTH, BOTH), "LSR", "prod", id="guaranteed"),
        pytest.param(facts(BOTH, BOTH, initContainers=[container()]), "LS", "prod", id="init-too"),
        pytest.param(facts(status={"qosClass": "Burstable"}), "LS", "prod", id="status-wins"),
        pytest.param(facts(BOTH, labels={QOS: "BE"}), "BE", "batch", id="qos-label-wins"),
        pytest.param(facts(labels={QOS: "lse"}), "BE", "batch", id="qos-label-is-exact"),
        pytest.param(facts(priority=9999), "BE", "prod", id="prod-range"),
        pytest.param(facts(priority=7000), "BE", "mid", id="mid-range"),
        pytest.param(facts(BOTH, priority=3500), "LS", "free", id="free-range"),
        pytest.param(facts(priority=2_000_000_000), "BE", "batch", id="system-class-goes-by-qos"),
        pytest.param(facts(priority=9000, labels={CLASS: "koord-mid"}), "BE", "mid", id="label"),
        pytest.param(facts(priority=9000, labels={CLASS: "x"}), "BE", "batch", id="odd-label"),
    ],
)
def test_classes(found, qos, priority):
    assert (found.qos, found.priority) == (qos, f"koord-{priority}")


def init(cores):
    return container({"cpu": cores})


def sidecar(cores):
    return container({"cpu": cores}, restartPolicy="Always")


@pytest.mark.parametrize(
    ("spec", "millicores"),
    [
        pytest.param({"initContainers": [init("3"), init("5")]}, 5000, id="largest-init"),
        pytest.param({"initContainers": [sidecar("1")]}, 3000, id="sidecars-add"),
        pytest.param({"initContainers": [sidecar("1"), init("5")]}, 6000, id="sidecar-before-init"),
        pytest.param({"initContainers": [init("5"), sidecar("1")]}, 5000, id="sidecar-after-init"),
        pytest.param({"resources": {"requests": {"cpu": "7"}}}, 7000, id="pod-level-replaces"),
        pytest.param({"resources": {"requests": {"memory": "7"}}}, 2000, id="only-its-own-entry"),
        pytest.param({"overhead": {"cpu": "250m"}}, 2250, id="overhead-adds"),
    ],
)
def test_request(spec, millicores):
    assert facts({"cpu": "2"}, **spec).request.cpu == millicores


@pytest.mark.parametrize(
    ("phase", "live"),
    [("Pending", True), ("Running", True), ("Succeeded", False), ("Unknown", False)],
)
def test_only_pending_and_running_pods_are_live(phase, live):
    assert facts(status={"phase": phase}).live is live
