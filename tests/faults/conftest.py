import contextlib
import time

import pytest

from scheduler.store.migrate import upgrade
from tests.support.postgres import Postgres
from tests.support.proxy import Proxy

FIGURE = "seconds"


@pytest.fixture
def primary(reachable_path):
    """A migrated server of the test's own, on a Unix socket."""
    with contextlib.closing(Postgres(reachable_path / "primary")) as server:
        server.start()
        upgrade(server.url)
        yield server


@pytest.fixture
def proxies(url):
    """`proxies()` is a new way to the test's database."""
    with contextlib.ExitStack() as stack:
        yield lambda: stack.enter_context(contextlib.closing(Proxy(url)))


@pytest.fixture
def stopwatch(request):
    """`lap = stopwatch()`, then `lap("what")`. Laps are printed for the docs, never asserted."""

    def start():
        began = time.monotonic()

        def lap(what):
            request.node.user_properties.append((FIGURE, (what, time.monotonic() - began)))

        return lap

    return start


def pytest_terminal_summary(terminalreporter):
    laps = [
        lap
        for report in terminalreporter.stats.get("passed", [])
        for name, lap in report.user_properties
        if name == FIGURE
    ]
    if laps:
        terminalreporter.section("recovery times")
    for what, seconds in laps:
        terminalreporter.write_line(f"{seconds:6.2f} s  {what}")
