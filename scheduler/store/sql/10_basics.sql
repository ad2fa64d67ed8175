-- Small functions, and the triggers that hold for any writer, even one typing in psql.
--
-- `{settings}` pins each function to index lookups. A plan is cached for a connection's life, and
-- one made while a table was empty would otherwise scan it for every row of a batch. For the same
-- reason a join is a LATERAL lookup or is written `BETWEEN x AND x`: given `=`, the planner may
-- still read a whole index as the outer side.

CREATE OR REPLACE FUNCTION berth.may_move(owner text, old text, new text) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$ SELECT owner || ' ' || old || ' ' || new = ANY ({moves}::text[]) $$;

CREATE OR REPLACE FUNCTION berth.is_ended(status text) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$ SELECT status = ANY ({ended}::text[]) $$;

CREATE OR REPLACE FUNCTION berth.node_status(status text, silent boolean) RETURNS text
LANGUAGE sql IMMUTABLE AS $$ SELECT CASE WHEN silent THEN 'offline' ELSE status END $$;

CREATE OR REPLACE FUNCTION berth.reason(own text, status text, paused boolean, shared text)
RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN status = 'pending' AND paused THEN 'its pool is paused'
           ELSE coalesce(own, shared) END
$$;

CREATE OR REPLACE FUNCTION berth.ports(claims text[]) RETURNS text[]
LANGUAGE sql IMMUTABLE STRICT AS $$
    SELECT ARRAY(SELECT claim FROM unnest(claims) claim WHERE claim NOT LIKE '%/gpu')
$$;

CREATE OR REPLACE FUNCTION berth.devices(claims text[]) RETURNS integer[]
LANGUAGE sql IMMUTABLE STRICT AS $$
    SELECT ARRAY(
        SELECT split_part(claim, '/', 1)::integer FROM unnest(claims) claim
        WHERE claim LIKE '%/gpu')
$$;

-- Counted resources: `base` plus `sign` times each of `amounts`, without zeros.
CREATE OR REPLACE FUNCTION berth.add_counts(base jsonb, amounts jsonb[], sign integer)
RETURNS jsonb LANGUAGE sql IMMUTABLE STRICT AS $$
    SELECT coalesce(jsonb_object_agg(key, total) FILTER (WHERE total <> 0), '{}')
    FROM (SELECT key, sum(amount) AS total
          FROM (SELECT key, value::bigint AS amount FROM jsonb_each(base)
                UNION ALL
                SELECT key, sign * value::bigint FROM unnest(amounts) one, jsonb_each(one)) terms
          GROUP BY key) totals
$$;

-- Bounds every transaction of a replica, so that a frozen one cannot keep its locks.
CREATE OR REPLACE FUNCTION berth.limit_transaction() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    ignored text := set_config('statement_timeout', '10s', true)
        || set_config('lock_timeout', '1s', true)
        || set_config('idle_in_transaction_session_timeout', '7s', true)
        || set_config('jit', 'off', true);
BEGIN
END $$;

-- Ask the reconciler to look at workloads: at the slot `numbers[i]` of each, or else at all of it.
CREATE OR REPLACE FUNCTION berth.attend(workloads bigint[], numbers integer[] = NULL) RETURNS void
LANGUAGE plpgsql {settings} AS $$
BEGIN
    INSERT INTO berth.attention (workload_id, number)
    SELECT DISTINCT * FROM unnest(workloads, numbers);
    IF FOUND THEN
        PERFORM pg_notify('berth_attention', '');
    END IF;
END $$;

-- A node's definition changed: check it, derive its ceilings, and void plans made before.
CREATE OR REPLACE FUNCTION berth.define_node() RETURNS trigger LANGUAGE plpgsql {settings} AS $$
BEGIN
    IF new.name !~ '^[A-Za-z0-9_.-]{1,253}$'
        OR new.status NOT IN ('ready', 'cordoned', 'draining', 'offline')
        OR NOT 1 <= new.port_low OR NOT new.port_high BETWEEN new.port_low AND 65535
        OR array_position(new.host_paths || new.drivers, NULL) IS NOT NULL
        OR jsonb_typeof(new.labels) <> 'object'
        OR new.labels @? 'strict $.* ? (@.type() != "string")'
        OR new.allocatable @? 'strict $.* ? (@.type() != "number" || @ < 0 || @ > 9007199254740992)'
        OR new.allocatable @? '$.gpu ? (@ > 1024)'
    THEN
        RAISE EXCEPTION 'node % has an invalid name, status, label, amount or port range',
            quote_literal(new.name) USING ERRCODE = 'BE001';
    END IF;
    SELECT coalesce(jsonb_object_agg(
               key, floor(value::numeric * coalesce((p.overcommit -> key)::numeric, 1))), '{}')
    INTO new.ceiling
    FROM berth.pool p, jsonb_each(new.allocatable) WHERE p.name = new.pool;
    new.cpu_ceiling := coalesce((new.ceiling -> 'cpu')::bigint, 0);
    new.memory_ceiling := coalesce((new.ceiling -> 'memory')::bigint, 0);
    new.disk_ceiling := coalesce((new.ceiling -> 'disk')::bigint, 0);
    new.version := coalesce(old.version, 0) + 1;
    IF new.status <> 'draining' THEN
        new.drain_by := NULL;
    END IF;
    RETURN new;
