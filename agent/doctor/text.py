"""Findings as a table for the terminal."""

from collections.abc import Iterator, Sequence

from agent.manager.findings import Finding, Level
from agent.status.terminal import Line, Style, paint

_STYLES: dict[Level, Style] = {"ok": "green", "warning": "yellow", "problem": "red"}


def render_findings(findings: Sequence[Finding], *, colour: bool) -> str:
    return paint([*_table(findings), [], [(_summary(findings), "bold")]], colour=colour)


def _table(findings: Sequence[Finding]) -> Iterator[Line]:
    width = max((len(finding.check) for finding in findings), default=0)
    for finding in findings:
        level = (f"{finding.level:7}", _STYLES[finding.level])
        yield [level, f"  {finding.check:{width}}  {finding.message}"]
        if finding.remedy:
            yield [f"{'':7}  {'':{width}}  ", (f"-> {finding.remedy}", "bold")]


def _summary(findings: Sequence[Finding]) -> str:
    levels = [finding.level for finding in findings]
    counts = [
        f"{count} {level}{'' if count == 1 else 's'}"
        for level in ("problem", "warning")
        if (count := levels.count(level))
    ]
    return f"Found {' and '.join(counts)}." if counts else "Found nothing to fix."
