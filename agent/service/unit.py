"""The systemd unit's file: made from the shipped one, and read back."""

import contextlib
import itertools
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

import agent
from agent import DEFAULT_CONFIG
from agent.errors import AgentError
from agent.host.files import write_atomically
from agent.service.steps import Step

NAME = "device-agent.service"
FILE = Path("/etc/systemd/system") / NAME
PREVIOUS_FILE = FILE.with_name(f"{NAME}.previous")
COMMAND_LINK = Path("/usr/local/bin/device-agent")
"""The command as the shipped unit names it, and where `install` puts a link to the real one."""
BUILD_VARIABLE = "DEVICE_AGENT_BUILD"

_HEADER = (
    "# Written by `device-agent install`, which writes it again at each upgrade.\n"
    "# Make your own changes with `systemctl edit device-agent`.\n"
)


def shipped_unit() -> str:
    """A wheel has it inside the package, a checkout beside it."""
    package = Path(agent.__file__).parent
    places = (package / NAME, package.parent / "systemd" / NAME)
    return next(filter(Path.exists, places), places[0]).read_text()


def render_unit(shipped: str, command: Path, config_file: Path, build: str) -> str:
    """`build` goes into the environment, so that a running agent shows what it was started from."""
    program = _program(command)
    options = "" if config_file == DEFAULT_CONFIG else f" --config {_argument(config_file)}"
    lines = []
    for line in shipped.splitlines():
        key, found, rest = line.partition(f"={COMMAND_LINK} ")
        lines.append(f"{key}={program} {rest}{options}" if found else line)
        if key == "ExecStart":
            lines.append(f"Environment={BUILD_VARIABLE}={build}")
    return _HEADER + "\n".join(lines) + "\n"


def installed_unit() -> str:
    """The unit file's text, or "" if there is none."""
    try:
        return FILE.read_text(errors="replace")
    except FileNotFoundError:
        return ""
    except OSError as error:
        raise AgentError(f"cannot read {FILE}: {error.strerror}; run this with sudo") from None


def is_ours(unit: str) -> bool:
    return re.search(rf"^Environment={BUILD_VARIABLE}=", unit, re.MULTILINE) is not None


def keep_if_foreign(unit: str) -> Iterator[Step]:
    """Copy a unit that somebody wrote by hand to a name that nothing of ours touches again."""
    if unit and not is_ours(unit):
        names = (FILE.with_name(f"{NAME}.saved-{number}") for number in itertools.count(1))
        copy = next(name for name in names if not os.path.lexists(name))
        mode = FILE.stat().st_mode & 0o777  # it may hold a secret
        yield Step(
            f"copy {FILE}, which `install` did not write, to {copy}",
            lambda: write_atomically(copy, FILE.read_bytes(), mode=mode),
        )


def overriding_drop_in(command: Path) -> Path | None:
    """A drop-in that has the service start something other than this command."""
    for file in sorted(FILE.with_name(f"{NAME}.d").glob("*.conf")):
        with contextlib.suppress(OSError):
            words = _start_words(file.read_text(errors="replace"))
            if words and str(command) not in map(os.path.realpath, words):
                return file
    return None


def command_of(unit: str) -> Path | None:
    words = _start_words(unit)
    return Path(words[0]) if words else None


def config_file_of(unit: str) -> Path:
    words = [word.replace("$$", "$") for word in _start_words(unit)]
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if word == "--config" and following:
            return Path(following)
        if word.startswith("--config="):
            return Path(word.removeprefix("--config="))
    return DEFAULT_CONFIG


def config_file_in_use(given: Path) -> Path:
    """Without --config, an installed service keeps the file that it has."""
    # argparse hands on its default itself, and an equal path only if one was typed.
    return config_file_of(installed_unit()) if given is DEFAULT_CONFIG else given


def config_option(config_file: Path) -> str:
    """What to add to a command that we advise, so that it reads the same file."""
    return "" if config_file == DEFAULT_CONFIG else f" --config {shlex.quote(str(config_file))}"


def _start_words(unit: str) -> list[str]:
    found = re.search(r"^ExecStart=(.+)$", unit, re.MULTILINE)
    try:
        return shlex.split(found[1].replace("%%", "%")) if found else []
    except ValueError:
        return []


def _program(command: Path) -> str:
    if re.search(r"""["'\\]""", str(command)):
        raise AgentError(
            f"systemd runs no program whose path has a quote or a backslash, as {command} has; "
            "install into another directory"
        )
    return _quoted(str(command))  # systemd expands no variable in the program's path


def _argument(path: Path) -> str:
    return _quoted(str(path).replace("$", "$$"))


def _quoted(text: str) -> str:
    if not text.isprintable():
        raise AgentError(f"a unit cannot name the path {text!r}; use one of printable characters")
    if re.fullmatch(r"[-\w./+@]+", text, re.ASCII):
        return text
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'
