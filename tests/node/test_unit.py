"""The unit under a real systemd: it is there before kubelet, and never keeps kubelet waiting."""

import json

import pytest

from tests.support.agent import COMMAND
from tests.support.needs import ROOT
from tests.support.service import CONFIG, KUBELET, UNIT, main_pid, status
from tests.support.wait import wait_until

pytestmark = pytest.mark.usefixtures("shipped_unit")


@pytest.fixture
def shipped_unit(systemd):
    systemd.run("ln", "-sf", COMMAND, "/usr/local/bin/device-agent")
    systemd.add_unit(UNIT, (ROOT / "systemd" / UNIT).read_text())
    systemd.add_unit("kubelet.service", KUBELET)
    systemd.systemctl("enable", UNIT, "kubelet")


def boot(systemd):
    systemd.systemctl("start", "--no-block", "multi-user.target")
    systemd.wait_property("kubelet", "ActiveState", "active")


def drop_in(systemd, text):
    systemd.add_unit(f"{UNIT}.d/test.conf", text)


def complaints(systemd):
    report = json.loads(systemd.run("device-agent", "doctor", "-o", "json", check=False).stdout)
    return [each["message"] for each in report["findings"] if each["check"] == "service"]


def test_it_is_ready_before_kubelet_starts_and_reloads_in_place(systemd):
    verdict = systemd.run(
        "systemd-analyze", "verify", "--recursive-errors=no", f"/etc/systemd/system/{UNIT}"
    )
    assert verdict.stdout + verdict.stderr == ""
    boot(systemd)
    ready = int(systemd.show(UNIT, "ActiveEnterTimestampMonotonic"))
    assert 0 < ready <= int(systemd.show("kubelet", "ExecMainStartTimestampMonotonic"))
    assert systemd.show(UNIT, "StatusText") == "no devices"
    pid, kubelet = main_pid(systemd), systemd.show("kubelet", "MainPID")

    systemd.write(CONFIG, "plugins: {fpga: {enabled: false}}\n")
    systemd.systemctl("reload", UNIT)
    wait_until(lambda: not status(systemd)["plugins"][0]["enabled"])
    assert main_pid(systemd) == pid

    systemd.systemctl("restart", UNIT)
    assert systemd.show("kubelet", "MainPID") == kubelet


def test_it_starts_once_mig_parted_has_made_the_instances(systemd):
    parted = "nvidia-mig-manager.service"
    text = "[Service]\nType=oneshot\nRemainAfterExit=yes\nExecStart=sleep 1\n"
    systemd.add_unit(parted, text + "[Install]\nWantedBy=multi-user.target\n")
    systemd.systemctl("enable", parted)
    boot(systemd)
    made = int(systemd.show(parted, "ActiveEnterTimestampMonotonic"))
    assert 0 < made <= int(systemd.show(UNIT, "ExecMainStartTimestampMonotonic"))


def test_a_bad_file_fails_the_reload_and_spares_the_agent_and_its_commands(systemd):
    boot(systemd)
    pid = main_pid(systemd)
    systemd.write(CONFIG, "plugins:\n  vgpu: [\n")

    assert systemd.systemctl("reload", UNIT, check=False).returncode == 1
    wait_until(lambda: f"{CONFIG}:" in systemd.journal())
    assert (systemd.show(UNIT, "ActiveState"), main_pid(systemd)) == ("active", pid)
    metrics = "http://127.0.0.1:10270/metrics"
    wait_until(lambda: "config_last_reload_successful 0.0" in systemd.http(metrics).text)
    cordoned = systemd.run("device-agent", "cordon", "lvm")
    assert "cannot be used" in cordoned.stderr
    assert status(systemd)["cordons"] == ["lvm"]


def test_the_watchdog_restarts_an_agent_that_hangs(systemd):
    drop_in(systemd, "[Service]\nWatchdogSec=3\nTimeoutAbortSec=1\nLimitCORE=0\n")
    boot(systemd)
    hung = main_pid(systemd)
    systemd.run("kill", "-STOP", hung)

    systemd.wait_property(UNIT, "NRestarts", "1")
    systemd.wait_property(UNIT, "ActiveState", "active")
    assert "Watchdog timeout" in systemd.journal()
    assert str(status(systemd)["pid"]) == main_pid(systemd) != hung


