import pytest

from agent.cluster import credentials
from agent.cluster.client import connect
from agent.cluster.kinds import NODES
from tests.unit.cluster.server import running, write_kubeconfig

PROXY = "http://proxy.invalid:3128"


@pytest.mark.parametrize(
    ("server", "no_proxy", "proxied"),
    [
        pytest.param("https://10.1.2.3:6443", "", True, id="by-default"),
        pytest.param("https://127.0.0.1:6443", "", False, id="never-loopback"),
        pytest.param("https://[::1]:6443", "", False, id="never-loopback-v6"),
        pytest.param("https://localhost", "", False, id="never-localhost"),
        pytest.param("https://10.1.2.3:6443", "a.invalid, 10.0.0.0/8", False, id="network"),
        pytest.param("https://10.1.2.3:6443", "10.2.0.0/16,fd00::/8", True, id="other-network"),
        pytest.param("https://10.1.2.3:6443", "10.1.2.3:6443", False, id="with-its-port"),
        pytest.param("https://10.1.2.3:6443", "10.1.2.3:443", True, id="with-another-port"),
        pytest.param("https://api.a.invalid", "A.invalid", False, id="domain"),
        pytest.param("https://a.invalid", ".a.invalid", True, id="subdomains-alone"),
        pytest.param("https://area.invalid", "a.invalid,", True, id="whole-labels-only"),
        pytest.param("https://a.invalid", "*", False, id="all"),
    ],
)
def test_proxy_is_chosen_as_kubelet_does(tmp_path, monkeypatch, server, no_proxy, proxied):
    monkeypatch.setenv("HTTPS_PROXY", PROXY)
    monkeypatch.setenv("NO_PROXY", no_proxy)
    monkeypatch.delenv("no_proxy", raising=False)
    found = credentials.load(write_kubeconfig(tmp_path / "config", server))
    assert found.proxy == (PROXY if proxied else None)


async def test_netrc_has_no_say_in_who_we_are(server, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login me password secret\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    async with (
        connect(write_kubeconfig(tmp_path / "config", server.url)) as client,
        running(client.get(NODES, "n")),
    ):
        assert "Authorization" not in (await server.next()).headers
