"""What a pod review, a run of the hook and the poll for cards cost. Needs no root."""

import asyncio
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import msgspec

from agent.config import Config, HostSettings
from agent.controllers.fpga_webhook.mappings import MappingObject, Mappings, read_function
from agent.controllers.fpga_webhook.review import review
from agent.devices.topics import Bus
from agent.plugins.fpga.plugin import SCAN_SECONDS, FpgaPlugin
from agent.plugins.fpga.settings import FpgaSettings
from agent.plugins.fpga.simulator import ARRIA10, NLB0, FpgaTree
from agent.settings.types import Paths
from agent.telemetry.metrics import Metrics
from agent.webhooks.admission import AdmissionResponse, decode_request, encode_response
from benchmarks.figure import Figure, print_figures
from tests.support.fpga_mappings import function

ROUNDS, REVIEWS_A_ROUND = 30, 100
HOOK_RUNS = 21
CARDS, SCANS = 4, 3
# Two timings of the same work differ by a few percent.
SAME_WITHIN_NOISE = 1.1


def measure() -> list[Figure]:
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        tree = FpgaTree(root)
        for _ in range(CARDS):
            tree.add_card(ARRIA10, NLB0)
        host = HostSettings(sysfs=tree.sysfs, dev=tree.dev, cdi_dir=root / "cdi")
        paths = Config(host=host, state_dir=root).paths
        return [*_reviews(), asyncio.run(_idle_cost(paths)), _hook(paths, root)]


def _reviews() -> list[Figure]:
    body, few, many = _request_body(), _mappings(10), _mappings(10_000)
    # In turns, so that a busy spell of the machine hits both alike.
    rounds = [(_review_ms(body, few), _review_ms(body, many)) for _ in range(ROUNDS)]
    with_few, with_many = (statistics.median(column) for column in zip(*rounds, strict=True))
    return [
        Figure(
            "CPU of one FPGA pod review, from request bytes to response bytes",
            with_many,
            "ms",
            at_most=1,
            detail=f"a request of {len(body) / 1000:.0f} kB; TLS and HTTP not counted",
        ),
        Figure(
            "The same with 10,000 mappings in other namespaces, against 10",
            statistics.median(large / small for small, large in rounds),
            "times",
            at_most=SAME_WITHIN_NOISE,
            detail=f"{with_many:.3f} ms and {with_few:.3f} ms",
        ),
    ]


def _mappings(elsewhere: int) -> Mappings:
    own = [function(f"nlb{n}", "region") for n in range(20)]
    others = [function(f"nlb{n}", "region", namespace=f"team-{n // 10}") for n in range(elsewhere)]
    mappings = Mappings()
    for found in own + others:
        mappings.change(None, read_function(msgspec.convert(found, MappingObject)))
    return mappings


def _request_body() -> bytes:
    amounts = {"cpu": "1", "memory": "1Gi", "fpga.intel.com/nlb0": "2"}
    container = {
        "env": [{"name": f"SETTING_{n}", "value": "x" * 40} for n in range(30)],
        "resources": {"limits": amounts, "requests": amounts},
    }
    pod = {
        "metadata": {"namespace": "default", "annotations": {"notes": "x" * 3000}},
        "spec": {"containers": [{"name": name, **container} for name in ("first", "second")]},
    }
    request = {"uid": "1", "resource": {"version": "v1", "resource": "pods"}, "object": pod}
    return json.dumps({"request": request}).encode()


def _review_ms(body: bytes, mappings: Mappings) -> float:
    began = time.process_time()
    for _ in range(REVIEWS_A_ROUND):
        request = decode_request(body)
        encode_response(request, AdmissionResponse(patch=review(request, mappings)))
    return 1000 * (time.process_time() - began) / REVIEWS_A_ROUND


async def _idle_cost(paths: Paths) -> Figure:
    plugin = FpgaPlugin(FpgaSettings(mode="region"), paths, Bus(), Metrics())
    published = asyncio.Event()
    running = asyncio.create_task(plugin.run(lambda _: published.set()))
    await published.wait()
    await asyncio.sleep(SCAN_SECONDS / 2)
    began = time.process_time()
    await asyncio.sleep(SCANS * SCAN_SECONDS)
    seconds = (time.process_time() - began) / SCANS
    running.cancel()
    return Figure(
        f"Idle CPU of the FPGA plugin, {CARDS} cards in mode region",
        100 * seconds / SCAN_SECONDS,
        "% of a core",
        detail=f"{1000 * seconds:.1f} ms a scan, one each {SCAN_SECONDS:g} s",
    )


def _hook(paths: Paths, bundle: Path) -> Figure:
    spec = json.loads(min(paths.cdi_dir.iterdir()).read_text())
    (hook,) = spec["devices"][0]["containerEdits"]["hooks"]
    config = {
        "process": {"env": [f"FPGA_REGION_1={ARRIA10}", f"FPGA_AFU_1={NLB0}"]},
        "linux": {"devices": [{"path": "/dev/dfl-port.0"}]},
    }
    (bundle / "config.json").write_text(json.dumps(config))
    state = json.dumps({"bundle": str(bundle)}).encode()
    env = dict(entry.split("=", 1) for entry in hook["env"])
    times = []
    for _ in range(HOOK_RUNS):
        began = time.monotonic()
        subprocess.run(hook["args"], input=state, env=env, check=True)
        times.append(1000 * (time.monotonic() - began))
    return Figure(
        "FPGA hook from start to exit, with the function in place",
        statistics.median(times),
        "ms",
        detail=f"median of {HOOK_RUNS}",
    )


if __name__ == "__main__":
    print_figures(measure())
