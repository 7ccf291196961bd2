"""What holders are told, and who is evicted: a real API server, and a kubelet's permissions."""

import pytest

from tests.support.checkpoint import write_checkpoint
from tests.support.cluster.pods import pod_manifest
from tests.support.nvml import StandInNvml, gpu_uuid
from tests.support.wait import wait_for_value, wait_until

GPU = "nvidia.com/gpu"
REPLICAS = "nvidia.com/gpu.replicas"


@pytest.fixture
def nvml(tmp_path):
    return StandInNvml(tmp_path / "nvml", 2)


@pytest.fixture
def agent(api, nvml, make_agent):
    api.create({"apiVersion": "v1", "kind": "Node", "metadata": {"name": api.node_name}})
    config = {"kubelet": {"hardwareGrace": "1s"}, "plugins": {"vgpu": {"splitCount": 2}}}
    return make_agent(config, nvml.env)


def running_pod(api, name, **spec):
    metadata = {"labels": {"app": name}}
    api.create(pod_manifest(name, {GPU: 1}, metadata=metadata, nodeName=api.node_name, **spec))
    status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
    return api.patch("Pod", name, {"status": status}, subresource="status")["metadata"]["uid"]


def events(api, name):
    about = (each for each in api.list("Event") if each["involvedObject"]["name"] == name)
    return {event["reason"]: event["message"] for event in about}


def is_deleted(api, name):
    return "deletionTimestamp" in api.get("Pod", name)["metadata"]


def test_holders_hear_of_a_fault_and_only_those_that_the_grace_let_in_are_evicted(api, nvml, agent):
    holders = {"well": nvml.uuids[0], "faulty": nvml.uuids[1], "stuck": gpu_uuid(7)}
    write_checkpoint(
        agent.config["kubelet"]["devicePluginDir"],
        {running_pod(api, n): [f"{gpu}::0"] for n, gpu in holders.items()},
    )
    budget = {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "b"}}
    api.create(
        budget | {"spec": {"minAvailable": 1, "selector": {"matchLabels": {"app": "stuck"}}}}
    )
    status = {"observedGeneration": 1, "disruptionsAllowed": 0, "desiredHealthy": 1}
    api.patch("PodDisruptionBudget", "b", {"status": status}, subresource="status")
    agent.start()

    nvml.xid(1, 79)
    assert "XID 79" in wait_until(lambda: events(api, "faulty"))["HeldDeviceUnhealthy"]
    wait_until(lambda: "EvictionBlocked" in events(api, "stuck"))
    assert "default/stuck must be evicted" in agent.cli("status").stdout
    assert not is_deleted(api, "stuck")

    api.delete("PodDisruptionBudget", "b")
    assert "not found" in wait_until(lambda: events(api, "stuck").get("Evicted"))
    assert [is_deleted(api, name) for name in holders] == [False, False, True]
    assert events(api, "well") == {}


def test_a_label_stays_while_a_pod_depends_on_it(api, agent):
    def label():
        return api.get("Node", api.node_name)["metadata"].get("labels", {}).get(REPLICAS)

    agent.start()
    wait_for_value(label, "2")
    running_pod(api, "picky", nodeSelector={REPLICAS: "2"})
    wait_until(lambda: f"spec.nodeName={api.node_name}: 1," in agent.cli("status").stdout)
    agent.reload({"plugins": {"vgpu": {"splitCount": 4}}})
    wait_until(lambda: "stays as it is for pod default/picky" in agent.cli("status").stdout)
    agent.stop()
    assert f"kept {REPLICAS}" in agent.cli("unpublish").stdout
    assert label() == "2"

    agent.start()
    api.delete("Pod", "picky", grace=0)
    wait_for_value(label, "4")


def test_lost_cordons_are_reported_and_clear_no_fault(api, nvml, agent):
    def unhealthy():
        return agent.metric("device_agent_physical_device_state", state="unhealthy")

    agent.start().cli("uncordon", nvml.uuids[0])
    agent.cli("cordon", nvml.uuids[1])
    nvml.xid(0, 79)
    wait_until(lambda: "79" in (agent.directory / "run/vgpu.json").read_text())
    agent.stop()
    (agent.directory / "state/cordons.json").write_text('{"version": 1, "da')

    agent.start()
    message = wait_until(lambda: events(api, api.node_name).get("CordonsUnreadable"))
    assert nvml.uuids[1] in message
    assert message in agent.cli("status").stdout
    assert "cordons.json" in agent.cli("doctor", check=False).stdout
    assert unhealthy() == 1
