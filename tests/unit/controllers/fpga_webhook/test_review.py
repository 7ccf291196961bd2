"""The rules of the pod webhook, one by one."""

import jsonpatch
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.controllers.fpga_webhook.requests import RefusalError
from agent.plugins.fpga.names import region_resource
from tests.support.fpga import AF_NLB0, ARRIA10, NLB0, NLB3, REGION, STRATIX10
from tests.support.fpga_mappings import function, region
from tests.unit.controllers.fpga_webhook.reviewing import PODS, Webhook, container, is_reserved, pod

OTHER_REGION = region_resource(STRATIX10)
SECRET = {"secretKeyRef": {"name": "s", "key": "k"}}
MAPPINGS = (
    function("fixed", "af"),
    function("nlb0", "region", NLB0),
    function("nlb3", "region", NLB3),
    function("big", "region", NLB3, STRATIX10),
    region("devel"),
    function("elsewhere", "region", NLB0, STRATIX10, namespace="other"),
)


@pytest.fixture
def webhook():
    return Webhook(*MAPPINGS)


def pair(number, afu_id, interface_id=ARRIA10):
    return [
        {"name": f"FPGA_REGION_{number}", "value": interface_id},
        {"name": f"FPGA_AFU_{number}", "value": afu_id},
    ]


def refusal(webhook, *arguments, **options):
    with pytest.raises(RefusalError) as caught:
        webhook.patch(*arguments, **options)
    return caught.value


@pytest.mark.parametrize(
    ("before", "after"),
    [
        pytest.param(
            pod({"nlb3": 1, "nlb0": 2, "big": 1}),
            pod(
                {REGION: 3, OTHER_REGION: 1},
                pair(1, NLB3, STRATIX10) + pair(2, NLB0) + pair(3, NLB0) + pair(4, NLB3),
            ),
            id="pairs-are-numbered-by-sorted-name",
        ),
        pytest.param(
            pod({AF_NLB0: 1, "fixed": 2}), pod({AF_NLB0: 3}), id="mapped-beside-real-adds-up"
        ),
        pytest.param(
            pod({REGION: 2, "nlb0": 1}, pair(10, NLB0) + pair(9, NLB3)),
            pod({REGION: 3}, pair(1, NLB3) + pair(2, NLB0) + pair(3, NLB0)),
            id="kept-pairs-come-first-by-old-number",
        ),
        pytest.param(
            pod({"nlb0": 1}, pair(1, NLB3) + pair(2, NLB3)),
            pod({REGION: 1}, pair(1, NLB0)),
            id="a-mapped-name-overrules-written-pairs",
        ),
        pytest.param(
            pod({"devel": 1}, pair(1, NLB3)), pod({REGION: 1}, []), id="regiondevel-has-no-pairs"
        ),
        pytest.param(
            pod({REGION: 1}, pair(1, NLB0) + pair(2, NLB0, STRATIX10)),
            pod({REGION: 1}, pair(1, NLB0)),
            id="a-pair-for-no-resource-is-dropped",
        ),
        pytest.param(
            pod({REGION: 1}, pair(1, "00") + pair(1, NLB0)),
            pod({REGION: 1}, pair(1, NLB0)),
            id="repeats-of-a-pair-are-dropped",
        ),
        pytest.param(
            pod({REGION: 1}, [*reversed(pair(1, NLB0)), {"name": "LAST"}]),
            pod({REGION: 1}, [*reversed(pair(1, NLB0)), {"name": "LAST"}]),
            id="right-pairs-stay-where-they-are",
        ),
        pytest.param(
            pod({"nlb0": 1, "big": 0}),
            pod({REGION: 1, OTHER_REGION: 0}, pair(1, NLB0)),
            id="none-of-a-function-passes-again",
        ),
        pytest.param(pod({"fixed": "2000m"}), pod({AF_NLB0: 2}), id="quantities-are-by-value"),
        pytest.param(
            pod({"fpga.intel.com.example/x": 1}, pair(1, NLB0)),
            pod({"fpga.intel.com.example/x": 1}, pair(1, NLB0)),
            id="a-similar-domain-is-not-ours",
        ),
        pytest.param(
            pod({}, initContainers=[container({}), container({"nlb3": 1})]),
            pod({}, initContainers=[container({}), container({REGION: 1}, pair(1, NLB3))]),
            id="init-containers-are-mapped",
        ),
        pytest.param(
            pod({"fixed": 1}, initContainers=[container({"devel": 1})]),
            pod({AF_NLB0: 1}, initContainers=[container({REGION: 1})]),
            id="each-container-has-its-own-mode",
        ),
    ],
)
def test_patched(webhook, before, after):
    assert webhook.admit(before) == after


