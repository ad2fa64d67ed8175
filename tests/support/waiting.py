"""Waiting for another process to get somewhere."""

import inspect
import time


def until(probe, timeout=30):
    """Return the first true value of `probe()`; fail the test if none comes in time."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    pause = 0.01
    while not (value := probe()):
        if time.monotonic() > deadline:
            what = inspect.getsource(probe).strip() if inspect.isfunction(probe) else probe
            raise AssertionError(f"still {value!r} after {timeout} s: {what}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.2)
    return value
