"""`device-agent uncordon`: offer a device again, and clear a GPU's fault."""

import argparse

from agent.cli.cordon import add_devices, send


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_devices(parser)


def run(arguments: argparse.Namespace) -> int:
    return send("uncordon", arguments)
