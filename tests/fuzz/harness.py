"""Runs libFuzzer from a few valid inputs."""

import sys
import tempfile
from pathlib import Path

import atheris


def fuzz(check, seeds):
    """Call ``check`` with mutations of ``seeds`` until it raises, or the command line says stop."""
    corpus = Path(tempfile.mkdtemp(prefix="corpus-"))  # kept, with any input that fails
    for number, seed in enumerate(seeds):
        (corpus / str(number)).write_bytes(seed)
    atheris.Setup([*sys.argv, f"-artifact_prefix={corpus}/", str(corpus)], check)
    atheris.Fuzz()
