"""Legacy mode: kubelet picks virtual IDs at random, and the plugin picks the slices."""

from collections import Counter
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from agent.devices.lists import Health
from agent.devices.topics import Bus
from agent.errors import AllocationError
from agent.plugins.vgpu.allocator import Allocator
from agent.plugins.vgpu.edits import HostFiles
from agent.plugins.vgpu.hardware import GpuEvent, Reading
from agent.plugins.vgpu.host import Host
from agent.plugins.vgpu.remapping import UNSAVED_SECONDS, Table
from agent.plugins.vgpu.settings import VgpuSettings
from agent.plugins.vgpu.shares import remappings
from agent.plugins.vgpu.state import GpuState
from agent.telemetry.metrics import Metrics
from tests.unit.plugins.vgpu.making import GPU, A, B, C, allocation, gpu

A0, A1, B0, B1, C0, C1 = SLICES = [f"{uuid}::{n}" for uuid in (A, B, C) for n in range(2)]


class Agent:
    """Three GPUs of two slices each, with no memory of any earlier life."""

    def __init__(self, allocations=(), numa=(None,) * 3, **changes):
        self.settings = VgpuSettings(split_count=2, legacy_preferred=True, **changes)
        self.bus = Bus()
        self.bus.allocations.publish(tuple(allocations))
        self.gpu_state = GpuState(
            self.settings.health, self.bus.cordons, Metrics(), lambda: None, lambda _: None
        )
        for index, node in enumerate(numa):
            self.gpu_state.on_probe(gpu(index, numa_node=node), Reading())
        self.allocator = Allocator(self.settings, self.bus, self.gpu_state)
        self.allocator.follow_state()

    def edits(self, *virtual_ids):
        return self.allocator.allocate(
            self.settings.resource_name, virtual_ids, Host(HostFiles(Path()))
        )

    def slices(self, *virtual_ids):
        return dict(remappings(self.edits(*virtual_ids)))


def test_the_annotations_pair_virtual_ids_with_slices_by_position():
    edits = Agent(resource_name="example.com/slice").edits(A1, A0)
    assert edits.annotations["4paradigm.com/vgpu-request"] == f"{A0},{A1}"
    assert edits.annotations["4paradigm.com/vgpu-using"] == f"{A0},{B0}"
    assert edits.envs["NVIDIA_VISIBLE_DEVICES"] == f"{A},{B}"


def test_a_virtual_id_keeps_its_own_slice_where_the_policy_does_not_mind():
    assert Agent().slices(A1) == {A1: A1}


def test_a_reused_virtual_id_keeps_its_slice_and_the_rest_is_placed_around_it():
    agent = Agent(policy="pack")
    assert agent.slices(C0) == {C0: A0}
    assert agent.slices(B0, C0) == {C0: A0, B0: A1}


def test_a_slice_of_an_unhealthy_gpu_is_neither_chosen_nor_kept():
    agent = Agent()
    assert agent.slices(C0) == {C0: A0}
    agent.gpu_state.on_event(GpuEvent(A, "xid", 79))
    assert agent.slices(C0, A1).keys() == {C0, A1}
    assert not {A0, A1} & set(agent.slices(C0, A1).values())


def test_the_numa_node_of_the_virtual_ids_is_preferred():
    assert Agent(numa=(0, 1, 1)).slices(C0, C1) == {C0: C0, C1: B0}


def test_a_live_allocation_wins_over_an_ended_pods_entry():
    ended, live = (
        allocation([B0], Agent().edits(B0)),
        allocation([C0], Agent().edits(C0), pod="live"),
    )
    for allocations in ([ended, live], [live, ended]):
        agent = Agent(allocations)
        assert agent.slices(B0)[B0] != A0


def test_an_entry_that_leaves_the_checkpoint_frees_its_slice():
    agent = Agent()
    agent.bus.allocations.publish((allocation([C0], agent.edits(C0)),))
    agent.allocator.surplus_virtual_ids()
    agent.bus.allocations.publish(())
    assert agent.slices(C1) == {C1: A0}


def test_edits_that_are_never_saved_are_kept_for_a_bounded_time():
    table = Table()
    table.book({B0: A0}, "serial", now=0)
    table.rebuild((), now=UNSAVED_SECONDS - 1)
    assert table.virtual_ids_by_slice() == {A0: {B0}}
    table.rebuild((), now=UNSAVED_SECONDS)
    assert table.virtual_ids_by_slice() == {}