def test_other_variables_keep_their_source_order_repeats_and_text(webhook):
    env = [
        {"name": "Z", "valueFrom": SECRET},
        {"name": "A", "value": "$(Z)"},
        {"name": "A", "value": '\\"}, {"op": "remove", "path": "/spec"}\n'},
    ]
    before = pod({"nlb0": 1}, [env[0], {"name": "FPGA_AFU_1", "valueFrom": SECRET}, *env[1:]])
    assert webhook.admit(before) == pod({REGION: 1}, env + pair(1, NLB0))


def amounts(limit, request):
    sides = {"limits": limit, "requests": request}
    resources = {side: {"fpga.intel.com/fixed": n} for side, n in sides.items() if n is not None}
    return {"spec": {"containers": [{"name": "main", "resources": resources}]}}


@pytest.mark.parametrize(
    ("refused", "reason", "says"),
    [
        pytest.param(amounts(None, "1"), "unequal", "both limits and requests", id="request-only"),
        pytest.param(amounts("2", "1"), "unequal", "must be equal", id="unequal"),
        pytest.param(amounts("500m", 0.5), "bad_quantity", "whole number", id="fraction"),
        pytest.param(amounts(-1, -1), "bad_quantity", "0 or more", id="negative"),
        pytest.param(amounts("x", True), "bad_quantity", "whole number", id="no-quantity"),
        pytest.param(pod({"nlb0": "1E"}), "bad_quantity", "at most 256", id="huge"),
        pytest.param(pod({"nlb0": 200, "big": 57}), "bad_quantity", "256", id="too-many-in-all"),
        pytest.param(
            pod({"nlb0": 1}, initContainers=[container({"nlb0": 256})] * 128),
            "bad_quantity",
            "at most 128 containers",
            id="too-many-containers",
        ),
        pytest.param(pod({"elsewhere": 1}), "unknown_resource", "elsewhere", id="other-namespace"),
        pytest.param(
            pod({AF_NLB0: 1, "z": 1}), "unknown_resource", "/z is", id="after-a-real-name"
        ),
        pytest.param(
            pod({}, initContainers=[container({"z": 1}, name="setup")]),
            "unknown_resource",
            "container 'setup'",
            id="init-containers-are-checked",
        ),
        pytest.param(pod({"fixed": 1, "nlb0": 1}), "mixed_modes", "is af", id="af-and-region"),
        pytest.param(pod({"devel": 1, "nlb0": 1}), "mixed_modes", "regiondevel", id="both-regions"),
        pytest.param(
            pod({REGION: 1, "nlb0": 1}), "mixed_modes", "regiondevel", id="bare-real-name"
        ),
        pytest.param({"spec": {"containers": 7}}, "bad_object", "spec.containers", id="no-pod"),
    ],
)
def test_refused(webhook, refused, reason, says):
    error = refusal(webhook, refused)
    assert error.reason == reason
    assert says in str(error)


@pytest.mark.parametrize(
    ("count", "env"),
    [
        pytest.param(1, [], id="no-pair-and-no-fpga-region"),
        pytest.param(1, pair(1, NLB0, STRATIX10), id="function-of-another-namespace"),
        pytest.param(2, pair(1, NLB3, STRATIX10), id="fewer-pairs-than-cards"),
        pytest.param(0, pair(1, NLB3, STRATIX10), id="more-pairs-than-cards"),
        pytest.param(1, pair(1, NLB3, STRATIX10)[:1], id="half-a-pair"),
        pytest.param(1, pair(1, "$(HIDDEN)", STRATIX10), id="a-reference"),
        pytest.param(1, pair(1, NLB3, STRATIX10) + pair(1, NLB0)[1:], id="overridden-by-a-repeat"),
        pytest.param(
            1,
            [*pair(1, NLB3, STRATIX10), {"name": "FPGA_AFU_1", "value": NLB3, "valueFrom": SECRET}],
            id="not-literal",
        ),
    ],
)
def test_a_real_region_name_programs_only_what_a_mapping_allows(webhook, count, env):
    assert refusal(webhook, pod({OTHER_REGION: count}, env)).reason == "forbidden_programming"


