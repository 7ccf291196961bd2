"""Legacy mode: kubelet picks tickets at random, and the plugin picks the slices."""

from collections import Counter
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from agent.core.errors import AllocationError
from agent.core.offers import Health
from agent.core.topics import Bus
from agent.plugins.vgpu.allocator import Allocator
from agent.plugins.vgpu.answers import HostFiles
from agent.plugins.vgpu.fleet import Fleet
from agent.plugins.vgpu.hardware import GpuEvent, Reading
from agent.plugins.vgpu.host import Host
from agent.plugins.vgpu.remapping import UNSAVED_SECONDS, Table
from agent.plugins.vgpu.settings import VgpuSettings
from agent.plugins.vgpu.stakes import remappings
from agent.telemetry.metrics import Metrics
from tests.unit.vgpu.making import GPU, A, B, C, gpu, holding

A0, A1, B0, B1, C0, C1 = SLICES = [f"{uuid}::{n}" for uuid in (A, B, C) for n in range(2)]


class Agent:
    """Three GPUs of two slices each, with no memory of any earlier life."""

    def __init__(self, holdings=(), numa=(None,) * 3, **changes):
        self.settings = VgpuSettings(split_count=2, legacy_preferred=True, **changes)
        self.bus = Bus()
        self.bus.holdings.publish(tuple(holdings))
        self.fleet = Fleet(
            self.settings.health, self.bus.cordons, Metrics(), lambda: None, lambda _: None
        )
        for index, node in enumerate(numa):
            self.fleet.on_probe(gpu(index, numa_node=node), Reading())
        self.allocator = Allocator(self.settings, self.bus, self.fleet)
        self.allocator.follow_fleet()

    def answer(self, *tickets):
        return self.allocator.allocate(
            self.settings.resource_name, tickets, Host(HostFiles(Path()))
        )

    def slices(self, *tickets):
        return dict(remappings(self.answer(*tickets)))


def test_the_annotations_pair_tickets_with_slices_by_position():
    answer = Agent(resource_name="example.com/slice").answer(A1, A0)
    assert answer.annotations["4paradigm.com/vgpu-request"] == f"{A0},{A1}"
    assert answer.annotations["4paradigm.com/vgpu-using"] == f"{A0},{B0}"
    assert answer.envs["NVIDIA_VISIBLE_DEVICES"] == f"{A},{B}"


def test_a_ticket_keeps_its_own_slice_where_the_policy_does_not_mind():
    assert Agent().slices(A1) == {A1: A1}


def test_a_reused_ticket_keeps_its_slice_and_the_rest_is_placed_around_it():
    agent = Agent(policy="pack")
    assert agent.slices(C0) == {C0: A0}
    assert agent.slices(B0, C0) == {C0: A0, B0: A1}


def test_a_slice_of_an_unhealthy_gpu_is_neither_chosen_nor_kept():
    agent = Agent()
    assert agent.slices(C0) == {C0: A0}
    agent.fleet.on_event(GpuEvent(A, "xid", 79))
    assert agent.slices(C0, A1).keys() == {C0, A1}
    assert not {A0, A1} & set(agent.slices(C0, A1).values())


def test_the_tickets_numa_node_is_preferred():
    assert Agent(numa=(0, 1, 1)).slices(C0, C1) == {C0: C0, C1: B0}


def test_a_live_claim_wins_over_an_ended_pods_entry():
    ended, live = holding([B0], Agent().answer(B0)), holding([C0], Agent().answer(C0), pod="live")
    for holdings in ([ended, live], [live, ended]):
        agent = Agent(holdings)
        assert agent.slices(B0)[B0] != A0


def test_an_entry_that_leaves_the_checkpoint_frees_its_slice():
    agent = Agent()
    agent.bus.holdings.publish((holding([C0], agent.answer(C0)),))
    agent.allocator.surplus_tickets()
    agent.bus.holdings.publish(())
    assert agent.slices(C1) == {C1: A0}


def test_an_answer_that_is_never_saved_is_kept_for_a_bounded_time():
    table = Table()
    table.book({B0: A0}, "serial", now=0)
    table.rebuild((), now=UNSAVED_SECONDS - 1)
    assert table.tickets_by_slice() == {A0: {B0}}
    table.rebuild((), now=UNSAVED_SECONDS)
    assert table.tickets_by_slice() == {}


def test_tickets_without_a_slice_are_withheld_and_refused():
    agent = Agent(policy="pack")
    assert agent.slices(C0, C1) == {C0: A0, C1: A1}
    assert agent.allocator.surplus_tickets() == set()
    agent.fleet.on_event(GpuEvent(C, "xid", 79))
    assert agent.allocator.surplus_tickets() == {A0, A1}
    with pytest.raises(AllocationError, match="3 slices are needed, and 2 are free"):
        agent.answer(A0, B0, B1)


async def test_the_running_plugin_lists_no_more_tickets_than_it_has_slices(rig):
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
    """A kubelet that picks tickets at random, and an agent that hears of everything late."""

    def __init__(self):
        super().__init__()
        self.agent = Agent()
        self.live = {}
        self.checkpoint = []
        self.unread = []  # versions of the checkpoint that the agent has not read yet
        self.read = []
        self.ended, self.seen_ended = [], set()
        self.pods = 0

    def free_tickets(self):
        held = {i for holdings in self.live.values() for each in holdings for i in each.ids}
        return [ticket for ticket in SLICES if ticket not in held]

    def publish(self):
        alive = (each for each in self.read if each.pod not in self.seen_ended)
        self.agent.bus.holdings.publish(tuple(alive))
        self.agent.allocator.surplus_tickets()

    @precondition(free_tickets)
    @rule(
        rng=st.randoms(use_true_random=False), containers=st.integers(1, 3), refused=st.booleans()
    )
    def admit_a_pod(self, rng, containers, refused):
        """All but the last are init containers, whose tickets are used again in any grouping."""
        self.pods += 1
        pod, free = f"pod-{self.pods}", self.free_tickets()
        tickets = rng.sample(free, rng.randint(1, min(3, len(free))))
        self.live[pod] = []
        for number in range(containers):
            ids = rng.sample(tickets, rng.randint(1, len(tickets)))
            answer = self.agent.answer(*ids)  # raises if a slice was lost
            if refused and number == containers - 1:
                return self.end(pod)
            self.live[pod].append(holding(ids, answer, pod=pod, container=str(number)))
            self.checkpoint = [each for holdings in self.live.values() for each in holdings]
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
        assert max(Counter(ticket for ticket, _ in pairs).values(), default=1) == 1

    def teardown(self):
        """No slice is lost: whatever has happened, the node can still be filled."""
        if free := self.free_tickets():
            self.live["last"] = [holding(free, self.agent.answer(*free))]
        self.no_slice_is_given_twice()


TestNode = Node.TestCase
TestNode.settings = settings(max_examples=40, stateful_step_count=30)
