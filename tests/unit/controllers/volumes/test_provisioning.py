"""No claim may keep a node from its other work, or its pod from another node."""

from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest
from msgspec.structs import replace

from agent.cluster.errors import ConflictError, ForbiddenError
from agent.cluster.records import Meta
from agent.cluster.runtime.cache import Cache, State
from agent.controllers.volumes import capacity, memory, provisioning, rejections
from agent.controllers.volumes.book import OrderBook
from agent.controllers.volumes.leader import Leader
from agent.controllers.volumes.memory import NodeMemory
from agent.controllers.volumes.orders import Answer, Order
from agent.controllers.volumes.records import Pod
from agent.controllers.volumes.upkeep import Upkeep
from agent.devices.volumes import Granted, NewVolume
from agent.telemetry.metrics import Metrics
from tests.unit.controllers.volumes.leader import (
    RELEASED,
    REMOVE,
    Server,
    claim,
    inputs_with,
    node_with,
    reconcile,
)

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


class Strict(Server):
    """A policy denies every change to a claim or a volume."""

    orders = None

    async def set_orders(self, _node, wanted):
        self.orders = list(wanted.values())

    async def create_capacity(self, _node, _storage_class, size):
        self.capacity = size

    async def deny(self, *_arguments):
        raise ForbiddenError("a policy denies it")

    create_volume = resize_volume = release_volume = delete_volume = hand_back = deny


DONE = Answer("done", granted=(Granted("ssd/pvc-1", 32 * MIB),))
GROW = replace(REMOVE, verb="grow", size=32 * MIB)
GROWING = [claim(size="32Mi", volumeName="pvc-1"), replace(RELEASED, phase="Bound")]


@pytest.mark.parametrize(
    ("cached", "standing", "answer"),
    [
        pytest.param([claim()], MAKE, DONE, id="create"),
        pytest.param([claim()], MAKE, Answer("refused", "full"), id="hand-back"),
        pytest.param(GROWING, GROW, DONE, id="resize"),
        pytest.param([RELEASED], REMOVE, DONE, id="delete"),
        pytest.param([replace(RELEASED, terminating=True)], REMOVE, DONE, id="release"),
        pytest.param([replace(RELEASED, terminating=True, deletes=False)], None, None, id="let-go"),
    ],
)
async def test_a_rejected_write_is_told_and_tried_again(cached, standing, answer):
    cached = [*cached, *pod_with(claim("next", uid="2"))]
    inputs, server = inputs_with(cached, standing=standing, answer=answer), Strict()
    with inputs.indexed():
        again = await Leader(inputs, server, Metrics())._reconcile("n")

    assert sum("a policy denies it" in each for each in server.events) == 1
    (new,) = [order for order in server.orders if order != standing]
    assert (new.names, len(server.orders)) == ({"pvc-2"}, 2 if standing else 1)
    assert 0 < again <= 10


async def test_the_lower_capacity_is_published_before_a_claim_goes_back():
    refused = {"standing": MAKE, "answer": Answer("refused", "full"), "free": 2**30}
    inputs, server, seen = inputs_with([claim(size="32Mi")], **refused), Strict(), []
    server.hand_back = AsyncMock(side_effect=lambda _claim: seen.append(server.capacity))
    with inputs.indexed():
        await Leader(inputs, server, Metrics())._reconcile("n")
    assert seen == [32 * MIB - 1]


async def test_a_claim_is_told_of_its_wait_once_the_order_stands():
    await reconcile(pod_with(claim()), server := Server())
    assert server.events == []
    await reconcile(pod_with(claim()), server, standing=MAKE)
    assert server.events == ["waiting for node n to make the volume"]


def test_a_size_with_a_fraction_of_a_byte_is_rounded_up():
    assert claim(size="1181116006400m").size == 1181116007  # how the server writes 1.1Gi


@pytest.mark.parametrize("size", ["1e400", "1e9999"])
async def test_an_absurd_size_is_ordered_as_one_that_a_node_can_refuse(size):
    (order,) = (await reconcile(pod_with(claim(size=size)), Server())).wanted.values()
    assert order.volumes[0].size == 2**63 - 1


@pytest.mark.parametrize(("count", "ordered"), [(100, [100]), (101, [])])
async def test_a_pods_claims_travel_in_one_order_of_bounded_size(count, ordered):
    claims = [claim(f"data-{number}", uid=str(number)) for number in range(count)]
    book = await reconcile(pod_with(*claims), Server())
    assert [len(order.volumes) for order in book.wanted.values()] == ordered


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    for module in (memory, provisioning, rejections):
        monkeypatch.setattr(module, "time", clock)
    return clock


@pytest.mark.parametrize(
    ("answer", "published"),
    [(Answer("refused", "full"), 2**30), (Answer("waiting", "lvm fails"), 2**30), (None, 0)],
)
async def test_a_claim_that_cannot_go_back_does_not_keep_others_off_a_node_that_answers(
    clock, answer, published
):
    inputs = inputs_with([claim()], standing=MAKE, answer=answer, free=2**30)
    leader, sizes = Leader(inputs, server := Strict(), Metrics()), []
    with inputs.indexed():
        for clock.now in range(0, 200, 10):
            await leader._reconcile("n")
            sizes.append(server.capacity)

    assert (min(sizes), sizes[-1]) == (0, published)


