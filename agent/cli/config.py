"""`device-agent config`: the effective configuration, or what is wrong with it."""

import argparse
import json
import sys
from typing import Any

import msgspec
import yaml

from agent.config import Config, load_config
from agent.settings.schema import json_schema


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", choices=["yaml", "json"], default="yaml")
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("-q", "--quiet", action="store_true", help="only check the file")
    instead.add_argument("--schema", action="store_true", help="print a JSON Schema for editors")


def run(arguments: argparse.Namespace) -> int:
    if arguments.schema:
        _print_json(json_schema(Config))
        return 0
    settings = msgspec.to_builtins(load_config(arguments.config), enc_hook=str)
    if arguments.quiet:
        return 0
    if arguments.output == "json":
        _print_json(settings)
    else:
        yaml.safe_dump(settings, sys.stdout, sort_keys=False)
    return 0


def _print_json(data: Any) -> None:
    print(json.dumps(data, indent=2))
