"""The vdevice controller of legacy mode: kubelet's IDs are tickets, and we pick the slices.

The table is never edited. It is worked out from what live pods hold, plus the answers that have
not reached kubelet's checkpoint yet. So no release can free another pod's slice, and whether a
pod has ended is decided in one place, by whoever publishes the holdings. Pure.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from msgspec import Struct

from agent.core.devices import Holding
from agent.core.errors import AllocationError
from agent.plugins.vgpu.placement import Placement
from agent.plugins.vgpu.slicing import Cut, gpu_named_by
from agent.plugins.vgpu.stakes import record_of, remappings

# Kubelet saves an answer within milliseconds. A long wait costs no capacity, because the ticket
# of an answer that was never saved gets the same slice again.
UNSAVED_SECONDS = 300


class _Unsaved(Struct, frozen=True):
    slice_id: str
    serial: str
    at: float


class Table:
    def __init__(self) -> None:
        self._saved: list[tuple[str, str]] = []
        self._unsaved: dict[str, _Unsaved] = {}
        self._holdings: Sequence[Holding] = ()

    def rebuild(self, holdings: Sequence[Holding], now: float) -> None:
        serials = set()
        if holdings is not self._holdings:
            self._holdings = holdings
            self._saved = [pair for holding in holdings for pair in remappings(holding.answer)]
            serials = {record.serial for record in map(record_of, holdings) if record}
        self._unsaved = {
            ticket: answer
            for ticket, answer in self._unsaved.items()
            if answer.serial not in serials and now - answer.at < UNSAVED_SECONDS
        }

    def book(self, slice_by_ticket: Mapping[str, str], serial: str, now: float) -> None:
        for ticket, slice_id in slice_by_ticket.items():
            self._unsaved[ticket] = _Unsaved(slice_id, serial, now)

    def tickets_by_slice(self) -> dict[str, set[str]]:
        table: dict[str, set[str]] = defaultdict(set)
        for ticket, slice_id in self._saved:
            table[slice_id].add(ticket)
        for ticket, answer in self._unsaved.items():
            table[answer.slice_id].add(ticket)
        return dict(table)

    def assign(
        self,
        tickets: Sequence[str],
        usable: Sequence[Cut],
        placement: Placement,
        numa_nodes: Collection[int | None],
    ) -> dict[str, str]:
        """Pick a slice of the usable GPUs for each ticket, or raise `AllocationError`."""
        table = self.tickets_by_slice()
        ids = {slice_id for cut in usable for slice_id in cut.ids}
        # An init container's tickets come again, and so do those of a pod whose end we missed.
        kept = {
            ticket: slice_id
            for slice_id, (ticket, *rivals) in table.items()
            if ticket in tickets and not rivals and slice_id in ids
        }
        new = sorted(set(tickets) - kept.keys())
        free = ids - table.keys()
        if len(free) < len(new):
            raise AllocationError(
                f"{len(new)} slices are needed, and {len(free)} are free on healthy GPUs; "
                "`device-agent status` shows who holds the others"
            )

        def choose(among: Collection[str]) -> list[str]:
            return placement.choose(among, list(kept.values()), len(tickets))[len(kept) :]

        anywhere = choose(free)
        local = {i for cut in usable if cut.gpu.numa_node in numa_nodes for i in cut.ids}
        nearby = choose(free & local)
        as_good = len(nearby) == len(new) and _gpu_count(nearby) == _gpu_count(anywhere)
        return dict(sorted((kept | _pair_up(new, nearby if as_good else anywhere, free)).items()))

    def surplus(self, usable: Iterable[Cut]) -> set[str]:
        """Name the free tickets that no slice is left for.

        That happens when a GPU goes whose tickets hold slices of the others.
        """
        table = self.tickets_by_slice()
        ids = {slice_id for cut in usable for slice_id in cut.ids}
        busy = ids & table.keys()
        tickets = ids & {ticket for holders in table.values() for ticket in holders}
        return set(sorted(busy - tickets)[: max(0, len(busy) - len(tickets))])


def _gpu_count(slices: Iterable[str]) -> int:
    return len(set(map(gpu_named_by, slices)))


def _pair_up(
    tickets: Sequence[str], slices: Sequence[str], free: Collection[str]
) -> dict[str, str]:
    """Where it makes no difference, let a ticket have its own slice: kubelet believes it has."""
    pairs = {ticket: ticket for ticket in tickets if ticket in slices}
    spare = [slice_id for slice_id in slices if slice_id not in pairs]
    for ticket in tickets:
        alike = [i for i in spare if gpu_named_by(i) == gpu_named_by(ticket)]
        if ticket not in pairs and ticket in free and alike:
            pairs[ticket] = ticket
            spare.remove(alike[0])
    return pairs | dict(zip((t for t in tickets if t not in pairs), spare, strict=True))
