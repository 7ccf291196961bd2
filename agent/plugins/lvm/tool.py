"""The one place that runs lvm. It only ever reads."""

import contextlib
import os
import shutil
import signal
import subprocess
from collections.abc import Callable
from typing import Protocol

from agent.aio.threads import SerialExecutor
from agent.plugins.lvm.changes import watch_for_changes
from agent.plugins.lvm.groups import LvmError, Scan, read_scan

DEADLINE_SECONDS = 10.0  # a report takes under 0.1 s, unless a disk does not answer

# One report has each group with its disks and volumes, all from one version of its metadata.
# It names no group, because a missing one would fail the whole command.
FULL_REPORT = (
    "fullreport",
    "--readonly",  # takes no lock, so it never waits for a writer and never delays one
    *("--reportformat", "json", "--units", "b", "--nosuffix"),
    "--config",  # the host's lvm.conf could otherwise break the JSON or drop keys
    'log{prefix="" command_names=0 report_command_log=0} '
    "report{compact_output=0 quoted=1 prefixes=0}",
    *("--configreport", "vg", "-o", "vg_name,vg_attr,vg_size,vg_missing_pv_count"),
    *("--configreport", "pv", "-o", "pv_name,pv_attr,pv_free"),
    *("--configreport", "lv", "-o", "lv_name,lv_size,lv_attr,lv_tags"),
    # These two cannot be left out, only kept short.
    *("--configreport", "pvseg", "-o", "pvseg_start", "--configreport", "seg", "-o", "segtype"),
)


class Lvm(Protocol):
    """What the plugin needs from LVM."""

    async def scan(self) -> Scan:
        """Return every volume group, or raise `LvmError`, within a bounded time."""

    async def watch(self, on_change: Callable[[], None]) -> None:
        """Call `on_change` whenever a scan might find something new, until cancelled."""


def find_lvm() -> str | None:
    return shutil.which("lvm") or shutil.which("lvm", path="/usr/sbin:/sbin")


class LvmTool:
    """The host's lvm2.

    A command that overruns is killed but not waited for, since a process inside a dead disk's
    driver cannot die. No other is started until it has.
    """

    def __init__(self) -> None:
        self._executor = SerialExecutor("lvm")
        self._process: subprocess.Popen[bytes] | None = None

    async def scan(self) -> Scan:
        try:
            return await self._executor.call(self._report, deadline=DEADLINE_SECONDS)
        except TimeoutError:
            raise LvmError(
                f"lvm did not answer within {DEADLINE_SECONDS:g} s; "
                "look in the kernel's log for a disk that hangs"
            ) from None
        finally:
            self._kill()

    async def watch(self, on_change: Callable[[], None]) -> None:
        await watch_for_changes(on_change)

    def _report(self) -> Scan:
        program = find_lvm()
        if program is None:
            raise LvmError("lvm is not on PATH, nor in /usr/sbin or /sbin; install lvm2")
        try:
            process = self._process = subprocess.Popen(
                [program, *FULL_REPORT],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env={**os.environ, "LC_ALL": "C", "LVM_SUPPRESS_FD_WARNINGS": "1"},
                process_group=0,  # `lvm` may be a wrapper script, whose children must go with it
            )
        except OSError as error:
            raise LvmError(f"{program} cannot be run: {error.strerror}") from None
        stdout, stderr = process.communicate()
        messages = stderr.decode(errors="replace")
        if process.returncode != 0:
            # What it printed may be valid JSON that lacks a group, so none of it is used.
            said = " ".join(messages.split())[-500:] or "no message"
            raise LvmError(f"lvm failed with status {process.returncode}: {said}")
        return read_scan(stdout, messages)

    def _kill(self) -> None:
        if self._process and self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
