"""Allocation, holders across changes of mode and function, CDI specs and the Node annotation."""

import shutil
import subprocess
import sys

import pytest
import yaml

from agent.devices.lists import Health
from agent.devices.model import Allocation, ContainerEdits, DeviceNode
from agent.errors import AllocationError
from agent.plugins.fpga.override import ANNOTATION
from tests.support.fpga import AF_NLB0, AF_NLB3, ARRIA10, NLB0, NLB3, REGION
from tests.support.wait import eventually

SPEC = "intel.cdi.k8s.io-fpga-dfl-fme.0.yaml"
AS_PORTS = {AF_NLB0: {"dfl-port.0", "dfl-port.1", "dfl-port.2"}}
AS_CARDS = {REGION: {"dfl-fme.0", "dfl-fme.1"}}


@pytest.fixture(autouse=True)
def _two_cards(fpgas):
    fpgas.add_card(ARRIA10, NLB0, NLB0)
    fpgas.add_card(ARRIA10, NLB0)


async def hold(served, resource, *ids):
    edits = await served.allocate(resource, ids)
    allocation = Allocation(
        pod_uid="uid", container="main", resource=resource, ids=ids, answer=edits
    )
    served.bus.allocations.publish((allocation,))
    return allocation


async def test_the_container_edits_do_not_depend_on_the_order_of_the_ids(serve):
    served = await serve("region")
    edits = await served.allocate(REGION, ["dfl-fme.1", "dfl-fme.0"])
    assert edits == await served.allocate(REGION, ["dfl-fme.0", "dfl-fme.1"])
    assert (len(edits.device_nodes), len(edits.cdi_devices)) == (3, 2)


@pytest.mark.parametrize(
    ("resource", "name", "cause"),
    [
        pytest.param(AF_NLB0, "dfl-port.7", "not a device", id="unknown"),
        pytest.param(AF_NLB0, "dfl-fme.0", "not a device", id="a-card-as-a-port"),
        pytest.param(REGION, "../../etc/passwd", "not a device", id="a-path"),
        pytest.param(AF_NLB3, "dfl-port.0", f"is now {AF_NLB0}", id="another-function"),
    ],
)
async def test_allocate_refuses(serve, resource, name, cause):
    with pytest.raises(AllocationError, match=cause):
        await (await serve()).allocate(resource, [name])


@pytest.mark.parametrize(
    ("was", "now", "resource", "name"),
    [
        ("af", "region", AF_NLB0, "dfl-port.0"),
        ("region", "af", REGION, "dfl-fme.0"),
        ("regiondevel", "af", REGION, "dfl-fme.0"),
    ],
)
async def test_an_id_picked_just_before_a_mode_change_is_honoured(serve, was, now, resource, name):
    served = await serve(was)
    before = await served.allocate(resource, [name])

    served.bus.node_annotations.publish({ANNOTATION: now})
    await eventually(lambda: resource not in served.listed())

    assert await served.allocate(resource, [name]) == before


@pytest.mark.parametrize(
    ("was", "held", "now", "meanwhile", "afterwards"),
    [
        ("af", (AF_NLB0, "dfl-port.1"), "region", {REGION: {"dfl-fme.1"}}, AS_CARDS),
        ("region", (REGION, "dfl-fme.0"), "af", {AF_NLB0: {"dfl-port.2"}}, AS_PORTS),
        ("region", (REGION, "dfl-fme.0"), "regiondevel", {REGION: {"dfl-fme.1"}}, AS_CARDS),
        ("regiondevel", (REGION, "dfl-fme.0"), "region", {REGION: {"dfl-fme.1"}}, AS_CARDS),
    ],
)
async def test_a_held_card_drains_into_a_new_mode(serve, was, held, now, meanwhile, afterwards):
    allocation = await hold(await serve(was), *held)

    served = await serve(now, allocations=[allocation])

    assert served.on_offer() == meanwhile
    assert served.listed()[held[0]][held[1]] is Health.DRAINING
    served.bus.allocations.publish(())
    assert served.on_offer() == afterwards


