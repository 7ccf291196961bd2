"""The pods that come and go, with their claims and volumes."""

from collections import Counter
from dataclasses import dataclass, field, replace

from tests.soak import checks
from tests.soak.records import Volume
from tests.soak.storage import POOL, SPACE, UNIT_MIB, XFS_UNITS
from tests.support import dra, volumes
from tests.support.cluster.control_plane import has_dra
from tests.support.cluster.pods import container
from tests.support.hardware import DISK, FPGA, GPU
from tests.support.node_resource import BATCH_CPU, BATCH_MEMORY

PROFILE = "2g.10gb"
MIG = f"nvidia.com/mig-{PROFILE}"
BATCH = {BATCH_CPU: 100, BATCH_MEMORY: "64Mi"}
DEAF_TO_SIGTERM = {
    "script": "trap '' TERM; sleep 2147483647 & wait",
    "spec": {"terminationGracePeriodSeconds": 3},
}
VOLUME_CHANCES = {(): 8, ("scratch",): 5, ("claim",): 3, ("block",): 3, ("xfs",): 1}


@dataclass(frozen=True)
class Shape:
    """What a pod asks for."""

    limits: dict[str, int]
    claimed_gib: int = 0
    """GPU memory, through a ResourceClaim."""
    through_webhook: bool = False
    """It asks for that memory as HAMi's pods do, and the webhook makes the claim."""
    claimed_class: str = ""
    """Instead, it claims one device of this class."""
    volumes: tuple[str, ...] = ()
    batch: bool = False
    scheduled: bool = True
    """Otherwise it names its node, and kubelet alone decides on it. Not if it has a claim."""
    init: bool = False
    restarts: bool = True
    finishes: bool = False
    script: str | None = None
    main: dict = field(default_factory=dict)
    spec: dict = field(default_factory=dict)

    @property
    def request(self):
        """What is in its own ResourceClaim, if it has one."""
        if self.claimed_gib and not self.through_webhook:
            return dra.request(memory=f"{self.claimed_gib}Gi")
        return self.claimed_class and dra.request(device_class=self.claimed_class)


