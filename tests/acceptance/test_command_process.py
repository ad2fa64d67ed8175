"""What only a real process shows: pipes, signals, the process list, and the daemons' start."""

import os
import shlex
import signal
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import psutil
import pytest

from tests.support.programs import command, environment, run_berth
from tests.support.server import with_parameters
from tests.support.waiting import until

FLEET = Path(__file__).parents[2] / "examples/fleet.yaml"
PLAN = ["plan", "--offline", FLEET]


@pytest.mark.parametrize("args", [PLAN, [*PLAN, "--json"], ["--help"]])
def test_a_closed_pipe_ends_it_quietly(args):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        result = subprocess.run(
            command("berth", *args),
            env=environment(None, {"PYTHONUNBUFFERED": None}),
            stdout=pipe,
            stderr=subprocess.PIPE,
        )
    assert (result.returncode, result.stderr) == (141, b"")


@pytest.mark.parametrize(
    ("tail", "code", "error"),
    [
        ("schema >&-", 0, ""),
        ("schema >/dev/full", 1, "error: [Errno 28] No space left on device\n"),
        ("plan --offline - <&-", 2, "error: <stdin>: Bad file descriptor\n"),
        ("plan --offline / 2>/dev/full", 2, ""),
    ],
)
def test_streams_that_cannot_be_used(tail, code, error):
    line = f"{shlex.join(command('berth'))} {tail}"
    result = subprocess.run(line, shell=True, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (code, error)


def test_a_terminal_that_knows_only_ascii(berth, client):
    client.apply({"nodes": [{"name": "a", "capacity": {}, "labels": {"city": "Zürich"}}]})
    assert "city=Z\\xfcrich" in berth("node", "list", env={"PYTHONIOENCODING": "ascii"}).stdout


def test_the_password_leaves_the_process_list_and_ctrl_c_is_one_line(tmp_path):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
    args = ["apply", "-", f"--database-url=postgresql://me:hunter2@/x?host={tmp_path}"]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command("berth", *args), **pipes) as process:
        process.stdin.write(b"#" * 2**20)  # returns only once it is being read
        shown = " ".join(psutil.Process(process.pid).cmdline())
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate()
    assert ("apply" in shown, "hunter2" in shown) == (True, False)
    assert (process.returncode, errors) == (130, b"error: interrupted\n")


@pytest.mark.parametrize("program", ["scheduler", "worker"])
@pytest.mark.parametrize("trouble", ["unreachable", "login", "schema", "url"])
def test_a_daemon_that_cannot_start_says_why(spawn, empty_url, tmp_path, program, trouble):
    url, cause = {
        "unreachable": (f"host={tmp_path} password=hunter2", "cannot connect"),
        "login": (
            with_parameters(empty_url, user="nobody_here", password="hunter2"),
            "nobody_here",
        ),
        "schema": (empty_url, "berth migrate"),
        "url": ("postgresql://me:hunter2%zz@/x", "cannot be read"),
    }[trouble]
    worker = ["berth-worker", "--node", "a", "--state-dir", tmp_path / "a", "--drivers", "process"]
    args = worker if program == "worker" else ["berth", "scheduler"]
    process = spawn(*args, "--database-url", url)
    until(lambda: cause in process.log.read_text(), timeout=60)
    process.terminate()
    process.wait(60)
    assert "Traceback" not in process.log.read_text()
    assert "hunter2" not in process.log.read_text()


def test_a_daemons_option_may_come_from_the_environment(berth):
    assert berth("scheduler", env={"BERTH_ONCE": "1"}).returncode == 0
    result = berth("scheduler", "--once", env={"BERTH_TURN_WAIT": "5"})
    assert (result.returncode, "did you mean 5s?" in result.stderr) == (2, True)


def test_version():
    assert run_berth("--version").stdout == f"berth {version('berthd')}\n"


def test_help_imports_no_library():
    probe = "import sys, scheduler.cli.main as m; m.build().format_help(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", probe], text=True).split()
    assert {"psycopg", "pydantic", "yaml", "numpy", "rich", "msgspec"}.isdisjoint(loaded)


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("berth ta", ["task"]),
        ("berth task st", ["start", "stop"]),
        ("berth plan --off", ["--offline"]),
        ("berth apply fl", ["fleet.yaml"]),
    ],
)
def test_bash_completion(typed, offered):
    script = f"""{run_berth("completion", "bash").stdout}
        COMP_WORDS=({typed}); COMP_CWORD={typed.count(" ")}
        _shtab_berth; echo "${{COMPREPLY[@]}}"
    """
    out = subprocess.check_output(["bash", "-c", script], cwd=FLEET.parent, text=True)
    assert sorted(out.split()) == offered