def test_virtual_ids_without_a_slice_are_withheld_and_refused():
    agent = Agent(policy="pack")
    assert agent.slices(C0, C1) == {C0: A0, C1: A1}
    assert agent.allocator.surplus_virtual_ids() == set()
    agent.gpu_state.on_event(GpuEvent(C, "xid", 79))
    assert agent.allocator.surplus_virtual_ids() == {A0, A1}
    with pytest.raises(AllocationError, match="3 slices are needed, and 2 are free"):
        agent.edits(A0, B0, B1)


async def test_the_running_plugin_lists_no_more_virtual_ids_than_it_has_slices(rig):
    await rig.start(legacy_preferred=True)
    await rig.hold(B0)
    assert rig.metric("gpu_container_slices", gpu=A, pod="pod") == 1

    rig.cordon(B)
    await rig.until(lambda: rig.listed() == {A1, B0})
    assert dict(remappings(await rig.plugin.allocate(GPU, [A1]))) == {A1: A1}


async def test_switching_legacy_mode_off_drains_the_gpu_that_is_really_used(rig):
    await rig.start(legacy_preferred=True)
    await rig.hold(B0)
    await rig.start()
    assert (rig.listed(), rig.listed(Health.DRAINING)) == ({B1}, {B0})


class Node(RuleBasedStateMachine):
    """A kubelet that picks virtual IDs at random, and an agent that hears of everything late."""

    def __init__(self):
        super().__init__()
        self.agent = Agent()
        self.live = {}
        self.checkpoint = []
        self.unread = []  # versions of the checkpoint that the agent has not read yet
        self.read = []
        self.ended, self.seen_ended = [], set()
        self.pods = 0

    def free_virtual_ids(self):
        held = {i for allocations in self.live.values() for each in allocations for i in each.ids}
        return [virtual_id for virtual_id in SLICES if virtual_id not in held]

    def publish(self):
        alive = (each for each in self.read if each.pod not in self.seen_ended)
        self.agent.bus.allocations.publish(tuple(alive))
        self.agent.allocator.surplus_virtual_ids()

    @precondition(free_virtual_ids)
    @rule(
        rng=st.randoms(use_true_random=False), containers=st.integers(1, 3), refused=st.booleans()
    )
    def admit_a_pod(self, rng, containers, refused):
        """All but the last are init containers, whose virtual IDs come again in any grouping."""
        self.pods += 1
        pod, free = f"pod-{self.pods}", self.free_virtual_ids()
        virtual_ids = rng.sample(free, rng.randint(1, min(3, len(free))))
        self.live[pod] = []
        for number in range(containers):
            ids = rng.sample(virtual_ids, rng.randint(1, len(virtual_ids)))
            edits = self.agent.edits(*ids)  # raises if a slice was lost
            if refused and number == containers - 1:
                return self.end(pod)
            self.live[pod].append(allocation(ids, edits, pod=pod, container=str(number)))
            self.checkpoint = [each for allocations in self.live.values() for each in allocations]
            self.unread.append(self.checkpoint)
        return None

    @precondition(lambda self: self.live)
    @rule(rng=st.randoms(use_true_random=False))
    def end_a_pod(self, rng):
        self.end(rng.choice(list(self.live)))

    def end(self, pod):
        del self.live[pod]
        self.ended.append(pod)

    @precondition(lambda self: self.ended)
    @rule()
    def the_watch_reports_an_end(self):
        self.seen_ended.add(self.ended.pop(0))
        self.publish()

    @precondition(lambda self: self.unread)
    @rule(skipped=st.integers(0, 3))
    def a_late_checkpoint_is_read(self, skipped):
        self.read, self.unread = self.unread[: skipped + 1][-1], self.unread[skipped + 1 :]
        self.publish()

    @rule(policy=st.sampled_from(["spread", "pack"]))
    def the_agent_restarts(self, policy):
        self.agent = Agent(policy=policy)
        self.ended += sorted(self.seen_ended)
        self.read, self.unread, self.seen_ended = self.checkpoint, [], set()
        self.publish()

    @invariant()
    def no_slice_is_given_twice(self):
        pairs = {p for held in self.live.values() for each in held for p in remappings(each.answer)}
        assert max(Counter(slice_id for _, slice_id in pairs).values(), default=1) == 1
        assert max(Counter(virtual_id for virtual_id, _ in pairs).values(), default=1) == 1

    def teardown(self):
        """No slice is lost: whatever has happened, the node can still be filled."""
        if free := self.free_virtual_ids():
            self.live["last"] = [allocation(free, self.agent.edits(*free))]
        self.no_slice_is_given_twice()


TestNode = Node.TestCase
TestNode.settings = settings(max_examples=40, stateful_step_count=30)
