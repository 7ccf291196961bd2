"""The OCI hook that programs a container's cards before the container starts.

The runtime runs it on the host, as the CDI spec says, with the container's state on standard
input. It needs no PATH, no running agent and nothing but the standard library. If it fails, the
container does not start. runc puts its standard error into the pod's events, and crun does not, so
the agent is told as well.
"""

import argparse
import sys
from pathlib import Path

from agent.errors import AgentError
from agent.plugins.fpga import hook_errors, programming, sysfs
from agent.plugins.fpga.bundle import read_container
from agent.plugins.fpga.names import HOOK_MODULE


def main() -> int:
    parser = argparse.ArgumentParser(prog=f"python -m {HOOK_MODULE}", description=__doc__)
    parser.add_argument("--card", required=True, help="the FME whose CDI spec this run is for")
    parser.add_argument("--sysfs", type=Path, required=True)
    parser.add_argument("--dev", type=Path, required=True)
    parser.add_argument("--bitstreams", type=Path, required=True)
    arguments = parser.parse_args()
    try:
        container = read_container(sys.stdin.buffer.read())
        # The runtime runs us once for each card, and the first run has seen to them all.
        if arguments.card not in container.allocated or arguments.card == container.allocated[0]:
            for job in programming.plan(container, sysfs.scan(arguments.sysfs)):
                programming.carry_out(job, arguments.dev, arguments.bitstreams)
    except (AgentError, OSError) as error:
        print(f"device-agent: {error}", file=sys.stderr)
        hook_errors.record(arguments.card, str(error))
        return 1
    hook_errors.record(arguments.card, "")
    return 0


if __name__ == "__main__":
    sys.exit(main())
