"""A bounded search for the best set of a given size, where members and pairs both score. Pure."""

import math
from collections.abc import Sequence
from operator import add

# Choosing k of n exactly visits at most C(n, k - 1) partial sets. This many covers every choice
# among 11 GPUs, and up to 4 among 16, in about a millisecond.
MAX_VISITS = 600


def best_subset(
    worth: Sequence[int],
    pairs: Sequence[Sequence[int]],
    count: int,
    room: Sequence[int],
    need: int,
) -> tuple[int, ...]:
    """Choose `count` members whose `room` adds up to `need`; the caller knows that some do.

    The score is the members' `worth` plus that of their `pairs`. Of equal sets the first in
    order wins. Past `MAX_VISITS` the result is a good set, and not always the best.
    """
    if count in (0, len(worth)):
        return tuple(range(count))
    if count == 1:
        fitting = (member for member, free in enumerate(room) if free >= need)
        return (max(fitting, key=worth.__getitem__),)
    if math.comb(len(worth), count - 1) <= MAX_VISITS:
        return _exact(worth, pairs, count, room, need)
    grown = (_grow(first, worth, pairs, count, room, need) for first in range(len(worth)))
    return max(grown, key=lambda result: result[0])[1]


def _exact(
    worth: Sequence[int],
    pairs: Sequence[Sequence[int]],
    count: int,
    room: Sequence[int],
    need: int,
) -> tuple[int, ...]:
    size = len(worth)
    best_pair = max(map(max, pairs))
    later_pairs = [row[member + 1 :] for member, row in enumerate(pairs)]
    best: tuple[int, ...] = ()
    best_score = -math.inf

    def visit(members: tuple[int, ...], score: int, gains: Sequence[int], short: int) -> None:
        """`gains` says what each member after the last chosen one would add."""
        nonlocal best, best_score
        left, start = count - len(members), size - len(gains)
        if score + left * max(gains) + left * (left - 1) // 2 * best_pair <= best_score:
            return
        for member, gain in enumerate(gains[: len(gains) - left + 1], start):
            if left > 1:
                later = list(map(add, gains[member - start + 1 :], later_pairs[member]))
                visit((*members, member), score + gain, later, short - room[member])
            elif score + gain > best_score and room[member] >= short:
                best, best_score = (*members, member), score + gain

    visit((), 0, worth, need)
    return best


def _grow(
    first: int,
    gains: Sequence[int],
    pairs: Sequence[Sequence[int]],
    count: int,
    room: Sequence[int],
    short: int,
) -> tuple[int, tuple[int, ...]]:
    """Start from one member, and keep adding the one that gains most and leaves enough room."""
    members: list[int] = []
    rest = sorted(range(len(gains)), key=lambda member: -room[member])
    score = 0
    for later in reversed(range(count)):
        least = short - sum(room[member] for member in rest[:later])
        fitting = [member for member in rest if room[member] >= least]
        member = first if not members and first in fitting else max(fitting, key=gains.__getitem__)
        members.append(member)
        rest.remove(member)
        score, short = score + gains[member], short - room[member]
        gains = list(map(add, gains, pairs[member]))
    return score, tuple(sorted(members))
