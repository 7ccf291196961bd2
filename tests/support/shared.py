"""Test vectors and samples that live beside the checkout, in ``../shared``.

They are read in place. CI must have them; elsewhere a test that needs them is skipped.
"""

import json
from pathlib import Path

import pytest

from tests.support.needs import ROOT, in_ci, missing

SHARED = ROOT.parent / "shared"


def shared_path(relative=""):
    """Return a path under ``../shared``. Call it inside a test or a fixture."""
    path = SHARED / relative
    if not path.exists():
        missing(f"{path} is not there")
    return path


def vector_cases(file, *keys, name="name"):
    """Return the cases at ``keys`` in ``vectors/<file>``, for ``pytest.mark.parametrize``.

    Each case is one parameter, named by its ``name`` field or else by its position.
    """
    path: Path = SHARED / "vectors" / file
    if not path.exists() and not in_ci():
        return [pytest.param(None, id="absent", marks=pytest.mark.skip(f"{path} is not there"))]
    cases = json.loads(path.read_text())
    for key in keys:
        cases = cases[key]
    return [
        pytest.param(case, id=str(case.get(name, index) if isinstance(case, dict) else index))
        for index, case in enumerate(cases)
    ]
