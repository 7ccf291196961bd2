"""Chooses slices for a container, from scores that are worked out once. Pure.

A choice is judged by these, each only breaking the ties of the one before:

1. the number of GPUs: as many as can be for `spread`, as few for `pack`;
2. the links between those GPUs, summed over their pairs;
3. how many of the pairs share a NUMA node;
4. how full the GPUs are: the emptiest for `spread`, the fullest for `pack`;
5. the weakest links to all GPUs with room, which leaves well-linked sets for later pods;
6. the lowest PCI addresses.
"""

import heapq
import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import islice

from agent.plugins.vgpu.hardware import Link
from agent.plugins.vgpu.partitioning import Partition
from agent.plugins.vgpu.search import best_subset

NVLINK_SCORE = 100
MAX_NVLINKS = 18
ANCESTOR_SCORES: dict[int | None, int] = {0: 60, 10: 50, 20: 40, 30: 30, 40: 20, 50: 10}

Links = Mapping[frozenset[str], Link]
"""By the UUIDs of the two GPUs."""


def link_score(link: Link) -> int:
    return NVLINK_SCORE * min(link.nvlinks, MAX_NVLINKS) + ANCESTOR_SCORES.get(link.ancestor, 0)


class Placement:
    """The slices of one resource."""

    def __init__(self, partitions: Iterable[Partition], links: Links, policy: str) -> None:
        self._partitions = sorted(partitions, key=lambda partition: partition.gpu.position)
        self._pack = policy == "pack"
        self._position = {
            i: at for at, partition in enumerate(self._partitions) for i in partition.ids
        }
        self._ids = set(self._position)

        gpus = [partition.gpu for partition in self._partitions]
        self._links = [
            [link_score(links.get(frozenset((a.uuid, b.uuid)), Link())) for b in gpus] for a in gpus
        ]
        # Criteria 2 to 5 become one integer, in which a step of each outweighs all later ones.
        load_step = sum(map(sum, self._links)) + 1
        full = math.lcm(*(len(partition.ids) for partition in self._partitions)) * load_step
        numa_step = full * (len(gpus) + 1)
        link_step = numa_step * (len(gpus) ** 2 + 1)
        self._slice_load = [full // len(partition.ids) for partition in self._partitions]
        self._pairs = [
            [
                score * link_step + (a.numa_node == b.numa_node) * numa_step if a is not b else 0
                for b, score in zip(gpus, row, strict=True)
            ]
            for a, row in zip(gpus, self._links, strict=True)
        ]

    def has(self, device_id: str) -> bool:
        return device_id in self._ids

    def choose(
        self, available: Collection[str], must_include: Sequence[str], size: int
    ) -> list[str]:
        """Return `size` IDs, or all there are. IDs that are not ours only fill a shortfall."""
        chosen = list(dict.fromkeys(must_include))
        # Subtracting in place is the cheapest way to take in 10,000 IDs.
        taken = self._ids.copy()
        taken.difference_update(available)
        taken.update(self._ids.intersection(chosen))

        held = Counter(map(self._position.__getitem__, taken))
        room = [
            len(partition.ids) - held.get(at, 0) for at, partition in enumerate(self._partitions)
        ]
        fixed = {self._position[i] for i in chosen if i in self._position}
        if (need := min(size - len(chosen), sum(room))) > 0:
            gpus = self._choose_gpus(room, fixed, need)
            for at, count in sorted(self._share_out(gpus, room, fixed, need).items()):
                chosen += islice((i for i in self._partitions[at].ids if i not in taken), count)
        if len(chosen) < size:
            chosen += sorted(set(available).difference(chosen))[: size - len(chosen)]
        return chosen

    def _choose_gpus(self, room: list[int], fixed: set[int], need: int) -> list[int]:
        others = [at for at, free in enumerate(room) if free and at not in fixed]
        if self._pack:
            need -= sum(room[at] for at in fixed)
            count = _fewest([room[at] for at in others], need)
        else:
            count, need = min(need, len(others)), 0

        def worth(at: int) -> int:
            load = self._load(at, room[at])
            ties = sum(map(self._links[at].__getitem__, others))
            with_fixed = sum(map(self._pairs[at].__getitem__, fixed))
            return with_fixed + (load if self._pack else -load) - ties

        pairs = [[self._pairs[a][b] for b in others] for a in others] if count > 1 else []
        rooms = [room[at] for at in others]
        best = best_subset(list(map(worth, others)), pairs, count, rooms, need)
        return [*fixed, *(others[index] for index in best)]

    def _share_out(
        self, gpus: list[int], room: list[int], fixed: set[int], need: int
    ) -> dict[int, int]:
        """Give one slice to each GPU that is new to the container, and the rest by policy."""
        counts = {at: int(at not in fixed) for at in gpus}

        def rank(at: int) -> tuple[int, int, int]:
            load = self._load(at, room[at] - counts[at])
            return -load if self._pack else load, counts[at], at

        queue = sorted(rank(at) for at in gpus if counts[at] < room[at])
        for _ in range(need - sum(counts.values())):
            *_, at = heapq.heappop(queue)
            counts[at] += 1
            if counts[at] < room[at]:
                heapq.heappush(queue, rank(at))
        return counts

    def _load(self, at: int, free: int) -> int:
        return (len(self._partitions[at].ids) - free) * self._slice_load[at]


def _fewest(rooms: list[int], need: int) -> int:
    count = 0
    for room in sorted(rooms, reverse=True):
        if need <= 0:
            break
        count, need = count + 1, need - room
    return count
