"""What `allocations` needs from the cluster. Kubelet's own credentials have it already."""

from agent.cluster.kinds import PODS
from agent.cluster.manifests import WATCH, Needs, Rule


def needs() -> Needs:
    return Needs(rules=(Rule(PODS, WATCH),))
