"""`device-agent doctor`: check this host and say what to fix."""

import argparse
import asyncio
import json
import sys

import msgspec

from agent.cli.manifests import collect_requirements
from agent.doctor.examination import examine
from agent.doctor.text import render_findings
from agent.manager.findings import must_fix
from agent.status.terminal import wants_colour
from agent.telemetry.logs import configure_logging
from agent.telemetry.settings import LogSettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", choices=["text", "json"], default="text")
    parser.epilog = "It changes nothing, and exits 1 if it finds a problem; a warning is not one."


def run(arguments: argparse.Namespace) -> int:
    configure_logging(LogSettings(level="error"))
    findings = asyncio.run(examine(arguments.config, collect_requirements))
    if arguments.output == "json":
        report = {
            "ok": not must_fix(findings),
            "findings": [finding for finding in findings if finding.level != "ok"],
            "passed": [finding for finding in findings if finding.level == "ok"],
        }
        print(json.dumps(msgspec.to_builtins(report), indent=2))
    else:
        print(render_findings(findings, colour=wants_colour(sys.stdout)))
    return int(must_fix(findings))
