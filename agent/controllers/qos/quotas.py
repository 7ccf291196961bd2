"""Holds cgroups below their usual CPU quota, and sees to it that none stays so.

A quota goes straight into the cgroup's file, also under the systemd driver: it may change each
second, and systemd would keep it after us. Whatever somebody else writes there, as systemd does at
a daemon-reload, is the usual quota from then on; inotify tells us, and ours goes back in.

Each usual quota is on record before it is lowered. A shell waits for our end of a pipe to close,
which it does however we end, and then puts back what the record says.
"""

import asyncio
import functools
import os
import subprocess
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from agent.aio.threads import SerialExecutor
from agent.aio.topic import Wakeup
from agent.controllers.qos.file_watch import FileWatch
from agent.errors import describe
from agent.host.cgroups import Hierarchy, Quota, write
from agent.host.files import write_atomically
from agent.notice import Notice

QUOTA_RECORD = "usual-cpu-quotas"  # In `runtimeDir`, while the quota of any pod is lowered.
DEADLINE_SECONDS = 10
# For what inotify misses: it may be used up, and does not follow a cgroup that is made anew.
CHECK_SECONDS = 10
# Bounds a fight with another program that insists on its own quota.
PAUSE_SECONDS = 0.02
LEAST_MICROSECONDS = 1000

# systemd sends SIGTERM to all that is left of a service.
_LIFT = """trap '' HUP INT TERM; read -r _
while IFS=: read -r quota file; do echo "$quota" >"$file"; done <"$1"; rm -f "$1"
"""


class _Held(NamedTuple):
    usual: Quota
    ours: Quota


class Quotas:
    def __init__(self, runtime_dir: Path) -> None:
        self.wanted: Mapping[str, int] = {}
        """Millicores, by the cgroup's path."""
        self.problem = Notice("batch CPU quota not set")
        self._record = runtime_dir / QUOTA_RECORD
        self._hierarchy: Hierarchy | None = None
        self._executor, self._wakeup = SerialExecutor("cpu-quotas"), Wakeup()
        self._due: set[str] = set()
        self._watch = FileWatch(self._look_at)
        # Only the executor's thread changes these.
        self._held: dict[str, _Held] = {}
        self._failures: dict[str, str] = {}
        self._recorded: dict[str, Quota] = {}
        self._guard: subprocess.Popen[bytes] | None = None

    def hold(self, hierarchy: Hierarchy, wanted: Mapping[str, int]) -> None:
        """A cgroup that is no longer named gets its usual quota back."""
        for path, _ in self.wanted.items() ^ wanted.items():
            self._look_at(path)
        self._hierarchy, self.wanted = hierarchy, wanted

    async def run(self) -> None:
        await self.lift()
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._watch.run())
                await self._keep()
        finally:
            await self.lift()

    async def lift(self) -> None:
        """Put back every usual quota, also those that an earlier agent has left."""
        self.wanted = {}
        await self._executor.call(self._lift, deadline=DEADLINE_SECONDS)

    async def _keep(self) -> None:
        clock = asyncio.get_running_loop().time
        check_at = clock() + CHECK_SECONDS
        while True:
            await self._wakeup.wait(check_at - clock())
            due, self._due = self._due, set()
            if clock() >= check_at:
                due.update(self.wanted, self._held, self._failures)
                check_at = clock() + CHECK_SECONDS
            if due and (hierarchy := self._hierarchy):
                self._watch.follow(self.wanted, hierarchy.quota_file)
                await self._enforce(hierarchy, due)
                await asyncio.sleep(PAUSE_SECONDS)

    def _look_at(self, path: str) -> None:
        self._due.add(path)
        self._wakeup.set()

    async def _enforce(self, hierarchy: Hierarchy, paths: Collection[str]) -> None:
        write_all = functools.partial(self._write_all, hierarchy, paths, self.wanted)
        try:
            failure = await self._executor.call(write_all, deadline=DEADLINE_SECONDS)
        except OSError as error:
            failure = describe(error)
        self.problem.set(failure and f"a batch pod is not held to its CPU share: {failure}")

    def _write_all(
        self, hierarchy: Hierarchy, paths: Collection[str], wanted: Mapping[str, int]
    ) -> str:
        """Blocks. Returns one of the failures that still stand, if any does."""
        for path in paths:
            self._failures.pop(path, None)
            try:
                self._write(hierarchy, path, wanted.get(path))
            except FileNotFoundError:  # The cgroup has gone, or is still to come.
                self._held.pop(path, None)
            except (OSError, ValueError) as error:  # What is held stays on record.
                self._failures[path] = f"cgroup {path}: {describe(error)}"
        self._put_on_record(hierarchy, self._held)
        return next(iter(self._failures.values()), "")

    def _write(self, hierarchy: Hierarchy, path: str, millicores: int | None) -> None:
        found, before = hierarchy.quota(path), self._held.get(path)
        usual = before.usual if before and found == before.ours else found
        goal = _lowered(usual, millicores)
        if goal != usual and self._recorded.get(path) != usual:
            self._put_on_record(hierarchy, self._held | {path: _Held(usual, goal)})
        if goal != found:
            write(hierarchy.quota_file(path), hierarchy.quota_text(goal))
        if goal == usual:
            self._held.pop(path, None)
        else:
            self._held[path] = _Held(usual, goal)

    def _put_on_record(self, hierarchy: Hierarchy, held: Mapping[str, _Held]) -> None:
        if held and (self._guard is None or self._guard.poll() is not None):
            self._end_guard()
            self._guard = self._start_guard()
        usual = {path: each.usual for path, each in held.items()}
        if usual != self._recorded:
            lines = (
                f"{hierarchy.quota_text(quota)}:{hierarchy.quota_file(path)}\n"
                for path, quota in usual.items()
            )
            write_atomically(self._record, os.fsencode("".join(lines)), mode=0o600)
            self._recorded = usual

    def _lift(self) -> None:
        self._end_guard()
        if self._record.exists():
            self._start_guard().communicate()
        self._held, self._recorded, self._failures = {}, {}, {}

    def _start_guard(self) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            ["/bin/sh", "-c", _LIFT, "device-agent-lift-quotas", self._record],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def _end_guard(self) -> None:
        if self._guard:
            self._guard.communicate()
        self._guard = None


def _lowered(usual: Quota, millicores: int | None) -> Quota:
    if millicores is None:
        return usual
    ours = max(LEAST_MICROSECONDS, millicores * usual.period // 1000)
    return Quota(min(ours, usual.microseconds or ours), usual.period)
