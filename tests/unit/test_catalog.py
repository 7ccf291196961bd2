import subprocess
import sys

import pytest
from msgspec.structs import astuple

from agent.catalog import CONTROLLERS, PLUGINS
from agent.manager.entries import CleanUp, Lazy


@pytest.mark.parametrize("entry", [*PLUGINS, *CONTROLLERS], ids=lambda entry: entry.name)
def test_each_reference_leads_to_code(entry):
    fields = [each.run if isinstance(each, CleanUp) else each for each in astuple(entry)]
    assert all(callable(each.load()) for each in fields if isinstance(each, Lazy))


def test_a_disabled_controller_is_never_imported():
    script = """
import asyncio, sys, tempfile
from pathlib import Path
from agent.app import App
from agent.cli.manifests import collect_requirements
from agent.config import load_config
from agent.demo.node import SimulatedNode

async def main(root):
    node = SimulatedNode(root, listen="127.0.0.1:0")
    with node.config_file.open("a") as file:
        file.write(f"kubeconfig: {root}/absent")
    config = load_config(node.config_file)
    adapters = {name: each.adapter for name, each in node.simulators.items() if each.adapter}
    app = App(lambda: config, adapters=adapters)
    running = asyncio.create_task(app.run())
    await app.ready.wait()
    collect_requirements(config)
    print(*sys.modules)
    running.cancel()

with tempfile.TemporaryDirectory(dir="/tmp") as root:
    asyncio.run(main(Path(root)))
"""
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    loaded = {entry.name for entry in CONTROLLERS if entry.build.module in imported}
    assert loaded == {"allocations", "pods", "pod_report", "node_annotations", "node_report"}
    of_dra = [name for name in imported if "claim" in name or ".dra" in name]
    assert sorted(of_dra) == ["agent.controllers.claims", "agent.controllers.claims.names"]