@pytest.mark.parametrize("mode", ["af", "region", "regiondevel"])
async def test_an_ordinary_holder_changes_no_list(serve, mode):
    served = await serve(mode)
    before = served.listed()
    await hold(served, *((AF_NLB0, "dfl-port.0") if mode == "af" else (REGION, "dfl-fme.0")))
    await served.rescanned()
    assert served.listed() == before


async def test_a_held_port_is_not_offered_under_its_new_function(fpgas, serve):
    served = await serve()
    await hold(served, AF_NLB0, "dfl-port.0")

    fpgas.program("dfl-port.0", NLB3)
    await served.rescanned()

    assert served.on_offer() == {AF_NLB0: {"dfl-port.1", "dfl-port.2"}}
    served.bus.allocations.publish(())
    assert served.on_offer()[AF_NLB3] == {"dfl-port.0"}


async def test_a_held_port_that_a_reboot_gave_to_another_card_is_not_sold_twice(fpgas, serve):
    port = str(fpgas.dev / "dfl-port.2")
    edits = ContainerEdits(
        device_nodes=(DeviceNode(port, port),),
        annotations={"com.intel.fpga.mode": "fpga.intel.com/region"},
    )
    allocation = Allocation(
        pod_uid="u", container="c", resource=REGION, ids=("dfl-fme.0",), answer=edits
    )

    served = await serve("region", allocations=[allocation])

    assert served.listed() == {REGION: {"dfl-fme.0": Health.HEALTHY, "dfl-fme.1": Health.UNHEALTHY}}
    assert "renumbered" in served.published[-1].devices[1].reason


@pytest.mark.parametrize("name", ["0000:81:00.0", "dfl-fme.0"])
async def test_a_cordon_names_a_card_in_any_mode(serve, name):
    assert (await serve("af")).on_offer([name]) == {AF_NLB0: {"dfl-port.2"}}
    assert (await serve("region")).on_offer([name]) == {REGION: {"dfl-fme.1"}}


async def test_the_spec_replaces_the_one_of_intels_plugin(serve, paths):
    paths.cdi_dir.mkdir()
    (paths.cdi_dir / SPEC).write_text("path: /opt/intel/fpga-sw/intel-fpga-crihook")

    await serve("region")

    spec = yaml.safe_load((paths.cdi_dir / SPEC).read_text())
    (device,) = spec["devices"]
    (hook,) = device["containerEdits"]["hooks"]
    assert (spec["cdiVersion"], spec["kind"]) == ("0.5.0", "intel.cdi.k8s.io/fpga")
    assert (device["name"], hook["hookName"]) == ("dfl-fme.0", "createRuntime")
    assert (paths.cdi_dir / SPEC).stat().st_mode & 0o777 == 0o644
    assert len(list(paths.cdi_dir.iterdir())) == 2


@pytest.mark.parametrize("mode", ["af", "regiondevel"])
async def test_other_modes_write_no_spec(serve, paths, mode):
    await serve(mode)
    assert not paths.cdi_dir.exists()


async def test_a_lost_spec_is_back_after_a_scan(serve, paths):
    await serve("region")
    (paths.cdi_dir / SPEC).unlink()
    await eventually((paths.cdi_dir / SPEC).exists)


async def test_a_holders_spec_is_back_before_its_driver_and_in_any_mode(fpgas, serve, paths):
    allocation = await hold(await serve("region"), REGION, "dfl-fme.0")
    await serve("af")
    shutil.rmtree(paths.cdi_dir)
    shutil.rmtree(fpgas.sysfs)

    served = await serve("af", allocations=[allocation])

    assert [path.name for path in paths.cdi_dir.iterdir()] == [SPEC]
    assert served.on_offer() == {REGION: {"dfl-fme.0"}}


