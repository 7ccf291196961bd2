"""Each answer was worked out by hand. The node has 10 cores and 1,000 bytes."""

import pytest

from agent.controllers.node_resource.local.cgroups import Layout
from agent.controllers.node_resource.model import Sum, Term
from agent.controllers.node_resource.thresholds import Thresholds
from agent.controllers.qos.batch_pods import BatchPod, batch_pod
from agent.controllers.qos.sampling import Memory, Reading, Sample, sample_between
from agent.controllers.qos.subject import NodeLimits, Subject
from agent.controllers.qos.suppression import Demand, allowed, divide, next_quota
from agent.controllers.qos.suppressor import Suppressor
from agent.controllers.qos.victims import CpuMoment, cpu_shortage, memory_shortage
from tests.support.node_resource import BATCH_CPU, BATCH_MEMORY, MID_CPU, pod, record_of_pod

CAPACITY, MEMORY = 10_000, Memory(0, 1000)
CLASS, QOS = "koordinator.sh/priority-class", "koordinator.sh/qosClass"
ASKS = {BATCH_CPU: "100"}


@pytest.mark.parametrize(
    ("limits", "metadata", "evictable"),
    [
        pytest.param(ASKS, {}, True, id="asks-for-cpu"),
        pytest.param({BATCH_MEMORY: "1Gi"}, {}, True, id="asks-for-memory"),
        pytest.param({"cpu": "1"}, {"labels": {CLASS: "koord-batch"}}, True, id="class-label"),
        pytest.param({}, {"labels": {QOS: "BE"}}, True, id="qos-label"),
        pytest.param({}, {}, None, id="plain-best-effort-is-no-batch"),
        pytest.param({BATCH_CPU: "0"}, {}, None, id="asks-for-none"),
        pytest.param({MID_CPU: "1"}, {"labels": {QOS: "BE"}}, None, id="mid-by-request"),
        pytest.param({}, {"labels": {QOS: "BE", CLASS: "koord-mid"}}, None, id="mid-by-label"),
        pytest.param(ASKS, {"ownerReferences": [{"kind": "DaemonSet"}]}, False, id="daemon-set"),
        pytest.param(ASKS, {"ownerReferences": [{"kind": "Job"}]}, True, id="job"),
        pytest.param(
            ASKS, {"annotations": {"kubernetes.io/config.mirror": "a"}}, False, id="static"
        ),
    ],
)
def test_which_pods_are_batch(limits, metadata, evictable):
    found = batch_pod(record_of_pod(pod("p", limits=limits, metadata=metadata)))
    assert (found and found.evictable) is evictable


def test_a_sample_tells_batch_from_other_pods_and_the_system():
    before = Reading(clock=0, node=50, pods=20, batch={"old": 5, "new": None}, memory=MEMORY)
    after = Reading(clock=2, node=66, pods=32, batch={"old": 9, "new": 1}, memory=MEMORY)
    sample = sample_between(before, after)
    assert (sample.system, sample.other_pods) == (2000, 3500)
    assert sample.batch == {"old": 2000, "new": 500}


@pytest.mark.parametrize(
    ("others", "system", "reserved", "least", "millicores"),
    [
        pytest.param(2000, 500, 0, 0, 4000, id="what-is-left-below-65-percent"),
        pytest.param(2000, 500, 1000, 0, 3500, id="reserved-is-larger"),
        pytest.param(2000, 1500, 1000, 0, 3000, id="system-is-larger"),
        pytest.param(6000, 0, 0, 10, 1000, id="minimum-percent"),
        pytest.param(9000, 0, 0, 0, 20, id="never-under-2-ms-a-period"),
    ],
)
def test_allowed(others, system, reserved, least, millicores):
    sample = Sample(clock=0, system=system, other_pods=others, batch={"a": 999}, memory=MEMORY)
    thresholds = Thresholds(cpu_suppress_min_percent=least)
    assert allowed(CAPACITY, reserved, sample, thresholds).value == millicores


@pytest.mark.parametrize(
    ("present", "term", "quota"),
    [
        pytest.param(None, Term("", 6000), 6000, id="first"),
        pytest.param(6000, Term("", 500), 500, id="falls-at-once"),
        pytest.param(500, Term("", 6000), 1500, id="rises-by-a-tenth-of-the-node"),
        pytest.param(500, Term("", 599), 500, id="under-one-percent-is-jitter"),
        pytest.param(500, Term("", 400), 400, id="one-percent-is-not"),
        pytest.param(950, Term("minimum", 1000), 1000, id="the-minimum-is-reached"),
    ],
)
def test_next_quota(present, term, quota):
    assert next_quota(present, Sum((term,)), CAPACITY) == quota


def demand(weight=100, most=CAPACITY, used=0, least=10):
    return Demand(weight, least, most, used)


