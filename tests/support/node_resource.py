"""Objects and files for tests of the node-resource controller."""

import json
import os
import time
from datetime import UTC, datetime

import msgspec

from agent.cluster.records import Node, Pod
from agent.controllers.node_resource import objects
from agent.controllers.node_resource.model import Inputs
from agent.controllers.node_resource.pod_facts import pod_facts
from agent.controllers.node_resource.strategy import read_colocation, strategy_for
from agent.settings.types import Paths

BATCH_CPU, BATCH_MEMORY = "kubernetes.io/batch-cpu", "kubernetes.io/batch-memory"
MID_CPU, MID_MEMORY = "kubernetes.io/mid-cpu", "kubernetes.io/mid-memory"
KOORD = "node.koordinator.sh/"
NOW = 1_800_000_000


def iso(seconds):
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def node(name="node-1", *, labels=None, annotations=None, published=None):
    """A Node of 100 cores and 100 GB."""
    resources = {"cpu": "100", "memory": "100G"} | {k: str(v) for k, v in (published or {}).items()}
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": labels or {}, "annotations": annotations or {}},
        "status": {"capacity": resources, "allocatable": resources},
    }


def container(requests=None, limits=None, name="main", **fields):
    resources = {"requests": requests or limits or {}, "limits": limits or {}}
    return {"name": name, "image": "pause", "resources": resources, **fields}


def pod(name, requests=None, limits=None, *, metadata=None, status=None, **spec):
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": "default", **(metadata or {})},
        "spec": {"nodeName": "node-1", "containers": [container(requests, limits)], **spec},
        "status": {"phase": "Running", **(status or {})},
    }


def node_metric(name="node-1", *, at=None, system="0", pods=(), **status):
    """`pods` are (name, cores, priority)."""
    used = {"resources": {"cpu": system, "memory": "0"}}
    return {
        "apiVersion": "slo.koordinator.sh/v1alpha1",
        "kind": "NodeMetric",
        "metadata": {"name": name},
        "status": {
            "updateTime": iso(at or time.time()),
            "nodeMetric": {"systemUsage": used, "nodeUsage": used},
            "podsMetric": [
                {
                    "namespace": "default",
                    "name": pod_name,
                    "priority": priority,
                    "podUsage": {"resources": {"cpu": cores}},
                }
                for pod_name, cores, priority in pods
            ],
            **status,
        },
    }


def device(name="node-1", *, gpus=0, rdma=0, broken=0, labels=None):
    card = {"type": "gpu", "resources": {"koordinator.sh/gpu-core": "100"}}
    entries = [card | {"health": True}] * gpus + [card | {"health": False}] * broken
    return {
        "apiVersion": "scheduling.koordinator.sh/v1alpha1",
        "kind": "Device",
        "metadata": {"name": name, "labels": labels or {}},
        "spec": {"devices": entries + [{"type": "rdma", "health": True}] * rdma},
    }


def topology(*cores):
    """A NUMA zone for each number of cores, with 50 GB."""

    def zone(number, cpu):
        amounts = {"cpu": cpu, "memory": "50G"}
        resources = [
            {"name": name, "capacity": "1P", "allocatable": amount, "available": "0"}
            for name, amount in amounts.items()
        ]
        return {"name": f"node-{number}", "type": "Node", "resources": resources}

    return {
        "apiVersion": "topology.node.k8s.io/v1alpha1",
        "kind": "NodeResourceTopology",
        "metadata": {"name": "node-1"},
        "zones": [zone(*each) for each in enumerate(cores)],
    }


def facts_of_node(manifest):
    return objects.node_facts(msgspec.convert(manifest, Node))


def record_of_pod(manifest):
    return msgspec.convert(manifest, Pod)


def inputs(stored=None, pods=(), metric=None, device=None, *, config=None, now=NOW, **more):
    """What the controller makes of these API objects."""
    facts = facts_of_node(stored or node())
    colocation = read_colocation(json.dumps({"enable": True} if config is None else config))
    usage = objects.NoUsage("no NodeMetric")
    if metric:
        usage = objects.metric_facts(msgspec.convert(metric, objects.NodeMetric)).usage
    if device:
        more["device"] = objects.device_facts(msgspec.convert(device, objects.Device))
    every_pod = [pod_facts(record_of_pod(each)) for each in pods]
    return Inputs(
        now=now,
        node=facts,
        pods=[each for each in every_pod if each.live and each.node == facts.name],
        strategy=strategy_for(colocation, facts.labels, facts.annotations),
        **{"usage": usage, **more},
    )


def paths_under(root):
    """Paths in which all is a directory under `root`."""
    return Paths(**{name: root / name for name in Paths.__struct_fields__})


class Host:
    """Plain files in the shape of /proc and /sys/fs/cgroup, on a node of 64 GiB."""

    def __init__(self, root, *, unified=True):
        self.paths = paths_under(root)
        self.unified = unified
        self.mount = self.paths.sysfs / "fs/cgroup"
        self.mount.mkdir(parents=True)
        self.paths.proc.mkdir()
        if unified:
            (self.mount / "cgroup.controllers").write_text("cpu memory\n")
        self.set_node(0, 0)

    def set_node(self, cpu_seconds, memory, page_cache=0):
        # Spread over the five busy columns; idle, iowait and steal are large, and must not count.
        fifth = round(cpu_seconds * os.sysconf("SC_CLK_TCK") / 5)
        idle = fifth * 7
        (self.paths.proc / "stat").write_text(
            f"cpu  {fifth} {fifth} {fifth} {idle} {idle} {fifth} {fifth} {idle} 0 0\ncpu0 1 2 3\n"
        )
        total = 64 * 2**20
        available = total - memory // 1024
        (self.paths.proc / "meminfo").write_text(
            f"MemTotal:   {total} kB\nMemFree:    {available - page_cache // 1024} kB\n"
            f"MemAvailable:   {available} kB\n"
        )

    def set_cgroup(self, path, cpu_seconds=0, memory=0, page_cache=0):
        """Make the cgroup, with no limits, or move its counters on."""
        figures = {
            "inactive_anon": memory // 2,
            "active_anon": memory // 4,
            "inactive_file": page_cache // 2,
            "active_file": page_cache // 2,
            "unevictable": memory // 4,
        }
        stat = "".join(f"{name} {value}\n" for name, value in figures.items())
        if self.unified:
            counters = {"cpu.stat": f"usage_usec {cpu_seconds * 10**6}\n", "memory.stat": stat}
            limits = {"cpu.max": "max 100000\n", "memory.max": "max\n"}
        else:
            own = "".join(f"{name} 0\n" for name in figures)
            totals = "".join(f"total_{line}\n" for line in stat.splitlines())
            counters = {"cpuacct.usage": f"{cpu_seconds * 10**9}\n", "memory.stat": own + totals}
            limits = {
                "cpu.cfs_quota_us": "-1\n",
                "cpu.cfs_period_us": "100000\n",
                "memory.limit_in_bytes": "9223372036854771712\n",
            }
        for name, text in (limits | counters).items():
            file = self.file(path, name)
            file.parent.mkdir(parents=True, exist_ok=True)
            if name in counters or not file.exists():
                file.write_text(text)

    def file(self, path, name):
        return self.mount / ("" if self.unified else name.partition(".")[0]) / path / name
