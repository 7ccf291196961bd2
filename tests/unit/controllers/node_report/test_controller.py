from unittest.mock import Mock

import pytest

from agent.controllers.node_report import plan
from agent.controllers.node_report.controller import NodeReport
from agent.controllers.node_report.settings import NodeReportSettings
from agent.devices.model import Inventory
from agent.devices.topics import Bus
from agent.telemetry.metrics import Metrics
from tests.unit.controllers.node_report.test_plan import NOW, node, reporting


@pytest.mark.parametrize(
    ("inventory", "reasons"),
    [(Inventory(pending=True), ["HardwareNotSeenYet"]), (Inventory(standby=True), [])],
    ids=["late", "serves-nothing"],
)
async def test_only_an_agent_that_serves_the_devices_takes_back_a_stop(inventory, reasons):
    bus = Bus()
    bus.inventories.publish({"vgpu": inventory})
    stopped = node(**plan.condition_of_a_stop(reporting({}), NOW))
    patch = NodeReport(NodeReportSettings(), Mock(), bus, Metrics())._patch(stopped)
    assert [each["reason"] for each in patch.get("status", {}).get("conditions", ())] == reasons
