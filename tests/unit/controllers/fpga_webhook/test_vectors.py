"""The mapping and webhook cases of Intel's own test tables."""

import copy

import pytest

from agent.controllers.fpga_webhook.requests import RefusalError
from agent.quantity import parse_quantity
from agent.webhooks.admission import decode_request
from tests.support.shared import vector_cases
from tests.unit.controllers.fpga_webhook.reviewing import PODS, Webhook, is_reserved, pod


@pytest.mark.parametrize("case", vector_cases("fpga.json", "mappings", name="id"))
def test_mappings(case):
    webhook = Webhook()
    for event in case["events"]:
        (webhook.delete if event["type"] == "DELETED" else webhook.apply)(event["object"])
    fields = PODS | {"namespace": case["expect"]["namespace"]}

    for name, resource in case["expect"]["resolves"].items():
        if resource is None:
            with pytest.raises(RefusalError):
                webhook.admit(pod({name: 1}), fields)
        else:
            assert webhook.admit(pod({name: 1}), fields) == pod({resource: 1})


def comparable(whole):
    whole = copy.deepcopy(whole)
    for each in whole["spec"]["containers"] + whole["spec"].get("initContainers", []):
        env = each.pop("env", [])
        each["reserved"] = {entry["name"]: entry["value"] for entry in env if is_reserved(entry)}
        each["others"] = [entry for entry in env if not is_reserved(entry)]
        for amounts in each.get("resources", {}).values():
            amounts.update({name: parse_quantity(text) for name, text in amounts.items()})
    return whole


@pytest.mark.parametrize("case", vector_cases("fpga.json", "webhook", name="id"))
def test_webhook(case):
    webhook, expect = Webhook(*case["mappings"]), case["expect"]
    if "raw_object" in case:
        with pytest.raises(ValueError, match="malformed"):  # which the server answers with 400
            decode_request(b'{"request": {"uid": "1", "object": %s}}' % case["raw_object"].encode())
    elif not expect["allowed"]:
        with pytest.raises(RefusalError) as refusal:
            webhook.patch(case["pod"], case["request"])
        assert refusal.value.reason == expect["reason"]
    else:
        assert bool(webhook.patch(case["pod"], case["request"])) == expect["changed"]
        if case["pod"]:
            lists = {key: expect[key] for key in ("containers", "initContainers") if key in expect}
            wanted = case["pod"] | {"spec": case["pod"]["spec"] | lists}
            assert comparable(webhook.admit(case["pod"], case["request"])) == comparable(wanted)