def test_a_bad_configuration_stays_failed_and_kubelet_starts_anyway(systemd):
    systemd.write(CONFIG, "plugins: {vgpu: {splitCont: 2}}\n")
    boot(systemd)

    # A unit that is going to be restarted is `activating`, never `failed`.
    assert systemd.show(UNIT, "ActiveState") == "failed"
    assert systemd.show(UNIT, "ExecMainStatus") == "78"
    assert "it stopped on a bad configuration" in complaints(systemd)
    assert systemd.show(UNIT, "NRestarts") == "0"
    assert "splitCount" in systemd.journal()


def test_a_crash_loop_cannot_keep_kubelet_from_starting(systemd):
    drop_in(systemd, "[Service]\nExecStart=\nExecStart=/bin/false\n")
    boot(systemd)
    kubelet = systemd.show("kubelet", "MainPID")
    wait_until(lambda: int(systemd.show(UNIT, "NRestarts")) >= 2)
    assert systemd.show("kubelet", "MainPID") == kubelet


def test_an_agent_that_never_gets_ready_holds_kubelet_only_until_its_deadline(systemd):
    assert systemd.show(UNIT, "TimeoutStartUSec") == "20s"
    drop_in(systemd, "[Service]\nExecStart=\nExecStart=/bin/sleep infinity\nTimeoutStartSec=1\n")
    boot(systemd)
    wait_until(lambda: "start operation timed out" in systemd.journal())


def test_doctor_sends_a_user_to_sudo_and_finds_no_false_faults(systemd):
    boot(systemd)
    # It becomes nobody only after its imports, as the checkout may be closed to others.
    script = (
        "import locale, os, shutil, agent.cli.doctor; from agent.cli.main import main; "
        "os.setuid(65534); main(['doctor'])"
    )
    said = systemd.run(COMMAND.with_name("python"), "-c", script).stdout
    assert "-> run this with sudo" in said
    assert said.endswith("Found 1 problem.\n")


LISTEN = (
    "import socket, time; s = socket.socket(socket.AF_UNIX); "
    "s.bind('/var/lib/kubelet/device-plugins/kubelet.sock'); s.listen(99); time.sleep(999)"
)


def test_doctor_knows_kubelets_unit_when_kubelet_sits_in_containerds_cgroup(systemd):
    """As under k0s, which starts kubelet as its child and has it move there."""
    procs = "/sys/fs/cgroup/system.slice/containerd.service/cgroup.procs"
    systemd.run("mkdir", "-p", "/var/lib/kubelet/device-plugins")
    systemd.add_unit("containerd.service", "[Service]\nExecStart=/bin/sleep 999\n")
    python = COMMAND.with_name("python")
    systemd.write("/k0s", f'(echo 0 >{procs} && exec {python} -c "{LISTEN}") & wait')
    systemd.add_unit("k0sworker.service", "[Service]\nExecStart=/bin/sh /k0s\n")
    boot(systemd)
    for unit in ("containerd", "k0sworker"):
        systemd.systemctl("start", unit)
    wait_until(systemd.path("/var/lib/kubelet/device-plugins/kubelet.sock").exists)

    said = systemd.run(COMMAND, "doctor", check=False).stdout

    assert "enabled, running, and ordered before k0sworker.service" in said


def test_doctor_names_what_is_wrong_with_the_unit(systemd):
    # A kubelet under a unit name that ours has not heard of.
    systemd.run("mkdir", "-p", "/var/lib/kubelet/device-plugins")
    systemd.add_unit(
        "my-kubelet.service",
        f"[Unit]\nRequires={UNIT}\n"
        f'[Service]\nExecStart={COMMAND.with_name("python")} -c "{LISTEN}"\n',
    )
    systemd.write(CONFIG, "plugins: {vgpu: {enabled: no}, lvm: {enabled: no}, fpga: {enabled: no}}")
    drop_in(systemd, "[Service]\nType=simple\nRestartSec=0\nDevicePolicy=closed\n")
    systemd.systemctl("disable", UNIT)
    systemd.systemctl("start", "my-kubelet")
    wait_until(systemd.path("/var/lib/kubelet/device-plugins/kubelet.sock").exists)

    found = "\n".join(complaints(systemd))
    for cause in (
        "not enabled at boot",
        "not ordered before my-kubelet.service",
        "Type=simple",
        "also stops my-kubelet.service",
        "RestartSec=0",
        "DevicePolicy=closed",
    ):
        assert cause in found


def test_doctor_warns_of_a_configuration_that_a_group_may_write(systemd):
    systemd.write(CONFIG, "", mode=0o664)
    boot(systemd)
    assert not any(CONFIG in each for each in complaints(systemd))
    systemd.run("chgrp", "65534", CONFIG)
    assert f"it runs as root, and other users may write {CONFIG}" in complaints(systemd)
