"""Whether the container runtime does what the plugins rely on."""

from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from agent.devices.checks import PluginChecks, Seen
from agent.host.container_runtime import Runtime, find_runtime
from agent.manager.findings import Check, Finding

cdi = Check("cdi")


def check_runtime(
    plugins: Mapping[PluginChecks[Any], Seen], proc: Path, version: str
) -> Iterator[Finding]:
    """`version` is as the Node has it, like `containerd://1.7.24`, or empty."""
    find = cache(lambda: find_runtime(proc, version))
    serving = {checks: seen.devices for checks, seen in plugins.items() if seen.devices}
    findings = [each for checks in serving for each in checks.runtime(find, serving[checks])]
    obstacles = [each for each in findings if each.check == "cdi"]
    findings = [each for each in findings if each.check != "cdi"]
    if any(checks.uses_cdi() for checks in serving):
        obstacles[:0] = _cdi_in_runtime(find())
        findings += obstacles or [cdi.ok("nothing stands in the way of CDI devices")]
    if any(each.level != "ok" for each in findings) and (found := find()) and found.replaced:
        yield Check("runtime").warning(
            f"{found.settings} is imported, and in containerd 1 it replaces the whole CRI section "
            f"of {found.replaced}, with any NVIDIA runtime and enable_cdi in it",
            "put all of the CRI plugin's settings into one file, and restart containerd",
        )
    yield from findings


def _cdi_in_runtime(found: Runtime | None) -> Iterator[Finding]:
    if found and found.cdi is False:
        yield cdi.problem(
            f"CDI is off in {found.name}, which then ignores CDI devices",
            f"set enable_cdi = true for the CRI plugin in {found.settings}, and restart it",
        )
    elif found and found.cdi is None:
        yield cdi.warning(
            f"{found.settings} does not switch CDI on, and before containerd 2.0 it is off",
            "set enable_cdi = true for the CRI plugin there, and restart containerd",
        )
