"""Create the schema. Runs before anything else is started."""

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.postgresql import JSONB

revision = "0001"
down_revision = None

NAME = sa.Text(collation="C")
TIME = sa.DateTime(timezone=True)


def upgrade() -> None:
    op.create_table(
        "agent",
        sa.Column("node", NAME, nullable=False),
        sa.Column("token_hash", sa.LargeBinary),
        sa.Column("identity", sa.Text),
        sa.Column("incarnation", sa.BigInteger),
        sa.Column("last_seen_at", TIME),
        sa.Column("lost", sa.Boolean, server_default=sa.text("false"), nullable=False),
        sa.Column("busy_ports", JSONB, server_default=sa.text("'[]'"), nullable=False),
        sa.PrimaryKeyConstraint("node", name="agent_pkey"),
        schema="berth",
    )
    op.create_table(
        "attention",
        sa.Column("workload_id", sa.BigInteger, nullable=False),
        sa.Column("number", sa.Integer),
        sa.Column("due_at", TIME, server_default=sa.text("now()"), nullable=False),
        schema="berth",
    )
    op.create_index("attention_by_due_at", "attention", ["due_at"], schema="berth")
    op.create_index("attention_by_workload_id", "attention", ["workload_id"], schema="berth")
    op.create_table(
        "change",
        sa.Column(
            "xid",
            sa.BigInteger,
            server_default=sa.text("pg_current_xact_id()::text::bigint"),
            nullable=False,
        ),
        sa.Column("at", TIME, server_default=sa.text("now()"), nullable=False),
        sa.Column("pool", NAME, nullable=False),
        sa.Column("nodes", sa.ARRAY(sa.Integer)),
        sa.Column("shapes", sa.ARRAY(sa.UUID)),
        schema="berth",
    )
    op.create_index("change_feed", "change", ["pool", "xid"], schema="berth")
    op.create_table(
        "claim",
        sa.Column("node_id", sa.Integer, nullable=False),
        sa.Column("name", NAME, nullable=False),
        sa.Column("task", sa.Text),
        sa.CheckConstraint("name ~ '^[0-9]{1,5}/(tcp|udp|gpu)$'", name="claim_name"),
        sa.PrimaryKeyConstraint("node_id", "name", name="claim_pkey"),
        schema="berth",
    )
    op.create_table(
        "event",
        sa.Column("id", sa.BigInteger, sa.Identity(), nullable=False),
        sa.Column(
            "xid",
            sa.BigInteger,
            server_default=sa.text("pg_current_xact_id()::text::bigint"),
            nullable=False,
        ),
        sa.Column("at", TIME, server_default=sa.text("statement_timestamp()"), nullable=False),
        sa.Column("task_id", sa.BigInteger),
        sa.Column("type", sa.Text, nullable=False),
        sa.Column("actor", sa.Text, nullable=False),
        sa.Column("task", NAME),
        sa.Column("node", NAME),
        sa.Column("detail", JSONB),
        sa.PrimaryKeyConstraint("id", name="event_pkey"),
        schema="berth",
    )
    op.create_index("event_by_task_id", "event", ["task_id"], schema="berth")
    op.create_index("event_by_xid", "event", ["xid"], schema="berth")
    op.create_table(
        "hold",
        sa.Column("id", sa.BigInteger, sa.Identity(), nullable=False),
        sa.Column("pool", NAME, nullable=False),
        sa.Column("task_id", sa.BigInteger, nullable=False),
        sa.Column("node_id", sa.Integer, nullable=False),
        sa.Column("count", sa.Integer, nullable=False),
        sa.Column("cause", sa.Text, nullable=False),
        sa.Column("expires_at", TIME, nullable=False),
        sa.PrimaryKeyConstraint("id", name="hold_pkey"),
        schema="berth",
    )
    op.create_index("hold_by_pool", "hold", ["pool"], schema="berth")
    op.create_index("hold_by_task_id", "hold", ["task_id"], schema="berth")
    op.create_table(
        "output",
        sa.Column("task_id", sa.BigInteger, nullable=False),
        sa.Column("start", sa.BigInteger, nullable=False),
        sa.Column("data", sa.LargeBinary, nullable=False),
        sa.PrimaryKeyConstraint("task_id", "start", name="output_pkey"),
        schema="berth",
    )
    op.create_table(
        "pool",
        sa.Column("name", NAME, nullable=False),
        sa.Column("strategy", sa.Text, server_default=sa.text("'spread'"), nullable=False),
        sa.Column("overcommit", JSONB, server_default=sa.text("'{}'"), nullable=False),
        sa.Column("hold_after", sa.Double),
        sa.Column("paused", sa.Boolean, server_default=sa.text("false"), nullable=False),
        sa.Column("outage", sa.Boolean, server_default=sa.text("false"), nullable=False),
        sa.Column("last_loss_at", TIME),
        sa.Column("pruned", sa.BigInteger, server_default=sa.text("0"), nullable=False),
        sa.CheckConstraint("strategy IN ('spread', 'best-fit')", name="pool_strategy"),
        sa.PrimaryKeyConstraint("name", name="pool_pkey"),
        schema="berth",
    )
    op.create_table(
        "replica",
        sa.Column("name", NAME, nullable=False),
        sa.Column("started_at", TIME, server_default=sa.text("now()"), nullable=False),
        sa.Column("last_seen_at", TIME, server_default=sa.text("now()"), nullable=False),
        sa.PrimaryKeyConstraint("name", name="replica_pkey"),
        schema="berth",
    )
    op.create_table(
        "revision",
        sa.Column("workload_id", sa.BigInteger, nullable=False),
        sa.Column("number", sa.Integer, nullable=False),
        sa.Column("cpu", sa.BigInteger, nullable=False),
        sa.Column("memory", sa.BigInteger, nullable=False),
        sa.Column("disk", sa.BigInteger, nullable=False),
        sa.Column("priority", sa.Integer, nullable=False),
        sa.Column("bare", sa.Boolean, nullable=False),
        sa.Column("preemptible", sa.Boolean, nullable=False),
        sa.Column("pool", NAME, nullable=False),
        sa.Column("counted", JSONB),
        sa.Column("rules", JSONB),
        sa.Column("shape", sa.JSON(), nullable=False),
        sa.Column("spec", JSONB, nullable=False),
        sa.Column("env", JSONB, nullable=False),
        sa.CheckConstraint(
            "least(cpu, memory, disk) >= 0 AND (counted @? '$.* ? (@ < 0)') IS NOT TRUE",
            name="revision_amounts",
        ),
        sa.PrimaryKeyConstraint("workload_id", "number", name="revision_pkey"),
        schema="berth",
    )
    op.create_table(
        "task",
        sa.Column("id", sa.BigInteger, sa.Identity(), nullable=False),
        sa.Column("workload_id", sa.BigInteger, nullable=False),
        sa.Column(
            "created_at", TIME, server_default=sa.text("statement_timestamp()"), nullable=False
        ),
        sa.Column(
            "updated_at", TIME, server_default=sa.text("statement_timestamp()"), nullable=False
        ),
        sa.Column("revision", sa.Integer, nullable=False),
        sa.Column("number", sa.Integer, nullable=False),
        sa.Column("generation", sa.Integer, nullable=False),
        sa.Column("attempt", sa.Integer, nullable=False),
        sa.Column("cpu", sa.BigInteger, nullable=False),
        sa.Column("memory", sa.BigInteger, nullable=False),
        sa.Column("disk", sa.BigInteger, nullable=False),
        sa.Column("priority", sa.Integer, nullable=False),
        sa.Column("bare", sa.Boolean, nullable=False),
        sa.Column("preemptible", sa.Boolean, nullable=False),
        sa.Column("pool", NAME, nullable=False),
        sa.Column("counted", JSONB),
        sa.Column("rules", JSONB),
        sa.Column("name", NAME, nullable=False),
        sa.Column("status", sa.Text, server_default=sa.text("'pending'"), nullable=False),
        sa.Column("desired", sa.Text, server_default=sa.text("'running'"), nullable=False),
        sa.Column("service", sa.Boolean, nullable=False),
        sa.Column("follower", sa.Boolean, nullable=False),
        sa.Column("ready", sa.Boolean, server_default=sa.text("false"), nullable=False),
        sa.Column("taken_up", sa.Boolean, server_default=sa.text("false"), nullable=False),
        sa.Column("requeue", sa.Boolean, server_default=sa.text("false"), nullable=False),
        sa.Column("node_id", sa.Integer),
        sa.Column("node", NAME),
        sa.Column("claims", sa.ARRAY(sa.Text)),
        sa.Column("assigned_at", TIME),
        sa.Column("started_at", TIME),
        sa.Column("ended_at", TIME),
        sa.Column("queued_at", TIME),
        sa.Column("parked_as", sa.UUID),
        sa.Column("hints", JSONB),
        sa.Column("move_to", NAME),
        sa.Column("lost_from", sa.Text),
        sa.Column("exit_code", sa.Integer),
        sa.Column("reason", sa.Text),
        sa.PrimaryKeyConstraint("id", name="task_pkey"),
        schema="berth",
    )
    op.create_index(
        "task_ended",
        "task",
        ["ended_at"],
        schema="berth",
        postgresql_where=sa.text("ended_at IS NOT NULL"),
    )
    op.create_index(
        "task_on_node",
        "task",
        ["node_id"],
        schema="berth",
        postgresql_where=sa.text("node_id IS NOT NULL"),
    )
    op.create_index(
        "task_parked",
        "task",
        ["parked_as", "id"],
        schema="berth",
        postgresql_where=sa.text("parked_as IS NOT NULL AND NOT follower"),
    )
    op.create_index(
        "task_preemptible",
        "task",
        ["pool", "priority"],
        schema="berth",
        postgresql_where=sa.text("preemptible AND node_id IS NOT NULL"),
    )
    op.create_index(
        "task_queue",
        "task",
        ["pool", sa.text("priority DESC"), "id"],
        schema="berth",
        postgresql_where=sa.text("status = 'pending' AND parked_as IS NULL AND NOT follower"),
    )
    op.create_index(
        "task_slot", "task", ["workload_id", "number", "generation"], unique=True, schema="berth"
    )
    op.create_table(
        "waiting",
        sa.Column("key", sa.UUID, nullable=False),
        sa.Column("pool", NAME, nullable=False),
        sa.Column("shape", sa.JSON(), nullable=False),
        sa.Column("reason", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("key", name="waiting_pkey"),
        schema="berth",
    )
    op.create_index("waiting_by_pool", "waiting", ["pool"], schema="berth")
    op.create_table(
        "node",
        sa.Column("cpu_reserved", sa.BigInteger, server_default=sa.text("0"), nullable=False),
        sa.Column("memory_reserved", sa.BigInteger, server_default=sa.text("0"), nullable=False),
        sa.Column("disk_reserved", sa.BigInteger, server_default=sa.text("0"), nullable=False),
        sa.Column("tasks", sa.Integer, server_default=sa.text("0"), nullable=False),
        sa.Column("id", sa.Integer, sa.Identity(), nullable=False),
        sa.Column("cpu_ceiling", sa.BigInteger, nullable=False),
        sa.Column("memory_ceiling", sa.BigInteger, nullable=False),
        sa.Column("disk_ceiling", sa.BigInteger, nullable=False),
        sa.Column("version", sa.Integer, server_default=sa.text("0"), nullable=False),
        sa.Column("name", NAME, nullable=False),
        sa.Column("ceiling", JSONB, nullable=False),
        sa.Column("counted_reserved", JSONB, server_default=sa.text("'{}'"), nullable=False),
        sa.Column("drivers", sa.ARRAY(sa.Text)),
        sa.Column("pool", NAME, nullable=False),
        sa.Column("status", sa.Text, server_default=sa.text("'ready'"), nullable=False),
        sa.Column("silent", sa.Boolean, server_default=sa.text("false"), nullable=False),
        sa.Column("declared", sa.Boolean, server_default=sa.text("false"), nullable=False),
        sa.Column("port_low", sa.Integer, server_default=sa.text("30000"), nullable=False),
        sa.Column("port_high", sa.Integer, server_default=sa.text("32767"), nullable=False),
        sa.Column("drain_by", TIME),
        sa.Column("address", sa.Text),
        sa.Column("reported_address", sa.Text),
        sa.Column("labels", JSONB, nullable=False),
        sa.Column("capacity", JSONB, nullable=False),
        sa.Column("allocatable", JSONB, nullable=False),
        sa.Column("host_paths", sa.ARRAY(sa.Text), nullable=False),
        sa.ForeignKeyConstraint(["pool"], ["berth.pool.name"], name="node_pool_fkey"),
        sa.PrimaryKeyConstraint("id", name="node_pkey"),
        sa.UniqueConstraint("name", name="node_name_key"),
        schema="berth",
    )
    op.create_index(
        "node_draining",
        "node",
        ["drain_by"],
        schema="berth",
        postgresql_where=sa.text("drain_by IS NOT NULL"),
    )
    op.create_table(
        "workload",
        sa.Column("id", sa.BigInteger, sa.Identity(), nullable=False),
        sa.Column("name", NAME, nullable=False),
        sa.Column("service", sa.Boolean, nullable=False),
        sa.Column("pool", NAME, nullable=False),
        sa.Column("revision", sa.Integer, server_default=sa.text("1"), nullable=False),
        sa.Column("disposable", sa.Boolean, server_default=sa.text("false"), nullable=False),
        sa.Column("replicas", sa.Integer),
        sa.Column("policy", JSONB),
        sa.Column("previous", sa.Integer),
        sa.Column("rollout", sa.Text, server_default=sa.text("'complete'"), nullable=False),
        sa.Column("rollout_at", TIME),
        sa.Column("rollout_reason", sa.Text),
        sa.ForeignKeyConstraint(["pool"], ["berth.pool.name"], name="workload_pool_fkey"),
        sa.PrimaryKeyConstraint("id", name="workload_pkey"),
        sa.UniqueConstraint("name", name="workload_name_key"),
        schema="berth",
    )
    op.create_index(
        "workload_every_node",
        "workload",
        ["pool"],
        schema="berth",
        postgresql_where=sa.text("service AND replicas IS NULL"),
    )
    op.create_table(
        "volume",
        sa.Column("name", NAME, nullable=False),
        sa.Column("uid", sa.UUID, server_default=sa.text("gen_random_uuid()"), nullable=False),
        sa.Column("node", NAME),
        sa.Column("shared", sa.Boolean, server_default=sa.text("false"), nullable=False),
        sa.Column("used", sa.Boolean, server_default=sa.text("false"), nullable=False),
        sa.Column("writers", sa.Integer, server_default=sa.text("0"), nullable=False),
        sa.CheckConstraint("writers >= 0 AND (shared OR writers <= 1)", name="volume_one_writer"),
        sa.ForeignKeyConstraint(["node"], ["berth.node.name"], name="volume_node_fkey"),
        sa.PrimaryKeyConstraint("name", name="volume_pkey"),
        schema="berth",
    )
    op.execute(
        """
        -- Room on each page for the next version of its rows, so that no index need change.
        ALTER TABLE berth.node SET (fillfactor = 45);
        ALTER TABLE berth.agent SET (fillfactor = 50);
        -- A queue leaves dead rows at the very end of its index that is read most.
        ALTER TABLE berth.task SET (autovacuum_vacuum_scale_factor = 0.05);
        INSERT INTO berth.pool (name) VALUES ('default');
        -- A task's claim on a node, while `berth.assign` judges it.
        CREATE TYPE berth.bid AS (
            ord bigint, id bigint, workload_id bigint, cpu bigint, memory bigint, disk bigint,
            cpu_free bigint, memory_free bigint, disk_free bigint, node_id integer,
            task_row tid, node_row tid, worker boolean, name text, node text,
            counted jsonb, rules jsonb, claims text[]);
        """
    )


def downgrade() -> None:
    op.execute(
        """
        DROP TABLE berth.agent, berth.attention, berth.change, berth.claim, berth.event,
            berth.hold, berth.output, berth.pool, berth.replica, berth.revision,
            berth.task, berth.waiting, berth.node, berth.workload, berth.volume CASCADE;
        DROP TYPE berth.bid;
        DO $$ BEGIN
            EXECUTE (SELECT 'DROP ROUTINE ' || string_agg(oid::regprocedure::text, ', ')
                     FROM pg_proc WHERE pronamespace = 'berth'::regnamespace);
        END $$;
        """
    )
