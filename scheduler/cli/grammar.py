"""Every command and option of `berth`. All of it is built on each start, so it imports little."""

from __future__ import annotations

import argparse

from scheduler.cli.commands import Commands, add_shared
from scheduler.cli.values import (
    address,
    batch_size,
    brief,
    duration,
    interval,
    lasting,
    natural,
    pair,
)
from scheduler.options import Parser, explained

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

EPILOG = """\
examples:
  berth dev                          a whole cluster on this machine
  berth run --attach -- echo hello   run one command on it
  berth apply fleet.yaml --wait      declare nodes, services and tasks
  berth explain web.2                why a task is where it is, or waits

The database is --database-url or BERTH_DATABASE_URL; with neither, the embedded one.
Exit codes: 0 done, 1 failed, 2 bad usage or input, 3 something was not placed."""


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> NoReturn:
        from importlib.metadata import version

        print("berth", version("berthd"))
        parser.exit()


def build() -> Parser:
    parser = Parser(
        prog="berth",
        description="A cluster scheduler whose only server is PostgreSQL.",
        epilog=EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version")
    add_shared(parser, None)
    top = Commands(parser)
    for section in (_work, _observing, _tasks, _services, _fleet, _programs):
        section(top)
    return parser


def _flag(parser: Parser, names: str, text: str) -> None:
    parser.add_argument(*names.split(), action="store_true", help=text)


def _files(parser: Parser, how_many: str, text: str) -> None:
    action = parser.add_argument("files", nargs=how_many, metavar="FILE", help=text)
    # For shtab, which is too slow to import here.
    vars(action)["complete"] = {"bash": "_shtab_compgen_files", "zsh": "_files", "tcsh": "f"}


def _work(top: Commands) -> None:
    p = top.add(
        "apply",
        "submit manifests, in one transaction",
        "apply fleet.yaml web.yaml --wait",
        "apply - < fleet.yaml",
        module="work",
    )
    _files(p, "+", "YAML or JSON; - is standard input")
    _flag(p, "--wait", "until each task is placed or has a reason, and each rollout is over")
    p = top.add(
        "plan",
        "show what apply would lead to, writing nothing",
        "plan fleet.yaml --offline",
        module="work",
    )
    _files(p, "+", "YAML or JSON; - is standard input")
    _flag(p, "--offline", "start from an empty cluster; needs no database")

    p = top.add(
        "run",
        "place one task",
        "run --cpu 2 --memory 1Gi",
        "run --attach --image busybox -- uname -a",
        module="work",
    )
    p.add_argument(
        "command",
        nargs="*",
        metavar="-- COMMAND",
        help="without one or an image, a bare reservation",
    )
    for resource, example in (
        ("cpu", "2 or 500m"),
        ("memory", "1Gi"),
        ("disk", "10Gi"),
        ("gpu", "1"),
    ):
        p.add_argument(f"--{resource}", metavar="AMOUNT", help=f"to reserve, such as {example}")
    for field in ("name", "image", "pool", "node", "strategy", "priority", "retries", "timeout"):
        p.add_argument(f"--{field}", help=f"as `{field}` in a manifest")
    for flag, field in (("env", "env"), ("constraint", "constraints"), ("limit", "limits")):
        p.add_argument(
            f"--{flag}",
            dest=field,
            action="append",
            type=explained(pair),
            default=[],
            metavar="NAME=VALUE",
            help=f"one of `{field}`; may be repeated",
        )
    p.add_argument(
        "--port",
        dest="ports",
        action="append",
        metavar="PORT",
        help="such as 80 or 8080:80/tcp; may be repeated",
    )
    _flag(p, "--preemptible", "let tasks of higher priority evict it")
    _flag(p, "--queue", "let it wait for room, rather than reject it")
    _flag(p, "--attach", "stream its output, and exit with its exit code")

    p = top.add(
        "rebalance",
        "move service replicas to where the strategy wants them",
        "rebalance --dry-run",
        module="work",
    )
    p.add_argument("--pool", help="default: all")
    p.add_argument("--max-moves", type=explained(natural), metavar="N", help="default: no limit")
    _flag(p, "--dry-run", "only show the moves")
    top.add(
        "export",
        "print what is declared, as a manifest; it has env values",
        "export > cluster.yaml",
        module="work",
    )


def _observing(top: Commands) -> None:
    top.add("status", "the cluster at a glance", module="observe")
    p = top.add(
        "explain",
        "node by node: why a task fits or does not",
        "explain web.2",
        module="observe",
        takes="TASK",
    )
    _flag(p, "--all", "show every node, not just the first few of each verdict")
    p = top.add(
        "events", "the cluster's history", "events --follow --type task.failed", module="observe"
    )
    _flag(p, "--follow -f", "keep printing; with --json, one event a line")
    p.add_argument("--task", help="only of this task or workload")
    p.add_argument("--node", help="only on this node")
    p.add_argument("--type", metavar="PREFIX", help="only of such types, as in task. or node.")
    p.add_argument(
        "--limit",
        type=explained(natural),
        metavar="N",
        help="the last N; default 100, or all with --json alone",
    )
    top.add("check", "recompute every reservation from the tasks", module="observe")


def _tasks(top: Commands) -> None:
    task = top.group("task", "list, steer and read tasks")
    p = task.add("list", "tasks, ended ones too", "task list --status pending")
    for field in ("status", "node", "workload"):
        p.add_argument(f"--{field}", help=f"only those of this {field}")
    p.add_argument("--limit", type=explained(natural), metavar="N", help="only the first N")
    task.add("show", "one task and its history", takes="TASK")
    for name, text in (
        ("stop", "stop it, keeping its node, resources and ports"),
        ("start", "start a stopped task where it was"),
        ("terminate", "end it for good"),
        ("rerun", "run an ended one-off task again"),
        ("remove", "delete a task that no process is left of, freeing its name"),
    ):
        p = task.add(
            name, text, f"task {name} backup.3", f"task {name} backup    # all of its tasks"
        )
        p.add_argument("names", nargs="+", metavar="TASK")
    p = task.add("logs", "the tail of its output", "task logs web.1 --follow", takes="TASK")
    _flag(p, "--follow -f", "until the task ends")


def _services(top: Commands) -> None:
    service = top.group("service", "list, scale and roll services")
    service.add("list", "services and their rollouts")
    service.add("show", "one service, its tasks and endpoints", takes="SERVICE")
    p = service.add("scale", "set the number of replicas", "service scale web 5", takes="SERVICE")
    p.add_argument("replicas", help="a number, or every-node")
    restart = service.add("restart", "replace its replicas in steps", takes="SERVICE")
    rollback = service.add("rollback", "return to the revision before", takes="SERVICE")
    for each in (p, restart, rollback):
        _flag(each, "--wait", "until it is done")
    service.add("remove", "terminate its tasks and forget it", takes="SERVICE")


def _fleet(top: Commands) -> None:
    node = top.group("node", "list, cordon, drain and remove nodes")
    p = node.add("list", "nodes, and what is reserved on them")
    p.add_argument("--pool", help="only those of this pool")
    p.add_argument("--status", choices=["ready", "cordoned", "draining", "offline"])
    node.add("show", "one node and its tasks", takes="NODE")
    node.add("cordon", "place nothing more on it", takes="NODE")
    node.add("uncordon", "make it ready again", takes="NODE")
    p = node.add(
        "drain",
        "move its service replicas away",
        "node drain b --deadline 10m --wait",
        takes="NODE",
    )
    p.add_argument(
        "--deadline", type=explained(duration), help="terminate what is left after this long"
    )
    _flag(p, "--dry-run", "only show what would move and what would block")
    _flag(p, "--wait", "until it is empty; exit code 3 if it is blocked and has no deadline")
    p = node.add("remove", "forget a node that is empty or offline, ending its tasks", takes="NODE")
    _flag(p, "--force", "even if it is in use and not offline")
    node.add(
        "token", "print a new token for its worker", "node token b > /etc/berth/token", takes="NODE"
    )

    volume = top.group("volume", "list and remove volumes")
    volume.add("list", "volumes, and the nodes that they are on")
    volume.add("remove", "forget a volume that is not in use", takes="VOLUME")

    pool = top.group("pool", "list, pause and remove pools")
    pool.add("list", "pools, and how full they are")
    for name, text in (
        ("pause", "stop placement; what runs keeps running"),
        ("resume", "resume placement"),
    ):
        pool.add(name, text).add_argument("name", metavar="POOL", nargs="?", default="default")
    pool.add("remove", "forget a pool that is not in use", takes="POOL")


def _programs(top: Commands) -> None:
    p = top.add(
        "scheduler",
        "run one replica; any number may share a database",
        "scheduler --metrics-address 127.0.0.1:9470",
        module="programs",
        json=False,
    )
    p.setting("--once", action="store_true", help="end when nothing more can be placed")
    p.setting(
        "--turn-wait",
        type=brief,
        default="1s",
        help="go on without a replica that stalls this long",
    )
    p.setting(
        "--node-timeout",
        type=lasting,
        default="30s",
        help="the silence after which a node is offline",
    )
    p.setting(
        "--retention",
        type=lasting,
        default="24h",
        help="how long ended tasks, output and events stay",
    )
    p.setting(
        "--poll",
        type=interval,
        default="500ms",
        help="look for work this often even if not notified",
    )
    p.setting(
        "--batch-size",
        type=batch_size,
        default="2000",
        metavar="N",
        help="tasks in one transaction",
    )
    p.setting(
        "--metrics-address",
        type=address,
        metavar="HOST:PORT",
        help="serve /metrics, /healthz and /readyz",
    )
    p = top.add(
        "dev",
        "run a whole cluster on this machine, until Ctrl-C",
        "dev examples/fleet.yaml",
        module="programs",
        database=False,
        json=False,
    )
    _files(p, "*", "manifests to apply")
    _flag(p, "--reset", "first wipe its own data")
    p.setting(
        "--listen",
        type=address,
        default="127.0.0.1:8470",
        metavar="HOST:PORT",
        help="of the dashboard",
    )
    p = top.add("ui", "serve the read-only dashboard", module="programs", json=False)
    p.setting(
        "--listen",
        type=address,
        default="127.0.0.1:8470",
        metavar="HOST:PORT",
        help="where to serve it",
    )
    p.setting(
        "--allow-host",
        action="append",
        metavar="NAME",
        help="a name by which it is reached; may be repeated",
    )
    top.add("migrate", "create or upgrade the schema", module="programs", json=False)
    p = top.add("roles", "set up the least-privilege database roles", module="programs")
    p.add_argument("--prefix", default="berth", help="of their names; default berth")
    p = top.add(
        "db",
        "start or stop the embedded PostgreSQL, print its URL, or open psql on it",
        module="programs",
        database=False,
        json=False,
    )
    p.add_argument("action", choices=["start", "stop", "url", "psql"])
    p.add_argument("rest", nargs=argparse.REMAINDER, metavar="...", help="arguments for psql")
    top.add(
        "schema",
        "print the manifest's JSON Schema, for editors",
        "schema > berth.schema.json",
        module="programs",
        database=False,
    )
    p = top.add(
        "completion",
        "print a shell's completion script",
        "completion bash > ~/.local/share/bash-completion/completions/berth",
        module="programs",
        database=False,
        json=False,
    )
    p.add_argument("shell", choices=["bash", "zsh", "tcsh"])
