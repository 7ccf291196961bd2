import base64
import json
import subprocess
import sys

import pytest
import yaml

from agent.cluster import credentials
from agent.cluster.client import connect
from agent.cluster.errors import CredentialsError, NoCredentialsError
from agent.cluster.runtime.session import Cluster
from tests.support.wait import eventually
from tests.unit.cluster.server import running, write_kubeconfig


def test_search_order(tmp_path, monkeypatch):
    def token():
        return credentials.load(None).token

    write_kubeconfig(tmp_path / "k3s.conf", user={"token": "k3s"})
    assert token() == "k3s"
    write_kubeconfig(tmp_path / "kubeadm.conf", user={"token": "kubeadm"})
    assert token() == "kubeadm"

    (tmp_path / "account").mkdir()
    (tmp_path / "account/token").write_text("pod")
    (tmp_path / "account/ca.crt").write_text("ca")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "::1")
    assert (token(), credentials.load(None).server) == ("pod", "https://[::1]:443")

    listed = [write_kubeconfig(tmp_path / name, user={"token": name}) for name in ("one", "two")]
    monkeypatch.setenv("KUBECONFIG", f"{tmp_path}/missing:{listed[0]}::{listed[1]}")
    assert token() == "one"
    assert credentials.load(listed[1]).token == "two"


def test_named_kubeconfig_that_is_missing_does_not_fall_back(tmp_path):
    write_kubeconfig(tmp_path / "kubeadm.conf")
    with pytest.raises(NoCredentialsError, match="mine"):
        credentials.load(tmp_path / "mine")


def test_paths_are_relative_to_the_kubeconfig_and_data_is_base64(tmp_path):
    (tmp_path / "me.crt").write_bytes(b"certificate")
    user = {"client-certificate": "me.crt", "client-key-data": base64.b64encode(b"secret").decode()}
    found = credentials.load(write_kubeconfig(tmp_path / "config", user=user))
    assert (found.certificate, found.key) == (b"certificate", b"secret")
    assert "secret" not in repr(found)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_kubeconfig_saved_on_windows_reads_the_same(tmp_path, encoding):
    path = write_kubeconfig(tmp_path / "config", user={"token": "t"})
    clean = credentials.load(path)
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert credentials.load(path) == clean


def test_exec_plugin_issues_the_token(tmp_path):
    answer = json.dumps({"status": {"token": "issued"}})
    plugin = {
        "apiVersion": "client.authentication.k8s.io/v1",
        "command": "printenv",
        "args": ["ANSWER"],
        "env": [{"name": "ANSWER", "value": answer}],
    }
    assert (
        credentials.load(write_kubeconfig(tmp_path / "c", user={"exec": plugin})).token == "issued"
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no current-context"),
        ("token: 'secret", "not valid YAML"),
        ("- a list", "Expected `object`"),
        ("current-context: prod", "no context named 'prod'"),
        ({"client-key": "gone.key"}, "gone.key"),
        ({"token": ["secret"]}, "token must be text"),
        ({"token": "secret\nmore"}, "token is not one line"),
        ({"as": "one\nmore"}, "acts as is not one line"),
        ({"as-groups": "one"}, "as-groups"),
        ({"auth-provider": {"name": "oidc"}}, "exec plugin"),
        ({"exec": {"apiVersion": "v1", "command": "false"}}, "status 1"),
    ],
)
def test_broken_kubeconfig_is_explained_without_its_secrets(tmp_path, content, cause):
    path = tmp_path / "config"
    path.write_text(content) if isinstance(content, str) else write_kubeconfig(path, user=content)
    with pytest.raises(CredentialsError, match=cause) as raised:
        credentials.load(path)
    assert str(path) in str(raised.value)
    assert "secret" not in str(raised.value)


async def test_damaged_certificate_is_explained(tmp_path):
    path = write_kubeconfig(tmp_path / "config", **{"certificate-authority-data": "AAAA"})
    with pytest.raises(CredentialsError, match="certificates or key"):
        async with connect(path):
            pass


async def test_encrypted_key_is_refused_without_asking_for_its_password(tmp_path):
    (tmp_path / "me.pem").write_text("-----BEGIN ENCRYPTED PRIVATE KEY-----\n")
    user = {"client-certificate": "me.pem", "client-key": "me.pem"}
    with pytest.raises(CredentialsError, match="must not be encrypted"):
        async with connect(write_kubeconfig(tmp_path / "config", user=user)):
            pass


async def test_having_no_credentials_is_normal_until_they_appear(tmp_path, server, metrics):
    cluster = Cluster(None, "node-1", metrics)
    async with running(cluster.run()), cluster.own_pods() as pods:
        await eventually(lambda: "no kubeconfig" in cluster.report().summary)
        assert (cluster.report().warnings, cluster.report().waiting_for) == ((), "")
        write_kubeconfig(tmp_path / "k3s.conf", server.url)
        (await server.next_list()).page()
        await pods.wait()


def test_heavy_libraries_wait_for_credentials():
    script = (
        "import sys, agent.cluster.runtime.session, agent.cluster.runtime.queue;"
        "import agent.webhooks.server;"
        "print({'aiohttp', 'kubernetes_asyncio'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_kubeconfig_in_json_with_tabs_reads_the_same(tmp_path):
    path = write_kubeconfig(tmp_path / "config", user={"token": "t"})
    clean = credentials.load(path)
    path.write_text(json.dumps(yaml.safe_load(path.read_text()), indent="\t"))
    assert credentials.load(path) == clean
