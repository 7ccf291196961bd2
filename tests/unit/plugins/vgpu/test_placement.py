import random
from collections import Counter
from fractions import Fraction
from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.plugins.vgpu.hardware import Link
from agent.plugins.vgpu.partitioning import gpu_named_by
from agent.plugins.vgpu.placement import Placement, link_score
from tests.unit.plugins.vgpu.making import A, B, C, D, partition


def choose(policy, free, size, *, split=4, links=None, must=(), numa=(None,) * 4):
    """`free` counts the free slices of each GPU. Returns the chosen ones, counted by GPU."""
    partitions = [partition(index, split, numa_node=numa[index]) for index in range(len(free))]
    available = [i for each, count in zip(partitions, free, strict=True) for i in each.ids[:count]]
    links = {frozenset(pair): link for pair, link in (links or {}).items()}
    chosen = Placement(partitions, links, policy).choose(available, must, size)
    assert len(set(chosen)) == size
    assert set(must) <= set(chosen) <= set(available)
    return Counter(map(gpu_named_by, chosen))


@pytest.mark.parametrize(
    ("policy", "free", "size", "expected"),
    [
        pytest.param("spread", [2, 4, 3], 1, {B: 1}, id="spread-takes-the-emptiest"),
        pytest.param("spread", [1, 4, 0], 2, {A: 1, B: 1}, id="spread-uses-distinct-gpus"),
        pytest.param("spread", [2, 4], 4, {A: 1, B: 3}, id="spread-evens-out-the-rest"),
        pytest.param("spread", [4, 4], 3, {A: 2, B: 1}, id="ties-go-to-the-lowest-address"),
        pytest.param("pack", [4, 1, 3], 1, {B: 1}, id="pack-takes-the-fullest"),
        pytest.param("pack", [4, 1, 3], 2, {C: 2}, id="pack-keeps-a-container-on-one-gpu"),
        pytest.param("pack", [4, 2, 4], 5, {A: 3, B: 2}, id="pack-fills-one-gpu-first"),
    ],
)
def test_policies(policy, free, size, expected):
    assert choose(policy, free, size) == expected


def test_links_beat_load_and_numa_breaks_their_ties():
    assert choose("spread", [4, 1, 4, 1], 2, links={(B, D): Link(1, 50)}) == {B: 1, D: 1}
    assert choose("spread", [4, 4, 1, 4], 2, numa=(0, 1, 0, 2)) == {A: 1, C: 1}


def test_what_must_be_included_draws_its_neighbour():
    links = {(A, B): Link(4, 10), (C, D): Link(0, 10)}
    assert choose("spread", [4] * 4, 2, links=links, must=[f"{D}::2"]) == {C: 1, D: 1}


def test_a_single_gpu_leaves_a_linked_pair_whole():
    assert choose("spread", [1, 1, 1], 1, split=1, links={(A, B): Link(2, 10)}) == {C: 1}


@pytest.mark.parametrize(
    ("link", "score"), [(Link(2, 10), 250), (Link(36, 0), 1860), (Link(0, 50), 10), (Link(), 0)]
)
def test_link_scores(link, score):
    assert link_score(link) == score


@pytest.mark.parametrize("policy", ["spread", "pack"])
@pytest.mark.parametrize(
    ("partitions", "available", "must", "size", "expected"),
    [
        pytest.param([], ["y", "x"], [], 1, ["x"], id="no-gpu-is-known"),
        pytest.param([partition(0, 1)], ["x", A], [], 2, [A, "x"], id="unknown-ids-fill-up"),
        pytest.param([partition(0, 1)], [A, A], [], 3, [A], id="too-few"),
        pytest.param(
            [partition(0, 1)], [A], ["x", "x"], 2, ["x", A], id="unknown-id-must-be-included"
        ),
        pytest.param([partition(0, 1)], [A], [], -1, [], id="nothing-is-asked"),
    ],
)
def test_odd_requests_get_a_plain_choice(policy, partitions, available, must, size, expected):
    assert Placement(partitions, {}, policy).choose(available, must, size) == expected


def random_node(rng, gpus):
    partitions = [
        partition(i, rng.choice([1, 2, 3, 4]), numa_node=rng.choice([0, 1])) for i in range(gpus)
    ]
    links = {
        frozenset((a.gpu.uuid, b.gpu.uuid)): Link(rng.choice([0, 0, 0, 2]), rng.choice([10, 50]))
        for a, b in combinations(partitions, 2)
    }
    return partitions, links, [i for each in partitions for i in each.ids if rng.random() < 0.8]


@settings(max_examples=300)
@given(st.integers(), st.integers(1, 8), st.sampled_from(["spread", "pack"]))
def test_the_choice_is_the_brute_force_optimum(seed, gpus, policy):
    rng = random.Random(seed)
    partitions, links, available = random_node(rng, gpus)
    size = rng.randint(0, min(len(available), 9))
    must = rng.sample(available, rng.randint(0, min(size, 2)))
    free, fixed = Counter(map(gpu_named_by, available)), Counter(map(gpu_named_by, must))
    sign = 1 if policy == "spread" else -1

    def possible(chosen):
        uuids = {each.gpu.uuid for each in chosen}
        fewest = len(must) + len(uuids - fixed.keys())
        return fixed.keys() <= uuids <= free.keys() and fewest <= size <= sum(map(free.get, uuids))

    def merit(chosen):
        pairs = [(a.gpu, b.gpu) for a, b in combinations(chosen, 2)]
        return (
            sign * len(chosen),
            sum(link_score(links[frozenset((a.uuid, b.uuid))]) for a, b in pairs),
            sum(a.numa_node == b.numa_node for a, b in pairs),
            -sign * sum(1 - Fraction(free[each.gpu.uuid], len(each.ids)) for each in chosen),
        )

    ids = Placement(partitions, links, policy).choose(available, must, size)

    assert len(ids) == len(set(ids)) == size
    assert set(must) <= set(ids) <= set(available)
    every_set = (chosen for n in range(gpus + 1) for chosen in combinations(partitions, n))
    used = [each for each in partitions if set(each.ids) & set(ids)]
    assert merit(used) == max(map(merit, filter(possible, every_set)))
    rng.shuffle(available)
    assert Placement(partitions[::-1], links, policy).choose(available, must, size) == ids


def test_a_search_too_large_to_finish_still_finds_the_island():
    partitions = [partition(index, 1) for index in range(32)]
    island = [each.gpu.uuid for each in partitions[1::4]]
    links = dict.fromkeys(map(frozenset, combinations(island, 2)), Link(2, 30))
    assert (
        Placement(partitions, links, "spread").choose([each.gpu.uuid for each in partitions], [], 8)
        == island
    )


@settings(max_examples=20)
@given(st.integers())
def test_a_search_too_large_to_finish_still_packs_into_the_fewest_gpus(seed):
    partitions, links, available = random_node(random.Random(seed), 20)
    rooms = sorted(Counter(map(gpu_named_by, available)).values(), reverse=True)
    ids = Placement(partitions, links, "pack").choose(available, [], sum(rooms[:6]) - 1)
    assert len(set(ids)) == sum(rooms[:6]) - 1
    assert len(set(map(gpu_named_by, ids))) <= 6
