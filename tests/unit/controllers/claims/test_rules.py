import pytest

from agent.controllers.claims.model import Group, Prepared, Result, allocations_of
from agent.controllers.claims.objects import read_claim
from agent.controllers.claims.rules import check_room
from agent.devices.claims import ClaimRef, Grant, ObstacleError
from agent.devices.model import Capacity, Claimable, Device, Inventory

CAPACITY = {"memory": Capacity(16), "cores": Capacity(100)}
SHARED = Claimable(names={"A": "a"}, attributes={}, capacity=CAPACITY, shareable=True)
INVENTORY = Inventory(devices=(Device(name="A", resource="d", ids=("A",), claimable=SHARED),))


def claim(*grants):
    results = tuple(Result(request="r", pool="n", grant=grant) for grant in grants)
    group = Group(results, tuple(grant.device.upper() for grant in grants))
    return Prepared(ref=ClaimRef("ns", "held", "1"), groups=(group,), users=(), boot_id="")


def share(memory, cores=0):
    return Grant("a", {"memory": memory, "cores": cores})


@pytest.mark.parametrize(
    ("held", "wanted", "fits"),
    [
        pytest.param([share(6), share(6)], [share(4)], True, id="exactly-full"),
        pytest.param([share(6)], [share(6), share(5)], False, id="own-shares-add-up"),
        pytest.param([share(1, 60)], [share(1, 50)], False, id="cores-count-too"),
        pytest.param([Grant("a")], [share(1)], False, id="held-whole"),
        pytest.param([share(1)], [Grant("a")], False, id="wanted-whole"),
        pytest.param([Grant("b")], [Grant("a")], True, id="another-device"),
        pytest.param([Grant("a")], [Grant("a", watching=True)], True, id="admin-needs-no-room"),
        pytest.param([Grant("a", watching=True)], [Grant("a")], True, id="admin-takes-no-room"),
    ],
)
def test_room(held, wanted, fits):
    arguments = claim(*wanted).results, [claim(*held)], INVENTORY
    if fits:
        check_room(*arguments)
    else:
        with pytest.raises(ObstacleError, match="a has no room beside ns/held"):
            check_room(*arguments)


def test_a_claim_holds_each_device_once_and_none_by_admin_access():
    held = claim(share(1, 5), share(2, 5), Grant("b", watching=True))
    (allocation,) = allocations_of("d", held.ref, held.groups, ())
    assert allocation.ids == ("A",)
    assert allocation.claim.amounts == {"A": {"memory": 3, "cores": 10}}


def test_only_our_results_are_read_and_a_token_amount_is_no_limit():
    amounts = {"memory": "1Ki", "cores": "1m", "other": "500m"}
    ours = {"driver": "d", "request": "gpu/small", "device": "a", "consumedCapacity": amounts}
    devices = {"results": [{"driver": "nic"}, ours]}
    (result,) = read_claim(
        {"metadata": {}, "status": {"allocation": {"devices": devices}}}, "d"
    ).results
    assert (result.request, result.grant.amounts) == (
        "gpu",
        {"memory": 1024, "cores": 0, "other": 1},
    )
