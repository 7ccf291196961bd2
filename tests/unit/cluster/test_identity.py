import asyncio
import socket
from pathlib import Path

import pytest
import yaml

from agent.cluster import identity
from agent.cluster.client import connect
from agent.cluster.runtime.session import Cluster
from tests.support.agent import COMMAND
from tests.support.cluster.pki import Authority
from tests.support.needs import need_programs
from tests.unit.cluster.server import running, write_kubeconfig

HOST = socket.gethostname().lower()


def is_user(name):
    return lambda exchange: exchange.reply({"status": {"userInfo": {"username": name}}})


@pytest.fixture
def kubelets(server, tmp_path):
    """A kubeconfig with the client certificate of the kubelet on rack-1.example."""
    need_programs("openssl")
    pem = Authority(tmp_path, "ca").client("system:node:rack-1.example", ["system:nodes"])
    user = {"client-certificate": pem.name, "client-key": pem.name}
    return write_kubeconfig(tmp_path / "c", server.url, user)


async def test_node_name_order(server, kubelets, monkeypatch):
    async with connect(kubelets) as client:
        assert await identity.node_name(None, client) == "rack-1.example"
        monkeypatch.setenv("NODE_NAME", "from-env")
        assert await identity.node_name(None, client) == "from-env"
        assert await identity.node_name("from-setting", client) == "from-setting"
    assert server.waiting.empty()


async def test_an_ordinary_node_does_not_load_cryptography(server, kubelets, tmp_path):
    config = {
        "kubeconfig": str(kubelets),
        "stateDir": str(tmp_path / "state"),
        "runtimeDir": str(tmp_path / "run"),
        "host": {name: str(tmp_path / name) for name in ("sysfs", "dev", "proc", "cdiDir")},
        "kubelet": {
            "devicePluginDir": str(tmp_path / "plugins"),
            "podResourcesSocket": str(tmp_path / "pods.sock"),
        },
        "http": {"listen": "127.0.0.1:0"},
        "plugins": {"vgpu": {"enabled": False}, "lvm": {"enabled": False}},
    }
    (file := tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    agent = await asyncio.create_subprocess_exec(COMMAND, "run", "--config", file)
    try:
        assert "rack-1.example" in str((await server.next()).query)
        assert "/cryptography/" not in Path(f"/proc/{agent.pid}/maps").read_text()
    finally:
        agent.kill()
        await agent.wait()


@pytest.mark.parametrize(
    ("answer", "name"),
    [
        pytest.param(is_user("system:node:rack-2"), "rack-2", id="a-kubelets"),
        pytest.param(is_user("admin"), HOST, id="somebody-elses"),
        pytest.param(lambda exchange: exchange.refuse(404), HOST, id="server-will-not-say"),
    ],
)
async def test_server_is_asked_whose_token_it_is_until_it_answers(
    server, metrics, tmp_path, monkeypatch, answer, name
):
    monkeypatch.setattr("agent.cluster.runtime.session.FIRST_RETRY_SECONDS", 0.001)
    cluster = Cluster(write_kubeconfig(tmp_path / "c", server.url, {"token": "t"}), None, metrics)
    async with running(cluster.run()), running(cluster.node_name()) as naming:
        (await server.next()).refuse(503)
        answer(await server.next())
        assert await naming == name
    assert server.waiting.empty()
