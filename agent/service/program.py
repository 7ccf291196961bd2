"""The installed program: where it is, which build it is, and whether root should run it."""

import compileall
import hashlib
import importlib.metadata
import stat
import subprocess
import sys
import sysconfig
from pathlib import Path

import agent
from agent.errors import AgentError

PACKAGE = Path(agent.__file__).parent
_STARTING_MODULES = "agent.app, agent.status.http, agent.cluster.runtime.session"


def find_command() -> Path:
    """Our own script, behind any link that pipx, uv or an earlier `install` has made."""
    called = Path(sys.argv[0])
    script = Path(sysconfig.get_path("scripts")) / "device-agent"
    command = called if called.name == script.name else script
    if not command.is_file():
        raise AgentError(f"{command} does not exist; install the package with pip, pipx or uv")
    return command.resolve()


def is_agent(command: Path) -> bool:
    """Whether this is the script of some release of ours."""
    try:
        with command.open("rb") as script:
            return b"agent.cli.main" in script.read(4096)
    except OSError:
        return False


def build_id(*also: str) -> str:
    """The version, and a digest that differs once the code, a library, Python or `also` does."""
    libraries = sorted(f"{each.name} {each.version}" for each in importlib.metadata.distributions())
    digest = hashlib.sha256("\n".join([sys.version, *libraries, *also]).encode(errors="replace"))
    for source in sorted(PACKAGE.rglob("*.py")):
        digest.update(source.read_bytes())
    return f"{agent.__version__}-{digest.hexdigest()[:8]}"


def warm_up() -> None:
    """Prove that the agent imports, and leave its bytecode behind.

    uv compiles nothing, and compiling at the first start would stretch the gap of an upgrade to
    seconds. All of it is on the disk before a unit names it, in case the power is cut.
    """
    compileall.compile_dir(PACKAGE, quiet=2)
    # -E: the service gets none of our environment.
    command = [sys.executable, "-E", "-P", "-c", f"import {_STARTING_MODULES}"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise AgentError(f"this installation cannot start ({cause}); install the package again")
    flush(PACKAGE, Path(sys.prefix))


def flush(*paths: Path) -> None:
    """Write out the file systems that these lie on. A plain sync could hang on another one."""
    subprocess.run(["sync", "-f", *filter(Path.exists, paths)], check=False)


def open_to_others(*files: Path) -> Path | None:
    """The first directory or file through which a user other than root could replace these."""
    for file in files:
        for path in (*reversed(file.parents), file):
            try:
                found = path.stat()
            except OSError:
                break
            writers = stat.S_IWOTH | (stat.S_IWGRP if found.st_gid != 0 else 0)
            shared = found.st_mode & writers and not found.st_mode & stat.S_ISVTX
            if found.st_uid != 0 or shared:
                return path
    return None
