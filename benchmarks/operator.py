"""The operator on a real API server: how soon it acts on an edit, and how soon one takes over."""

import contextlib
import http.client
import json
import ssl
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.figure import Figure, print_figures
from tests.support.agent import Agent
from tests.support.cluster.control_plane import ControlPlane
from tests.support.operator import (
    LEASE,
    NAMESPACE,
    apply_manifests,
    operator_config,
    operator_kubeconfig,
)

WARM_UP, EDITS, TAKEOVERS = 20, 200, 3
OBJECT = {
    "apiVersion": "deviceplugin.intel.com/v1",
    "kind": "GpuDevicePlugin",
    "metadata": {"name": "bench"},
    "spec": {},
}


def measure() -> list[Figure]:
    with contextlib.ExitStack() as stack:

        def directory() -> Path:
            return Path(stack.enter_context(tempfile.TemporaryDirectory()))

        api = ControlPlane(directory())
        stack.callback(api.down)
        config = operator_config(operator_kubeconfig(api))
        agents = [
            stack.enter_context(contextlib.closing(Agent(api.machine, directory(), config)))
            for _ in range(2)
        ]
        api.up()
        apply_manifests(api, agents[0])
        agents[0].start().wait_readyz()
        return [
            _edits(api),
            _takeovers(agents, "a stop", Agent.stop, at_most=5),
            _takeovers(agents, "a kill", Agent.kill, at_most=30),
        ]


def _edits(api: ControlPlane) -> Figure:
    writes, arrivals = zip(*_time_edits(api)[WARM_UP:], strict=True)
    write, arrival = statistics.median(writes), statistics.median(arrivals)
    detail = f"{arrival * 1e3:.1f} ms against {write * 1e3:.1f} ms, medians of {EDITS}"
    name = "Operator: from an edit to its DaemonSet ÷ one API write"
    return Figure(name, arrival / write, "times", at_most=5, detail=detail)


def _takeovers(
    agents: list[Agent], cause: str, end: Callable[[Agent], object], at_most: float
) -> Figure:
    """The two agents take turns. Before and after each turn, only the leader runs."""
    times = []
    for _ in range(TAKEOVERS):
        standby, leader = sorted(agents, key=Agent.is_running)
        standby.start().wait_readyz()
        leaders = [each.metric("device_agent_leader", lease=LEASE) for each in (leader, standby)]
        assert leaders == [1, 0], f"the first agent alone must lead: {leaders}"
        began = time.perf_counter()
        end(leader)
        standby.wait_metric("device_agent_leader", 1, lease=LEASE, timeout=120)
        times.append(time.perf_counter() - began)
    name = f"Operator: from {cause} of the leader until another leads"
    return Figure(name, max(times), "s", at_most, f"the slowest of {TAKEOVERS}")


def _time_edits(api: ControlPlane) -> list[tuple[float, float]]:
    """From sending each edit: the seconds until its answer, and until a watch sees the change."""
    editor, watcher = _connect(api), _connect(api)
    watcher.request(
        "GET", api.path_of("DaemonSet", "", NAMESPACE) + "?watch=true&resourceVersion=0"
    )
    events = watcher.getresponse()
    assert events.status == 200, events.read()
    api.create(OBJECT)
    path = api.path_of("GpuDevicePlugin", "bench")
    times = []
    for level in range(1, WARM_UP + EDITS + 1):
        began = time.perf_counter()
        patch = json.dumps({"spec": {"logLevel": level}}).encode()
        editor.request("PATCH", path, patch, {"Content-Type": "application/merge-patch+json"})
        editor.getresponse().read()
        answered = time.perf_counter()
        while f'"-v","{level}"'.encode() not in next(events):
            pass
        times.append((answered - began, time.perf_counter() - began))
    editor.close()
    watcher.close()
    return times


def _connect(api: ControlPlane) -> http.client.HTTPSConnection:
    """A connection that stays open: a handshake in each write would flatter the ratio."""
    tls = ssl.create_default_context(cafile=api.authority.certificate)
    tls.load_cert_chain(api.authority.client("bench", ["system:masters"]))
    return http.client.HTTPSConnection(api.url.removeprefix("https://"), context=tls, timeout=30)


if __name__ == "__main__":
    print_figures(measure())
