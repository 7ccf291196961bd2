"""What `node_report` needs from the cluster. Kubelet's own credentials have all of it."""

from agent.cluster.kinds import NODES, PODS
from agent.cluster.runtime.manifests import WATCH, Requirements, Rule, event_rule
from agent.controllers.node_report.settings import NodeReportSettings


def requirements(settings: NodeReportSettings) -> Requirements:
    if not settings.enabled:
        return Requirements()
    # Labels travel in the patch of the status, so the Node's spec stays out of our reach.
    status = Rule(NODES, ("patch",), subresource="status")
    reading = Rule(NODES, WATCH), Rule(NODES, ("get",)), Rule(PODS, WATCH)
    return Requirements(rules=(*reading, status, event_rule()))
