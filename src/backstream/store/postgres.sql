-- Format 1 of the PostgreSQL store. Work of several steps is a function, so that each transaction
-- is one statement, and a node that freezes has none open.

CREATE TABLE format (version integer NOT NULL, channel text NOT NULL);
-- Any role may LISTEN or NOTIFY, so only those who can read this table learn the channel's name.
INSERT INTO format VALUES (1, 'backstream_' || replace(gen_random_uuid()::text, '-', ''));

-- A node is alive for as long as it has a row.
CREATE TABLE nodes (
    id text PRIMARY KEY,
    pid integer NOT NULL,  -- Of the connection that beats.
    lease interval NOT NULL,
    since timestamptz NOT NULL,  -- It has been in touch without a break since then.
    seen timestamptz NOT NULL,
    agents text[] NOT NULL DEFAULT '{}'  -- Those whose turns it picks up.
);

-- People's text is bytea, because the type text cannot hold NUL.
CREATE TABLE conversations (
    agent text COLLATE "C", "user" text COLLATE "C", id text COLLATE "C",
    incarnation text COLLATE "C" NOT NULL, length integer NOT NULL, shown integer NOT NULL,
    writer text NOT NULL, held boolean NOT NULL, due float8,
    title bytea NOT NULL, updated float8 NOT NULL,
    PRIMARY KEY (agent, "user", id)
);
CREATE INDEX conversations_by_age ON conversations (agent, "user", updated) WHERE id NOT LIKE '%/%';
CREATE INDEX conversations_due ON conversations (agent, due) WHERE due IS NOT NULL;
CREATE INDEX conversations_idle ON conversations (updated) WHERE due IS NULL;

CREATE TABLE records (
    incarnation text COLLATE "C", number integer, shown bytea, record bytea NOT NULL,
    PRIMARY KEY (incarnation, number)
);

CREATE TABLE files (
    agent text COLLATE "C", "user" text COLLATE "C", conversation text COLLATE "C", id text,
    name bytea NOT NULL, media_type text NOT NULL, size bigint NOT NULL,
    unsent_since float8, data bytea NOT NULL,
    PRIMARY KEY (agent, "user", conversation, id)
);
CREATE INDEX files_unsent ON files (agent, unsent_since) WHERE unsent_since IS NOT NULL;

CREATE FUNCTION unix_time() RETURNS float8 LANGUAGE sql
AS $$ SELECT date_part('epoch', clock_timestamp()) $$;

