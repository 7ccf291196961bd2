"""The fleet as a table, one line for each node and resource."""

from collections.abc import Sequence

from agent.fleet.survey import Row
from agent.status.terminal import Line, paint, printable

_HEADINGS = ("NODE", "RESOURCE", "TOTAL", "HELD", "FREE", "UNHEALTHY", "CORDONED", "AGENT")


def render_fleet(rows: Sequence[Row], *, colour: bool) -> str:
    table = [_HEADINGS, *map(_cells, rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    heading, *counts = (
        "".join(f"{cell:{width}}  " for cell, width in zip(cells, widths, strict=True))
        for cells in table
    )
    lines: list[Line] = [[(heading + "WHY", "bold")]]
    for row, text in zip(rows, counts, strict=True):
        why = "; ".join(row.why)
        lines.append([text, (why, "red" if row.silent else "yellow" if row.problem else "faint")])
    return paint(lines, colour=colour)


def _cells(row: Row) -> tuple[str, ...]:
    agent = (row.version or "?") + (",silent" if row.silent else "")
    numbers = map(str, (row.total, row.held, row.free, row.unhealthy, row.cordoned))
    return tuple(map(printable, (row.node, row.resource or "-", *numbers, agent)))
