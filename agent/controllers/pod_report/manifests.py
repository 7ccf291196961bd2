"""What `pod_report` needs from the cluster. Kubelet's own credentials have all of it."""

from agent.cluster.kinds import EVENTS, PODS
from agent.cluster.runtime.manifests import WATCH, Requirements, Rule


def requirements() -> Requirements:
    eviction = Rule(PODS, ("create",), subresource="eviction", optional=True)
    events = Rule(EVENTS, ("create", "patch"), optional=True)  # in each pod's own namespace
    return Requirements(rules=(Rule(PODS, WATCH), eviction, events))
