"""The steps of docs/fleet.md, on a cluster of two nodes. The role manages the one that boots."""

import contextlib
import json

import pytest
import yaml

from agent import __version__
from tests.guest.conftest import NEXT_VERSION
from tests.guest.machine import ADDRESS, PATIENCE, wait
from tests.support.agent import COMMAND, Agent
from tests.support.hardware import GPU
from tests.support.needs import ROOT, need_programs, tool_path
from tests.support.nvml import StandInNvml, gpu_uuid
from tests.support.wait import wait_until

pytestmark = pytest.mark.timeout(3600)

CONFIG = {"plugins": {"vgpu": {"splitCount": 4}}}
REASON = "fan replacement, ticket 4711"


@pytest.fixture
def _first_node(cluster, tmp_path):
    gpus = StandInNvml(tmp_path / "nvml")
    with contextlib.closing(Agent(cluster.machine, tmp_path, CONFIG, gpus.env)) as agent:
        agent.start()
        yield


@pytest.mark.usefixtures("_first_node")
def test_a_newcomer_installs_changes_cordons_and_upgrades(cluster, guest, deb, next_deb, tmp_path):
    need_programs("ansible-playbook")
    everyone = {"device_agent_package": str(deb), "device_agent_config": CONFIG}
    host = {"ansible_host": ADDRESS, "ansible_ssh_args": " ".join(guest.ssh_options)}
    laptop = {
        "PATH": f"{COMMAND.parent}:{tool_path()}",
        "HOME": tmp_path,
        "KUBECONFIG": cluster.admin_kubeconfig,
        "ANSIBLE_LOCAL_TEMP": tmp_path,
        "ANSIBLE_PIPELINING": "true",
        "ANSIBLE_TIMEOUT": 120,
    }

    def play(*options):
        inventory = tmp_path / "inventory.yaml"
        inventory.write_text(yaml.dump({"all": {"hosts": {guest.name: host}, "vars": everyone}}))
        command = ("ansible-playbook", "-i", inventory, ROOT / "deploy/ansible/site.yaml")
        return cluster.run(*command, *options, env=laptop, timeout=PATIENCE).stdout

    def fleet(key, *options):
        done = cluster.run("kubectl", "devices", "-o", "json", *options, env=laptop)
        return {row["node"]: row[key] for row in json.loads(done.stdout)["items"]}

    play()
    wait(lambda: fleet("total") == {"node-1": 8, "node-2": 8})
    trainer = guest.create_pod("trainer", {GPU: 1}).wait_running(timeout=PATIENCE)

    host["device_agent_drop_in"] = {"plugins": {"vgpu": {"splitCount": 8}}}
    preview = play("--limit", guest.name, "--check")
    assert "nvidia.com/gpu: allocatable 8 -> 15" in preview
    assert "default/trainer (main) keeps its 1" in preview
    assert "splitCount" not in guest.sh("cat /etc/device-agent/config.d/*")
    play("--limit", guest.name)
    wait(lambda: guest.node()["status"]["allocatable"][GPU] == "15")
    assert cluster.allocatable(GPU) == 8

    idle = 1 if trainer.env()["NVIDIA_VISIBLE_DEVICES"] == gpu_uuid(0) else 0
    guest.run("device-agent", "cordon", f"00000000:{0x1A + idle:X}:00.0", "--reason", REASON)
    why = f"{gpu_uuid(idle)} cordoned: {REASON}"
    wait_until(lambda: why in fleet("why", "--problems").get(guest.name, ()), timeout=120)
    events = ("get", "events", "--field-selector", "reason=DeviceCordoned")
    wait(lambda: REASON in cluster.kubectl(*events).stdout)

    everyone["device_agent_package"] = str(next_deb)
    play()
    wait(lambda: fleet("version") == {"node-1": __version__, "node-2": NEXT_VERSION})
    guest.create_pod("next", {GPU: 1}).wait_running(timeout=PATIENCE)
    assert (trainer.phase(), trainer.restarts()) == ("Running", 0)
    assert why in fleet("why", "--problems")[guest.name]
    print(cluster.run("kubectl", "devices", env=laptop).stdout)
