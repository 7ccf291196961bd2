"""The node has 100 cores, so batch-cpu starts from 60,000."""

import json

import pytest

from agent.controllers.node_resource import names
from agent.controllers.node_resource.calculation import calculate
from agent.controllers.node_resource.config_map import Amplification, Normalization
from agent.controllers.node_resource.go_json import read_json
from agent.controllers.node_resource.model import Unknown
from tests.support.node_resource import (
    BATCH_CPU,
    BATCH_MEMORY,
    KOORD,
    MID_CPU,
    MID_MEMORY,
    NOW,
    device,
    inputs,
    node,
    node_metric,
    pod,
)

IDLE = node_metric(at=NOW)


def values(stored=None, pods=(), metric=IDLE, *arguments, config=None, **more):
    given = inputs(
        stored, pods, metric, *arguments, config={"enable": True, **(config or {})}, **more
    )
    return {name: each.value for name, each in calculate(given).offer.resources.items()}


def test_a_batch_pod_that_ends_after_it_was_measured_costs_nothing():
    metric = node_metric(at=NOW, system="5", pods=[("job", "30", "koord-batch")])
    assert values(pods=[pod("job")], metric=metric)[BATCH_CPU] == 55_000
    assert values(pods=[], metric=metric)[BATCH_CPU] == 55_000


def test_a_large_prod_pod_counts_its_request_until_it_is_measured():
    pods = [pod("large", {"cpu": "40"})]
    assert values(pods=pods)[BATCH_CPU] == 20_000
    measured = node_metric(at=NOW, pods=[("large", "2", "koord-prod")])
    assert values(pods=pods, metric=measured)[BATCH_CPU] == 58_000


def test_an_unmeasured_pod_counts_its_request_under_max_usage_request_too():
    config = {"cpuCalculatePolicy": "maxUsageRequest"}
    assert values(pods=[pod("new", {"cpu": "40"})], config=config)[BATCH_CPU] == 20_000


def test_cpu_has_no_policy_request():
    metric = node_metric(at=NOW, pods=[("web", "2", "koord-prod")])
    config = {"cpuCalculatePolicy": "request"}
    assert values(None, [pod("web", {"cpu": "40"})], metric, config=config)[BATCH_CPU] == 58_000


def test_policy_request_does_not_subtract_mid_memory():
    asks = pod("mid", limits={MID_MEMORY: "10G"}, priority=7000)
    config = {"memoryCalculatePolicy": "request"}
    assert values(pods=[asks], config=config)[BATCH_MEMORY] == 65 * 10**9


def test_mid_stays_while_batch_is_zero_unless_its_threshold_says_otherwise():
    spare = {"resource": {"resources": {"cpu": "20"}}}
    metric = node_metric(at=NOW, system="70", prodReclaimableMetric=spare)
    found = values(metric=metric)
    assert (found[BATCH_CPU], found[MID_CPU]) == (0, 20_000)
    assert values(metric=metric, config={"midCPUThresholdPercent": 0})[MID_CPU] == 0


def test_mid_adds_a_share_of_what_prod_pods_have_not_requested():
    pods = [pod("prod", {"cpu": "30"}), pod("mid", {"cpu": "9"}, priority=7000)]
    metric = node_metric(at=NOW, system="10")
    assert values(None, pods, metric, config={"midUnallocatedPercent": 50})[MID_CPU] == 30_000


def test_a_negative_third_party_allocation_sells_nothing_more():
    taken = {"allocations": [{"priority": "koord-batch", "resources": {BATCH_CPU: "-5000"}}]}
    stored = node(annotations={KOORD + "thirdPartyAllocations": json.dumps(taken)})
    assert values(stored, (), IDLE)[BATCH_CPU] == 60_000


def test_percentages_truncate_in_floating_point():
    assert values(config={"batchCPUThresholdPercent": 29})[BATCH_CPU] == 28_999


