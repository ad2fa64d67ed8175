-- The whole interface of a worker: a `Beat` in, an `Answer` out (see scheduler/model/agent.py).
-- It runs with the owner's rights, so everything in the beat is confined to the node it proves.

CREATE OR REPLACE FUNCTION berth.task_key(id bigint, created_at timestamptz) RETURNS text
LANGUAGE sql STABLE AS $$ SELECT id || '-' || (extract(epoch FROM created_at) * 1000000)::bigint $$;

-- Register the node, or bring it up to date with its worker. Returns the new incarnation.
CREATE OR REPLACE FUNCTION berth.greet(agent berth.agent, node_name text, hello jsonb)
RETURNS bigint LANGUAGE plpgsql {settings} AS $$
DECLARE
    issued bigint := greatest(agent.incarnation + 1, (extract(epoch FROM now()) * 1000)::bigint);
    wish berth.node := jsonb_populate_record(NULL::berth.node, hello);
BEGIN
    IF agent.identity <> hello ->> 'identity' AND NOT agent.lost
        AND agent.last_seen_at > now() - interval '30 seconds'
    THEN
        RAISE EXCEPTION 'node % already has a worker with another state directory, heard % s ago; '
            'stop that one and wait 30 s, or choose another name',
            node_name, round(extract(epoch FROM now() - agent.last_seen_at))
            USING ERRCODE = 'BE002';
    END IF;
    INSERT INTO berth.agent (node, identity, incarnation)
    VALUES (node_name, hello ->> 'identity', issued)
    ON CONFLICT (node) DO UPDATE SET identity = excluded.identity, incarnation = issued;

    UPDATE berth.node SET drivers = wish.drivers, reported_address = wish.address,
        labels = CASE WHEN declared THEN labels ELSE wish.labels END,
        capacity = CASE WHEN declared THEN capacity ELSE wish.capacity END,
        allocatable =
            CASE WHEN declared THEN allocatable ELSE wish.capacity || wish.allocatable END,
        host_paths = CASE WHEN declared THEN host_paths ELSE wish.host_paths END
    WHERE name = node_name;
    IF NOT FOUND THEN
        IF NOT EXISTS (SELECT FROM berth.pool WHERE name = wish.pool) THEN
            RAISE EXCEPTION 'there is no pool %; declare it first', quote_literal(wish.pool)
                USING ERRCODE = 'BE001';
        END IF;
        INSERT INTO berth.node (
            name, pool, drivers, reported_address, labels, capacity, allocatable, host_paths)
        VALUES (node_name, wish.pool, wish.drivers, wish.address, wish.labels, wish.capacity,
                wish.capacity || wish.allocatable, wish.host_paths);
    END IF;
    INSERT INTO berth.event (type, actor, node)
    VALUES ('node.registered', 'worker:' || node_name, node_name);
    RETURN issued;
END $$;

-- Append what is new of a task's output, and keep the last 256 KiB.
CREATE OR REPLACE FUNCTION berth.append_output(task bigint, offered bigint, bytes bytea)
RETURNS void LANGUAGE plpgsql {settings} AS $$
DECLARE
    finish bigint := offered + length(bytes);
    from_byte bigint := greatest(offered, finish - 262144, (
        SELECT start + length(data) FROM berth.output
        WHERE task_id = task ORDER BY start DESC LIMIT 1));
BEGIN
    IF from_byte < finish THEN
        INSERT INTO berth.output
        VALUES (task, from_byte, substr(bytes, (from_byte - offered + 1)::integer));
        DELETE FROM berth.output
        WHERE task_id = task AND start < finish - 262144
            AND start + length(data) <= finish - 262144;
    END IF;
END $$;

