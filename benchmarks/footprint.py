"""What the whole agent costs by itself: its start, its memory, its idling, and its growth."""

import contextlib
import shutil
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from statistics import median
from typing import Any

from benchmarks.crowd import Crowd, api_server
from benchmarks.figure import Figure, print_figures
from benchmarks.installed import installed
from benchmarks.kubelet import Kubelet, allocation, percentile, time_calls
from benchmarks.race import time_restart
from benchmarks.rig import GPUS, Process, Rig, rig
from tests.support.hardware import DISK, FPGA, GPU
from tests.support.wait import wait_until

RUNS = 11
SLICES = 80
PODS = 250
SETTLE_SECONDS = 3
IDLE_SECONDS = 60  # one whole period of the slowest poll, LVM's
LOADED_CALLS = 10_000
NODE_RESOURCES = {
    "controllers": {"nodeResource": {"enabled": True, "colocation": {"enable": True}}}
}


def measure() -> list[Figure]:
    with rig() as node:
        figures = [_start(node), _memory_alone(node), *_more_devices(node)]
        with api_server(node) as api, closing(Crowd(node, api)) as crowd:
            figures += _more_pods(node, crowd)
            crowd.resize(PODS)
            return [*figures, _memory(node, crowd), *_idle(node, crowd), _loaded(node, crowd)]


@contextlib.contextmanager
def _settled(node: Rig, command: list[Any]) -> Iterator[tuple[Process, Kubelet]]:
    with closing(Kubelet(node.plugin_dir)) as kubelet, node.running(command) as process:
        wait_until(lambda: node.get("/readyz").status == 200, "the agent", interval=0.2)
        time.sleep(SETTLE_SECONDS)
        yield process, kubelet


def _start(node: Rig) -> Figure:
    ours, bare = [], []
    for _ in range(RUNS):
        began = time.perf_counter()
        node.machine.run(installed().with_name("python"), "-c", "import asyncio")
        bare.append(time.perf_counter() - began)
        with (
            closing(Kubelet(node.plugin_dir)) as kubelet,
            node.running(node.agent(SLICES)) as agent,
        ):
            ours.append(kubelet.plugin(GPU).registered_at - agent.started_at)
    detail = f"{median(ours) * 1000:.0f} ms against {median(bare) * 1000:.0f} ms"
    return Figure(
        "From the agent's start to its registration",
        median(ours) / median(bare),
        "times `import asyncio`",
        5,
        detail,
    )


def _memory_alone(node: Rig) -> Figure:
    with _settled(node, node.agent(SLICES)) as (agent, _):
        return Figure("Memory: three plugins, no API access", agent.resident_mib(), "MiB", 60)


def _memory(node: Rig, crowd: Crowd) -> Figure:
    with _settled(node, node.agent(crowd.slices, crowd.config | NODE_RESOURCES)) as (agent, _):
        name = "Memory: three plugins, kubelet's credentials and node resources"
        return Figure(name, agent.resident_mib(), "MiB", 96, f"{PODS} pods, each with a slice")


def _idle(node: Rig, crowd: Crowd) -> Iterator[Figure]:
    for name, config in (
        ("three plugins and the pod informer", crowd.config),
        ("three plugins, kubelet's credentials and node resources", crowd.config | NODE_RESOURCES),
    ):
        with _settled(node, node.agent(crowd.slices, config)) as (agent, _):
            before = agent.cpu_seconds()
            time.sleep(IDLE_SECONDS)
            share = (agent.cpu_seconds() - before) / IDLE_SECONDS * 100
        detail = f"{PODS} pods, `lvm` included, over {IDLE_SECONDS} s"
        yield Figure(f"Idle CPU: {name}", share, "% of a core", 0.3, detail)


def _loaded(node: Rig, crowd: Crowd) -> Figure:
    pools = {"lvm": {"pools": [{"volumeGroup": "ssd", "unit": "1Mi"}]}}
    config = crowd.config | {"plugins": pools}
    with _settled(node, node.agent(crowd.slices, config)) as (agent, kubelet):
        gpus, disks = kubelet.plugin(GPU), node.hardware.disks
        call, request = gpus.method("Allocate"), allocation(next(iter(gpus.next_list()[1])))
        assert len(kubelet.plugin(DISK).next_list()[1]) >= 100_000
        idle = median(time_calls(call, request, 2000))

        def disturb(turn: int) -> None:
            # The same credentials under a new name: the agent connects and lists anew.
            copy = shutil.copy(crowd.config["kubeconfig"], node.root / f"kubeconfig-{turn}")
            node.agent(crowd.slices, config | {"kubeconfig": str(copy)})
            agent.popen.send_signal(signal.SIGHUP)
            disks.create_volume("ssd", f"volume-{turn}", "100M")
            node.get("/metrics")

        lists_before = crowd.pod_lists()
        with _each_second(disturb):
            loaded = time_calls(call, request, LOADED_CALLS)
        relists, updates = crowd.pod_lists() - lists_before, kubelet.plugin(DISK).unread_lists
    assert min(relists, updates) > 1
    p99 = percentile(loaded, 99)
    detail = f"{p99:.1f} ms against {idle:.2f} ms; {relists} relists, {updates} LVM updates"
    name = "Allocate p99 during relists, scrapes and 100,000-unit LVM updates"
    return Figure(name, p99 / idle, "times its idle p50", 20, detail)


@contextlib.contextmanager
def _each_second(action: Callable[[int], None]) -> Iterator[None]:
    over = threading.Event()

    def repeat() -> None:
        began = time.monotonic()
        for turn in range(100):
            if over.wait(began + turn - time.monotonic()):
                return
            action(turn)

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()


def _more_devices(node: Rig) -> list[Figure]:
    def cost(slices: int) -> tuple[float, float]:
        with _settled(node, node.agent(slices)) as (agent, kubelet):
            memory = agent.resident_mib()
            kubelet.close()
            return median(time_restart(node, [GPU, DISK, FPGA]) for _ in range(RUNS)), memory

    return _growth("devices", "new `kubelet.sock` to all three lists", cost, GPUS, 5000)


def _more_pods(node: Rig, crowd: Crowd) -> list[Figure]:
    def cost(pods: int) -> tuple[float, float]:
        crowd.resize(pods)
        with _settled(node, node.agent(crowd.slices, crowd.config)) as (agent, _):
            return agent.cpu_seconds() * 1000, agent.resident_mib()

    return _growth("pods", "CPU from exec until settled", cost, 0, 100)


def _growth(
    what: str, timed: str, cost: Callable[[int], tuple[float, float]], none: int, few: int
) -> list[Figure]:
    (_, base), (time_1, memory_1), (time_10, memory_10) = map(cost, (none, few, few * 10))
    name = f"{few * 10:,} {what} against {few:,}"
    added_1, added_10 = memory_1 - base, memory_10 - base
    return [
        Figure(
            f"{name}: {timed}", time_10 / time_1, "times", 12, f"{time_10:.1f} ms, {time_1:.1f} ms"
        ),
        Figure(
            f"{name}: added memory",
            added_10 / added_1 if added_1 > 0 else float("inf"),
            "times",
            12,
            f"{added_10:.1f} MiB, {added_1:.1f} MiB",
        ),
    ]


if __name__ == "__main__":
    print_figures(measure())
