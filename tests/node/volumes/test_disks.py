"""What a node does to its disks, for each order and each call of kubelet."""

import os
from pathlib import Path

import pytest
from grpclib.const import Status
from grpclib.exceptions import GRPCError

from agent.kubelet.api.csi import v1 as csi
from tests.node.volumes.rig import PATIENCE, name_in, new_volume
from tests.support.agent import COMMAND
from tests.support.volumes import MIB
from tests.support.wait import wait_for_value

BLANK = "device-agent.blank"
RAID_MAGIC = bytes.fromhex("fc4e2ba901000000")


def mounts_at(path):
    return [line for line in Path("/proc/mounts").read_text().splitlines() if f" {path} " in line]


def refusal(call, *arguments, **options):
    with pytest.raises(GRPCError) as caught:
        call(*arguments, **options)
    return caught.value.message


def test_no_pod_sees_what_another_has_written(node, group):
    node.start()
    first = node.make()
    device = node.publish(first, block=True)
    node.publish(first, block=True)
    assert len(mounts_at(device)) == 1
    with device.open("wb") as file:
        file.write(b"secret!\n" * (8 * MIB))
    usage = node.call("node_get_volume_stats", csi.NodeGetVolumeStatsRequest(first, str(device)))
    assert [each.total for each in usage.usage] == [64 * MIB]
    node.unpublish(first)
    node.unpublish(first)
    assert not device.exists()
    assert group.holds("secret!")

    node.remove(first)

    assert node.publish(node.make(), block=True).read_bytes() == bytes(64 * MIB)


def test_only_the_tag_permits_formatting(node, group):
    node.start()
    handle = node.make(1 + 32 * MIB)
    assert group.volumes()[name_in(handle)][0] == 36 * MIB
    with group.device(name_in(handle)).open("r+b") as device:
        device.seek(4096)
        device.write(RAID_MAGIC)

    target = node.publish(handle, mount_flags=["noexec"])

    assert target.stat().st_mode & 0o7777 == 0o777
    assert BLANK not in group.volumes()[name_in(handle)][1]
    (target / "rows").write_text("precious")
    reader = node.publish(handle, "reader", readonly=True, mount_flags=["noexec"])
    assert (reader / "rows").read_text() == "precious"
    assert os.statvfs(reader).f_flag & (os.ST_RDONLY | os.ST_NOEXEC) == os.ST_RDONLY | os.ST_NOEXEC
    (target / "more").touch()
    node.unpublish(handle, "reader")

    with (target / "rows").open():
        assert "busy" in refusal(node.unpublish, handle)
    node.unpublish(handle)
    assert "mount failed" in refusal(node.publish, handle, fs_type="xfs")
    with group.device(name_in(handle)).open("r+b") as device:
        device.write(bytes(4096))  # no probe would find a file system now
    assert "mount failed" in refusal(node.publish, handle)
    assert group.holds("precious")

    (target / "stray").touch()
    assert "not empty" in refusal(node.unpublish, handle)
    assert (target / "stray").exists()


def test_what_is_not_ours_or_not_certain_is_left_alone(node, group):
    group.disks.create_volume(group.name, "theirs", "32M")
    theirs, absent = f"{group.name}/theirs", f"{group.name}/pvc-1"
    node.start()
    used, unused = node.make(), new_volume()
    node.order(verb="make", volumes=[unused])
    (node.publish(used) / "rows").write_text("precious")
    before = group.volumes()

    assert "not a volume of ours" in refusal(node.publish, theirs, "other")
    assert "not a volume of ours" in node.order(verb="remove", handle=theirs)["reason"]
    assert "not a volume of ours" in node.order(verb="grow", handle=theirs, size=2**30)["reason"]
    assert "no empty volume is made" in refusal(node.publish, absent, "other")
    assert "in use" in node.order(verb="remove", handle=used)["reason"]
    assert node.order(verb="remove", handle="nowhere/pvc-1")["state"] == "waiting"
    assert node.order(verb="remove", handle=absent) == {"state": "done"}
    node.unpublish(used)
    for name in (name_in(used), "theirs"):
        assert node.order(verb="discard", volumes=[new_volume(name=name)]) == {"state": "done"}
    assert group.volumes() == before

    assert node.order(verb="discard", volumes=[unused]) == {"state": "done"}
    assert group.volumes().keys() == {"theirs", name_in(used)}
    assert (node.publish(used) / "rows").read_text() == "precious"

    lost = group.disks.add_disk("64M")
    group.disks.lvm("vgextend", group.name, lost)
    group.disks.hide(lost)
    assert "lost a disk" in node.order(verb="remove", handle=absent)["reason"]
    wait_for_value(node.free, 0, timeout=PATIENCE)


