"""What is not known, or cannot be worked out, is never offered and never taken for absent."""

import asyncio
import json
import os
import socket

import pytest

from agent.devices.cordons import CordonBook
from agent.devices.model import Inventory
from agent.devices.topics import Bus, Cordons
from agent.kubelet.checkpoint import FILE_NAME, Checkpoint, CheckpointError
from agent.kubelet.deviceplugin import service
from tests.support.toy import TOYS, ToyPlugin, toy
from tests.support.wait import eventually
from tests.unit.cluster.server import running

BOTH = {"a-0": True, "a-1": True}


@pytest.fixture
async def held(toy_node):
    """A pod holds one of two IDs, and the agent has stopped."""
    await toy_node.kubelet.start()
    await toy_node.start_agent(ToyPlugin(toy("a")))
    await toy_node.wait_list(BOTH)
    await toy_node.kubelet.admit("holder", {TOYS: 1})
    await toy_node.stop_agent()
    await toy_node.wait_list(None)
    return toy_node


@pytest.mark.parametrize("name", ["state/ended-pods.json", "run/sightings.json"])
async def test_a_file_of_ours_that_hangs_neither_hides_a_holder_nor_delays_it(
    held, name, monkeypatch
):
    monkeypatch.setattr("agent.host.store.DEADLINE_SECONDS", 600)
    path = held.root / name
    path.parent.mkdir(exist_ok=True)
    path.unlink(missing_ok=True)
    os.mkfifo(path)
    writer = os.open(path, os.O_RDWR)
    try:
        await asyncio.wait_for(held.start_agent(ToyPlugin(toy("a", 1))), 30)
        await held.wait_list({"a-0": False})
    finally:
        os.close(writer)


async def test_nothing_is_offered_until_it_is_known_who_holds_what(held, monkeypatch):
    monkeypatch.setattr(service, "READMISSION_SECONDS", 0)
    (held.root / "pods.sock").unlink()
    good = (held.directory / FILE_NAME).read_bytes()
    (held.directory / FILE_NAME).write_text('{"Data": {}}')
    monkeypatch.setattr(held.kubelet, "_write_checkpoint", lambda: None)
    await held.start_agent(ToyPlugin(toy("a")))
    await held.wait_list(dict.fromkeys(BOTH, False))
    report = held.allocations.report()
    assert report.waiting_for
    assert "PodDeviceEntries" in report.warnings[0]

    (held.directory / FILE_NAME).write_bytes(good)
    await held.wait_list(BOTH)


def test_only_null_means_that_the_checkpoint_has_no_entries(tmp_path):
    assert Checkpoint(tmp_path).parse(b'{"Data": {"PodDeviceEntries": null}}') == []
    with pytest.raises(CheckpointError):
        Checkpoint(tmp_path).parse(b'{"Data": {"Entries": []}}')


async def test_a_draining_id_is_not_healthy_once_its_holder_is_back(held, monkeypatch):
    monkeypatch.setattr(service, "READMISSION_SECONDS", 600)
    await held.kubelet.stop()
    await held.start_agent(ToyPlugin(toy("a", 1)))
    await held.kubelet.start()
    assert held.kubelet.failed == []
    await held.wait_list({"a-0": False})


async def test_each_attempt_has_a_new_socket_and_those_of_a_killed_agent_are_swept(held):
    with socket.socket(socket.AF_UNIX) as killed:
        killed.bind(str(held.directory / "toy-0123abcd.sock"))
    await held.start_agent(ToyPlugin(toy("a")))
    await held.wait_list(BOTH)
    (first,) = held.directory.glob("toy-*.sock")
    await held.kubelet.hang_up()
    await held.wait_list(BOTH)
    (second,) = held.directory.glob("toy-*.sock")
    assert len({first.name, second.name, "toy-0123abcd.sock"}) == 3


def new_bus():
    bus = Bus()
    bus.inventories.publish({"toy": Inventory(devices=(toy("a"), toy("b")))})
    return bus


async def use_book(state_dir, bus, *cordon, runtime_dir=None):
    book = CordonBook(state_dir, bus, runtime_dir)
    async with running(book.run()):
        await book.loaded.wait()
        async with book._editing:  # which it holds until it has stored what it found
            pass
        for name in cordon:
            await book.cordon(name)
    return bus


async def test_cordons_move_with_the_state_directory(tmp_path):
    await use_book(tmp_path / "new", new_bus(), "b")
    bus = await use_book(tmp_path / "old", new_bus(), "a")
    await use_book(tmp_path / "new", bus)
    assert (await use_book(tmp_path / "new", new_bus())).cordons.value.names == {"a"}


@pytest.mark.parametrize("content", ['{"version": 1, "da', json.dumps({"version": 99})])
@pytest.mark.parametrize(("boot", "left", "words"), [("one", {"a"}, "(a)"), ("two", set(), "lost")])
async def test_an_unreadable_file_says_what_it_cost(tmp_path, content, boot, left, words):
    await use_book(tmp_path, new_bus(), "a", runtime_dir=tmp_path / "one")
    (tmp_path / "cordons.json").write_text(content)
    bus = await use_book(tmp_path, new_bus(), runtime_dir=tmp_path / boot)
    assert bus.cordons.value == Cordons(frozenset(left))
    assert words in bus.cordons_problem.value


@pytest.mark.parametrize(
    ("word", "cordoned"),
    [
        ("toy", {"toy", "other", "a"}),
        ("toy/toy", {"toy"}),
        ("toy/other", {"other"}),
        ("other", set()),
    ],
)
async def test_a_device_may_have_the_name_of_a_plugin(toy_node, word, cordoned):
    plugin, other = ToyPlugin(toy("toy"), toy("other"), toy("a")), ToyPlugin(name="other")
    other.find()
    await toy_node.start_agent(plugin, other)
    bus = toy_node.bus
    await eventually(lambda: len(bus.inventories.value) == 2 and bus.device_lists.value)
    await use_book(toy_node.root / "state", bus, word)

    def found():
        return {s.device.name for s in bus.device_lists.value[TOYS].states if s.cordoned}

    await eventually(lambda: bus.cordons_known.value and found() == cordoned)
