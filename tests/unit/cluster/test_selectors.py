import msgspec
import pytest

from agent.cluster.records import Pod
from agent.cluster.selectors import dependants, selections

LABELS = {"replicas": "2", "product": "A100"}


def pod(*terms, phase="Running", **spec):
    part = {"metadata.name": "matchFields"}
    either = [{part.get(term["key"], "matchExpressions"): [term]} for term in terms]
    required = {"nodeSelectorTerms": either}
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}
    about = {"metadata": {"namespace": "ns", "name": "p"}, "status": {"phase": phase}}
    return msgspec.convert(about | {"spec": {"affinity": affinity, **spec}}, Pod)


def term(key, operator, *values):
    return {"key": key, "operator": operator, "values": values}


@pytest.mark.parametrize(
    ("selecting", "changes", "waiting"),
    [
        pytest.param(
            pod(nodeSelector={"replicas": "2"}), {"replicas": "4"}, ["replicas"], id="selector"
        ),
        pytest.param(
            pod(nodeSelector={"product": "A100"}), {"replicas": "4"}, [], id="another-key"
        ),
        pytest.param(pod(phase="Failed", nodeSelector=LABELS), {"replicas": "4"}, [], id="ended"),
        pytest.param(pod(term("replicas", "In", "2", "4")), {"replicas": "4"}, [], id="still-in"),
        pytest.param(
            pod(term("replicas", "NotIn", "4")), {"replicas": "4"}, ["replicas"], id="not-in"
        ),
        pytest.param(pod(term("replicas", "Lt", "3")), {"replicas": "4"}, ["replicas"], id="less"),
        pytest.param(pod(term("replicas", "Gt", "1")), {"replicas": "4"}, [], id="still-greater"),
        pytest.param(
            pod(term("replicas", "Exists")), {"replicas": None}, ["replicas"], id="removal"
        ),
        pytest.param(pod(term("mig", "DoesNotExist")), {"mig": "on"}, ["mig"], id="addition"),
        pytest.param(
            pod(term("replicas", "In", "2"), term("product", "In", "A100")),
            {"product": "H100", "replicas": "4"},
            ["replicas"],
            id="one-of-two-terms-must-stay",
        ),
        pytest.param(
            pod(term("replicas", "In", "2"), term("metadata.name", "In", "b"), nodeName="a"),
            {"replicas": "4"},
            ["replicas"],
            id="the-other-term-names-another-node",
        ),
    ],
)
def test_a_change_waits_if_it_would_fail_a_pod(selecting, changes, waiting):
    assert dependants(selections([selecting]), LABELS, changes) == dict.fromkeys(waiting, "ns/p")