IN_USE = Answer("waiting", "it is in use")
LEFT_TO_OTHERS = replace(RELEASED, terminating=True, has_finalizer=False)


@pytest.mark.parametrize(
    ("verb", "like", "answer"),
    [
        pytest.param("remove", RELEASED, IN_USE, id="removal-in-use"),
        pytest.param("grow", RELEASED, IN_USE, id="growth-in-use"),
        pytest.param("remove", RELEASED, DONE, id="removal-rejected"),
        pytest.param("grow", RELEASED, DONE, id="growth-rejected"),
        pytest.param("remove", LEFT_TO_OTHERS, DONE, id="anothers-finalizer"),
    ],
)
async def test_orders_that_are_stuck_take_turns_with_those_that_wait(clock, verb, like, answer):
    def needing(name):
        volume = replace(like, metadata=Meta(name), handle=f"ssd/{name}")
        if verb == "remove":
            return [volume]
        bound = replace(volume, phase="Bound", claim=Meta(name, "default", name))
        return [bound, claim(name, "32Mi", name, volumeName=name)]

    inputs = inputs_with([each for number in range(100) for each in needing(f"pvc-{number}")])
    server, remembered, standing, tried = Strict(), NodeMemory(), {}, []
    server.read_volume = AsyncMock(side_effect=inputs.volumes.records.get)
    with inputs.indexed():
        for clock.now in range(0, 150, 10):
            answers = dict.fromkeys(standing, answer)
            book = OrderBook(node_with(standing, answers), remembered)
            await Upkeep(book, inputs, server).reconcile()
            remembered.end_reconcile()
            tried += [order.name for key, order in book.wanted.items() if key not in standing]
            standing = book.wanted
            assert len(standing) == 32

    assert len(set(tried[:100])) == 100


NEEDS = {"make": pod_with(claim()), "grow": GROWING, "remove": [RELEASED]}


@pytest.mark.parametrize(("verb", "cached"), NEEDS.items())
async def test_a_long_wait_for_a_turn_is_told_once(clock, monkeypatch, verb, cached):
    monkeypatch.setattr("agent.controllers.volumes.book.MAX_VOLUMES", 0)
    inputs, server, told = inputs_with(cached), Strict(), []
    leader = Leader(inputs, server, Metrics())
    with inputs.indexed():
        for clock.now in (0, 9, 10, 20):
            told.append((await leader._reconcile("n"), len(server.events)))

    assert told == [(10, 0), (1, 0), (1800, 1), (1790, 1)]
    assert f"waiting for its turn: node n is asked to {verb}" in server.events[0]


@pytest.mark.parametrize(
    ("cached", "standing", "answer"),
    [
        pytest.param(GROWING, GROW, Answer("waiting", "full"), id="no-room"),
        pytest.param(GROWING, GROW, DONE, id="rejected"),
        pytest.param([RELEASED], REMOVE, IN_USE, id="in-use"),
        pytest.param([RELEASED, replace(GROWING[1], metadata=Meta("twin"))], None, None, id="twin"),
    ],
)
async def test_a_wait_is_told_again_before_its_event_expires(clock, cached, standing, answer):
    inputs, server, told = inputs_with(cached, standing=standing, answer=answer), Strict(), []
    leader = Leader(inputs, server, Metrics())
    with inputs.indexed():
        for clock.now in (0, 1799, 1800, 1801):
            assert 0 < await leader._reconcile("n") <= 1800
            told.append(len(server.events))
    assert told == [1, 1, 2, 2]


@pytest.mark.parametrize("write", ["set_orders", "create_capacity"])
@pytest.mark.parametrize(("error", "events"), [(ForbiddenError, 1), (ConflictError, 0)])
@pytest.mark.parametrize("verb", NEEDS)
async def test_a_rejection_that_holds_up_a_whole_node_is_told(write, error, events, verb):
    settled = replace(RELEASED, metadata=Meta("settled"), handle="ssd/settled", deletes=False)
    inputs, server = inputs_with([*NEEDS[verb], settled]), Strict(RELEASED)
    setattr(server, write, AsyncMock(side_effect=error("a policy denies it")))
    leader = Leader(inputs, server, Metrics())
    with inputs.indexed():
        for _ in range(2):
            with pytest.raises(error):
                await leader._reconcile("n")
            leader._memory["n"].superseded = "", 0  # as if our cache had caught up
    assert ["a policy denies it" in each for each in server.events] == [True] * events


@pytest.mark.parametrize("verb", ["grow", "remove"])
async def test_a_wait_for_a_node_that_has_left_is_told(clock, verb):
    inputs, server = inputs_with(NEEDS[verb]), Strict()
    inputs.nodes = Cache()
    inputs.nodes.state = State.SYNCED
    with inputs.indexed():
        assert await Leader(inputs, server, Metrics())._reconcile("n") == 1800
    assert ["node n is not in the cluster" in each for each in server.events] == [True]


def test_an_order_that_is_done_at_last_has_a_whole_turn_to_be_completed(clock):
    standing = {str(n): replace(REMOVE, name=f"pvc-{n}") for n in range(32)}
    remembered, made_room = NodeMemory(), []
    for clock.now, answer in ((0, IN_USE), (30, DONE), (60, DONE)):
        book = OrderBook(node_with(standing, dict.fromkeys(standing, answer)), remembered)
        made_room.append(book.make_room("remove"))
        remembered.end_reconcile()
    assert made_room == [False, False, True]
