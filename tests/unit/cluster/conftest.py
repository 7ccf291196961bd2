import pytest

from agent.cluster import credentials
from agent.cluster.runtime import informer
from agent.cluster.runtime.session import Cluster
from tests.unit.cluster.server import Server, running, write_kubeconfig


@pytest.fixture(autouse=True)
def _no_credentials_of_this_machine(monkeypatch, tmp_path):
    for name in ("KUBECONFIG", "KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT", "NODE_NAME"):
        monkeypatch.delenv(name, raising=False)
    kubelets = (tmp_path / "kubeadm.conf", tmp_path / "k3s.conf")
    monkeypatch.setattr(credentials, "KUBELET_KUBECONFIGS", kubelets)
    monkeypatch.setattr(credentials, "KUBELET_SOCKET", tmp_path / "no-kubelet")
    monkeypatch.setattr(credentials, "SERVICE_ACCOUNT_DIR", tmp_path / "account")


@pytest.fixture
async def server():
    async with Server() as server:
        yield server


@pytest.fixture
def token_file(tmp_path):
    (tmp_path / "token").write_text("first\n")
    return tmp_path / "token"


@pytest.fixture
async def cluster(server, metrics, token_file, tmp_path, monkeypatch):
    monkeypatch.setattr(informer, "FIRST_RETRY_SECONDS", 0.001)
    monkeypatch.setattr(informer, "ABSENT_POLL_SECONDS", 0.001)
    # Plain HTTP needs no CA, and without one each test would load all of the system's.
    monkeypatch.setenv("SSL_CERT_FILE", "/dev/null")
    kubeconfig = write_kubeconfig(tmp_path / "config", server.url, {"tokenFile": token_file.name})
    cluster = Cluster(kubeconfig, "node-1", metrics)
    async with running(cluster.run()):
        await cluster.client.connection.opened()
        yield cluster
