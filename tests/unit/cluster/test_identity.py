import socket

import pytest

from agent.cluster import identity
from agent.cluster.client import connect
from agent.cluster.runtime.session import Cluster
from tests.support.cluster.pki import Authority
from tests.support.needs import need_programs
from tests.unit.cluster.server import running, write_kubeconfig

HOST = socket.gethostname().lower()


def is_user(name):
    return lambda exchange: exchange.reply({"status": {"userInfo": {"username": name}}})


async def test_node_name_order(tmp_path, monkeypatch):
    need_programs("openssl")
    pem = Authority(tmp_path, "ca").client("system:node:rack-1.example", ["system:nodes"])
    user = {"client-certificate": pem.name, "client-key": pem.name}
    async with connect(write_kubeconfig(tmp_path / "c", user=user)) as client:
        assert await identity.node_name(None, client) == "rack-1.example"
        monkeypatch.setenv("NODE_NAME", "from-env")
        assert await identity.node_name(None, client) == "from-env"
        assert await identity.node_name("from-setting", client) == "from-setting"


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