def test_sums_are_exact_and_only_the_result_is_rounded():
    metric = node_metric(at=NOW, pods=[(name, "400u", "") for name in "abc"])
    assert values(metric=metric)[BATCH_CPU] == 59_999


@pytest.mark.parametrize(
    ("reservation", "millicores"),
    [
        pytest.param(
            '{"reservedCPUs": "0-3,2,8", "resources": {"cpu": 9}}', 55_000, id="list-wins"
        ),
        pytest.param('{"reservedCPUs": "0-x", "resources": {"cpu": 9}}', 60_000, id="bad-list"),
        pytest.param('{"reservedCPUs": "0-999999999"}', 60_000, id="huge-list"),
        pytest.param('{"resources": {"cpu": "many"}}', 60_000, id="bad-quantity"),
        pytest.param('{"resources": {"cpu": "1e999"}}', 0, id="huge-quantity"),
        pytest.param("{", 60_000, id="bad-json"),
    ],
)
def test_reservation_annotation(reservation, millicores):
    assert values(node(annotations={KOORD + "reservation": reservation}))[BATCH_CPU] == millicores


@pytest.mark.parametrize(
    ("metric", "millicores"),
    [
        pytest.param(node_metric(at=NOW - 900), 60_000, id="exactly-the-limit-is-fresh"),
        pytest.param(node_metric(at=NOW + 9000), 60_000, id="the-future-is-fresh"),
        pytest.param(node_metric(at=NOW - 901), None, id="stale"),
        pytest.param(node_metric(at=NOW, nodeMetric=None), None, id="no-node-figures"),
        pytest.param(node_metric(updateTime=None), None, id="never-reported"),
        pytest.param(None, None, id="no-object"),
    ],
)
def test_degrading(metric, millicores):
    found = values(metric=metric, config={"midReclaimMode": "static"})
    assert (found[BATCH_CPU], found[MID_CPU]) == (millicores, millicores and 0)


def test_a_disabled_node_loses_batch_and_mid_and_keeps_its_gpus():
    found = values(None, (), IDLE, device(gpus=1), config={"enable": False})
    assert found == dict.fromkeys(names.IDLE_RESOURCES)


@pytest.mark.parametrize(
    ("case", "millicores"),
    [
        pytest.param({}, 60_000, id="above-the-floor"),
        pytest.param({"metric": node_metric(at=NOW, system="90")}, 3000, id="zero"),
        pytest.param({"metric": None}, 3000, id="degraded"),
        pytest.param({"config": {"enable": False}}, 3000, id="reset"),
        pytest.param({"metric": None, "protect_pods": False}, None, id="switched-off"),
    ],
)
def test_the_floor_is_what_live_pods_request(case, millicores):
    pods = [
        pod("running", {BATCH_CPU: "1k"}, {BATCH_CPU: "9k"}),
        pod("pending", {BATCH_CPU: "2000"}, status={"phase": "Pending"}),
        pod("done", {BATCH_CPU: "4000"}, status={"phase": "Succeeded"}),
    ]
    assert values(pods=pods, **case)[BATCH_CPU] == millicores


def test_the_origin_annotation_is_stable_keeps_other_names_and_ignores_the_floor():
    stored = node(annotations={names.ORIGIN_ANNOTATION: '{"resources":{"z":"1","a":"2"}}'})
    offer = calculate(inputs(stored, [pod("job", {BATCH_CPU: "5"})])).offer
    assert offer.annotations[names.ORIGIN_ANNOTATION] == (
        f'{{"resources":{{"a":"2","{BATCH_CPU}":"0","{BATCH_MEMORY}":"0","z":"1"}}}}'
    )


def test_an_unknown_input_or_a_failure_stops_only_its_own_plugins():
    stored = node(labels={KOORD + "cpu-normalization-enabled": "maybe"})
    calculation = calculate(inputs(stored, (), IDLE, amplification=Unknown("forbidden")))
    assert calculation.skipped == {names.AMPLIFICATION: "forbidden"}
    assert list(calculation.failed) == [names.NORMALIZATION]
    assert list(calculation.offer.annotations) == [names.ORIGIN_ANNOTATION]
    assert calculation.offer.resources[BATCH_CPU].value == 60_000


