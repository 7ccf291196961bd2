"""LVM capacity on real lvm2, as the real scheduler and kubelet see it.

The agent polls once a minute, and these tests wait for less: each change must be heard.
"""

import pytest

from tests.support.needs import find_program, tool_path
from tests.support.wait import wait_until

SSD = "carina.storage.io/ssd"
HDD = "carina.storage.io/hdd"


def pools(*entries):
    return {"plugins": {"lvm": {"pools": list(entries)}}}


def wait_healthy(agent, resource, count):
    agent.wait_metric("device_agent_devices", count, resource=resource, health="healthy")


@pytest.fixture
def agent(disks, start_agent):
    """An agent with the pool ``ssd``, of 100 GiB."""
    disks.create_group("ssd")
    return start_agent(pools({"volumeGroup": "ssd"}), disks.env)


def test_space_is_charged_once_and_never_oversold(cluster, disks, agent):
    def expect(healthy, on_offer):
        cluster.wait_allocatable(SSD, healthy)
        assert cluster.capacity(SSD) == 99
        too_large = cluster.create_pod("too-large", {SSD: on_offer + 1})
        assert f"Insufficient {SSD}" in too_large.wait_unschedulable()
        too_large.delete()

    expect(89, 89)

    disks.create_volume("ssd", "backup", "20G")
    expect(69, 69)

    pod = cluster.run_pod("database", {SSD: 30})
    expect(69, 39)

    disks.create_volume("ssd", "data", "30G", pod_uid=pod.uid)
    free = 107369988096 - 50 * 2**30
    agent.wait_metric("device_agent_lvm_free_bytes", free, volume_group="ssd")
    wait_healthy(agent, SSD, 69)
    expect(69, 39)
    cluster.run_pod("exactly-fits", {SSD: 39}).delete()

    disks.lvm("lvextend", "--size=35G", "ssd/data")
    expect(64, 34)

    disks.lvm("lvreduce", "--force", "--size=30G", "ssd/data")
    disks.lvm("lvcreate", "--activate=n", "--zero=n", "--name=rest", "--extents=100%FREE", "ssd")
    expect(30, 0)

    disks.lvm("lvremove", "--force", "ssd/rest")
    expect(69, 39)
    pod.delete()
    expect(39, 39)


def test_a_holder_survives_a_reboot_that_loses_its_group(cluster, disks, agent):
    cluster.wait_allocatable(SSD, 89)
    pod = cluster.run_pod("database", {SSD: 30})
    disks.lvm("vgremove", "ssd")
    cluster.wait_allocatable(SSD, 30)

    cluster.reboot(agent)

    pod.wait_running(restarts=1)
    cluster.wait_allocatable(SSD, 30)


def test_a_new_unit_waits_for_its_holder_even_across_a_restart(cluster, agent):
    cluster.wait_allocatable(SSD, 89)
    pod = cluster.run_pod("database", {SSD: 30})

    agent.reload(pools({"volumeGroup": "ssd", "unit": "10Gi"}))

    wait_until(lambda: (cluster.capacity(SSD), cluster.allocatable(SSD)) == (30, 0))
    cluster.reboot(agent)
    pod.wait_running(restarts=1)
    assert "held as units of 1Gi" in agent.cli("status").stdout
    pod.delete()
    wait_until(lambda: (cluster.capacity(SSD), cluster.allocatable(SSD)) == (9, 8))


def test_a_hundred_thousand_units_reach_the_node(cluster, disks, start_agent):
    disks.create_group("ssd")
    start_agent(pools({"volumeGroup": "ssd", "unit": "1Mi", "reserved": "2396Mi"}), disks.env)
    cluster.wait_allocatable(SSD, 100_000)

    pod = cluster.run_pod("database", {SSD: 500})
    disks.create_volume("ssd", "data", "1000M", pod_uid=pod.uid)

    cluster.wait_allocatable(SSD, 99_500)


def test_a_hung_lvm_keeps_the_list_and_loses_no_pod(cluster, disks, start_agent, tmp_path):
    hang = tmp_path / "hang"
    (tmp_path / "lvm").write_text(
        f'#!/bin/sh\n[ -e {hang} ] && sleep 600\nexec {find_program("lvm")} "$@"\n'
    )
    (tmp_path / "lvm").chmod(0o755)
    disks.create_group("ssd")
    env = {**disks.env, "PATH": f"{tmp_path}:{tool_path()}"}
    agent = start_agent(pools({"volumeGroup": "ssd"}), env)
    cluster.wait_allocatable(SSD, 89)

    hang.touch()
    disks.create_volume("ssd", "backup", "20G")

    pod = cluster.run_pod("database", {SSD: 30})
    agent.wait_log("lvm did not answer")
    assert cluster.allocatable(SSD) == 89
    assert "lvm did not answer" in agent.cli("status").stdout

    cluster.reboot(agent)

    pod.wait_running(restarts=1)
    hang.unlink()
    cluster.wait_allocatable(SSD, 69)


def test_groups_come_grow_break_and_heal_each_alone(disks, start_agent):
    def expect_only_ssd_to_fail(reason):
        wait_healthy(agent, SSD, 0)
        assert reason in agent.cli("status").stdout
        wait_healthy(agent, HDD, 89)

    (only_disk_of_hdd,) = disks.create_group("hdd")
    first, second, spare = (disks.add_disk() for _ in range(3))
    agent = start_agent(pools({"volumeGroup": "ssd"}, {"volumeGroup": "hdd"}), disks.env)
    expect_only_ssd_to_fail("found: hdd")

    disks.lvm("vgcreate", "ssd", first)
    wait_healthy(agent, SSD, 89)
    disks.lvm("vgextend", "ssd", second)
    wait_healthy(agent, SSD, 189)
    disks.lvm("pvchange", "--allocatable=n", second)
    wait_healthy(agent, SSD, 89)

    disks.hide(second)
    expect_only_ssd_to_fail("lost a disk")
    disks.hide()
    wait_healthy(agent, SSD, 89)

    disks.lvm("vgexport", "ssd")
    expect_only_ssd_to_fail("exported")
    disks.lvm("vgimport", "ssd")
    wait_healthy(agent, SSD, 89)

    disks.lvm("vgcreate", "--devices", spare, "ssd", spare)
    expect_only_ssd_to_fail("2 volume groups are named")
    disks.lvm("vgremove", "--devices", spare, "ssd")
    wait_healthy(agent, SSD, 89)

    clone = disks.add_disk(copy_of=first)
    expect_only_ssd_to_fail("seen twice")
    disks.hide(clone)
    wait_healthy(agent, SSD, 89)

    disks.lvm("vgchange", "--yes", "--systemid=elsewhere", "ssd")
    expect_only_ssd_to_fail("another host's system ID")

    disks.destroy(only_disk_of_hdd)
    wait_healthy(agent, HDD, 0)


def test_the_hosts_report_settings_cannot_break_the_scan(disks, start_agent):
    disks.create_group("ssd")
    (disks.directory / "lvmlocal.conf").write_text(
        'log { prefix = "lvm: " command_names = 1 report_command_log = 1 }\n'
        'report { compact_output = 1 prefixes = 1 }\nglobal { units = "h" }\n'
    )

    agent = start_agent(pools({"volumeGroup": "ssd"}), {**disks.env, "LC_ALL": "de_DE.UTF-8"})

    wait_healthy(agent, SSD, 89)
