"""The lvm commands that change a volume. Each blocks, and checks nothing: see `rules`."""

from pathlib import Path

from agent.plugins.lvm.groups import OWNER_TAG, Volume
from agent.plugins.lvm.volumes.programs import run
from agent.plugins.lvm.volumes.rules import Handle


def device_of(handle: Handle) -> Path:
    return Path("/dev", *handle)


def create(group: str, volume: Volume) -> None:
    """The tags come in the same command, so that no volume of ours is ever without them."""
    if volume.thin_pool:
        space = [f"--virtualsize={volume.size}b", f"--thinpool={volume.thin_pool}"]
    else:
        space = [f"--size={volume.size}b", "--zero=n"]
    tags = [f"--addtag={tag}" for tag in (*volume.tags, *(OWNER_TAG + u for u in volume.owners))]
    run("lvm", "lvcreate", "--activate=n", f"--name={volume.name}", *space, *tags, group)


def extend(handle: Handle, size: int) -> None:
    run("lvm", "lvextend", f"--size={size}b", handle)


def refresh(handle: Handle) -> None:
    """Bring the kernel in line with the metadata, as after an lvextend that was cut short."""
    run("lvm", "lvchange", "--refresh", handle)


def activate(handle: Handle) -> None:
    run("lvm", "lvchange", "--activate=y", "--ignoreactivationskip", handle)


def deactivate(handle: Handle) -> None:
    """Fails while anybody has the volume open, which no other test can tell."""
    run("lvm", "lvchange", "--activate=n", handle)


def add_tag(handle: Handle, tag: str) -> None:
    run("lvm", "lvchange", f"--addtag={tag}", handle)


def drop_tag(handle: Handle, tag: str) -> None:
    run("lvm", "lvchange", f"--deltag={tag}", handle)


def remove(handle: Handle) -> None:
    run("lvm", "lvremove", "--yes", handle)