def test_a_function_of_mode_af_is_no_leave_to_program():
    webhook = Webhook(function("fixed", "af"), function("nlb3", "region", NLB3))
    assert refusal(webhook, pod({REGION: 1}, pair(1, NLB0))).reason == "forbidden_programming"


def test_a_refusal_lists_the_names_that_work(webhook):
    webhook.apply(function("spoilt", "afx"))
    names = ", ".join(f"fpga.intel.com/{n}" for n in ("big", "devel", "fixed", "nlb0", "nlb3"))
    assert str(refusal(webhook, pod({"typo": 1}))) == (
        f"container 'main': fpga.intel.com/typo is unknown. Namespace 'default' offers {names}"
    )
    assert "offers no FPGA" in str(refusal(Webhook(), pod({"typo": 1})))


def test_a_long_list_of_names_is_cut():
    webhook = Webhook(*(region(f"r{number:03}") for number in range(100)))
    assert str(refusal(webhook, pod({"typo": 1}))).endswith("fpga.intel.com/r029 and 70 more")


def test_the_pods_namespace_wins_over_the_requests(webhook):
    moved = pod({"elsewhere": 1}) | {"metadata": {"namespace": "other"}}
    assert webhook.admit(moved)["spec"] == pod({OTHER_REGION: 1}, pair(1, NLB0, STRATIX10))["spec"]


def test_a_real_name_ends_with_the_last_mapping_to_it():
    webhook = Webhook(function("a", "af"), function("a", "af"), function("b", "af"))
    webhook.apply(function("a", "af", NLB3))
    assert webhook.patch(pod({AF_NLB0: 1})) == []
    webhook.delete(function("b", "af"))
    assert refusal(webhook, pod({AF_NLB0: 1})).reason == "unknown_resource"


@pytest.mark.parametrize(
    "spoilt",
    [
        pytest.param(function("fixed", "afx"), id="afx"),
        pytest.param(function("fixed", "subregion"), id="subregion"),
        pytest.param(function("fixed", "regiondevel"), id="regiondevel"),
        pytest.param(function("fixed", "region", NLB0[1:]), id="odd-afu-id"),
        pytest.param(function("fixed", "af", NLB0[1:], ARRIA10[1:]), id="both-odd"),
        pytest.param(function("fixed", ["af"], 12345678), id="not-text"),
        pytest.param(function("fixed", "af") | {"spec": None}, id="no-spec"),
    ],
)
def test_an_edit_that_spoils_a_mapping_ends_it_and_no_other(webhook, spoilt):
    assert webhook.patch(pod({"fixed": 1}))
    webhook.apply(spoilt)
    assert refusal(webhook, pod({"fixed": 1})).reason == "bad_mapping"
    assert refusal(webhook, pod({AF_NLB0: 1})).reason == "unknown_resource"
    assert webhook.admit(pod({"devel": 1})) == pod({REGION: 1})
    (problem,) = webhook.mappings.problems()
    assert "AcceleratorFunction default/fixed is unusable" in problem


def test_a_region_with_an_odd_id_is_unusable():
    assert refusal(Webhook(region("odd", ARRIA10[1:])), pod({"odd": 1})).reason == "bad_mapping"


def test_two_kinds_with_one_name_are_refused_until_one_is_deleted(webhook):
    webhook.apply(region("fixed"))
    assert refusal(webhook, pod({"fixed": 1})).reason == "bad_mapping"
    webhook.delete(region("fixed"))
    assert webhook.admit(pod({"fixed": 1})) == pod({AF_NLB0: 1})


def test_a_mapping_named_for_its_own_resource_lets_our_output_pass(webhook):
    webhook.apply(region(f"region-{ARRIA10}"))
    assert webhook.admit(pod({"nlb0": 1})) == pod({REGION: 1}, pair(1, NLB0))
    assert webhook.admit(pod({REGION: 1})) == pod({REGION: 1})


