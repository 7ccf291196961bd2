"""`device-agent uncordon`: offer a device again, and clear a GPU's fault."""

import argparse

from agent.cli.cordon import add_arguments, send

__all__ = ["add_arguments", "run"]


def run(arguments: argparse.Namespace) -> int:
    return send("uncordon", arguments)
