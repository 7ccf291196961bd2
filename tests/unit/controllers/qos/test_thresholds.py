import json

import pytest

from agent.config import load_config
from agent.controllers.node_resource.checks import checks
from agent.controllers.node_resource.thresholds import read_thresholds, thresholds_for
from agent.errors import ConfigError
from tests.support.node_resource import paths_under

LOWER, UPPER = "cpuEvictBESatisfactionLowerPercent", "cpuEvictBESatisfactionUpperPercent"
BAD = [
    ({"cpuSuppressThresholdPercent": 101}, "cpuSuppressThresholdPercent"),
    ({"cpuSuppressMinPercent": -1}, "cpuSuppressMinPercent"),
    ({"memoryEvictThresholdPercent": 0}, "memoryEvictThresholdPercent"),
    ({"memoryEvictLowerPercent": 70}, "set it below memoryEvictThresholdPercent, which is 70"),
    ({LOWER: 61, UPPER: 80}, LOWER),
    ({LOWER: 40, UPPER: 100}, UPPER),
    ({LOWER: 40, UPPER: 40}, "the lower one below the upper"),
    ({UPPER: 40}, "set both"),
    ({"cpuEvictTimeWindowSeconds": 0}, "cpuEvictTimeWindowSeconds"),
    ({"cpuEvictTimeWindowSeconds": 3601}, "cpuEvictTimeWindowSeconds"),
]
SELLING, ON = {"colocation": {"enable": True}}, {"resourceThreshold": {"enable": True}}


@pytest.fixture
def load(tmp_path):
    def load(**section):
        document = {"controllers": {"nodeResource": {"enabled": True, **section}}}
        (tmp_path / "config.yaml").write_text(json.dumps(document))
        return load_config(tmp_path / "config.yaml")

    return load


@pytest.mark.parametrize(("fields", "problem"), BAD)
def test_bad_thresholds_are_refused_in_either_place(load, fields, problem):
    with pytest.raises(ConfigError, match=problem):
        load(resourceThreshold=fields)
    for document in ({"clusterStrategy": fields}, {"nodeStrategies": [fields]}):
        with pytest.raises(ValueError, match=problem):
            read_thresholds(json.dumps(document))


def test_beside_koordlet_nothing_is_taken_back(load):
    with pytest.raises(ConfigError, match="koordlet takes capacity back"):
        load(source="nodeMetric", **ON)


def test_the_first_matching_entry_is_laid_over_the_clusters():
    entries = [
        {"nodeSelector": {"matchLabels": {"pool": "a"}}, "memoryEvictThresholdPercent": 90},
        {"nodeSelector": {}, "enable": False},
    ]
    cluster = {"enable": True, "cpuSuppressThresholdPercent": 50, "cpuEvictPolicy": "ignored"}
    config = read_thresholds(json.dumps({"clusterStrategy": cluster, "nodeStrategies": entries}))
    found = thresholds_for(config, {"pool": "a"})
    assert (found.enable, found.cpu_suppress_threshold_percent) == (True, 50)
    assert found.memory_goal_percent == 88
    assert not thresholds_for(config, {}).enable


@pytest.mark.parametrize(
    ("section", "runs", "warned"),
    [
        pytest.param(SELLING, False, True, id="off-by-default"),
        pytest.param(SELLING | ON, True, False, id="inline"),
        pytest.param({}, True, False, id="as-the-config-map-says"),
        pytest.param({"resourceThreshold": {}}, False, True, id="inline-without-enable"),
        pytest.param({"colocation": {}}, False, False, id="nothing-is-sold"),
        pytest.param({"source": "nodeMetric"}, False, False, id="koordlet"),
        pytest.param(SELLING | {"plugins": ["MidResource"]}, False, False, id="no-batch"),
    ],
)
def test_when_it_runs_and_when_doctor_warns(load, tmp_path, section, runs, warned):
    config = load(**section)
    assert ("qos" in [entry.name for entry in config.enabled_controllers()]) == runs
    findings = checks(config.controllers.node_resource, paths_under(tmp_path))
    assert ("qos" in [finding.check for finding in findings]) == warned
