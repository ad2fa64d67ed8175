"""The tables, which are private. Views and functions are in `sql/`.

Locks are taken in this order: agent or workload, then tasks, then nodes (by ID), then volumes.

Tasks and events carry no foreign keys, as one check costs a quarter of a placement. Their
writers hold the row that they refer to, and `berth check` verifies the references.
"""

from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY, JSONB, UUID

metadata = sa.MetaData(
    schema="berth",
    naming_convention={
        "pk": "%(table_name)s_pkey",
        "ix": "%(table_name)s_by_%(column_0_name)s",
        "uq": "%(table_name)s_%(column_0_name)s_key",
        "fk": "%(table_name)s_%(column_0_name)s_fkey",
    },
)

NAME = sa.Text(collation="C")  # names compare bytewise, whatever the database's collation
TIME = sa.DateTime(timezone=True)
BIG = sa.BigInteger


def required(name: str, kind: Any, *args: Any, default: str | None = None, **more: Any) -> Any:
    server_default = None if default is None else sa.text(default)
    return sa.Column(name, kind, *args, nullable=False, server_default=server_default, **more)


def flag(name: str) -> Any:
    return required(name, sa.Boolean, default="false")


def serial(kind: Any = BIG) -> Any:
    return sa.Column("id", kind, sa.Identity(), primary_key=True)


def where(predicate: str) -> dict[str, Any]:
    return {"postgresql_where": sa.text(predicate)}


def demands() -> list[Any]:
    """What the guards read. A task has its revision's copy, to spare the hot path a join."""
    return [
        required("cpu", BIG),
        required("memory", BIG),
        required("disk", BIG),
        required("priority", sa.Integer),
        required("bare", sa.Boolean),  # neither image nor command
        required("preemptible", sa.Boolean),
        required("pool", NAME),
        sa.Column("counted", JSONB),
        sa.Column("rules", JSONB),  # max_per_node, gang, retries, pinned, volumes, writes
    ]


sa.Table(
    "pool",
    metadata,
    sa.Column("name", NAME, primary_key=True),
    required("strategy", sa.Text, default="'spread'"),
    required("overcommit", JSONB, default="'{}'"),
    sa.Column("hold_after", sa.Double),
    flag("paused"),
    flag("outage"),  # most of its workers are silent
    sa.Column("last_loss_at", TIME),
    required("pruned", BIG, default="0"),  # the highest transaction gone from `change`
    sa.CheckConstraint("strategy IN ('spread', 'best-fit')", name="pool_strategy"),
)

sa.Table(
    "node",
    metadata,
    # The counters that refuse overcommit. No index covers them, so updates stay on their page.
    *(required(f"{resource}_reserved", BIG, default="0") for resource in ("cpu", "memory", "disk")),
    required("tasks", sa.Integer, default="0"),
    serial(sa.Integer),
    # From here to `ceiling`, derived by a trigger.
    *(required(f"{resource}_ceiling", BIG) for resource in ("cpu", "memory", "disk")),
    required("version", sa.Integer, default="0"),
    required("name", NAME, unique=True),
    required("ceiling", JSONB),
    required("counted_reserved", JSONB, default="'{}'"),
    sa.Column("drivers", ARRAY(sa.Text)),  # NULL: it never had a worker
    required("pool", NAME, sa.ForeignKey("pool.name")),
    required("status", sa.Text, default="'ready'"),  # as the operator set it
    flag("silent"),  # and apart from that, whether its worker has stopped answering
    flag("declared"),  # by a manifest, rather than registered by its worker
    required("port_low", sa.Integer, default="30000"),
    required("port_high", sa.Integer, default="32767"),
    sa.Column("drain_by", TIME),
    sa.Column("address", sa.Text),
    sa.Column("reported_address", sa.Text),
    required("labels", JSONB),
    required("capacity", JSONB),
    required("allocatable", JSONB),
    required("host_paths", ARRAY(sa.Text)),
    sa.Index("node_draining", "drain_by", **where("drain_by IS NOT NULL")),
)

# Heartbeats land here, away from the rows that placement locks and watches.
sa.Table(
    "agent",
    metadata,
    sa.Column("node", NAME, primary_key=True),
    sa.Column("token_hash", sa.LargeBinary),
    sa.Column("identity", sa.Text),
    sa.Column("incarnation", BIG),
    sa.Column("last_seen_at", TIME),
    flag("lost"),  # its tasks have been given up
    required("busy_ports", JSONB, default="'[]'"),
)

sa.Table(
    "volume",
    metadata,
    sa.Column("name", NAME, primary_key=True),
    required("uid", UUID, default="gen_random_uuid()"),  # tells it from a removed namesake
    sa.Column("node", NAME, sa.ForeignKey("node.name")),
    flag("shared"),
    flag("used"),
    required("writers", sa.Integer, default="0"),
    sa.CheckConstraint("writers >= 0 AND (shared OR writers <= 1)", name="volume_one_writer"),
)

# Ports and devices. The key is what refuses to give one out twice.
sa.Table(
    "claim",
    metadata,
    sa.Column("node_id", sa.Integer, primary_key=True),
    sa.Column("name", NAME, primary_key=True),  # 80/tcp, 0/gpu
    sa.Column("task", sa.Text),  # NULL: set aside, as an outside program has it
    sa.CheckConstraint("name ~ '^[0-9]{1,5}/(tcp|udp|gpu)$'", name="claim_name"),
)

