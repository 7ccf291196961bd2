"""An allocation ends on evidence, and on nothing else."""

import pytest

from agent.controllers.allocations.ledger import KnownPod, Ledger
from agent.kubelet.pod_resources import PodListing
from tests.support.toy import TOYS, allocation

WEB, OTHER = ("shop", "web"), ("shop", "other")
ENTRY = allocation("a-0", uid="u1")
NOBODY = PodListing(frozenset(), {})


def held_by(name):
    return PodListing(frozenset([name]), {(TOYS, "a-0"): name})


def uids(ledger):
    return [held.pod_uid for held in ledger.allocations()]


@pytest.fixture
def ledger():
    """One entry, first seen at time 10."""
    ledger = Ledger()
    ledger.read_checkpoint([ENTRY], 10)
    return ledger


def test_kubelet_alone_can_name_a_holder(ledger):
    ledger.read_pod_resources(held_by(WEB), 11)
    assert [(held.namespace, held.pod) for held in ledger.allocations()] == [WEB]


def test_a_listing_from_before_the_entry_names_nobody(ledger):
    ledger.read_pod_resources(held_by(OTHER), 9)
    assert ledger.allocations() == (ENTRY,)


def test_a_dropped_entry_ends_it(ledger):
    ledger.read_checkpoint([], 11)
    assert uids(ledger) == []


def test_a_terminal_phase_ends_it_although_the_entry_stays(ledger):
    ledger.read_pods({"u1": KnownPod(WEB, finished=True)}, 5)
    ledger.read_checkpoint([ENTRY], 11)
    ledger.read_pods({}, 5)
    assert uids(ledger) == []


def test_a_seen_deletion_ends_it(ledger):
    ledger.pod_deleted("u1")
    assert uids(ledger) == []


def test_its_ids_recorded_for_another_pod_end_it(ledger):
    ledger.read_checkpoint([ENTRY, allocation("a-0", uid="u2")], 11)
    assert uids(ledger) == ["u2"]


def test_its_ids_listed_for_another_pod_end_it(ledger):
    ledger.read_pods({"u1": KnownPod(WEB, finished=False)}, 5)
    ledger.read_pod_resources(held_by(OTHER), 11)
    assert uids(ledger) == []


def test_an_init_container_s_ids_may_be_held_again_by_its_own_pod(ledger):
    ledger.read_checkpoint([ENTRY, allocation("a-0", uid="u1", container="next")], 11)
    assert uids(ledger) == ["u1", "u1"]


def test_absence_from_the_pod_list_alone_frees_nothing(ledger):
    """That is a static pod whose mirror is not there."""
    ledger.read_pod_resources(held_by(WEB), 11)
    assert ledger.read_pods({}, 12) is None
    assert uids(ledger) == ["u1"]


def test_absence_from_pod_resources_alone_frees_nothing(ledger):
    """That is a pod whose init container held the device."""
    ledger.read_pod_resources(NOBODY, 11)
    ledger.read_pods({"u1": KnownPod(WEB, finished=False)}, 12)
    assert uids(ledger) == ["u1"]


@pytest.mark.parametrize("listed_at", [None, 9])
def test_absence_from_both_counts_only_with_a_list_begun_after_the_entry(ledger, listed_at):
    ledger.read_pod_resources(NOBODY, 11)
    assert ledger.read_pods({}, listed_at) == 10
    assert uids(ledger) == ["u1"]
    assert ledger.read_pods({}, 12) is None
    assert uids(ledger) == []


def test_a_static_pod_that_comes_back_holds_its_ids_again(ledger):
    ledger.read_pod_resources(NOBODY, 11)
    ledger.read_pods({}, 12)
    assert (uids(ledger), ledger.ended()) == ([], {"u1"})
    ledger.read_pods({"u1": KnownPod(WEB, finished=False)}, 12)
    assert uids(ledger) == ["u1"]


def test_a_new_allocation_under_an_ended_uid_counts(ledger):
    ledger.pod_deleted("u1")
    ledger.read_checkpoint([allocation("a-1", uid="u1")], 11)
    assert uids(ledger) == ["u1"]


def test_only_a_pod_from_the_api_server_shows_that_kubelet_has_its_pods_back(ledger):
    ledger.read_checkpoint([ENTRY, allocation("a-1", uid="0f" * 16)], 11)
    static_only = PodListing(frozenset([OTHER]), {(TOYS, "a-1"): OTHER})
    listings = (None, NOBODY, static_only, held_by(WEB))
    assert [ledger.is_readmitted(listing) for listing in listings] == [False, False, False, True]
