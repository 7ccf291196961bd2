"""Works out the steps from this host as it is to one that runs this program as a service.

Each step is decided from what is really there, the running process included, so an installation
that was interrupted is finished by the next, and a finished one has no steps.
"""

import contextlib
import difflib
import os
from collections.abc import Iterator
from pathlib import Path

from agent.config import load_config
from agent.errors import AgentError
from agent.host.files import write_atomically
from agent.service import program, unit
from agent.service.first_config import first_config
from agent.service.steps import Step
from agent.service.systemctl import (
    is_active,
    is_enabled,
    last_log_lines,
    properties,
    running_build,
    systemctl,
)
from agent.status.terminal import printable


def plan_install(command: Path, config_file: Path) -> list[Step]:
    """Raise `ConfigError`, with nothing changed, if this release cannot use the file."""
    loaded = properties()
    if loaded.get("LoadState") == "masked":
        raise AgentError(f"{unit.NAME} is masked; run `systemctl unmask device-agent` first")
    if drop_in := unit.overriding_drop_in(command):
        raise AgentError(
            f"{drop_in} has an ExecStart= of its own, so this release would not be started; "
            f"take that out, or name {command} in it"
        )
    shipped = unit.shipped_unit()
    build = program.build_id(shipped, str(command), str(config_file))
    old, new = unit.installed_unit(), unit.render_unit(shipped, command, config_file, build)

    steps = list(_configuration(config_file))
    running = is_active()
    must_start = not running or old != new or running_build(loaded) not in (build, None)
    if must_start:
        steps.append(Step(f"compile {program.PACKAGE}", program.warm_up))
    if old != new:
        steps += unit.keep_if_foreign(old)
        steps.append(Step(f"write {unit.FILE}", lambda: _write_unit(old, new), _diff(old, new)))
    if not unit.is_ours(old) or not is_enabled():
        steps.append(Step(f"enable {unit.NAME}", lambda: systemctl("enable", unit.NAME)))
    if must_start:
        fallback = old if running and _starts_differently(old, new) else ""
        title = f"{'restart' if running else 'start'} {unit.NAME}"
        steps.append(Step(title, lambda: _start(fallback)))
    return [*steps, *_link(command)]


def _configuration(config_file: Path) -> Iterator[Step]:
    if not _is_missing(config_file):
        load_config(config_file)
        return
    text = first_config()
    yield Step(f"write {config_file}", lambda: write_atomically(config_file, text.encode()), text)


def _is_missing(path: Path) -> bool:
    """A link that leads nowhere is there, and so may be a file where we cannot look."""
    try:
        path.lstat()
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False


def _link(command: Path) -> Iterator[Step]:
    """Put the command on root's PATH. A file of that name stays, as does another program's link."""
    link = unit.COMMAND_LINK

    def make() -> None:
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(command)

    target = Path(os.path.realpath(link))
    replaceable = _is_missing(target) or (link.is_symlink() and program.is_agent(target))
    if target != command and replaceable:
        yield Step(f"link {link} to {command}", make)


def _write_unit(old: str, new: str) -> None:
    if unit.is_ours(old):
        write_atomically(unit.PREVIOUS_FILE, old.encode())
    write_atomically(unit.FILE, new.encode())


def _diff(old: str, new: str) -> str:
    changes = list(difflib.unified_diff(old.splitlines(), new.splitlines(), n=0, lineterm=""))
    return "\n".join(line for line in changes[2:] if line[0] != "@") if old else new


def _starts_differently(old: str, new: str) -> bool:
    """After an upgrade in place the old unit would only start the new code again."""
    return any(read(old) != read(new) for read in (unit.command_of, unit.config_file_of))


def _start(fallback: str) -> None:
    """Return once the agent is ready. If it never is, go back to the unit `fallback`, if any."""
    try:
        _restart()
    except AgentError:
        lines = ["the agent did not become ready. Its last words:"]
        lines += [f"  {printable(line)}" for line in last_log_lines()]
        if fallback:
            write_atomically(unit.FILE, fallback.encode())
            with contextlib.suppress(AgentError):
                _restart()
                lines.append(f"The service runs {unit.command_of(fallback)} again, as before.")
        raise AgentError("\n".join(lines)) from None


def _restart() -> None:
    systemctl("daemon-reload")
    systemctl("restart", unit.NAME)