async def test_stored_container_edits_cannot_name_a_file_for_us_to_write(serve, paths):
    edits = ContainerEdits(
        cdi_devices=("intel.cdi.k8s.io/fpga=x/../../y", "other.example/fpga=dfl-fme.0")
    )
    allocation = Allocation(pod_uid="u", container="c", resource=REGION, ids=("x",), answer=edits)
    await serve("af", allocations=[allocation])
    assert not paths.cdi_dir.exists()


async def test_allocate_fails_while_the_spec_cannot_be_written(serve, paths):
    paths.cdi_dir.touch()
    served = await serve("region")
    assert "host.cdiDir" in served.notes
    with pytest.raises(AllocationError, match=f"cannot write CDI specs to {paths.cdi_dir}"):
        await served.allocate(REGION, ["dfl-fme.0"])

    paths.cdi_dir.unlink()
    await served.allocate(REGION, ["dfl-fme.0"])
    assert (paths.cdi_dir / SPEC).exists()


async def test_the_annotation_is_followed_until_it_is_removed(serve):
    served = await serve("af")

    served.bus.node_annotations.publish({ANNOTATION: "region"})
    await eventually(lambda: served.on_offer() == AS_CARDS)
    assert ANNOTATION in served.notes
    assert served.published[-1].labels == {"device-agent/fpga.mode": "region"}

    served.bus.node_annotations.publish({"other": "annotation"})
    await eventually(lambda: served.on_offer() == AS_PORTS)


@pytest.mark.parametrize(("annotated", "expected"), [("", AS_PORTS), ("region", AS_CARDS)])
async def test_an_unknown_mode_is_reported_and_changes_nothing(serve, annotated, expected):
    served = await serve("af", annotations={ANNOTATION: annotated})

    served.bus.node_annotations.publish({ANNOTATION: "regoin"})

    await eventually(lambda: "'regoin' is ignored" in served.notes)
    assert served.on_offer() == expected


async def test_the_last_mode_seen_is_served_first_after_a_restart(serve):
    await (await serve("af", annotations={ANNOTATION: "region"})).rescanned()

    served = await serve("af")
    assert served.on_offer() == AS_CARDS
    assert len(served.published) == 1

    served.bus.node_annotations.publish({})
    await served.rescanned()
    assert (await serve("af")).on_offer() == AS_PORTS


async def test_a_mode_that_cannot_be_stored_is_served_and_stored_later(serve, paths):
    paths.state_dir.touch()
    served = await serve("af", annotations={ANNOTATION: "region"})
    await eventually(lambda: "will be forgotten" in served.notes)
    assert served.on_offer() == AS_CARDS

    paths.state_dir.unlink()
    await eventually(lambda: "will be forgotten" not in served.notes)
    assert (await serve("af")).on_offer() == AS_CARDS


async def test_a_damaged_memory_of_the_mode_gives_the_configured_one(serve, paths):
    paths.state_dir.mkdir()
    (paths.state_dir / "fpga-mode.json").write_text('{"version": 1, "data": {"mode": "x"}}')
    assert (await serve("af")).on_offer() == AS_PORTS


def test_the_agent_does_not_import_the_hook():
    script = "import sys, agent.plugins.fpga.plugin; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    for module in ("hook", "bundle", "programming", "bitstream", "elf", "ioctl"):
        assert f"agent.plugins.fpga.{module}" not in loaded


async def test_a_first_scan_that_fails_does_not_say_that_cards_are_gone(fpgas, serve):
    entries = fpgas.sysfs / "class/fpga_region"
    aside = entries.rename(entries.with_name("aside"))
    entries.symlink_to(entries.name)  # A loop, which not even root can list.

    served = await serve()
    assert "cannot scan" in served.notes
    assert served.published[-1].pending

    entries.unlink()
    aside.rename(entries)
    await eventually(lambda: served.on_offer() == AS_PORTS)
    assert not served.published[-1].pending
