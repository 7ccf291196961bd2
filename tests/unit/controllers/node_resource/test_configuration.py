import json

import pytest

from agent.config import load_config
from agent.controllers.node_resource.config_map import Key
from agent.controllers.node_resource.names import BATCH, MID, PLUGINS, enabled_plugins
from agent.controllers.node_resource.strategy import (
    STRATEGY_ANNOTATION,
    read_colocation,
    strategy_for,
)
from agent.errors import ConfigError
from tests.support.node_resource import KOORD

CPU = "cpuReclaimThresholdPercent"
ALL_BUT_MID = tuple(name for name in PLUGINS if name != MID)


def strategy(config, labels=None, annotation=None):
    annotations = {STRATEGY_ANNOTATION: annotation} if annotation else {}
    return strategy_for(read_colocation(json.dumps(config)), labels or {}, annotations)


@pytest.mark.parametrize(
    ("text", "enabled"),
    [
        ("*", PLUGINS),
        ("*,-MidResource", ALL_BUT_MID),
        ("-MidResource,*", ALL_BUT_MID),
        ("MidResource,-MidResource", (MID,)),
        ("-MidResource,MidResource", ()),
        ("-MidResource", ()),
        ("BatchResource,MidResource", (MID, BATCH)),
    ],
)
def test_the_first_item_that_names_a_plugin_decides(text, enabled):
    assert enabled_plugins(text.split(",")) == enabled


def test_key_case_nulls_and_unknown_keys_do_not_matter_in_a_config_map():
    found = strategy({"ENABLE": True, CPU: None, "batchcputhresholdpercent": 0, "other": [1]})
    assert (found.enable, found.cpu_reclaim_threshold_percent) == (True, 60)
    assert found.batch_cpu_threshold_percent == 0


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('{"cpuReclaimThresholdPercent": "60"}', 'must be a whole number, not "60"'),
        ('{"cpuReclaimThresholdPercent": 60.5}', "must be a whole number"),
        ('{"cpuReclaimThresholdPercent": true}', "must be a whole number"),
        ('{"nodeConfigs": [{"enable": 1}]}', r"nodeConfigs\[0\].enable must be true or false"),
        ('{"midUnallocatedPercent": 101}', "must be at most 100"),
        ('{"resourceDiffThreshold": 0}', "must be more than 0"),
        ('{"metricMemoryCollectPolicy": ""}', "is empty"),
        ("[]", "must be an object"),
        ('{"enable": true,}', "malformed"),
    ],
)
def test_a_bad_config_map_is_refused_with_the_cause(text, problem):
    with pytest.raises(ValueError, match=problem):
        read_colocation(text)


def test_a_key_keeps_its_last_good_value_and_tells_of_each_bad_text_once():
    key = Key("k", read_colocation, "Bad")
    assert key.update({"k": "{"})
    assert key.value is None
    assert not key.update({"k": '\ufeff{"enable": true}\r\n'})
    assert [key.update({"k": "{"}), key.update({"k": "{"})] == [True, False]
    assert key.value.enable
    key.update({"k": " \n"})
    assert (key.value.enable, key.problem) == (None, "")


def expression(operator, *values, key="pool"):
    return {"matchExpressions": [{"key": key, "operator": operator, "values": values}]}


@pytest.mark.parametrize(
    ("selector", "matches"),
    [
        pytest.param({}, True, id="empty-matches-all"),
        pytest.param(None, False, id="missing-matches-none"),
        pytest.param({"matchLabels": {"pool": "a"}}, True, id="label"),
        pytest.param({"matchLabels": {"pool": "a", "zone": ""}}, False, id="every-label"),
        pytest.param(expression("In", "a", "b"), True, id="in"),
        pytest.param(expression("NotIn", "a"), False, id="not-in"),
        pytest.param(expression("NotIn", "a", key="zone"), True, id="not-in-with-no-label"),
        pytest.param(expression("Exists"), True, id="exists"),
        pytest.param(expression("DoesNotExist"), False, id="does-not-exist"),
        pytest.param(expression("NotIn", key="zone"), False, id="malformed-without-values"),
        pytest.param(expression("Near", key="zone"), False, id="malformed-operator"),
        pytest.param(expression("DoesNotExist", key="a b"), False, id="malformed-key"),
    ],
)
def test_node_selectors(selector, matches):
    found = strategy({"nodeConfigs": [{"nodeSelector": selector, CPU: 70}]}, {"pool": "a"})
    assert found.cpu_reclaim_threshold_percent == (70 if matches else 60)


