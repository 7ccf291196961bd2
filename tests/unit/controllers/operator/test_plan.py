import jsonpatch
import msgspec
import pytest

from agent.controllers.operator import plan
from agent.controllers.operator.catalog import KINDS
from agent.controllers.operator.records import DaemonSet, PluginObject
from agent.controllers.operator.settings import OperatorSettings
from tests.unit.controllers.operator.objects import fresh, pod_of

GPU = KINDS["gpu"]
TODAY = "intel-gpu-plugin-a"


def wish(status=None, **spec):
    body = {"metadata": {"name": "a", "uid": "u1"}, "spec": spec, "status": status or {}}
    return msgspec.convert(body, PluginObject)


def existing(name=TODAY, owner_uid="u1", year=2024, **metadata):
    made = fresh("gpu", uid=owner_uid)
    created = f"{year}-01-01T00:00:00Z"
    made["metadata"] |= {"name": name, "uid": name, "creationTimestamp": created, **metadata}
    return made


def records(*daemon_sets):
    return msgspec.convert(daemon_sets, list[DaemonSet])


def planned(*daemon_sets, **spec):
    return plan.plan(GPU, wish(**spec), records(*daemon_sets), OperatorSettings())


def names(daemon_sets):
    return [each.metadata.name for each in daemon_sets]


def reasons(steps):
    return [notice.reason for notice in steps.notices]


def test_todays_name_is_kept_and_else_the_oldest():
    old, newer = existing("z-old", year=2020), existing("b-newer", year=2021)
    steps = planned(newer, old, existing())
    assert names([steps.child, *steps.redundant]) == [TODAY, "z-old", "b-newer"]
    steps = planned(newer, old)
    assert names([steps.child, *steps.redundant]) == ["z-old", "b-newer"]
    assert (steps.create, steps.patch) == (None, [])


def test_strangers_daemon_set_with_our_name_is_reported_and_left():
    steps = planned(existing(ownerReferences=[]))
    assert (steps.child, steps.create, steps.redundant) == (None, None, [])
    assert reasons(steps) == ["NameTaken"]


def test_child_of_a_deleted_namesake_is_a_leftover_and_not_a_child():
    former = existing(owner_uid="u0")
    others = existing("mine"), existing("stranger", ownerReferences=[])
    assert planned(former) == plan.Plan()
    assert names(plan.leftovers(GPU, "a", "u1", records(former, *others))) == [TODAY]
    assert names(plan.leftovers(GPU, "a", None, records(former, *others))) == [TODAY, "mine"]
    assert plan.leftovers(KINDS["npu"], "a", None, records(former)) == []


def test_child_that_is_being_deleted_is_waited_for():
    assert planned(existing(deletionTimestamp="2025-01-01T00:00:00Z")) == plan.Plan()


def test_invalid_object_keeps_its_daemon_set_as_it_is():
    steps = planned(existing(), image="intel-gpu-plugin:latest", logLevel=9)
    assert (names([steps.child]), steps.patch, reasons(steps)) == ([TODAY], [], ["InvalidSpec"])


def test_child_in_another_namespace_is_not_doubled():
    steps = planned(status={"controlledDaemonSet": {"namespace": "intel", "name": TODAY}})
    assert (steps.create, reasons(steps)) == (None, ["WrongNamespace"])


def test_order_of_volumes_and_variables_is_no_reason_to_roll():
    live = existing()
    container = pod_of(live)["containers"][0]
    for items in (pod_of(live)["volumes"], container["volumeMounts"], container["env"]):
        items.reverse()
    assert planned(live).patch == []


@pytest.mark.parametrize(
    "edit",
    [
        pytest.param(lambda pod: pod["containers"][0]["args"].reverse(), id="order-of-args"),
        pytest.param(lambda pod: pod["volumes"].append({"name": "x"}), id="added-volume"),
        pytest.param(lambda pod: pod.update(dnsPolicy="Default"), id="changed-default"),
        pytest.param(lambda pod: pod["nodeSelector"].update(more=""), id="empty-selector-value"),
    ],
)
def test_hand_edit_is_undone(edit):
    live = existing()
    edit(pod_of(live))
    assert jsonpatch.apply_patch(live, planned(live).patch) == existing()


def test_selector_and_other_peoples_metadata_survive_an_edit():
    live = existing(labels={"team": "x"})
    selector = {"matchLabels": {"app": "older"}}
    metadata = {"labels": {"app": "older", "team": "x"}, "annotations": {"restartedAt": "now"}}
    live["spec"]["selector"], live["spec"]["template"]["metadata"] = selector, metadata
    after = jsonpatch.apply_patch(live, planned(live, logLevel=2).patch)
    assert after["metadata"]["labels"] == {"team": "x", "app": "intel-gpu-plugin"}
    assert (after["spec"]["selector"], after["spec"]["template"]["metadata"]) == (
        selector,
        metadata,
    )
    assert pod_of(after) == pod_of(fresh("gpu", logLevel=2))


def test_status_sorts_nodes_and_does_not_follow_the_childs_version():
    (child,) = records(existing(resourceVersion="9"))
    known = wish({"controlledDaemonSet": {"uid": TODAY, "resourceVersion": "1"}})
    status = plan.status_of(known, child, ["n2", "n1"])
    assert (status.node_names, status.controlled_daemon_set.resource_version) == (("n1", "n2"), "1")
    assert plan.status_of(wish(), child, []).controlled_daemon_set.resource_version == "9"
