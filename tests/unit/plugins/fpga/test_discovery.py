"""What is found in sysfs, and what is said about what is not."""

import errno
import shutil
import threading

import pytest
from structlog.testing import capture_logs

from agent.devices.lists import Health
from agent.plugins.fpga import plugin, sysfs
from agent.plugins.fpga.names import af_resource, region_resource
from agent.plugins.fpga.simulator import write_attribute
from tests.support.fpga import AF_NLB0, AF_NLB3, ARRIA10, CRASHED, NLB0, NLB3, REGION
from tests.support.wait import eventually


def nodes(edits):
    return [node.host_path.rpartition("/")[2] for node in edits.device_nodes]


def compat_ids(fpgas, fme):
    return list(fpgas.directories[fme].glob("dfl-fme-region.*/fpga_region/*/compat_id"))


async def test_either_driver_may_load_after_the_agent(fpgas, serve):
    served = await serve()
    assert served.listed() == {}
    assert "no card found" in served.notes
    assert served.published[-1].labels == {}

    fpgas.add_opae_card(ARRIA10, NLB3)
    fpgas.add_card(ARRIA10, NLB0)

    both = {AF_NLB0: {"dfl-port.0"}, AF_NLB3: {"intel-fpga-port.0"}}
    await eventually(lambda: served.on_offer() == both)
    assert served.notes == ""


async def test_resources_come_and_go_with_the_functions(fpgas, serve):
    fme = fpgas.add_card(ARRIA10, NLB0)
    served = await serve()

    fpgas.program("dfl-port.0", NLB3)
    await eventually(lambda: served.listed() == {AF_NLB3: {"dfl-port.0": Health.HEALTHY}})

    fpgas.program("dfl-port.0", CRASHED)
    crashed = {af_resource(ARRIA10, CRASHED): {"dfl-port.0": Health.UNHEALTHY}}
    await eventually(lambda: served.listed() == crashed)
    assert "crashed" in served.published[-1].devices[0].reason

    fpgas.remove_card(fme)
    await eventually(lambda: served.listed() == {})


async def test_a_card_has_the_ports_of_all_its_functions_in_numeric_order(fpgas, serve):
    fpgas.add_card(ARRIA10, *[NLB0] * 8)
    fme = fpgas.add_card(ARRIA10, NLB0, NLB0, NLB0, numa_node=1)
    fpgas.move_to_virtual_function(fme, "dfl-port.8", numa_node=0)
    served = await serve("regiondevel")

    edits = await served.allocate(REGION, [fme])

    assert nodes(edits) == ["dfl-port.8", "dfl-port.9", "dfl-port.10", fme]
    assert served.published[-1].devices[1].numa_nodes == (0, 1)


async def test_a_port_on_a_virtual_function_is_paired_with_its_fme(fpgas, serve):
    fpgas.move_to_virtual_function(fpgas.add_card(ARRIA10, NLB0), "dfl-port.0")
    assert (await serve()).on_offer() == {AF_NLB0: {"dfl-port.0"}}


async def test_an_fme_with_no_visible_port_is_no_device(fpgas, serve):
    fpgas.add_card(ARRIA10, NLB0)
    shutil.rmtree(fpgas.directories["dfl-port.0"])
    assert (await serve("regiondevel")).listed() == {}


async def test_ids_are_normalised(fpgas, serve):
    fpgas.add_card(" 69528DB6-EB31-577A-8C36-68F9FAA081F6\r", NLB0.upper())
    assert (await serve()).on_offer() == {AF_NLB0: {"dfl-port.0"}}


@pytest.mark.parametrize("content", [None, "-1", "", "many"])
async def test_an_unknown_numa_node_gives_no_topology(fpgas, serve, content):
    numa_node = fpgas.directories[fpgas.add_card(ARRIA10, NLB0)].parents[2] / "numa_node"
    numa_node.unlink()
    if content is not None:
        write_attribute(numa_node, content)
    assert (await serve()).published[-1].devices[0].numa_nodes == ()