@pytest.mark.parametrize(
    ("entry", "annotation", "ratio", "percent", "warned"),
    [
        pytest.param(70, None, None, 70, False, id="first-entry"),
        pytest.param(None, None, None, 50, False, id="first-entry-ends-the-search"),
        pytest.param(-1, None, None, 50, True, id="bad-entry-carries-the-top-level"),
        pytest.param(70, f'{{"{CPU}": 80}}', None, 80, False, id="annotation"),
        pytest.param(70, f'{{"{CPU}": 80', None, 70, True, id="unparsable-annotation"),
        pytest.param(70, f'{{"{CPU}": -5}}', None, 70, True, id="annotation-out-of-range"),
        pytest.param(70, f'{{"{CPU}": 80}}', "0.58", 57, False, id="label-truncates"),
        pytest.param(70, None, "1_0", 70, True, id="unparsable-label"),
        pytest.param(70, None, "1e999", 70, True, id="infinite-label"),
    ],
)
def test_later_layers_win(entry, annotation, ratio, percent, warned):
    entries = [{"nodeSelector": {}, CPU: entry}, {"nodeSelector": {}, CPU: 99}]
    labels = {KOORD + "cpu-reclaim-ratio": ratio} if ratio else {}
    found = strategy({CPU: 50, "nodeConfigs": entries}, labels, annotation)
    assert (found.cpu_reclaim_threshold_percent, bool(found.warnings)) == (percent, warned)


def test_an_override_switches_a_node_off_but_never_on():
    assert not strategy({"enable": True}, annotation='{"enable": false}').enable
    assert not strategy({"enable": False}, annotation='{"enable": true}').enable


def section(tmp_path, text):
    file = tmp_path / "config.yaml"
    file.write_text(f"controllers:\n  nodeResource: {text}\n")
    return load_config(file).controllers.node_resource


def test_inline_yaml_as_people_write_it_reads_like_the_clean_file(tmp_path):
    form = (
        "{colocation: {enable: %s, nodeConfigs: [{%s: %s, nodeSelector: {matchLabels: {a: %s}}}]}}"
    )
    casual = section(tmp_path, form % ("yes", CPU, '"70"', "yes"))
    assert casual == section(tmp_path, form % ("true", CPU, "70", '"yes"'))
    assert strategy_for(casual.colocation, {"a": "yes"}, {}).cpu_reclaim_threshold_percent == 70


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("{plugins: batchresource}", "'batchresource' is not a plugin.*BatchResource"),
        ("{plugins: ['-*']}", "is not a plugin"),
        ("{scope: cluster}", "set source: nodeMetric"),
        ("{configMap: slo}", "not namespace/name"),
        ("{colocation: {enabled: true}}", "nearest is controllers.nodeResource.colocation.enable"),
        ("{colocation: {midUnallocatedPercent: 101}}", "at most 100"),
        ("{colocation: {memoryCalculatePolicy: requests}}", "use one of .*request"),
        ("{colocation: {nodeConfigs: [{name: a}]}}", r"nodeConfigs\[0\].nodeSelector: there is no"),
    ],
)
def test_a_bad_section_is_a_configuration_error(tmp_path, text, problem):
    with pytest.raises(ConfigError, match=problem):
        section(tmp_path, text)


def test_a_key_past_the_limit_is_refused_unread_and_the_last_good_one_stays():
    key = Key("colocation-config", read_colocation, "")
    key.update({"colocation-config": '{"enable": true}'})
    assert key.update({"colocation-config": '{"nodeConfigs": [' + "{}," * 300_000})
    assert "900,017 characters; shorten it to 65,536" in key.problem
    assert key.update({"colocation-config": json.dumps({"nodeConfigs": [{}] * 2000})})
    assert "over 2,000 objects" in key.problem
    assert key.value.enable
