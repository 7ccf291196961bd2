"""`node_report` against a real API server, with a kubelet's permissions."""

import pytest

from agent.cluster.client import connect
from agent.cluster.summary import ANNOTATION, read_summary
from agent.controllers.node_report.unpublish import unpublish
from tests.support.nvml import FakeGpu, StandInNvml
from tests.support.wait import wait_for_value, wait_until

GPU = "nvidia.com/gpu"
LABELS = {
    "nvidia.com/gpu.product": "NVIDIA-A100-SXM4-40GB",
    "nvidia.com/gpu.memory": "40960",
    "nvidia.com/gpu.count": "2",
    "nvidia.com/gpu.replicas": "4",
}
OTHERS = {"example.com/rack": "7"}


class Node:
    """A Node that no kubelet writes to, so that every change is the agent's."""

    def __init__(self, api):
        self.api = api
        counts = {GPU: "8", "example.com/other": "3"}
        ready = {"type": "Ready", "status": "True"}
        status = {"capacity": counts, "allocatable": counts, "conditions": [ready]}
        metadata = {"name": api.node_name, "labels": OTHERS}
        api.create({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": status})

    def get(self):
        return self.api.get("Node", self.api.node_name)

    def labels(self):
        """Of the GPUs' many labels, only those of `LABELS`."""
        labels = self.get()["metadata"]["labels"]
        return {k: v for k, v in labels.items() if k in LABELS or not k.startswith("nvidia.com/")}

    def allocatable(self):
        return self.get()["status"]["allocatable"]

    def conditions(self):
        return {each["type"]: each["status"] for each in self.get()["status"]["conditions"]}

    def unhealthy_in_summary(self):
        summary = read_summary(self.get()["metadata"].get("annotations", {}).get(ANNOTATION, ""))
        return summary and summary.resources[0].unhealthy

    def events(self):
        events = self.api.list("Event", "default")
        return [(event["type"], event["reason"], event["count"]) for event in events]


@pytest.fixture
def node(api):
    return Node(api)


@pytest.fixture
def nvml(tmp_path):
    gpus = [FakeGpu(model="NVIDIA A100-SXM4-40GB", memory_mib=40960) for _ in range(2)]
    return StandInNvml(tmp_path / "nvml", gpus)


@pytest.fixture
def agent(api, node, nvml, start_agent):
    health = {"probeInterval": "100ms"}
    agent = start_agent({"plugins": {"vgpu": {"splitCount": 4, "health": health}}}, env=nvml.env)
    wait_for_value(node.labels, LABELS | OTHERS)
    wait_for_value(node.unhealthy_in_summary, 0)
    return agent


def test_a_fault_shows_on_the_node_and_only_changes_are_written(api, node, nvml, agent):
    """A change costs two writes: what is urgent, and the summary a little later."""

    def writes():
        return len(api.writes(resource="nodes/status"))

    assert node.conditions() == {"Ready": "True", "DevicesHealthy": "True"}

    nvml.xid(1, 79)
    wait_for_value(node.allocatable, {GPU: "4", "example.com/other": "3"})
    assert node.conditions() == {"Ready": "True", "DevicesHealthy": "False"}
    wait_for_value(node.events, [("Warning", "DeviceUnhealthy", 1)])
    wait_for_value(node.unhealthy_in_summary, 4)
    wait_for_value(writes, 4)

    agent.stop()
    assert node.conditions() == {"Ready": "True", "DevicesHealthy": "Unknown"}
    agent.start()
    wait_for_value(node.conditions, {"Ready": "True", "DevicesHealthy": "False"})
    wait_for_value(writes, 7)  # the stop, the start and a heartbeat

    agent.cli("uncordon", nvml.uuids[1])
    wait_for_value(node.conditions, {"Ready": "True", "DevicesHealthy": "True"})
    wait_for_value(
        node.events, [("Warning", "DeviceUnhealthy", 1), ("Normal", "DeviceRecovered", 1)]
    )
    assert node.allocatable()[GPU] == "4", "raising it is up to kubelet"
    wait_for_value(node.unhealthy_in_summary, 0)
    wait_for_value(writes, 9)


def test_labels_outlast_a_late_driver_and_go_with_their_plugin(api, node, nvml, agent):
    agent.kill()
    (agent.directory / "run/vgpu.json").unlink()
    nvml.unload_driver()
    agent.start().wait_metric("device_agent_informer_synced", 1, resource="nodes")
    assert node.labels() == LABELS | OTHERS

    nvml.load_driver()
    api.patch("Node", api.node_name, {"metadata": {"labels": {"nvidia.com/gpu.count": "9"}}})
    wait_for_value(node.labels, LABELS | OTHERS)

    agent.reload({"plugins": {"vgpu": {"enabled": False}}})
    wait_for_value(node.labels, OTHERS)
    assert node.allocatable()[GPU] == "0"


def test_a_fault_during_an_outage_is_reported_afterwards(api, node, nvml, agent):
    api.pause("apiserver")
    nvml.xid(0, 79)
    agent.wait_log("XID 79")
    api.resume("apiserver")

    wait_until(lambda: node.allocatable()[GPU] == "4")
    wait_for_value(node.events, [("Warning", "DeviceUnhealthy", 1)])


async def test_switched_off_it_writes_nothing_and_unpublish_removes_the_rest(
    api, node, nvml, agent
):
    written = node.get()["metadata"]["labels"].keys() - OTHERS.keys()
    agent.reload({"controllers": {"nodeReport": {"enabled": False}}})
    wait_until(lambda: agent.metric("device_agent_component_up", component="node_report") is None)

    async with connect(api.node_kubeconfig()) as client:
        removed = await unpublish(client, api.node_name)
        nvml.xid(0, 79)
        agent.wait_log("XID 79")
        assert await unpublish(client, api.node_name) == []

    labels = [f"label {key}" for key in sorted(written)]
    assert removed == [*labels, f"annotation {ANNOTATION}", "condition DevicesHealthy"]
    assert (node.labels(), node.conditions()) == (OTHERS, {"Ready": "True"})
    assert "annotations" not in node.get()["metadata"]
    assert (node.allocatable()[GPU], node.events()) == ("8", [])