@pytest.mark.parametrize("mode", ["af", "region"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        pytest.param(None, "load the modules dfl_fme_mgr", id="missing"),
        pytest.param(b"69528db6\n", "not 32 hex digits", id="short"),
        pytest.param(b"\xff" * 32, "not 32 hex digits", id="not-text"),
    ],
)
async def test_a_card_without_an_interface_id_is_explained_once(fpgas, serve, mode, content, cause):
    (compat_id,) = compat_ids(fpgas, fpgas.add_card(ARRIA10, NLB0))
    compat_id.write_bytes(content) if content else compat_id.unlink()
    fpgas.add_card(ARRIA10, NLB0)

    with capture_logs() as logs:
        served = await serve(mode)
        await served.rescanned()

    assert served.on_offer() in ({AF_NLB0: {"dfl-port.1"}}, {REGION: {"dfl-fme.1"}})
    assert "dfl-fme.0 at 0000:81:00.0" in served.notes
    assert cause in served.notes
    assert [entry["reason"] for entry in logs] == [served.notes]


async def test_only_af_mode_needs_an_afu_id(fpgas, serve):
    fpgas.add_card(ARRIA10, NLB0)
    (fpgas.directories["dfl-port.0"] / "afu_id").unlink()

    served = await serve("af")
    assert served.listed() == {}
    assert "dfl-port.0 at 0000:81:00.0 is not offered: it has no AFU ID" in served.notes

    assert (await serve("region")).on_offer() == {REGION: {"dfl-fme.0"}}


async def test_a_busy_port_keeps_its_last_function(fpgas, serve, failing_reads):
    fpgas.add_card(ARRIA10, NLB0)
    served = await serve()

    failing_reads[fpgas.directories["dfl-port.0"] / "afu_id"] = errno.EBUSY
    fpgas.program("dfl-port.0", NLB3)
    await served.rescanned()
    assert len(served.published) == 1

    failing_reads.clear()
    await eventually(lambda: served.on_offer() == {AF_NLB3: {"dfl-port.0"}})


async def test_a_port_that_stays_busy_never_hides_its_card(fpgas, serve, failing_reads):
    fpgas.add_card(ARRIA10, NLB0)
    failing_reads[fpgas.directories["dfl-port.0"] / "afu_id"] = errno.EBUSY

    assert "being programmed" in (await serve("af")).notes
    assert (await serve("region")).on_offer() == {REGION: {"dfl-fme.0"}}


async def test_an_unreadable_interface_id_withdraws_nothing(fpgas, serve, failing_reads):
    (compat_id,) = compat_ids(fpgas, fpgas.add_card(ARRIA10, NLB0))
    served = await serve("region")

    failing_reads[compat_id] = errno.EIO
    await served.rescanned()

    assert served.on_offer() == {REGION: {"dfl-fme.0"}}


async def test_a_failed_scan_withdraws_nothing(fpgas, serve):
    fpgas.add_card(ARRIA10, NLB0)
    served = await serve()

    (fpgas.sysfs / "class/fpga").symlink_to("fpga")  # a loop, which even root cannot list

    await eventually(lambda: "cannot scan" in served.notes)
    assert served.on_offer() == {AF_NLB0: {"dfl-port.0"}}
    (fpgas.sysfs / "class/fpga").unlink()
    await eventually(lambda: served.notes == "")


async def test_a_hung_driver_holds_up_no_allocation(fpgas, serve, monkeypatch):
    fpgas.add_card(ARRIA10, NLB0)
    served = await serve()
    released = threading.Event()
    monkeypatch.setattr(plugin, "DEADLINE_SECONDS", 0.02)
    monkeypatch.setattr(sysfs, "scan", lambda root: released.wait() and ())
    try:
        await eventually(lambda: "no answer within" in served.notes)
        assert nodes(await served.allocate(AF_NLB0, ["dfl-port.0"])) == ["dfl-port.0"]
    finally:
        released.set()


async def test_a_crashed_card_moves_to_its_own_region(fpgas, serve):
    fpgas.add_card(CRASHED, CRASHED)
    served = await serve("region")
    assert served.listed() == {region_resource(CRASHED): {"dfl-fme.0": Health.UNHEALTHY}}
