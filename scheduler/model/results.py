"""What the client returns. `--json` prints the same fields; rows match the views of their name."""

from datetime import datetime
from typing import Any, Generic, TypeVar

from msgspec import Struct

T = TypeVar("T")


class Listing(Struct, Generic[T]):
    """One page of a long list."""

    items: list[T]
    total: int  # on all pages


class Task(Struct, gc=False):
    task_id: int
    task: str
    workload: str
    pool: str
    priority: int
    revision: int
    desired: str
    status: str
    ready: bool
    node: str | None
    exit_code: int | None
    reason: str | None
    cpu_millis: int
    memory_bytes: int
    disk_bytes: int
    resources: dict[str, int]
    ports: list[str]
    devices: list[int]
    created_at: datetime
    assigned_at: datetime | None
    updated_at: datetime


class Node(Struct, gc=False):
    node: str
    pool: str
    status: str
    address: str | None
    labels: dict[str, str]
    drivers: list[str] | None
    tasks: int
    last_seen_at: datetime | None
    cpu_ceiling: int
    cpu_reserved: int
    memory_ceiling: int
    memory_reserved: int
    disk_ceiling: int
    disk_reserved: int
    resources_ceiling: dict[str, int]
    resources_reserved: dict[str, int]


class Load(Struct, gc=False):
    """How full a node is: reserved over ceiling, or None if it has none of the resource."""

    node: str
    pool: str
    status: str
    tasks: int
    share: float | None


class Service(Struct):
    service: str
    replicas: int
    every_node: bool
    running: int
    ready: int
    pending: int
    revision: int
    rollout: str
    rollout_reason: str | None
    updated: int  # ready, and at this revision


class Endpoint(Struct):
    service: str
    task: str
    task_id: int
    node: str
    address: str | None
    port: int
    protocol: str
    target: int


class Volume(Struct):
    volume: str
    node: str | None
    shared: bool
    writers: int


class Pool(Struct):
    pool: str
    strategy: str
    overcommit: dict[str, float]
    hold_after: float | None
    paused: bool
    outage: bool
    nodes: dict[str, int]  # by status
    tasks: int
    ceiling: dict[str, int]  # of the ready nodes
    reserved: dict[str, int]


class Event(Struct, gc=False):
    event_id: int
    at: datetime
    type: str
    task_id: int | None
    task: str | None
    node: str | None
    actor: str
    detail: dict[str, Any]


class Waiting(Struct):
    """The pending tasks of a pool that share a reason; None until a replica has looked."""

    pool: str
    reason: str | None
    tasks: int
    first: str
    since: datetime
    first_id: int


class Replica(Struct):
    name: str
    started_at: datetime
    last_seen_at: datetime


class Status(Struct):
    replicas: list[Replica]
    pools: list[Pool]
    tasks: dict[str, int]  # by status
    waiting: list[Waiting]
    rollouts: list[Service]  # those that are not complete
    warnings: list[str]


class Verdict(Struct):
    """A node's rank among the eligible ones, or the filter that refused it."""

    node: str
    reason: str
    rank: int | None = None
    filter: str | None = None
    asked: int | None = None
    free: int | None = None


class Explanation(Struct):
    """For a task that has a node, the verdicts are as if it were placed again now."""

    task: str
    task_id: int
    status: str
    node: str | None
    reason: str | None
    nodes: list[Verdict]


class Change(Struct, gc=False):
    kind: str  # pool, node, volume, service or task
    name: str
    action: str  # created, changed or unchanged
    revision: int | None = None  # of a service, as it is to be


class Applied(Struct):
    changes: list[Change]
    tasks_created: int


class Assignment(Struct, gc=False):
    task: str
    node: str
    ports: list[str]


class Unplaced(Struct, gc=False):
    task: str
    reason: str


class Displaced(Struct):
    task: str
    node: str | None
    reason: str


class Plan(Struct):
    assignments: list[Assignment]
    unplaced: list[Unplaced]
    changes: list[Change]
    displaced: list[Displaced]  # replaced, scaled away or evicted
    devices: dict[str, list[int]]  # by task


class Progress(Struct):
    """Where the newest tasks of some workloads stand."""

    placed: int
    undecided: int
    waiting: int
    rejected: int
    updating: int  # services
    unplaced: list[Waiting]  # the waiting and the rejected
    failures: dict[str, str]  # why a service is not at the revision that was applied


class Move(Struct):
    task: str
    task_id: int
    source: str
    target: str


class Rebalance(Struct):
    moves: list[Move]
    under_way: int  # moves of an earlier run; a pool that has any is left alone


class Drain(Struct):
    node: str
    timed: bool  # a deadline will end whatever is left
    moving: list[Displaced]
    blocked: list[Displaced]