END $$;

CREATE OR REPLACE TRIGGER define BEFORE INSERT OR UPDATE OF
    pool, status, silent, drivers, labels, allocatable, port_low, port_high, host_paths
ON berth.node FOR EACH ROW EXECUTE FUNCTION berth.define_node();

-- Tell the replicas, and the services that depend on what nodes there are.
CREATE OR REPLACE FUNCTION berth.announce_node() RETURNS trigger LANGUAGE plpgsql {settings} AS $$
BEGIN
    IF old.pool IS DISTINCT FROM new.pool AND TG_OP <> 'INSERT' THEN
        INSERT INTO berth.change (pool, nodes) VALUES (old.pool, ARRAY[old.id]);
    END IF;
    PERFORM pg_notify('berth', coalesce(new.pool, old.pool)), berth.attend(ARRAY(
        SELECT id FROM berth.workload
        WHERE service AND replicas IS NULL AND pool IN (old.pool, new.pool)
        UNION ALL
        SELECT workload_id FROM berth.task
        WHERE node_id = new.id AND service
            AND (old.status = 'draining') <> (new.status = 'draining')));
    RETURN NULL;
END $$;

CREATE OR REPLACE TRIGGER announce AFTER INSERT OR DELETE OR UPDATE OF
    pool, status, silent, drivers, labels, allocatable, port_low, port_high, host_paths
ON berth.node FOR EACH ROW EXECUTE FUNCTION berth.announce_node();

-- Every write to a node enters the feed. Whoever changes a node's claims also writes its row.
CREATE OR REPLACE FUNCTION berth.feed_nodes() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO berth.change (pool, nodes) SELECT pool, array_agg(id) FROM written GROUP BY pool;
    RETURN NULL;
END $$;

CREATE OR REPLACE TRIGGER feed_insert AFTER INSERT ON berth.node REFERENCING NEW TABLE AS written
FOR EACH STATEMENT EXECUTE FUNCTION berth.feed_nodes();
CREATE OR REPLACE TRIGGER feed_update AFTER UPDATE ON berth.node REFERENCING NEW TABLE AS written
FOR EACH STATEMENT EXECUTE FUNCTION berth.feed_nodes();

-- Not a CHECK, since a ceiling may be lowered below what is reserved.
CREATE OR REPLACE FUNCTION berth.refuse_overcommit() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF new.cpu_reserved > greatest(old.cpu_reserved, new.cpu_ceiling)
        OR new.memory_reserved > greatest(old.memory_reserved, new.memory_ceiling)
        OR new.disk_reserved > greatest(old.disk_reserved, new.disk_ceiling)
        OR EXISTS (SELECT FROM jsonb_each(new.counted_reserved) WHERE value::bigint > greatest(
            (old.counted_reserved -> key)::bigint, (new.ceiling -> key)::bigint, 0))
    THEN
        RAISE EXCEPTION 'node % would be overcommitted', new.name USING ERRCODE = 'check_violation';
    END IF;
    RETURN new;
END $$;

CREATE OR REPLACE TRIGGER no_overcommit BEFORE UPDATE ON berth.node FOR EACH ROW
WHEN (new.cpu_reserved > new.cpu_ceiling OR new.memory_reserved > new.memory_ceiling
    OR new.disk_reserved > new.disk_ceiling OR new.counted_reserved <> old.counted_reserved)
EXECUTE FUNCTION berth.refuse_overcommit();

CREATE OR REPLACE FUNCTION berth.touch_task() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF old.node IS NOT NULL AND (new.node IS DISTINCT FROM old.node OR new.status = 'pending') THEN
        RAISE EXCEPTION 'task % is already assigned', old.id USING ERRCODE = 'check_violation';
    END IF;
    new.updated_at := greatest(statement_timestamp(), old.updated_at + interval '1 microsecond');
    RETURN new;
END $$;

CREATE OR REPLACE TRIGGER touch BEFORE UPDATE ON berth.task FOR EACH ROW
WHEN (new.updated_at <= old.updated_at
    OR old.node IS NOT NULL AND (new.node IS DISTINCT FROM old.node OR new.status = 'pending'))
EXECUTE FUNCTION berth.touch_task();
