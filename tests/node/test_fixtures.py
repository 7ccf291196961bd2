"""The faults that other tests rely on really happen. A fault that did not would prove nothing."""

import shutil

from tests.support.cluster.control_plane import certificate_user
from tests.support.cluster.node import KUBELET_KUBECONFIG, KUBELET_PEM
from tests.support.wait import wait_until


def test_reboot_restarts_containers_and_empties_run(cluster):
    pod = cluster.run_pod("web", script="echo hello; sleep 1000")
    assert pod.logs() == "hello\n"
    cluster.path("/var/run/marker").touch()
    cluster.path("/var/lib/marker").touch()
    boot = cluster.run("cat", "/proc/sys/kernel/random/boot_id").stdout

    cluster.reboot()

    assert pod.wait_running(restarts=1).env()["HOSTNAME"] == "web"
    assert not cluster.path("/run/marker").exists()
    assert cluster.path("/var/lib/marker").exists()
    assert cluster.run("cat", "/proc/sys/kernel/random/boot_id").stdout != boot


def test_rotation_ends_the_old_certificate(cluster, tmp_path):
    old = shutil.copy(cluster.path(KUBELET_PEM), tmp_path / "old.pem")

    cluster.rotate_kubelet_certificate()

    get = ("get", "node", cluster.node_name)
    assert cluster.node_name in cluster.kubectl(*get, kubeconfig=KUBELET_KUBECONFIG).stdout
    stale = cluster.kubeconfig_with(certificate_user(old))
    assert "logged in" in cluster.kubectl(*get, kubeconfig=stale, check=False).stderr


def test_users_have_only_their_rights_and_their_writes_are_counted(api):
    api.apply({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "robot"}})
    robot = api.service_account_kubeconfig("robot")

    attempt = api.kubectl("create", "configmap", "x", kubeconfig=robot, check=False)

    assert "forbidden" in attempt.stderr
    writes = wait_until(lambda: api.writes("system:serviceaccount:default:robot"))
    assert [event["responseStatus"]["code"] for event in writes] == [403]
    api.reset()
    assert api.get("ServiceAccount", "robot") is None
    assert api.writes() == []


def test_systemd_runs_units_on_a_root_of_its_own(systemd, tmp_path):
    systemd.add_unit("t.service", f"[Service]\nType=oneshot\nExecStart=touch {tmp_path}/inside\n")
    systemd.run("mkdir", "-p", tmp_path)

    systemd.systemctl("start", "t")

    assert systemd.path(tmp_path / "inside").exists()
    assert not (tmp_path / "inside").exists()
