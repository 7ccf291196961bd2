"""What `allocations` needs from the cluster. Kubelet's own credentials have it already."""

from agent.cluster.kinds import PODS
from agent.cluster.runtime.manifests import WATCH, Requirements, Rule


def requirements() -> Requirements:
    return Requirements(rules=(Rule(PODS, WATCH),))
