import pytest

from agent.config import Config, load_config
from agent.plugins.fpga import starter as fpga
from agent.plugins.lvm import starter as lvm
from agent.plugins.lvm.groups import Volume, VolumeGroup
from agent.plugins.vgpu import starter as vgpu
from agent.plugins.vgpu.pci import nvidia_gpus
from agent.service.first_config import POD_RESOURCES_SOCKETS, render_first_config


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "config.yaml").write_text(text)
        return load_config(tmp_path / "config.yaml")

    return load


def first_config(groups=(), pod_resources_socket=None):
    sections = {
        "vgpu": vgpu.section_for(0),
        "lvm": lvm.section_for(groups),
        "fpga": fpga.section_for(0),
    }
    return render_first_config(sections, pod_resources_socket)


def group(name, *, used=False):
    volumes = (Volume(name="root", size=2**30),) if used else ()
    return VolumeGroup(name=name, size=2**37, free=2**36, volumes=volumes)


def test_a_bare_host_gets_the_defaults(load):
    assert load(first_config()) == Config()


@pytest.mark.parametrize(
    ("groups", "offered"),
    [
        pytest.param([group("ssd")], ["ssd"], id="an-empty-group-is-offered"),
        pytest.param([group("system", used=True)], [], id="one-in-use-is-the-owners-choice"),
        pytest.param([group("carina-vg", used=True)], ["carina-vg"], id="carinas-is-taken-over"),
        pytest.param([group("null"), group("010")], ["null", "010"], id="names-stay-text"),
        pytest.param([group("a+b")], [], id="a-name-that-kubelet-refuses"),
        pytest.param([group("ssd"), group("ssd")], ["ssd"], id="a-name-is-listed-once"),
    ],
)
def test_pools(load, groups, offered):
    text = first_config(groups=tuple(groups))
    assert [pool.volume_group for pool in load(text).plugins.lvm.pools] == offered
    assert all(each.name in text for each in groups)


def test_removing_the_comment_sign_offers_a_group(load):
    text = first_config(groups=(group("ssd"), group("system", used=True)))
    assert len(load(text.replace("# - ", "- ")).plugins.lvm.pools) == 2


def test_another_kubelet_root_is_written_down(load):
    socket = POD_RESOURCES_SOCKETS[0]
    config = load(first_config(pod_resources_socket=socket))
    assert config.kubelet.pod_resources_socket == socket


def test_only_nvidias_gpus_that_the_host_keeps_are_counted(tmp_path):
    devices = {
        "gpu": ("0x10de", "0x030200", "nvidia"),
        "its-audio": ("0x10de", "0x040300", "snd"),
        "for-a-vm": ("0x10de", "0x030000", "vfio-pci"),
        "console": ("0x1a03", "0x030000", "ast"),
    }
    for name, (vendor, kind, driver) in devices.items():
        device = tmp_path / "bus/pci/devices" / name
        device.mkdir(parents=True)
        (device / "vendor").write_text(f"{vendor}\n")
        (device / "class").write_text(f"{kind}\n")
        (device / "driver").symlink_to(f"../../drivers/{driver}")
    assert nvidia_gpus(tmp_path) == ["gpu"]
