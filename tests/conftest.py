"""Rules for every test: repeatable random cases, and no task left behind."""

import asyncio
import inspect

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.support")

from tests.support.shared import shared_path  # noqa: E402

# The same cases on every run, and no verdict that depends on how busy the machine is.
settings.register_profile(
    "repeatable",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("repeatable")


@pytest.fixture(scope="session")
def shared():
    """The folder of test vectors and samples beside the checkout."""
    return shared_path()


@pytest.fixture
async def _no_task_left_behind():
    """Fail a test whose tasks outlive it and its fixtures."""
    yield
    others = asyncio.all_tasks() - {asyncio.current_task()}
    if others:
        # A task that was only just cancelled needs a few turns of the loop to end.
        _, left = await asyncio.wait(others, timeout=0.2)
        assert not left, f"the test left tasks behind: {left}"


def pytest_collection_modifyitems(items):
    check = "_no_task_left_behind"
    for item in items:
        is_async = inspect.iscoroutinefunction(getattr(item, "function", None))
        if is_async and check not in item.fixturenames:
            item.fixturenames.insert(0, check)  # First to be set up, so last to be torn down.
