"""Cases taken from Koordinator's own tests."""

import json
from datetime import datetime

import pytest

from agent.controllers.node_resource import names
from agent.controllers.node_resource.calculation import Calculation, calculate
from agent.controllers.node_resource.model import Offer, Sum, Term
from agent.controllers.node_resource.plugins.batch import share_out
from agent.controllers.node_resource.writing import decide
from agent.quantity import parse_quantity
from tests.support.node_resource import facts_of_node, inputs
from tests.support.shared import vector_cases


def cases(key):
    return pytest.mark.parametrize("case", vector_cases("noderesource.json", key, name="id"))


def sums(values):
    return {name: Sum(() if n is None else (Term("given", n),)) for name, n in values.items()}


@cases("calculate")
def test_calculate(case):
    given = inputs(
        *(case["node"], case["pods"], case["nodeMetric"], case["device"]),
        config=case["config"],
        now=datetime.fromisoformat(case["now"]).timestamp(),
        gpu_shared=case["featureGates"].get("EnableSyncGPUSharedResource", False),
    )
    calculation = calculate(given)
    assert not calculation.failed
    offer, expected = calculation.offer, case["expected"]
    values = {**given.node.published, **{k: each.value for k, each in offer.resources.items()}}
    assert {name: values.get(name) for name in expected["resources"]} == expected["resources"]
    for name, value in expected.get("labels", {}).items():
        assert {**given.node.labels, **offer.labels}.get(name) == value


@cases("publish")
def test_publish(case):
    offer = share_out(facts_of_node(case["node"]), sums(case["calculated"]))
    origin = json.loads(offer.annotations[names.ORIGIN_ANNOTATION])["resources"]
    assert {
        "resources": {name: each.value for name, each in offer.resources.items()},
        "originExtendedAllocatable": {name: parse_quantity(n) for name, n in origin.items()},
    } == case["expected"]


@cases("sync")
def test_sync(case):
    given, new = inputs(case["oldNode"], config=case["config"]), facts_of_node(case["newNode"])
    offer = Offer(
        resources=sums({name: new.published.get(name) for name in names.RESOURCES}),
        labels={name: value for name, value in new.labels.items() if name in names.GPU_LABELS},
    )
    age = case["secondsSinceLastWrite"]
    decision = decide(given.node, Calculation(offer=offer), given.strategy, age)
    found = {"writeStatus": bool(decision.status), "writeMeta": bool(decision.metadata)}
    assert {key: found[key] for key in case["expected"]} == case["expected"]
