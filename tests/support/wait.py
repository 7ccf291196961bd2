"""Wait for a condition, never for a number of seconds.

A condition is a callable. It is met when it returns something true, which the wait then returns.
It may also ``assert``: the last failed assertion is shown if time runs out.
"""

import asyncio
import inspect
import time


def wait_until(condition, what="", *, timeout=30.0, interval=0.05):
    deadline = time.monotonic() + timeout
    while True:
        try:
            if last := condition():
                return last
        except AssertionError as error:
            last = error
        if time.monotonic() > deadline:
            raise _timed_out(condition, what, timeout, last)
        time.sleep(interval)


def wait_for_value(read, expected, *, timeout=30.0, interval=0.05):
    """Wait until ``read()`` equals ``expected``; a failure shows what it was instead."""

    def equal():
        found = read()
        assert found == expected, f"found {found!r}"
        return True

    wait_until(equal, f"{_describe(read)} to be {expected!r}", timeout=timeout, interval=interval)


async def eventually(condition, what="", *, timeout=5.0, interval=0.005):
    """As ``wait_until``, on the event loop. The condition may be a coroutine function."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            last = condition()
            if inspect.isawaitable(last):
                last = await last
            if last:
                return last
        except AssertionError as error:
            last = error
        if time.monotonic() > deadline:
            raise _timed_out(condition, what, timeout, last)
        await asyncio.sleep(interval)


def _timed_out(condition, what, timeout, last):
    return AssertionError(
        f"waited {timeout:g} s for {what or _describe(condition)}; last result: {last!r}"
    )


def _describe(function):
    try:
        return f"`{inspect.getsource(function).strip()}`"
    except (OSError, TypeError):
        return repr(function)