def test_a_group_that_is_no_pool_here_may_be_another_nodes(node, group):
    group.disks.create_group("shared", "64M")
    unused = new_volume()
    tags = {
        "doomed": ["device-agent.doomed"],
        "abandoned": ["device-agent.scratch", "pod=gone"],
        unused["name"]: [BLANK],
    }
    for name in ("shared", group.name):
        for volume, more in tags.items():
            options = [f"--addtag={tag}" for tag in ("device-agent", *more)]
            group.disks.lvm("lvcreate", "-an", "-Zn", "-L4M", f"-n{volume}", *options, name)
    before = group.disks.lvm("vgs", "-ovg_seqno", "shared").stdout

    node.start()

    for _ in range(2):
        assert node.order(verb="discard", volumes=[unused]) == {"state": "done"}
    wait_for_value(group.volumes, {}, timeout=PATIENCE, interval=0.3)
    assert group.disks.lvm("vgs", "-ovg_seqno", "shared").stdout == before


def test_a_removal_that_is_held_up_says_why_and_ends_later(node, group):
    node.start()
    name = name_in(handle := node.make())
    node.publish(handle)
    node.unpublish(handle)
    holder = os.open(group.device(name), os.O_RDONLY | os.O_EXCL)
    try:
        group.lvm("lvchange", "--addtag=device-agent.doomed", handle)
        node.agent.wait_metric("device_agent_volume_removals_blocked", 1, timeout=PATIENCE)
        assert f"cannot remove {handle}" in node.agent.cli("status").stdout
        assert node.free() == (2044 - 64) * MIB
    finally:
        os.close(holder)
    assert "being removed" in refusal(node.publish, handle)
    node.remove(handle)
    wait_for_value(node.free, 2044 * MIB, timeout=PATIENCE)


def test_bad_orders_and_calls_are_refused_with_the_remedy(node, group):
    node.start()
    for volumes, remedy in (
        ([new_volume(name="--help")], "not the name of a claim's volume"),
        ([new_volume(claim="a/b,device-agent.doomed")], "not a claim's namespace and name"),
        ([new_volume(pool="hdd; reboot")], "name one of ssd"),
        ([new_volume(2**70)], "ask for less"),
        ([new_volume(1024 * MIB), new_volume(1024 * MIB)], "2Gi is needed"),
    ):
        answer = node.order(verb="make", volumes=volumes)
        assert (answer["state"], remedy in answer["reason"]) == ("refused", True), answer
    assert "not a volume's handle" in node.order(verb="remove", handle=group.name)["reason"]
    assert "upgrade this agent" in node.order(verb="snapshot")["reason"]
    node.agent.cli("cordon", "ssd")
    wait_for_value(node.free, 0, timeout=PATIENCE)
    assert "cordoned" in node.order(verb="make", volumes=[new_volume()])["reason"]
    assert group.volumes() == {}
    node.agent.cli("uncordon", "ssd")

    handle = node.make()
    assert "use ext4 or xfs" in refusal(node.publish, handle, fs_type="../../bin/true")
    assert "out of mountOptions" in refusal(node.publish, handle, mount_flags=["noatime,bind"])
    assert "not a volume's handle" in refusal(node.publish, "../../etc")
    assert "mount failed" in refusal(node.publish, handle, mount_flags=["$(touch pwned) --fake"])
    assert "through its claim" in refusal(node.expand, handle, 128 * MIB)
    for request in (csi.NodePublishVolumeRequest(handle, "/x"), csi.NodePublishVolumeRequest()):
        with pytest.raises(GRPCError) as caught:
            node.call("node_publish_volume", request)
        assert caught.value.status is Status.INVALID_ARGUMENT


def test_a_mount_that_kubelet_cannot_see_fails(node):
    node.agent.command = ("unshare", "--mount", COMMAND)
    node.start()
    assert "would write to the root disk" in refusal(node.publish, node.make())
    assert "a mount namespace of its own" in node.agent.cli("status").stdout


def test_a_reload_switches_volumes_on_and_publishing_needs_no_api_server(api, node, group):
    node.agent.configure(group.config(volumes=False))
    node.agent.start().reload(group.config())
    handle = node.make()
    node.agent.reload(group.config(reserved="1Gi"))
    wait_for_value(node.free, (1020 - 64) * MIB, timeout=PATIENCE)
    api.pause("apiserver")
    node.agent.kill()
    node.start()
    assert mounts_at(node.publish(handle))
    node.unpublish(handle)
    api.resume("apiserver")


def test_doctor_names_what_volumes_lack(node, group):
    node.start()
    node.make()
    said = node.agent.cli("doctor", check=False).stdout
    assert ("kubelet.rootDir" in said, "lacks the CSIDriver" in said) == (True, True)
    assert "mount namespace" not in said
    node.api.apply(node.agent.cli("manifests").stdout)
    node.agent.stop()
    assert "volume-report" in node.agent.cli("unpublish").stdout
    assert node.free() is None
    node.agent.configure(group.config(wipe=False))
    said = node.agent.cli("doctor", check=False).stdout
    assert ("another's old data" in said, "lacks the CSIDriver" in said) == (True, False)
    node.agent.configure(group.config(volumes=False))
    assert "cannot mount or release" in node.agent.cli("doctor", check=False).stdout
