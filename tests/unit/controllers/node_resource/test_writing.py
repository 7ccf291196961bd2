import re

import pytest

from agent.controllers.node_resource import explanation, names
from agent.controllers.node_resource.calculation import calculate
from agent.controllers.node_resource.writing import decide, patch_for
from tests.support.node_resource import (
    BATCH_CPU,
    BATCH_MEMORY,
    NOW,
    device,
    facts_of_node,
    inputs,
    node,
    node_metric,
    pod,
)


def reconciled(stored, *, system="0", requested=0, age=0):
    """Batch-cpu is calculated as 60,000 less the system."""
    given = inputs(
        node(published={BATCH_CPU: stored, BATCH_MEMORY: "65G"}),
        [pod("job", {BATCH_CPU: str(requested)})],
        node_metric(at=NOW, system=system),
    )
    calculation = calculate(given, [names.BATCH])
    return explanation.ReconcileResult(
        at=NOW,
        node=given.node,
        strategy=given.strategy,
        calculation=calculation,
        decision=decide(given.node, calculation, given.strategy, age),
    )


@pytest.mark.parametrize(
    ("last", "verdict"),
    [
        pytest.param(reconciled("60k"), "not written", id="canonical-form-is-no-change"),
        pytest.param(reconciled("60k", age=None), "has not written", id="first-reconcile"),
        pytest.param(reconciled("60k", age=300), "not written", id="timer-not-exceeded"),
        pytest.param(reconciled("60k", age=301), "over 300 s old", id="timer"),
        pytest.param(reconciled("60k", system="6"), "not written", id="exactly-the-threshold"),
        pytest.param(reconciled("60k", system="6001m"), "from 60000 to 53999", id="fall"),
        pytest.param(reconciled("54k"), "from 54000 to 60000", id="rise"),
        pytest.param(reconciled("59k", requested=59_001), "live pods", id="stored-below-the-floor"),
        pytest.param(
            reconciled(1000, system="60", requested=999), "live pods", id="floor-goes-down"
        ),
        pytest.param(reconciled(999, system="60", requested=999), "not written", id="at-the-floor"),
    ],
)
def test_when_the_status_is_written(last, verdict):
    assert verdict in last.verdict
    assert bool(last.decision.status) == (verdict != "not written")
    assert not last.decision.metadata, "the origin annotation never causes a write"


@pytest.mark.parametrize(
    ("stored", "due"), [(None, True), ("x", True), ("1.005", False), ("1.02", True)]
)
def test_the_normalization_ratio_is_written_when_it_moves_by_over_a_hundredth(stored, due):
    given = inputs(node(annotations={names.NORMALIZATION_ANNOTATION: stored} if stored else {}))
    decision = decide(given.node, calculate(given, [names.NORMALIZATION]), given.strategy, None)
    assert (bool(decision.metadata), decision.status) == (due, "")


@pytest.mark.parametrize(
    ("gpus", "rdma", "due"),
    [(16, 16, False), (15, 16, True), (16, 15, True), (17, 17, False)],
    ids=["same", "lost-gpu", "lost-rdma-card", "small-rise"],
)
def test_one_lost_card_of_sixteen_does_not_wait_for_the_timer(gpus, rdma, due):
    stored = dict.fromkeys((names.GPU_WHOLE, names.GPU_CORE, names.RDMA_RESOURCE), 1600)
    given = inputs(node(published=stored), device=device(gpus=gpus, rdma=rdma))
    decision = decide(given.node, calculate(given, [names.GPU, names.RDMA]), given.strategy, 0)
    assert bool(decision.status) == due


def test_a_negative_quantity_in_a_device_cannot_spoil_the_patch():
    listed = device(gpus=1)
    listed["spec"]["devices"][0]["resources"] = {names.GPU_CORE: "-100"}
    offered = calculate(inputs(device=listed), [names.GPU]).offer.resources
    assert {each.value for each in offered.values()} == {0}


def test_a_patch_names_only_our_keys_and_this_very_node():
    stored = node(labels={"theirs": "1"})
    stored["metadata"]["uid"] = "u"
    resources = {BATCH_CPU: "25000", BATCH_MEMORY: None}
    assert patch_for(facts_of_node(stored), {BATCH_CPU: 25_000, BATCH_MEMORY: None}, {}, {}) == {
        "metadata": {"uid": "u"},
        "status": {"capacity": resources, "allocatable": resources},
    }


def test_zero_on_a_half_idle_node_is_explained_by_a_sum_that_checks():
    last = reconciled("60k", system="62", requested=500)
    text = "\n".join(explanation.lines(last)).partition(f"  {BATCH_MEMORY}")[0]
    rows = re.findall(r"^ +([-+=]) +([0-9,]+)  (\w+)", text, re.MULTILINE)
    shown = {name: int(sign.strip("=") + digits.replace(",", "")) for sign, digits, name in rows}
    assert shown.pop("value") == sum(shown.values()) == 500
    assert {name: value for name, value in shown.items() if value} == {
        "capacity": 100_000,
        "margin": -40_000,
        "system": -62_000,
        "overdrawn": 2000,
        "floor": 500,
    }
    assert "written, because kubernetes.io/batch-cpu moves from 60000 to 500" in text

    terms = explanation.details(last)["resources"][BATCH_CPU]["terms"]
    assert {term["name"]: term["value"] for term in terms} == shown
    samples = [each for family in explanation.families([last], [last]) for each in family.samples]
    assert shown == {
        each.labels["term"]: each.value
        for each in samples
        if "term" in each.labels and each.labels["resource"] == BATCH_CPU
    }