sa.Table(
    "workload",
    metadata,
    serial(),
    required("name", NAME, unique=True),
    required("service", sa.Boolean),
    required("pool", NAME, sa.ForeignKey("pool.name")),
    required("revision", sa.Integer, default="1"),
    flag("disposable"),  # removed, or named by `berth run`: it goes when its last task does
    # For services only.
    sa.Column("replicas", sa.Integer),  # NULL: every node
    sa.Column("policy", JSONB),
    sa.Column("previous", sa.Integer),  # the revision that a rollback returns to
    required("rollout", sa.Text, default="'complete'"),
    sa.Column("rollout_at", TIME),
    sa.Column("rollout_reason", sa.Text),
    sa.Index("workload_every_node", "pool", **where("service AND replicas IS NULL")),
)

sa.Table(
    "revision",
    metadata,
    sa.Column("workload_id", BIG, primary_key=True),
    sa.Column("number", sa.Integer, primary_key=True),
    *demands(),
    required("shape", sa.JSON),
    required("spec", JSONB),
    required("env", JSONB),  # apart, so that a role can be kept from it
    # A negative request would let its node be overbooked.
    sa.CheckConstraint(
        "least(cpu, memory, disk) >= 0 AND (counted @? '$.* ? (@ < 0)') IS NOT TRUE",
        name="revision_amounts",
    ),
)

sa.Table(
    "task",
    metadata,
    serial(),
    required("workload_id", BIG),
    required("created_at", TIME, default="statement_timestamp()"),
    required("updated_at", TIME, default="statement_timestamp()"),  # rises with every write
    required("revision", sa.Integer),
    required("number", sa.Integer),  # 0 for a task without `count`
    required("generation", sa.Integer),
    required("attempt", sa.Integer),
    *demands(),
    required("name", NAME),
    required("status", sa.Text, default="'pending'"),
    required("desired", sa.Text, default="'running'"),
    required("service", sa.Boolean),
    required("follower", sa.Boolean),  # of a gang, for which only the first member queues
    flag("ready"),
    flag("taken_up"),
    flag("requeue"),
    sa.Column("node_id", sa.Integer),  # set for exactly as long as it holds a reservation
    sa.Column("node", NAME),
    sa.Column("claims", ARRAY(sa.Text)),
    sa.Column("assigned_at", TIME),
    sa.Column("started_at", TIME),
    sa.Column("ended_at", TIME),
    sa.Column("queued_at", TIME),  # when it began to wait anew, after a hold ran out
    sa.Column("parked_as", UUID),  # the `waiting` shape, once it has been found not to fit
    sa.Column("hints", JSONB),
    sa.Column("move_to", NAME),
    sa.Column("lost_from", sa.Text),
    sa.Column("exit_code", sa.Integer),
    sa.Column("reason", sa.Text),
    # Two replicas that decide alike cannot both create a slot's next task.
    sa.Index("task_slot", "workload_id", "number", "generation", unique=True),
    sa.Index(
        "task_queue",
        "pool",
        sa.text("priority DESC"),
        "id",
        **where("status = 'pending' AND parked_as IS NULL AND NOT follower"),
    ),
    sa.Index("task_parked", "parked_as", "id", **where("parked_as IS NOT NULL AND NOT follower")),
    sa.Index("task_on_node", "node_id", **where("node_id IS NOT NULL")),
    sa.Index(
        "task_preemptible", "pool", "priority", **where("preemptible AND node_id IS NOT NULL")
    ),
    sa.Index("task_ended", "ended_at", **where("ended_at IS NOT NULL")),
)

# One row for each shape that fits nowhere, so that a new reason rewrites no task.
sa.Table(
    "waiting",
    metadata,
    sa.Column("key", UUID, primary_key=True),
    required("pool", NAME, index=True),
    required("shape", sa.JSON),
    required("reason", sa.Text),
)

sa.Table(
    "hold",
    metadata,
    serial(),
    required("pool", NAME, index=True),
    required("task_id", BIG, index=True),
    required("node_id", sa.Integer),
    required("count", sa.Integer),
    required("cause", sa.Text),
    required("expires_at", TIME),
)

# The feed from which replicas keep their snapshots. Transaction IDs are xid8, stored as bigint.
XID = "pg_current_xact_id()::text::bigint"
sa.Table(
    "change",
    metadata,
    required("xid", BIG, default=XID),
    required("at", TIME, default="now()"),
    required("pool", NAME),
    sa.Column("nodes", ARRAY(sa.Integer)),
    sa.Column("shapes", ARRAY(UUID)),  # neither: something that any shape may depend on
    sa.Index("change_feed", "pool", "xid"),
)

# Workloads that the reconciler should look at. Only ever appended to, so writers never wait.
sa.Table(
    "attention",
    metadata,
    required("workload_id", BIG, index=True),
    sa.Column("number", sa.Integer),  # the slot, where only one matters
    required("due_at", TIME, default="now()", index=True),
)

sa.Table(
    "event",
    metadata,
    serial(),
    required("xid", BIG, default=XID, index=True),
    required("at", TIME, default="statement_timestamp()"),
    sa.Column("task_id", BIG, index=True),
    required("type", sa.Text),
    required("actor", sa.Text),
    sa.Column("task", NAME),
    sa.Column("node", NAME),
    sa.Column("detail", JSONB),
)

sa.Table(
    "output",
    metadata,
    sa.Column("task_id", BIG, primary_key=True),
    sa.Column("start", BIG, primary_key=True),
    required("data", sa.LargeBinary),
)

sa.Table(
    "replica",
    metadata,
    sa.Column("name", NAME, primary_key=True),
    required("started_at", TIME, default="now()"),
    required("last_seen_at", TIME, default="now()"),
)
