"""What the whole agent costs when it serves a large cluster, and when it measures a full node.

The API server is a stand-in in another process. The local case reads real cgroups, so needs root.
"""

import contextlib
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from agent.controllers.node_resource.local.meter import SAMPLE_SECONDS
from benchmarks.figure import Figure, print_figures
from benchmarks.installed import installed
from benchmarks.pod_cgroups import PodCgroups
from benchmarks.process import cpu_seconds, peak_resident_mib
from benchmarks.stand_in_cluster import is_batch, pod_uid, write_kubeconfig
from tests.support.agent import Agent
from tests.support.machine import Machine
from tests.support.wait import wait_for_value, wait_until

NODES, PODS_PER_NODE = 5000, 30
# The small cases take a second or two, and each ratio divides by their difference.
SMALL_RUNS = 5
LOCAL_PODS = 250
# One whole report interval, with its six samples and its lesson for the predictor.
LOCAL_SECONDS = 60


def measure() -> list[Figure]:
    return [*_cluster_figures(), *_local_figures()]


def _cluster_figures() -> list[Figure]:
    # One node costs what starting costs, which would flatter the ratios.
    base_cpu, base_memory = _typical_first_reconcile(1)
    small_cpu, small_memory = _typical_first_reconcile(NODES // 10)
    cpu, memory = _first_reconcile(NODES)
    size = f"{NODES:,} nodes, {NODES * PODS_PER_NODE:,} pods of 8 KB"
    return [
        Figure("Node resources, first pass: CPU", cpu, "s", 60, size),
        Figure("Node resources, first pass: peak memory", memory, "MiB", 500, size),
        Figure(
            "Ten times the nodes: added CPU",
            (cpu - base_cpu) / (small_cpu - base_cpu),
            "times",
            12,
            f"{cpu - base_cpu:.1f} s against {small_cpu - base_cpu:.2f} s",
        ),
        Figure(
            "Ten times the nodes: added memory",
            (memory - base_memory) / (small_memory - base_memory),
            "times",
            12,
            f"{memory - base_memory:.0f} MiB against {small_memory - base_memory:.0f} MiB",
        ),
    ]


def _typical_first_reconcile(nodes: int) -> tuple[float, float]:
    cpu, memory = zip(*(_first_reconcile(nodes) for _ in range(SMALL_RUNS)), strict=True)
    return statistics.median(cpu), statistics.median(memory)


def _first_reconcile(nodes: int) -> tuple[float, float]:
    with _serving(nodes, PODS_PER_NODE, {"scope": "cluster", "source": "nodeMetric"}) as agent:
        return cpu_seconds(agent.pid), peak_resident_mib(agent.pid)


def _local_figures() -> list[Figure]:
    with _pod_cgroups() as sysfs, _serving(1, LOCAL_PODS, {}, host={"sysfs": sysfs}) as agent:
        unmeasured = agent.metric("device_agent_node_resource_term", term="unmeasured_pods")
        capped = agent.metric("device_agent_node_resource_limited_pods", state="capped")
        assert (unmeasured, capped) == (0, sum(map(is_batch, range(LOCAL_PODS)))), agent.log()
        share = _share_of_a_core(agent)
        detail = f"the whole agent, no device plugins; {LOCAL_PODS} pods, {capped:.0f} capped"
        memory = peak_resident_mib(agent.pid)
        # At 1 % of the node every batch pod is held back, which is the dearer case.
        thresholds = {"enable": True, "cpuSuppressThresholdPercent": 1}
        agent.reload({"controllers": {"nodeResource": {"resourceThreshold": thresholds}}})
        wait_until(lambda: agent.metric("device_agent_qos_batch_cpu_millicores"), timeout=60)
        time.sleep(SAMPLE_SECONDS + 1)  # The restarted controller's first report is not counted.
        added = _share_of_a_core(agent) - share
        return [
            Figure("Node resources, source local: CPU", share, "% of a core", 1, detail),
            Figure("Node resources, source local: memory", memory, "MiB", 96, detail),
            Figure(
                "CPU that `qos` adds to source local", added, "% of a core", 0.5, "all 50 held back"
            ),
        ]


def _share_of_a_core(agent: Agent) -> float:
    before = cpu_seconds(agent.pid)
    time.sleep(LOCAL_SECONDS)
    return 100 * (cpu_seconds(agent.pid) - before) / LOCAL_SECONDS


@contextlib.contextmanager
def _serving(nodes: int, pods: int, settings: dict[str, str], **config: Any) -> Iterator[Agent]:
    """An agent that has given every node its batch resources."""
    with tempfile.TemporaryDirectory() as name, contextlib.closing(Machine()) as machine:
        directory, port = Path(name), machine.free_port()
        url = f"http://127.0.0.1:{port}"
        server = (sys.executable, "-m", "benchmarks.stand_in_cluster", port, nodes, pods)
        machine.spawn(*server, log=directory / "server.log", cwd=Path(__file__).parent.parent)
        wait_until(lambda: machine.http(f"{url}/written").status, "the stand-in API server")
        config |= {
            "nodeName": "node-0",
            "kubeconfig": write_kubeconfig(directory, url),
            "plugins": {plugin: {"enabled": False} for plugin in ("vgpu", "lvm", "fpga")},
            "controllers": {
                "nodeReport": {"enabled": False},
                "nodeResource": {"enabled": True, "colocation": {"enable": True}, **settings},
            },
        }
        with contextlib.closing(Agent(machine, directory, config, command=[installed()])) as agent:
            agent.start()
            wait_for_value(
                lambda: machine.http(f"{url}/written").text, str(nodes), timeout=900, interval=0.2
            )
            yield agent


@contextlib.contextmanager
def _pod_cgroups() -> Iterator[Path]:
    """Yield the sysfs that has them."""
    with tempfile.TemporaryDirectory() as name, contextlib.closing(PodCgroups(Path(name))) as made:
        for index in range(LOCAL_PODS):
            made.add(pod_uid(index), batch=is_batch(index))
        yield Path(name)


if __name__ == "__main__":
    print_figures(measure())
