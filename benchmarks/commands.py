"""How soon `status` and `--help` answer, against an interpreter that only imports asyncio."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.figure import Figure, print_figures

COMMAND = str(Path(sys.executable).with_name("device-agent"))
RUNS = 15
AT_MOST = 4


def measure() -> list[Figure]:
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        config = Path(directory, "config.yaml")
        config.write_text(f"runtimeDir: {directory}/run\n")
        demo = [COMMAND, "demo", "--stay", "--config", str(config)]
        with subprocess.Popen(demo, stdout=subprocess.PIPE, text=True) as node:
            try:
                if not any("stays up" in line for line in node.stdout or ()):
                    raise RuntimeError("the demo ended early")
                return _compare(config)
            finally:
                node.terminate()


def _compare(config: Path) -> list[Figure]:
    commands = {
        "bare": [sys.executable, "-c", "import asyncio"],
        "status": [COMMAND, "status", "--config", str(config)],
        "--help": [COMMAND, "--help"],
    }
    rounds = [{name: _time(words) for name, words in commands.items()} for _ in range(RUNS)]
    medians = {name: statistics.median(each[name] for each in rounds) for name in commands}
    bare = medians.pop("bare")
    return [
        Figure(
            f'`device-agent {name}` ÷ `python -c "import asyncio"`',
            seconds / bare,
            "times",
            at_most=AT_MOST,
            detail=f"{1000 * seconds:.0f} ms ÷ {1000 * bare:.0f} ms, medians of {RUNS}",
        )
        for name, seconds in medians.items()
    ]


def _time(command: list[str]) -> float:
    began = time.perf_counter()
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - began


if __name__ == "__main__":
    print_figures(measure())
