import json

import jsonpatch
import pytest

from agent.controllers.operator.catalog import KINDS
from agent.controllers.operator.reviews import mutate, validate
from agent.webhooks.admission import decode_request

FPGA = KINDS["fpga"]


def request(new, old=None):
    body = {"request": {"uid": "u", "object": new, "oldObject": old}}
    return decode_request(json.dumps(body).encode())


@pytest.mark.parametrize("sent", [{}, {"spec": None}, {"spec": {}}, {"spec": {"image": ""}}])
def test_defaulting_fills_both_images_once(sent):
    defaulted = jsonpatch.apply_patch(sent, mutate(FPGA, request(sent)).patch)
    assert sorted(defaulted["spec"]) == ["image", "initImage"]
    assert mutate(FPGA, request(defaulted)).outcome == "allowed"
    assert validate(FPGA, request(defaulted)).outcome == "allowed"


def test_invalid_object_may_change_anything_but_its_spec():
    old = {"spec": {"image": "intel-fpga-plugin:devel"}}
    new = jsonpatch.apply_patch(old, mutate(FPGA, request(old)).patch)
    assert validate(FPGA, request(new, old)).outcome == "allowed"
    new["spec"]["mode"] = "region"
    assert "three-part version" in validate(FPGA, request(new, old)).refusal


@pytest.mark.parametrize("review", [mutate, validate])
def test_deletion_passes_and_nonsense_does_not(review):
    assert review(FPGA, request(None, {"spec": {"image": "bad"}})).outcome == "allowed"
    assert review(FPGA, request({"spec": []})).outcome == "refused"