@pytest.mark.parametrize(
    ("quota", "a", "b", "present", "shares"),
    [
        pytest.param(4020, demand(100), demand(300), (), (1010, 3010), id="by-request"),
        pytest.param(4000, demand(most=500), demand(), (), (500, 3500), id="past-a-cap"),
        pytest.param(4000, demand(most=500), demand(most=900), (), (500, 900), id="room-for-all"),
        pytest.param(
            4000, demand(used=400), demand(used=2000), (2000, 2000), (500, 3500), id="past-the-idle"
        ),
        pytest.param(
            4000, demand(used=500), demand(used=3500), (500, 3500), (2000, 2000), id="it-wakes-up"
        ),
        pytest.param(4000, demand(), demand(), (3000, 1000), (2000, 2000), id="all-idle"),
        pytest.param(4040, demand(), demand(), (2000, 2000), (2000, 2000), id="jitter"),
        pytest.param(20, demand(least=300), demand(), (), (300, 10), id="never-under-the-least"),
    ],
)
def test_divide(quota, a, b, present, shares):
    found = divide(quota, {"a": a, "b": b}, dict(zip("ab", present, strict=False)))
    assert (found["a"], found["b"]) == shares


def batch(key, **fields):
    return BatchPod(record=None, key=key, **fields)


@pytest.mark.parametrize(
    ("fields", "unified", "memory", "share"),
    [
        pytest.param({}, True, 0, 10, id="the-kernels-least"),
        pytest.param({"leaving": True}, True, 680, 250, id="leaving"),
        pytest.param({"leaving": True}, True, 690, None, id="its-memory-is-awaited"),
        pytest.param({"largest_cpu_limit": 300}, False, 0, 300, id="v1-container-limit"),
        pytest.param({"largest_cpu_limit": 300}, True, 0, 10, id="v2-has-no-such-rule"),
    ],
)
def test_the_least_that_a_pod_keeps_on_a_full_node(fields, unified, memory, share):
    subject = Subject(
        node=NodeLimits(thresholds=Thresholds(), capacity=CAPACITY, reserved=CAPACITY),
        layout=Layout(mount="", unified=unified, systemd=False, parents=()),
        pods={"a": batch("a", **fields), "b": batch("b")},
        paths={},
    )
    used = {"a": 0, "b": 0}
    sample = Sample(clock=0, system=0, other_pods=0, batch=used, memory=Memory(memory, 1000))
    suppressor = Suppressor()
    suppressor.step(subject, sample, caps={})
    assert suppressor.held.get("a") == share


def order(shortage):
    return "".join(each.pod.key for each in shortage.candidates)


@pytest.mark.parametrize(
    ("used", "fields", "amount"),
    [
        pytest.param(699, {}, None, id="under-the-threshold"),
        pytest.param(700, {}, 20, id="at-it"),
        pytest.param(759, {}, 70, id="whole-percent"),
        pytest.param(750, {"memory_evict_lower_percent": 50}, 250, id="lower"),
        pytest.param(900, {"memory_evict_threshold_percent": 90}, 20, id="lower-follows"),
    ],
)
def test_memory_to_free(used, fields, amount):
    shortage = memory_shortage(Memory(used, 1000), {}, [], Thresholds(**fields))
    assert (shortage and shortage.amount) == amount


def test_memory_victims_go_by_priority_then_by_size_and_leavers_count():
    pods = [batch("a", priority=9), batch("b"), batch("c"), batch("d", evictable=False)]
    pods += [batch("e", leaving=True), batch("pending")]
    used = {"a": 90, "b": 10, "c": 20, "d": 99, "e": 30}
    shortage = memory_shortage(Memory(780, 1000), used, pods, Thresholds())
    assert (shortage.amount, order(shortage)) == (70, "cba")


STARVED = {"cpu_evict_lower_percent": 40, "cpu_evict_upper_percent": 60}


@pytest.mark.parametrize(
    ("moments", "window", "amount"),
    [
        pytest.param([(1000, 900)], 0, 1400, id="a-quarter-satisfied"),
        pytest.param([(1600, 1600)], 0, 800, id="at-the-lower-bound"),
        pytest.param([(1601, 1601)], 0, None, id="above-it"),
        pytest.param([(1000, 899)], 0, None, id="it-does-not-use-what-it-has"),
        pytest.param([(1000, 1000)] * 2, 2, None, id="the-window-is-not-full"),
        pytest.param([(1000, 1000)] * 3, 2, 1400, id="the-window-is-full"),
        pytest.param([(4000, 4000), (1000, 1000), (1000, 1000)], 2, None, id="not-over-the-window"),
        pytest.param([(20, 20), (20, 20), (2000, 2000)], 2, None, id="not-now"),
    ],
)
def test_cpu_requests_to_free_of_4000(moments, window, amount):
    history = [CpuMoment(clock, *each, 4000) for clock, each in enumerate(moments)]
    thresholds = Thresholds(cpu_evict_time_window_seconds=window, **STARVED)
    shortage = cpu_shortage(history, {}, [], thresholds)
    assert (shortage and shortage.amount) == amount


def test_cpu_victims_go_by_priority_then_by_usage_per_request():
    pods = [batch("a", request=100, priority=9), batch("b", request=3000), batch("c", request=900)]
    used = {"a": 100, "b": 500, "c": 400, "d": 0}
    history = [CpuMoment(0, 1000, 1000, 4000)]
    assert order(cpu_shortage(history, used, [*pods, batch("d")], Thresholds(**STARVED))) == "cba"
    assert cpu_shortage(history, used, pods, Thresholds()) is None
