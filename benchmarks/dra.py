"""The DRA front end against a real API server, with kubelet's credentials. Needs no root."""

import asyncio
import contextlib
import os
import re
import tempfile
import time
import uuid
from pathlib import Path
from statistics import median

import grpc

from agent.cluster.client import Client, connect
from agent.cluster.kinds import RESOURCE_CLAIMS, RESOURCE_SLICES
from agent.host.files import write_atomically
from agent.kubelet.api.k8s.io.kubelet.pkg.apis.dra import v1
from benchmarks import process
from benchmarks.figure import Figure, print_figures
from benchmarks.installed import installed
from tests.support import dra
from tests.support.agent import Agent
from tests.support.cluster.control_plane import ControlPlane
from tests.support.nvml import StandInNvml, write_limit_library

GPUS = 8
CLAIMS, ROUNDS = 32, 5
XIDS = 21
PAUSE_SECONDS = 0.2  # between events, so that each finds the agent idle
SETTLED_SECONDS = 30
SERVICE = "/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin"
# The catalog needs only the name of the state file, from `controllers.claims.names`.
DRA_MODULE = re.compile(
    r"agent\.(?:kubelet\.(?:dra|api\.k8s|api\.v1alpha1)|devices\.claims|plugins\.\w+\.claim"
    r"|controllers\.(?:claims\.(?!names)|resource_slices))"
)


def measure() -> list[Figure]:
    with tempfile.TemporaryDirectory(dir="/tmp") as name, contextlib.ExitStack() as stack:
        root = Path(name)
        for directory in ("api", "agent"):
            (root / directory).mkdir()
        api = ControlPlane(root / "api")
        stack.callback(api.down)
        api.up()
        dra.add_node(api)
        nvml, kubeconfig = StandInNvml(root / "nvml", GPUS), api.node_kubeconfig()
        config = dra.vgpu(limitLibrary=write_limit_library(root / "libvgpu.so"))
        config |= {"kubeconfig": kubeconfig, "nodeName": api.node_name}
        env = nvml.env | {"PYTHONPROFILEIMPORTTIME": "1"}
        agent = Agent(api.machine, root / "agent", config, env, command=[installed()])
        stack.callback(agent.close)
        figures = _memory(api, agent.start(), nvml)
        return figures + asyncio.run(_timings(api, agent, nvml, kubeconfig))


def _memory(api: ControlPlane, agent: Agent, nvml: StandInNvml) -> list[Figure]:
    agent.wait_log("credentials found", timeout=120)
    time.sleep(5)
    off, modules = process.resident_mib(agent.pid), len(DRA_MODULE.findall(agent.log()))
    agent.reload(dra.vgpu(frontEnd="dra"))
    dra.KubeletCalls(agent).register()
    dra.wait_offered(api, nvml.uuids)
    on, then = process.resident_mib(agent.pid), len(DRA_MODULE.findall(agent.log()))
    return [
        Figure("DRA switched off: its modules in memory", modules, "", 0, f"{then} when it is on"),
        Figure("DRA switched on: added memory", on - off, "MiB", detail=f"to {off:.1f} MiB"),
    ]


async def _timings(
    api: ControlPlane, agent: Agent, nvml: StandInNvml, kubeconfig: Path
) -> list[Figure]:
    async with connect(kubeconfig) as client:
        return [
            await _prepare(api, agent, nvml, client),
            await _settled(api),
            await _xid(api, agent, nvml, client),
        ]


async def _prepare(api: ControlPlane, agent: Agent, nvml: StandInNvml, client: Client) -> Figure:
    claims = []
    for n in range(CLAIMS):
        share = {"shareID": str(uuid.uuid4()), "consumedCapacity": {"memory": "1Gi", "cores": "5"}}
        claims.append(dra.allocate(api, f"c{n}", {"device": nvml.uuids[n % GPUS].lower(), **share}))
    await asyncio.sleep(2)
    prepares, reads, writes = [], [], []
    with grpc.insecure_channel(f"unix:{dra.KubeletCalls(agent).socket}") as channel:
        prepare = channel.unary_unary(f"{SERVICE}/NodePrepareResources")
        for _ in range(ROUNDS):
            everything = bytes(v1.NodeUnprepareResourcesRequest(claims))
            channel.unary_unary(f"{SERVICE}/NodeUnprepareResources")(everything)
            for claim in claims:
                asked = bytes(v1.NodePrepareResourcesRequest([claim]))
                await asyncio.sleep(PAUSE_SECONDS / 4)
                began = time.perf_counter()
                answer = prepare(asked)
                prepares.append(time.perf_counter() - began)
                assert v1.NodePrepareResourcesResponse().parse(answer).claims[claim.uid].devices
                await asyncio.sleep(PAUSE_SECONDS / 4)
                began = time.perf_counter()
                await client.get(RESOURCE_CLAIMS, claim.name, namespace=claim.namespace)
                reads.append(time.perf_counter() - began)
                began = time.perf_counter()
                write_atomically(agent.directory / "state/probe", os.urandom(2048))
                writes.append(time.perf_counter() - began)
    ours, read, write = (1000 * median(each) for each in (prepares, reads, writes))
    return Figure(
        "DRA: Prepare, p50 ÷ one API read and one synced write",
        ours / (read + write),
        "times",
        3,
        f"{ours:.1f} ms against {read:.1f} + {write:.1f} ms, with up to {CLAIMS} claims",
    )


async def _settled(api: ControlPlane) -> Figure:
    await asyncio.sleep(2)
    before = len(api.writes())
    await asyncio.sleep(SETTLED_SECONDS)
    detail = f"over {SETTLED_SECONDS} s, with {CLAIMS} prepared claims"
    return Figure("DRA: API writes of a settled node", len(api.writes()) - before, "", 0, detail)


async def _xid(api: ControlPlane, agent: Agent, nvml: StandInNvml, client: Client) -> Figure:
    """Both times end when a watcher, such as the scheduler, has the new slice."""
    xids, writes = [], []
    name = dra.slices(api)[0]["metadata"]["name"]
    query = {"fieldSelector": f"spec.nodeName={api.node_name}", "resourceVersion": "0"}
    async with client.watch(RESOURCE_SLICES, query=query) as events:

        async def seen_after(began: float) -> float:
            async with asyncio.timeout(30):
                while not (lines := await events.read()):
                    assert lines is not None, "the watch has ended"
            return time.perf_counter() - began

        await seen_after(0)
        for n in range(XIDS):
            gpu = n % (GPUS - 1)
            await asyncio.sleep(PAUSE_SECONDS)
            began = time.perf_counter()
            nvml.xid(gpu, 79)
            xids.append(await seen_after(began))
            agent.cli("uncordon", nvml.uuids[gpu])
            await seen_after(0)
            stored = await client.get(RESOURCE_SLICES, name)
            stored["spec"]["pool"]["generation"] += 1
            await asyncio.sleep(PAUSE_SECONDS)
            began = time.perf_counter()
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(client.update(RESOURCE_SLICES, stored))
                writes.append(await seen_after(began))
    ours, write = 1000 * median(xids), 1000 * median(writes)
    detail = f"{ours:.1f} ms against {write:.1f} ms, {GPUS} shared GPUs"
    return Figure("DRA: XID to the ResourceSlice ÷ one API write", ours / write, "times", 3, detail)


if __name__ == "__main__":
    print_figures(measure())