CREATE OR REPLACE FUNCTION berth.launch(t berth.task, n berth.node) RETURNS json
LANGUAGE plpgsql STABLE {settings} AS $$
BEGIN
    RETURN (
        SELECT json_build_object(
            'name', t.name, 'number', greatest(t.number, 1), 'service', t.service, 'spec', r.spec,
            'env', r.env, 'host_paths', n.host_paths,
            'ports', coalesce(berth.ports(t.claims), '{}'),
            'devices', coalesce(berth.devices(t.claims), '{}'),
            'volumes', (
                SELECT coalesce(json_object_agg(name, name || '-' || left(uid::text, 8)), '{}')
                FROM berth.volume
                WHERE name = ANY (ARRAY(SELECT jsonb_array_elements_text(t.rules -> 'volumes')))),
            'gang_size', t.rules -> 'gang',
            'gang_address', (
                SELECT coalesce(address, reported_address, name) FROM berth.node
                WHERE name = first.node),
            'gang_port', split_part((berth.ports(first.claims))[1], '/', 1)::integer)
        FROM berth.revision r LEFT JOIN LATERAL (
            SELECT * FROM berth.task WHERE t.rules ? 'gang' AND workload_id = t.workload_id
              AND number = 1 AND generation = t.generation OFFSET 0) first ON true
        WHERE r.workload_id = t.workload_id AND r.number = t.revision);
END $$;

-- An answer without an incarnation tells a worker that the database does not know it (its node
-- was removed, or the database went back in time): the rest of it means nothing, and the worker
-- says hello again.
CREATE OR REPLACE FUNCTION berth.sync(beat jsonb, token text) RETURNS json
LANGUAGE plpgsql SECURITY DEFINER {settings} SET lock_timeout = '5s' AS $$
DECLARE
    node_name text := beat ->> 'node';
    actor text := 'worker:' || node_name;
    claimed bigint := (beat ->> 'incarnation')::bigint;
    busy jsonb := coalesce(beat -> 'busy_ports', '[]');
    agent berth.agent;
    host berth.node;
    item jsonb;
    task bigint;
    accepted boolean[] := '{}';
    quiet boolean := beat -> 'reports' = '[]' AND beat -> 'output' = '[]';
