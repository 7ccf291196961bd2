"""The zones have 60 and 40 cores, so their batch-cpu starts from 36,000 and 24,000."""

import json

import msgspec
import pytest

from agent.controllers.node_resource.calculation import calculate
from agent.controllers.node_resource.config_map import Normalization
from agent.controllers.node_resource.model import Unknown
from agent.controllers.node_resource.objects import Topology, topology_facts
from agent.controllers.node_resource.zones import have_moved, with_values
from tests.support.node_resource import (
    BATCH_CPU,
    BATCH_MEMORY,
    KOORD,
    NOW,
    inputs,
    node,
    node_metric,
    pod,
    topology,
)

STORED, IDLE = topology("60", "40"), node_metric(at=NOW)
WEB = node_metric(at=NOW, pods=[("web", "4", "koord-prod")])


def zones_of(manifest):
    return topology_facts(msgspec.convert(manifest, Topology)).zones


def calculated(stored=STORED, metric=IDLE, on=None, **more):
    return calculate(inputs(on, metric=metric, zones=zones_of(stored), **more)).zones


def web(*numbers, text=None):
    text = text or json.dumps({"numaNodeResources": [{"node": each} for each in numbers]})
    annotations = {"scheduling.koordinator.sh/resource-status": text}
    return [pod("web", {"cpu": "10"}, metadata={"annotations": annotations})]


RESERVED = node(annotations={KOORD + "reservation": '{"resources": {"cpu": "8"}}'})
DOUBLED = {
    "normalization": Normalization(enable=True, default_ratio=2),
    "cpu_info": '{"cpuModel": "any"}',
}


@pytest.mark.parametrize(
    ("given", "millicores"),
    [
        pytest.param({}, [36_000, 24_000], id="margin-of-each-zone"),
        pytest.param({"metric": node_metric(at=NOW, system="6")}, [33_000, 21_000], id="system"),
        pytest.param({"on": RESERVED}, [32_000, 20_000], id="reserved"),
        pytest.param({"metric": WEB}, [34_000, 22_000], id="only-in-the-metrics"),
        pytest.param({"metric": WEB, "pods": web(1)}, [36_000, 20_000], id="placed"),
        pytest.param({"metric": WEB, "pods": web(0, 1)}, [34_000, 22_000], id="placed-on-both"),
        pytest.param({"metric": WEB, "pods": web(0, 7)}, [32_000, 24_000], id="one-valid-zone"),
        pytest.param({"metric": WEB, "pods": web(7)}, [34_000, 22_000], id="no-valid-zone"),
        pytest.param({"metric": WEB, "pods": web(text="{")}, [34_000, 22_000], id="bad-annotation"),
        pytest.param({"pods": web(0)}, [26_000, 24_000], id="no-metric-counts-the-request"),
        pytest.param({"metric": node_metric(at=NOW, system="60")}, [6000, 0], id="never-negative"),
        pytest.param(DOUBLED, [72_000, 48_000], id="normalized"),
    ],
)
def test_batch_by_zone(given, millicores):
    found = calculated(**given).values()
    assert [each[BATCH_CPU] for each in found] == millicores
    assert [each[BATCH_MEMORY] for each in found] == [32_500_000_000] * 2


def test_a_reset_writes_zero_where_batch_was_and_unknown_usage_writes_nothing():
    written = with_values(STORED, calculated())
    zeros = {BATCH_CPU: 0, BATCH_MEMORY: 0}
    assert calculated(written, metric=None) == {"node-0": zeros, "node-1": zeros}
    assert calculated(STORED, metric=None) == {}
    assert calculated(written, usage=Unknown("not listed")) == {}


def test_zones_are_written_only_past_the_threshold():
    assert have_moved(zones_of(STORED), calculated(), 0.1)
    zones = zones_of(with_values(STORED, calculated()))
    assert not have_moved(zones, calculated(), 0)
    assert not have_moved(zones, calculated(metric=node_metric(at=NOW, system="4")), 0.1)
    assert have_moved(zones, calculated(metric=node_metric(at=NOW, system="5")), 0.1)
