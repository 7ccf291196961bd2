"""The pods that come and go. They name their node, so kubelet alone decides on them."""

from collections import Counter

from tests.soak import checks
from tests.support.cluster.pods import container
from tests.support.hardware import DISK, FPGA, GPU

STAYING = 3


class Workload:
    def __init__(self, cluster, random, selector):
        """The resident has the node selector ``selector``."""
        self.tenants = {}
        """By name: the pods that have neither ended nor been told to go."""
        self.counts = Counter()
        self._cluster = cluster
        self._random = random
        self._selector = selector

    @property
    def resident(self):
        """The pod that goes last. It holds all three resources, in an init container too."""
        return next(iter(self.tenants))

    def arrive(self, *, may_finish=False):
        """Create a pod without waiting for it: the resident first, then ones of random shapes."""
        chance = self._random.random
        limits = {GPU: self._random.randint(1, 2), DISK: self._random.randint(1, 8), FPGA: 1}
        finishes, restarts, containers = False, True, ["main", "first"]
        if self.tenants:
            if chance() < 0.4:
                some = self._random.sample(sorted(limits.items()), self._random.randint(1, 2))
                limits = dict(some)
            finishes = may_finish and chance() < 0.4
            restarts = not finishes and chance() < 0.6
            containers = ["main", "first"] if chance() < 0.5 else ["main"]
        self.counts["created"] += 1
        pod = self._cluster.create_pod(
            f"pod-{self.counts['created']}",
            limits,
            "true" if finishes else None,
            initContainers=[container(name, limits, "true") for name in containers[1:]],
            restartPolicy="Always" if restarts else "Never",
            nodeName=self._cluster.node_name,
            nodeSelector={} if self.tenants else self._selector,
        )
        requests = {(name, each): count for name in containers for each, count in limits.items()}
        self.tenants[pod.name] = checks.Tenant(pod.name, pod.uid, requests, restarts, finishes)
        return self.tenants[pod.name]

    def thin_out(self, staying=STAYING):
        """Tell pods to go, without waiting for them."""
        while len(self.tenants) > staying:
            self._remove(self._random.choice(list(self.tenants)[1:] or [self.resident]))

    def all_departed(self):
        return len(self._cluster.list("Pod", "default")) == len(self.tenants)

    def live(self, bookings):
        uids = {each.uid for each in self.tenants.values()}
        return [each for each in bookings if each.pod_uid in uids]

    def note_bookings(self, bookings):
        """A pod is admitted once kubelet has booked all that it asks for."""
        for tenant in self.tenants.values():
            booked = {(b.container, b.resource) for b in bookings if b.pod_uid == tenant.uid}
            tenant.admitted |= booked == tenant.requests.keys()

    def note_power_cut(self, at):
        for tenant in self.tenants.values():
            tenant.rebooted_at, tenant.started_at = at, None

    def review(self):
        """Return the pods that ended, as (tenant, fate, status), and those still under way."""
        pods = {pod["metadata"]["name"]: pod for pod in self._cluster.list("Pod", "default")}
        waiting = [f"{name} has not gone" for name in pods.keys() - self.tenants.keys()]
        ended, stranded = [], []
        for tenant in self.tenants.values():
            status = pods[tenant.name]["status"]
            tenant.admitted |= checks.has_containers(status)
            match checks.fate(tenant, status):
                case "running":
                    tenant.started_at, tenant.rebooted_at = checks.running_since(status), 0
                case "starting":
                    waiting.append(f"{tenant.name} is still starting: {status}")
                case "stranded":
                    stranded.append((tenant, "rebooted", status))
                case fate:
                    ended.append((tenant, fate, status))
        if not waiting:  # Until then, word may yet come that kubelet has turned them away.
            ended += stranded
        for tenant, fate, _ in ended:
            self.counts[fate] += 1
            self._remove(tenant.name)
        return ended, waiting

    def _remove(self, name):
        self._cluster.delete("Pod", name)
        del self.tenants[name]
