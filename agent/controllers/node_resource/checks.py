"""What `doctor` checks for node resources: the pods' cgroups, and that batch is only lent."""

from collections.abc import Iterator

from agent.controllers.node_resource import names
from agent.controllers.node_resource.local import cgroups
from agent.controllers.node_resource.settings import NodeResourceSettings
from agent.errors import AgentError, describe
from agent.manager.findings import Check, Finding
from agent.settings.types import Paths

check = Check("cgroups")
qos = Check("qos")

NEVER_TAKEN_BACK = "batch is on sale, and nothing takes it back when the main workload needs it"


def checks(settings: NodeResourceSettings, paths: Paths) -> Iterator[Finding]:
    if settings.source != "local":
        return
    try:
        layout = cgroups.detect(paths.sysfs, settings.cgroup_root)
    except (AgentError, OSError) as error:
        yield check.problem(describe(error))
    else:
        yield check.ok(f"kubelet's pods are found: {layout}")
    # Whether the ConfigMap's thresholds are on, only the running agent knows.
    may_sell = settings.colocation is None or settings.colocation.enable
    has_batch = names.BATCH in names.enabled_plugins(settings.plugins)
    if may_sell and has_batch and not settings.may_reclaim:
        yield qos.warning(NEVER_TAKEN_BACK, "set controllers.nodeResource.resourceThreshold.enable")
