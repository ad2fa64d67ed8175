"""Fixtures that run Berth's programs as real processes."""

import os
import subprocess
import sys

import pytest

MODULES = {"berth": "scheduler.cli.main", "berth-worker": "worker.main"}
SPAWNED = pytest.StashKey[list]()
LOG_TAIL = 20_000


def command(program, *args):
    return [sys.executable, "-m", MODULES[program], *map(str, args)]


def environment(url, changes=None):
    """The environment of a program under test. A value of None removes that variable."""
    merged = os.environ | {"BERTH_DATABASE_URL": url} | (changes or {})
    return {name: str(value) for name, value in merged.items() if value is not None}


def run_berth(*args, url=None, input=None, env=None):
    """Run the CLI to its end. Without `url` this needs no database."""
    return subprocess.run(
        command("berth", *args),
        env=environment(url, env),
        input=input or "",
        capture_output=True,
        text=True,
        timeout=120,
    )


@pytest.fixture
def berth(url):
    """`berth(*args, input=None, env=None)` runs the CLI on the test's database."""
    return lambda *args, **options: run_berth(*args, url=url, **options)


@pytest.fixture
def spawn(url, request, tmp_path_factory):
    """`spawn(program, *args, env=None)` starts a process, whose output goes to its `.log`."""
    processes = request.node.stash.setdefault(SPAWNED, [])
    logs = tmp_path_factory.mktemp("logs")

    def start(program, *args, env=None):
        log = logs / f"{program}-{len(processes) + 1}.log"
        with log.open("wb") as output:
            process = subprocess.Popen(
                command(program, *args),
                env=environment(url, env),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        process.log = log
        processes.append(process)
        return process

    yield start
    for process in processes:
        process.kill()
        process.wait()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed:
        for process in item.stash.get(SPAWNED, []):
            title = f"{' '.join(process.args[2:])} (exit code {process.poll()})"
            report.sections.append((title, process.log.read_text(errors="replace")[-LOG_TAIL:]))
    return report
