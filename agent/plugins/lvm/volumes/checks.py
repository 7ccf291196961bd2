"""What `doctor` checks on a node that makes volumes."""

from collections.abc import Iterator

from agent.manager.findings import Check, Finding
from agent.plugins.lvm.settings import LvmSettings
from agent.plugins.lvm.tool import find_program
from agent.plugins.lvm.volumes.programs import PACKAGES
from agent.settings.types import Paths

check = Check("volumes")


def checks(settings: LvmSettings, paths: Paths) -> Iterator[Finding]:
    findings = [*_programs()]
    if not (paths.dev / "mapper/control").exists():
        text = "this kernel has no device-mapper, so no volume can be activated"
        findings.append(check.problem(text, "run `modprobe dm_mod`"))
    findings += [
        check.warning(
            f"pool {pool.pool_name!r} does not wipe, so a pod may find another's old data",
            "set `wipe: true`, unless all pods trust each other",
        )
        for pool in settings.pools
        if pool.volumes and not pool.wipe and not pool.thin_pool
    ]
    yield from findings or [check.ok("ext4, xfs and block volumes can be made")]


def _programs() -> Iterator[Finding]:
    absent = {package: name for name, package in PACKAGES.items() if not find_program(name)}
    for package, name in absent.items():
        # xfs is used only where somebody asks for it.
        finding = check.warning if package == "xfsprogs" else check.problem
        yield finding(f"{name} is not on this node", f"install {package}")
