"""When the leader orders a volume destroyed, and when it must not."""

import msgspec
import pytest
from msgspec.structs import replace

from agent.cluster.records import Meta
from agent.cluster.runtime.cache import Cache
from agent.controllers.volumes import orders
from agent.controllers.volumes.book import OrderBook
from agent.controllers.volumes.inputs import Inputs
from agent.controllers.volumes.memory import NodeMemory
from agent.controllers.volumes.orders import Answer, NodeReport, Order
from agent.controllers.volumes.provisioning import Provisioning
from agent.controllers.volumes.records import Claim, Node, StorageClass, Volume
from agent.controllers.volumes.upkeep import Upkeep
from agent.devices.volumes import Granted, NewVolume
from tests.support import volumes

RELEASED = Volume(
    Meta("pvc-1"), "n", "ssd/pvc-1", 1, Meta("data", "default", "1"), "Released", True, False, True
)
REMOVE = Order("remove", name="pvc-1", handle="ssd/pvc-1")
MAKE = Order("make", (NewVolume("pvc-1", "ssd", 1, "default/data"),))


class Server:
    """Has the volume that a fresh read finds. Any write fails the test."""

    def __init__(self, volume):
        self.volume = volume

    async def read_volume(self, _name):
        return self.volume

    def tell_volume(self, *_event):
        pass


def claim(**spec):
    found = volumes.claim("data", "1", node="n", **spec)
    found["metadata"] |= {"namespace": "default", "uid": "1"}
    return msgspec.convert(found, Claim)


async def orders_after(cached, *, on_server=None, standing=None, answer=None):
    inputs = Inputs(*(Cache() for _ in range(6)))
    caches = {Claim: inputs.claims, Volume: inputs.volumes, StorageClass: inputs.classes}
    for record in (*cached, msgspec.convert(volumes.storage_class(), StorageClass)):
        caches[type(record)]._put(record.metadata.key, record.metadata.uid, record)
    notes = {
        orders.ORDERS: orders.written({"id": standing}) if standing else "",
        orders.REPORT: orders.written(NodeReport(answers={"id": answer} if answer else {})),
    }
    node = msgspec.convert({"metadata": {"name": "n", "annotations": notes}}, Node)
    book = OrderBook(node, NodeMemory())
    with inputs.indexed():
        for step in (Provisioning, Upkeep):
            await step(book, inputs, Server(on_server)).reconcile()
    return list(book.wanted.values())


async def test_a_released_volume_that_says_delete_is_removed():
    assert await orders_after([RELEASED], on_server=RELEASED) == [REMOVE]


@pytest.mark.parametrize(
    "change",
    [{"deletes": False}, {"phase": "Bound"}, {"phase": "Failed"}, {"claim": Meta()}, {"node": "m"}],
    ids=repr,
)
async def test_no_other_is_even_if_the_cache_is_behind(change):
    kept = replace(RELEASED, **change)
    assert await orders_after([RELEASED], on_server=kept) == []
    assert await orders_after([kept], on_server=RELEASED, standing=REMOVE) == []


async def test_a_volume_that_anything_still_names_stays():
    adopted = replace(RELEASED, metadata=Meta("adopted"), phase="Bound")
    assert await orders_after([RELEASED, adopted], on_server=RELEASED) == []
    assert await orders_after([RELEASED, claim(volumeName="pvc-1")], on_server=RELEASED) == []


async def test_a_volume_whose_claim_was_bound_to_another_is_removed():
    assert await orders_after([RELEASED, claim(volumeName="other")], on_server=RELEASED) == [REMOVE]


async def test_a_volume_that_is_needed_after_all_leaves_its_discard_order():
    other = NewVolume("pvc-2", "ssd", 1, "default/other")
    both, bound = Order("discard", (*MAKE.volumes, other)), replace(RELEASED, phase="Bound")
    assert await orders_after([bound], standing=both) == [Order("discard", (other,))]


async def test_a_made_volume_is_discarded_only_if_the_server_has_none_on_that_node():
    discard = replace(MAKE, verb="discard")
    assert await orders_after([], standing=MAKE) == [discard]
    assert await orders_after([], standing=MAKE, on_server=replace(RELEASED, node="m")) == [discard]
    assert await orders_after([], standing=MAKE, on_server=RELEASED) == []


async def test_an_answer_cannot_give_a_claim_anothers_volume():
    forged = Answer("done", granted=(Granted("ssd/pvc-2", 1),))
    assert await orders_after([claim()], standing=MAKE, answer=forged) == [MAKE]


@pytest.mark.parametrize("text", ["", "[]", "{", '{"id": {"verb": 1}}', "[" * 100_000], ids=len)
def test_an_annotation_that_cannot_be_read_orders_nothing(text):
    assert (orders.read_orders(text), orders.read_report(text)) == ({}, NodeReport())