CREATE FUNCTION announce(node text, agent text, "user" text, id text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_notify(channel, json_build_array(node, agent, "user", id)::text) FROM format;
END $$;

-- Renews a node's lease, and declares the silent dead. Returns whether the node was still alive.
CREATE FUNCTION beat(node text, term interval, first boolean) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    in_touch interval;
    dead text;
BEGIN
    UPDATE nodes SET
        since = CASE WHEN pid = pg_backend_pid() AND now() - seen < term / 2
            THEN since ELSE now() END,
        pid = pg_backend_pid(), seen = now()
    WHERE id = node RETURNING now() - since INTO in_touch;
    IF NOT FOUND THEN
        INSERT INTO nodes VALUES (node, pg_backend_pid(), term, now(), now());
        IF NOT first THEN  -- What nobody took from it is its own again, so all must look again.
            PERFORM announce(node, NULL, NULL, NULL);
        END IF;
        RETURN false;
    END IF;
    -- After an outage everyone looks silent, so the first one back gives the others time.
    FOR dead IN
        SELECT id FROM nodes n
        WHERE least(in_touch, now() - seen) > lease * 0.3 AND (
            now() - seen > lease OR NOT EXISTS (SELECT FROM pg_stat_activity WHERE pid = n.pid)
        )
    LOOP
        -- Whatever its connections still lock must not hold up the takeover.
        PERFORM pg_terminate_backend(pid) FROM pg_stat_activity
        WHERE application_name = 'backstream ' || dead AND usename = session_user;
        DELETE FROM nodes WHERE id = dead;
    END LOOP;
    RETURN true;
END $$;

CREATE TYPE addition AS (
    agent text, "user" text, id text, incarnation text, start integer,
    shown bytea[], records bytea[], last_shown integer,
    hold boolean, due float8, title bytea, files text[]
);

-- Returns whether each addition is stored. They come sorted by key, so that nodes cannot deadlock.
CREATE FUNCTION append(node text, additions addition[]) RETURNS boolean[] LANGUAGE plpgsql AS $$
DECLARE
    a addition;
    c conversations;
    last integer;
    stored boolean[] := '{}';
BEGIN
    FOREACH a IN ARRAY additions LOOP
        last := a.start + cardinality(a.records);
        IF a.start = 0 THEN
            IF a.id LIKE '%/%' THEN  -- A sub-agent must not outlive a deleted conversation.
                PERFORM FROM conversations
                WHERE (agent, "user", id) = (a.agent, a.user, split_part(a.id, '/', 1)) FOR UPDATE;
            END IF;
            IF a.id NOT LIKE '%/%' OR FOUND THEN
                INSERT INTO conversations
                VALUES (a.agent, a.user, a.id, a.incarnation, 0, 0, node, false, 0, a.title, 0)
                ON CONFLICT DO NOTHING;
            END IF;
        END IF;
        SELECT * INTO c FROM conversations
        WHERE (agent, "user", id) = (a.agent, a.user, a.id) FOR UPDATE;
        IF (c.incarnation, c.length) = (a.incarnation, a.start)
            AND NOT (c.held AND c.writer <> node AND EXISTS (SELECT FROM nodes WHERE id = c.writer))
        THEN
            UPDATE conversations SET
                length = last, shown = greatest(shown, a.last_shown),
                writer = node, held = a.hold, due = a.due, updated = unix_time()
            WHERE (agent, "user", id) = (a.agent, a.user, a.id);
            INSERT INTO records
            SELECT a.incarnation, a.start + n, shown, record
            FROM unnest(a.shown, a.records) WITH ORDINALITY AS entry (shown, record, n);
            IF cardinality(a.files) > 0 THEN
                UPDATE files SET unsent_since = NULL
                WHERE (agent, "user", conversation) = (a.agent, a.user, a.id) AND id = ANY (a.files);
            END IF;
            IF NOT (c.held AND c.writer = node) THEN
                PERFORM announce(node, a.agent, a.user, a.id);
            END IF;
            stored := stored || true;
        ELSE  -- A conflict, unless it repeats the latest append.
            stored := stored || EXISTS (
                SELECT FROM records
                WHERE (incarnation, number) = (a.incarnation, last)
                    AND (c.incarnation, c.length, c.writer) = (a.incarnation, last, node)
                    AND record = a.records[cardinality(a.records)]
            );
        END IF;
    END LOOP;
    RETURN stored;
END $$;

-- Removes a conversation with its files and its sub-agents'. Returns the ids that existed.
CREATE FUNCTION remove(of_agent text, of_user text, root text) RETURNS SETOF text
LANGUAGE plpgsql AS $$
DECLARE
    c record;
BEGIN
    -- The lock comes first, so that the statements below see every append before it.
    PERFORM FROM conversations WHERE (agent, "user", id) = (of_agent, of_user, root) FOR UPDATE;
    -- The range finds an id and its sub-agents' in the index: "0" follows "/".
    FOR c IN
        DELETE FROM conversations WHERE (agent, "user") = (of_agent, of_user)
            AND id >= root AND id < root || '0' AND split_part(id, '/', 1) = root
        RETURNING id, incarnation
    LOOP
        DELETE FROM records WHERE incarnation = c.incarnation;
        -- The caller hears it too, in case the reply to this statement is lost.
        PERFORM announce('', of_agent, of_user, c.id);
        RETURN NEXT c.id;
    END LOOP;
    DELETE FROM files WHERE (agent, "user") = (of_agent, of_user)
        AND conversation >= root AND conversation < root || '0'
        AND split_part(conversation, '/', 1) = root;
END $$;
