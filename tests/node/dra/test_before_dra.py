"""`frontEnd: dra` on a real Kubernetes that is too old for it: `KUBE_VERSION=1.30 make node`."""

from tests.support.dra import vgpu
from tests.support.nvml import StandInNvml
from tests.support.wait import wait_until


def test_the_agent_says_why_and_serves_the_rest(cluster, start_agent, tmp_path):
    nvml = StandInNvml(tmp_path / "nvml", 2)
    config = vgpu(overrides=[{"uuid": nvml.uuids[0], "frontEnd": "dra"}])
    agent = start_agent(config, env=nvml.env)
    message = "`frontEnd: dra` needs Kubernetes 1.34, and this node has v1."

    wait_until(lambda: message in agent.cli("status", check=False).stdout)
    cluster.wait_allocatable("nvidia.com/gpu", 1)
    pod = cluster.run_pod("plain", {"nvidia.com/gpu": 1})

    assert pod.env()["NVIDIA_VISIBLE_DEVICES"] == nvml.uuids[1]
    assert message in agent.cli("doctor", check=False).stdout
    assert not agent.metric("device_agent_component_restarts_total")
    agent.reload(vgpu(overrides=[]))
    cluster.wait_allocatable("nvidia.com/gpu", 2)
