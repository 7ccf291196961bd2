"""No claim may keep a node from its other work, or its pod from another node."""

import pytest

from agent.cluster.errors import ForbiddenError
from agent.controllers.volumes import capacity
from agent.controllers.volumes.orders import Answer, Order
from agent.controllers.volumes.records import Pod
from agent.devices.volumes import Granted, NewVolume
from tests.unit.controllers.volumes.leader import Server, claim, reconcile

MIB = 2**20
MAKE = Order("make", (NewVolume("pvc-1", "ssd", 32 * MIB, "default/data"),))


def pod_with(*claims):
    return [Pod("default/pod", tuple(each.metadata.key for each in claims)), *claims]


@pytest.mark.parametrize(
    ("request_mib", "published"),
    [
        pytest.param(8, 8 * MIB - 1, id="the-request-fits-but-not-its-file-system"),
        pytest.param(32, 16 * MIB, id="the-scheduler-sees-that-it-does-not-fit"),
    ],
)
async def test_a_node_that_has_refused_is_not_chosen_again(request_mib, published):
    refused = {"standing": MAKE, "answer": Answer("refused", "full"), "free": 16 * MIB}
    book = await reconcile([claim(size=f"{request_mib}Mi")], Server(), **refused)
    assert capacity.room_on(book.report, book.wanted, book.memory) == {"ssd": published}


async def test_a_rejected_persistent_volume_is_told_and_tried_again():
    class Strict(Server):
        async def create_volume(self, *_arguments):
            raise ForbiddenError("a policy denies it")

    done = Answer("done", granted=(Granted("ssd/pvc-1", 32 * MIB),))
    cached = [claim(), *pod_with(claim("next", uid="2"))]
    book = await reconcile(cached, server := Strict(), standing=MAKE, answer=done)

    assert "cannot create its PersistentVolume: a policy denies it" in server.events
    assert [order.names for order in book.wanted.values()] == [{"pvc-1"}, {"pvc-2"}]
    assert 0 < book.memory.end_reconcile() <= 10


@pytest.mark.parametrize("size", ["1e400", "1e9999"])
async def test_an_absurd_size_is_ordered_as_one_that_a_node_can_refuse(size):
    (order,) = (await reconcile(pod_with(claim(size=size)), Server())).wanted.values()
    assert order.volumes[0].size == 2**63 - 1


@pytest.mark.parametrize(("count", "ordered"), [(100, [100]), (101, [])])
async def test_a_pods_claims_travel_in_one_order_of_bounded_size(count, ordered):
    claims = [claim(f"data-{number}", uid=str(number)) for number in range(count)]
    book = await reconcile(pod_with(*claims), Server())
    assert [len(order.volumes) for order in book.wanted.values()] == ordered