@pytest.mark.parametrize(
    ("name", "namesake"),
    [
        pytest.param("nlb0", region(f"region-{ARRIA10}", STRATIX10), id="leads-elsewhere"),
        pytest.param("nlb0", function(f"region-{ARRIA10}", "afx"), id="is-unusable"),
        pytest.param("devel", function(f"region-{ARRIA10}", "region"), id="would-add-pairs"),
    ],
)
def test_a_mapping_whose_output_would_not_pass_again_is_refused(webhook, name, namesake):
    webhook.apply(namesake)
    error = refusal(webhook, pod({name: 1}))
    assert error.reason == "bad_mapping"
    assert f"region-{ARRIA10} is named for its resource" in str(error)
    assert webhook.admit(pod({"fixed": 1})) == pod({AF_NLB0: 1})


_tangled_names = st.sampled_from(["a", "b", f"region-{ARRIA10}", f"region-{STRATIX10}"])
_interfaces = st.sampled_from([ARRIA10, STRATIX10])
_tangled = st.builds(region, _tangled_names, _interfaces) | st.builds(
    function, _tangled_names, st.sampled_from(["af", "region", "afx"]), st.just(NLB0), _interfaces
)


@settings(max_examples=200)
@given(st.lists(_tangled, max_size=4), st.dictionaries(_tangled_names, st.integers(0, 2)))
def test_whatever_mappings_are_named_an_admitted_pod_passes_again(mappings, asks):
    webhook = Webhook(*mappings)
    try:
        patch = webhook.patch(pod(asks))
    except RefusalError:
        return
    assert webhook.patch(jsonpatch.apply_patch(pod(asks), patch)) == []


def test_before_the_first_lists_only_fpga_pods_are_asked_to_retry():
    error = refusal(Webhook(), pod({"nlb0": 1}), waiting_for="the first list")
    assert "not ready, retry" in str(error)
    assert Webhook().patch(pod({"example.com/other": 1}), waiting_for="the first list") == []


def test_an_update_is_left_alone():
    assert Webhook().patch(pod({"gone": 1}), PODS | {"operation": "UPDATE"}) == []


def test_null_is_read_as_absent(webhook):
    before = pod({"nlb0": 1}, initContainers=[{"resources": {"limits": None}}])
    before["spec"]["containers"][0]["env"] = None
    assert webhook.admit(before)["spec"]["containers"][0]["env"] == pair(1, NLB0)


_names = st.one_of(
    st.text(), st.builds("{}{}".format, st.sampled_from(["FPGA_AFU", "FPGA_REGION"]), st.text())
) | st.sampled_from(["FPGA_AFU_1", "FPGA_REGION_1", "FPGA_AFU_02", "FPGA_REGION_02"])
_values = st.text() | st.sampled_from([ARRIA10, STRATIX10, NLB0, NLB3])
_env = st.none() | st.lists(
    st.fixed_dictionaries(
        {"name": _names}, optional={"value": _values, "valueFrom": st.just(SECRET)}
    )
)
_asks = st.one_of(
    st.dictionaries(st.sampled_from([*names, "example.com/a~b"]), st.integers(0, 3))
    for names in (("nlb0", "nlb3", "big"), ("fixed", AF_NLB0), ("devel",))
)


@settings(max_examples=100)
@given(asks=_asks, env=_env)
def test_for_any_env_the_patch_applies_changes_nothing_else_and_is_idempotent(asks, env):
    before = pod(asks, env, initContainers=[container({}, env)])

    after = Webhook(*MAPPINGS).admit(before)

    (was,), (now,) = before["spec"].pop("containers"), after["spec"].pop("containers")
    assert after == before
    if asks.keys() <= {"example.com/a~b"}:
        assert now == was
        return
    reserved = [entry for entry in now.get("env", []) if is_reserved(entry)]
    assert len(reserved) == 2 * sum(asks.get(name, 0) for name in ("nlb0", "nlb3", "big"))
    assert [entry for entry in now.get("env", []) if not is_reserved(entry)] == [
        entry for entry in env or [] if not is_reserved(entry)
    ]
    limits = now["resources"]["limits"]
    assert limits == now["resources"]["requests"]
    assert limits.get("example.com/a~b") == was["resources"]["limits"].get("example.com/a~b")
    assert sum(map(int, limits.values())) == sum(asks.values())