BEGIN
    SELECT * INTO agent FROM berth.agent a WHERE a.node = node_name FOR NO KEY UPDATE;
    IF (CASE WHEN token IS NULL THEN pg_has_role(session_user, current_user, 'MEMBER')
             ELSE agent.token_hash = sha256(convert_to(token, 'UTF8')) END) IS NOT TRUE THEN
        RAISE EXCEPTION 'the token for node % is missing or wrong, or the node was removed; '
            'get one with `berth node token`', node_name USING ERRCODE = 'BE001';
    END IF;

    SELECT * INTO host FROM berth.node WHERE name = node_name;
    IF NOT quiet OR host.silent OR beat ->> 'hello' IS NOT NULL THEN  -- tasks before their node
        PERFORM FROM (SELECT id FROM berth.task WHERE node_id = host.id OFFSET 0) here,
            LATERAL (SELECT FROM berth.task WHERE id = here.id FOR UPDATE) locked;
    END IF;
    IF beat ->> 'hello' IS NOT NULL THEN
        claimed := berth.greet(agent, node_name, beat -> 'hello');
        SELECT * INTO host FROM berth.node WHERE name = node_name;
        quiet := false;
    ELSIF claimed IS NULL THEN  -- a user's own agent, which is never judged by its silence
        IF host.id IS NULL THEN
            RAISE EXCEPTION 'there is no node %', quote_literal(node_name) USING ERRCODE = 'BE003';
        ELSIF agent.identity IS NOT NULL THEN
            RAISE EXCEPTION 'node % has a worker, and only that may report',
                node_name USING ERRCODE = 'BE002';
        END IF;
    ELSIF host.id IS NULL OR agent.identity IS NULL OR claimed > agent.incarnation THEN
        RETURN json_build_object(
            'incarnation', NULL, 'channel', 'berth_node_0', 'orders', '[]'::json,
            'accepted', ARRAY(SELECT false FROM jsonb_array_elements(beat -> 'reports')));
    ELSIF claimed < agent.incarnation THEN
        RAISE EXCEPTION 'another worker has taken over node %', node_name USING ERRCODE = 'BE002';
    END IF;

    IF host.silent THEN  -- it takes new work only together with the reports below
        PERFORM berth.move(
            jsonb_agg(jsonb_build_object('id', id, 'old', 'lost', 'new', lost_from)),
            'worker', actor)
        FROM berth.task WHERE node_id = host.id AND status = 'lost';
        UPDATE berth.node SET silent = false WHERE id = host.id;
        INSERT INTO berth.event (type, actor, node) VALUES ('node.returned', actor, node_name);
        quiet := false;
    END IF;

    FOR item IN SELECT * FROM jsonb_array_elements(beat -> 'output') LOOP
        PERFORM berth.append_output(
            id, (item ->> 'offset')::bigint, decode(item ->> 'data', 'base64'))
        FROM berth.task t WHERE id = split_part(item ->> 'key', '-', 1)::bigint
          AND t.node = node_name AND berth.task_key(id, created_at) = item ->> 'key';
    END LOOP;
    FOR item IN SELECT * FROM jsonb_array_elements(beat -> 'reports') LOOP
        SELECT id INTO task FROM berth.task t
        WHERE id = split_part(item ->> 'key', '-', 1)::bigint AND t.node = node_name
          AND berth.task_key(id, created_at) = item ->> 'key'
          AND (taken_up OR status = 'assigned');
        accepted := accepted || (task IS NOT NULL AND berth.move(
            jsonb_build_array(item || jsonb_build_object('id', task)), 'worker', actor) <> '{}');
    END LOOP;

    IF claimed IS NOT NULL THEN
        -- A port can be set aside only once its task has let go, so any report may change this.
        IF busy <> coalesce(agent.busy_ports, '[]') OR busy <> '[]' AND NOT quiet THEN
            UPDATE berth.node SET tasks = tasks WHERE id = host.id;
            DELETE FROM berth.claim c WHERE node_id = host.id AND c.task IS NULL;
            INSERT INTO berth.claim (node_id, name)
            SELECT host.id, port FROM jsonb_array_elements_text(busy) port
            WHERE port ~ '^[1-9][0-9]{0,4}/(tcp|udp)$' ON CONFLICT DO NOTHING;
            PERFORM pg_notify('berth', host.pool);
            quiet := false;
        END IF;
        UPDATE berth.agent a SET last_seen_at = clock_timestamp(), lost = false, busy_ports = busy
        WHERE a.node = node_name;
        IF quiet THEN  -- a timestamp is not worth a flush: after a crash, silence is counted anew
            PERFORM set_config('synchronous_commit', 'off', true);
        END IF;
    END IF;

    RETURN json_build_object(
        'incarnation', claimed, 'channel', 'berth_node_' || host.id, 'accepted', accepted,
        'orders', (
            SELECT coalesce(json_agg(json_build_object(
                'key', key, 'task_id', t.id, 'status', t.status, 'desired', t.desired,
                'ready', t.ready,
                'launch', CASE WHEN NOT beat -> 'known' ? key THEN berth.launch(t, host) END)
                ORDER BY t.id), '[]')
            FROM berth.task t, berth.task_key(t.id, t.created_at) key
            WHERE t.node_id = host.id AND (t.taken_up OR t.status = 'assigned')));
END $$;

-- The same, committed before the answer is sent. No timeout ends a backend that is stuck sending
-- to a frozen or unreachable worker, so by then it must hold no lock.
CREATE OR REPLACE PROCEDURE berth.sync_and_commit(beat jsonb, token text, INOUT answer text)
LANGUAGE plpgsql AS $$
BEGIN
    answer := berth.sync(beat, token);
    COMMIT;
END $$;
