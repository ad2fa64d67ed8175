-- Creating workloads, revisions and tasks.

-- Each item is a `NewTasks`. IDs rise in the order of the items, then by number.
CREATE OR REPLACE FUNCTION berth.create_tasks(items jsonb) RETURNS integer
LANGUAGE plpgsql SECURITY DEFINER {settings} AS $$
DECLARE
    created integer;
BEGIN
    WITH new AS (
        INSERT INTO berth.task (
            workload_id, revision, number, generation, attempt, hints, name, service, follower,
            pool, priority, cpu, memory, disk, counted, rules, bare, preemptible)
        SELECT i.workload, i.revision, t.number, coalesce(i.generation, 0), coalesce(i.attempt, 0),
               i.hints, CASE t.number WHEN 0 THEN t.name ELSE t.name || '.' || t.number END,
               t.service, t.number > 1 AND coalesce(t.rules ? 'gang', false),
               t.pool, t.priority, t.cpu, t.memory, t.disk, t.counted, t.rules, t.bare,
               t.preemptible
        FROM jsonb_to_recordset(items) AS i (workload bigint, revision integer, first integer,
                 last integer, generation integer, attempt integer, hints jsonb),
             LATERAL (SELECT w.name, w.service, r.pool, r.priority, r.cpu, r.memory, r.disk,
                             r.counted, r.rules, r.bare, r.preemptible,
                             generate_series(i.first, i.last) AS number
                      FROM berth.workload w, berth.revision r
                      WHERE w.id = i.workload AND r.workload_id = i.workload
                        AND r.number = i.revision) t
        RETURNING pool)
    SELECT coalesce(sum(tasks), 0) INTO created
    FROM (SELECT count(*) AS tasks, pg_notify('berth', pool) FROM new GROUP BY pool) told;
    RETURN created;
END $$;

-- Declare workloads that do not exist yet, with their tasks. Returns how many tasks that made,
-- or NULL, having written nothing, if a name is taken or a pool or volume is missing. So the
-- common submission is this one call, with no reads before it.
CREATE OR REPLACE FUNCTION berth.submit(items jsonb, actor text) RETURNS integer
LANGUAGE plpgsql SECURITY DEFINER {settings} AS $$
DECLARE
    tasks jsonb;
BEGIN
    PERFORM FROM jsonb_to_recordset(items) AS i (name text, pool text, volumes text[])
    WHERE (SELECT true FROM berth.workload WHERE name = i.name)
       OR (SELECT true FROM berth.pool WHERE name = i.pool) IS NULL
       OR cardinality(i.volumes) > (
           SELECT count(*) FROM (SELECT FROM berth.volume WHERE name = ANY (i.volumes)
               FOR KEY SHARE) v);
    IF FOUND THEN
        RETURN NULL;
    END IF;

    WITH item AS (
        SELECT nextval('berth.workload_id_seq') AS id, *
        FROM jsonb_to_recordset(items) AS i (name text, pool text, service boolean,
            disposable boolean, replicas integer, policy jsonb, revision jsonb, tasks jsonb)
    ), workloads AS (
        INSERT INTO berth.workload (id, name, pool, service, disposable, replicas, policy)
        SELECT id, name, pool, service, disposable, replicas, policy FROM item
    ), revisions AS (
        INSERT INTO berth.revision
        SELECT r.* FROM item, jsonb_populate_record(
            NULL::berth.revision, revision || jsonb_build_object('workload_id', id, 'number', 1)) r
    ), events AS (
        INSERT INTO berth.event (type, actor, detail)
        SELECT CASE WHEN service THEN 'service.created' ELSE 'workload.created' END, actor,
               jsonb_build_object('workload', name)
        FROM item
    )
    SELECT jsonb_agg(span || jsonb_build_object('workload', id)) INTO tasks
    FROM item, jsonb_array_elements(item.tasks) span;
    -- A node that joins before this commits cannot see an every-node service, nor be seen by it.
    IF items @? '$[*] ? (@.service == true && @.replicas == null)' THEN
        INSERT INTO berth.attention (workload_id, due_at)
        SELECT id, clock_timestamp() + interval '1 second' FROM berth.workload
        WHERE service AND replicas IS NULL AND name = ANY (ARRAY(
            SELECT item ->> 'name' FROM jsonb_array_elements(items) item));
    END IF;
    RETURN berth.create_tasks(tasks);
END $$;