class Workload:
    def __init__(self, cluster, random, selector):
        """The first resident has the node selector ``selector``."""
        self.tenants = {}
        """By name: the pods that have neither ended nor been told to go."""
        self.claimants = set()
        """The names of all pods that have ever had a ResourceClaim."""
        self.counts = Counter()
        self.plain = False
        """Whether all but the residents name their node and ask for devices only, which is fast."""
        self._cluster, self._random = cluster, random
        self._spare = None
        """A claim that has outlived its pod, and waits for the next."""
        first = {GPU: random.randint(1, 2), DISK: 4, FPGA: 1}
        self._residents = [
            Shape(
                first,
                volumes=("scratch",),
                scheduled=False,
                init=True,
                spec={"nodeSelector": selector},
            ),
            Shape({MIG: 1}, volumes=("claim",), init=True),
            Shape({DISK: 1}, 2 * has_dra(), volumes=("block",)),
        ]

    @property
    def resident(self):
        """The pod that goes last. It holds all three resources, in an init container too."""
        return next(iter(self.tenants))

    def volumes(self):
        of_pods = [volume for each in self.tenants.values() for volume in each.volumes]
        return of_pods + ([self._spare] if self._spare else [])

    def move_in(self):
        """Create the pods that stay from one fault to the next."""
        for shape in self._residents:
            self.arrive(shape)

    def draw(self, *, may_finish=False, **fixed):
        """Return a random Shape."""
        random, chance = self._random, self._random.random
        limits = {GPU: random.randint(1, 2), DISK: random.randint(1, 8), FPGA: 1}
        if chance() < 0.4:
            limits = dict(random.sample(sorted(limits.items()), random.randint(1, 2)))
        finishes = may_finish and chance() < 0.4
        restarts = not finishes and chance() < 0.6
        shape = Shape(
            limits, scheduled=False, init=chance() < 0.5, restarts=restarts, finishes=finishes
        )
        if self.plain:
            return replace(shape, **fixed)
        scheduled = fixed.get("scheduled", chance() < 0.6)
        other = {name: count for name, count in limits.items() if name != GPU} or {DISK: 1}
        if (kind := chance()) < 0.2:  # A container can have GPUs of only one kind.
            shape = replace(shape, limits=other | {MIG: 1})
        elif kind < 0.55 and scheduled and has_dra():
            shape = replace(shape, limits=other, claimed_gib=random.randint(1, 2))
        (kinds,) = random.choices(list(VOLUME_CHANCES), list(VOLUME_CHANCES.values()))
        drawn = {"scheduled": scheduled, "volumes": kinds, "batch": scheduled and chance() < 0.25}
        return replace(shape, **drawn | fixed)

    def arrive(self, shape=None):
        """Create a pod and its claims, without waiting for them."""
        shape = shape or self.draw()
        self.counts["created"] += 1
        name = f"pod-{self.counts['created']}"
        own = [self._volume(name, kind) for kind in shape.volumes]
        limits = shape.limits | ({SPACE: 1} if "scratch" in shape.volumes else {})
        if shape.request:
            self._cluster.create(dra.claim_manifest(name, shape.request))
        if shape.request or shape.through_webhook:
            self.claimants.add(name)
        pod = self._cluster.create_pod(name, **self._spec(name, shape, limits, own))
        for volume in own:
            volume.uid = volume.uid or pod.uid
        containers = ["main", "first"] if shape.init else ["main"]
        requests = {(each, key): count for each in containers for key, count in limits.items()}
        self.tenants[name] = checks.Tenant(
            name, pod.uid, requests, shape.restarts, shape.finishes, shape.claimed_gib, own
        )
        self.tenants[name].batch = shape.batch
        return self.tenants[name]

    def visitors(self):
        return list(self.tenants)[len(self._residents) :]

    def thin_out(self, keep=1):
        """Tell all visitors but so many to go, without waiting for them."""
        while len(visitors := self.visitors()) > keep:
            self.remove(self._random.choice(visitors))

    def clear(self):
        for name in list(self.tenants):
            self.remove(name)
        self.set_spare(None)

    def remove(self, name, *, by_force=False, keep_claim=True):
        tenant = self.tenants.pop(name)
        self._cluster.delete("Pod", name, grace=0 if by_force else None)
        if name in self.claimants:
            self._cluster.delete("ResourceClaim", name)
        for volume in tenant.volumes:
            if volume.kind == "scratch":
                continue
            small = volume.units == 1
            if keep_claim and small and volume.record and self._random.random() < 0.4:
                self.set_spare(volume)
            else:
                self._cluster.delete("PersistentVolumeClaim", volume.name)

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

    def note_pressure(self):
        """Return the batch pods, which may be evicted from now on."""
        batch = [each for each in self.tenants.values() if each.batch]
        for tenant in batch:
            tenant.evictable = True
        return batch

    def review(self):
        """Return the pods that ended, as (tenant, fate, status), and those still under way."""
        pods = {pod["metadata"]["name"]: pod for pod in self._cluster.list("Pod", "default")}
        waiting = [f"{name} has not gone" for name in pods.keys() - self.tenants.keys()]
        ended, stranded = [], []
        for tenant in self.tenants.values():
            pod = pods.get(tenant.name)
            status = pod["status"] if pod else {}
            tenant.admitted |= checks.has_containers(status)
            match checks.removal(tenant, pod) or checks.fate(tenant, status):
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
            self.remove(tenant.name)
        return ended, waiting

    def set_spare(self, volume):
        if self._spare:
            self._cluster.delete("PersistentVolumeClaim", self._spare.name)
        self._spare = volume

    def _volume(self, pod, kind):
        if self._spare and self._spare.kind == kind:
            volume, self._spare = self._spare, None
            return volume
        units, of = (XFS_UNITS, "xfs") if kind == "xfs" else (1, POOL)
        volume = Volume(f"{pod}-{kind}", kind, units=units)
        if kind != "scratch":
            mode = "Block" if kind == "block" else "Filesystem"
            claim = volumes.claim(volume.name, f"{units * UNIT_MIB}Mi", of, volumeMode=mode)
            volume.uid = self._cluster.create(claim)["metadata"]["uid"]
        return volume

    def _spec(self, name, shape, limits, own):
        limits = limits | (BATCH if shape.batch else {})
        scratch = {"csi": {"driver": volumes.DRIVER, "volumeAttributes": {"pool": POOL}}}
        main = container("main", limits, "true" if shape.finishes else shape.script, **shape.main)
        main |= {"volumeMounts": [], "volumeDevices": []}
        sources = []
        for each in own:
            source = scratch if each.kind == "scratch" else volumes.from_claim(each.name)
            sources.append({"name": each.kind, **source})
            if each.kind == "block":
                main["volumeDevices"].append({"name": each.kind, "devicePath": each.path})
            else:
                main["volumeMounts"].append({"name": each.kind, "mountPath": each.path})
        scheduled = shape.scheduled or any(each.kind != "scratch" for each in own)
        if shape.through_webhook:
            main["resources"]["limits"]["nvidia.com/gpumem"] = str(shape.claimed_gib * 1024)
        if shape.request:
            main["resources"] |= dra.taking(name)["resources"]
        first = container("first", limits, "true", env=[{"name": "IS_INIT", "value": "1"}])
        return {
            "containers": [main],
            "initContainers": [first] if shape.init else [],
            "volumes": sources,
            "restartPolicy": "Always" if shape.restarts else "Never",
            **({"resourceClaims": dra.using(name)} if shape.request else {}),
            **({} if scheduled else {"nodeName": self._cluster.node_name}),
            **shape.spec,
        }