def test_a_plugin_that_is_off_never_touches_its_resources():
    given = inputs(None, [pod("job", {BATCH_CPU: "5"})])
    assert set(calculate(given, [names.MID]).offer.resources) == {MID_CPU, MID_MEMORY}


MODEL = {"ratioModel": {"X": {"baseRatio": 1.1, "hyperThreadTurboEnabledRatio": 1.257}}}
ON = {"enable": True}


@pytest.mark.parametrize(
    ("config", "label", "cpu", "ratio"),
    [
        pytest.param(MODEL, None, {}, "1.00", id="off"),
        pytest.param(MODEL, "true", {}, "1.10", id="label-switches-on"),
        pytest.param(MODEL | ON, "false", {}, "1.00", id="label-switches-off"),
        pytest.param(
            MODEL | ON, None, {"hyperThreadEnabled": True, "turboEnabled": True}, "1.26", id="both"
        ),
        pytest.param(MODEL | ON, None, {"turboEnabled": True}, None, id="no-ratio-fails"),
        pytest.param(ON | {"defaultRatio": 2}, None, {}, "2.00", id="default"),
        pytest.param(ON | {"defaultRatio": 5.1}, None, {}, None, id="too-high-fails"),
        pytest.param(
            MODEL | {"nodeConfigs": [ON | {"nodeSelector": {}}]}, None, {}, "1.10", id="entry"
        ),
    ],
)
def test_normalization(config, label, cpu, ratio):
    given = inputs(
        node(labels={KOORD + "cpu-normalization-enabled": label} if label else {}),
        metric=IDLE,
        normalization=read_json(json.dumps(config), Normalization),
        cpu_info=json.dumps({"cpuModel": "X", **cpu}),
    )
    offer = calculate(given).offer
    assert offer.annotations.get(names.NORMALIZATION_ANNOTATION) == ratio
    assert offer.resources[BATCH_CPU].value == round(60_000 * float(ratio or 1))
    assert offer.resources[BATCH_MEMORY].value == 65 * 10**9


@pytest.mark.parametrize(
    ("enable", "ratios", "stored", "annotation"),
    [
        pytest.param(True, {"memory": 1.2, "cpu": 2}, "1.5", '{"cpu":3.00,"memory":1.20}', id="on"),
        pytest.param(False, {"cpu": 2}, "1.5", '{"cpu":1.50}', id="normalization-alone"),
        pytest.param(False, {"cpu": 2}, "1.00", None, id="no-ratio-deletes"),
        pytest.param(True, {"memory": 0.5}, "1.00", "untouched", id="below-one-fails"),
    ],
)
def test_amplification(enable, ratios, stored, annotation):
    config = Amplification(enable=enable, resource_amplification_ratio=ratios)
    given = inputs(node(annotations={names.NORMALIZATION_ANNOTATION: stored}), amplification=config)
    annotations = calculate(given, [names.AMPLIFICATION]).offer.annotations
    assert annotations.get(names.AMPLIFICATION_ANNOTATION, "untouched") == annotation


@pytest.mark.parametrize(
    ("raw", "millicores"),
    [
        pytest.param('{"cpu": "90"}', 50_000, id="reserved-cores-are-not-sold"),
        pytest.param('{"memory": "90G"}', 58_000, id="only-memory-was-amplified"),
        pytest.param('{"cpu": "many"}', 58_000, id="a-bad-annotation-is-ignored"),
    ],
)
def test_an_amplified_node_reserves_what_kubelet_does(raw, millicores):
    stored = node(annotations={KOORD + "raw-allocatable": raw})
    stored["status"]["allocatable"] = {"cpu": "135", "memory": "100G"}
    assert values(stored, metric=node_metric(at=NOW, system="2"))[BATCH_CPU] == millicores
