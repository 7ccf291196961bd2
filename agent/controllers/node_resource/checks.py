"""What `doctor` checks for node resources: that the pods' cgroups can be found."""

from collections.abc import Iterator

from agent.controllers.node_resource.local import cgroups
from agent.controllers.node_resource.settings import NodeResourceSettings
from agent.errors import AgentError, describe
from agent.manager.findings import Check, Finding
from agent.settings.types import Paths

check = Check("cgroups")


def checks(settings: NodeResourceSettings, paths: Paths) -> Iterator[Finding]:
    if settings.source != "local":
        return
    try:
        layout = cgroups.detect(paths.sysfs, settings.cgroup_root)
    except (AgentError, OSError) as error:
        yield check.problem(describe(error))
    else:
        yield check.ok(f"kubelet's pods are found: {layout}")
