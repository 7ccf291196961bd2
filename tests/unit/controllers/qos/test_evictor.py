"""Who is asked for, given what the API server answers."""

import time
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from agent.cluster.errors import BudgetError, ForbiddenError, NotFoundError, UnavailableError
from agent.controllers.qos.batch_pods import batch_pod
from agent.controllers.qos.evictor import FRESH_SECONDS, Evictor
from agent.controllers.qos.victims import Candidate, Shortage
from agent.telemetry.metrics import Metrics
from tests.support.node_resource import BATCH_MEMORY, pod, record_of_pod

PODS = [
    batch_pod(record_of_pod(pod(name, limits={BATCH_MEMORY: "1"}, metadata={"uid": name})))
    for name in "abc"
]


class Rounds:
    """Each pod frees 10 bytes. `errors` are the server's answers, by the pod's name."""

    def __init__(self, **errors):
        self.errors = errors
        self.evictor = Evictor(SimpleNamespace(client=self, recorder=Mock()), Metrics())

    async def evict(self, namespace, name, *, uid):
        self._asked += name
        if name in self.errors:
            raise self.errors[name]("no")

    async def next(self, amount=10, age=0):
        """Return the pods that were asked for, and what blocked the round."""
        self._asked = ""
        staying = [each for each in self.evictor.marking_evicted(PODS) if not each.leaving]
        candidates = tuple(Candidate(each, 10) for each in staying)
        shortage = Shortage(resource="memory", amount=amount, candidates=candidates, figures="")
        await self.evictor.cover("memory", shortage, time.monotonic() - age)
        block = self.evictor.blocks.get("memory")
        return self._asked, block and block.reason


@pytest.mark.parametrize(
    ("errors", "amount", "result"),
    [
        pytest.param({}, 10, ("a", None), id="no-more-than-needed"),
        pytest.param({}, 11, ("ab", None), id="no-less"),
        pytest.param({"a": NotFoundError}, 10, ("a", None), id="it-has-gone-by-itself"),
        pytest.param({"a": BudgetError}, 10, ("ab", None), id="past-a-budget"),
        pytest.param({"a": BudgetError}, 30, ("abc", "budget"), id="a-budget-leaves-too-little"),
        pytest.param({"a": ForbiddenError}, 30, ("abc", "refused"), id="no-right"),
        pytest.param({"a": UnavailableError}, 10, ("a", "api_server"), id="it-may-have-worked"),
    ],
)
async def test_one_round(errors, amount, result):
    assert await Rounds(**errors).next(amount) == result


async def test_nobody_is_evicted_on_old_figures():
    assert await Rounds().next(age=FRESH_SECONDS + 1) == ("", "stale")


@pytest.mark.parametrize("error", [UnavailableError, TimeoutError])
async def test_a_pod_whose_eviction_never_gets_an_answer_shields_no_other(error):
    rounds = Rounds(a=error)
    assert [(await rounds.next())[0] for _ in range(5)] == [*"aabca"]


async def test_an_outage_does_not_change_the_order():
    rounds = Rounds(a=UnavailableError)
    for _ in range(2):
        await rounds.next()
    rounds.evictor.excuse_silence()
    rounds.errors.clear()
    assert await rounds.next() == ("a", None)
