-- Format 2. docs/stored-format.md explains the tables.

-- Shorter than the server's search for deadlocks, so that this gives way and no other is aborted.
SET LOCAL lock_timeout = '300ms';
LOCK TABLE sidework_deliveries, sidework_dead_letters, sidework_subscribers, sidework_workers,
    sidework_schema;

ALTER TABLE sidework_schema ADD oldest_client integer;

-- A process of format 1 reads any `paused` but 0 as a pause, so it claims nothing more.
ALTER TABLE sidework_subscribers RENAME paused TO is_paused;
ALTER TABLE sidework_subscribers
    ADD paused smallint NOT NULL DEFAULT 2 CONSTRAINT sidework_needs_format_2 CHECK (paused = 2),
    ADD resumed_at bigint;

ALTER TABLE sidework_workers ADD host bigint, ADD cancel_request text, ADD cancel_result smallint;

ALTER TABLE sidework_deliveries
    ADD claim bigint, ADD stored_at bigint, ADD fell_due_at bigint, ADD key_cursor bigint;

CREATE INDEX sidework_deliveries_delayed
    ON sidework_deliveries (subscriber, key, coalesce(fell_due_at, due_at), id)
    WHERE key IS NOT NULL AND coalesce(turn, 1) = 1 AND coalesce(fell_due_at, due_at) IS NOT NULL;

ALTER TABLE sidework_dead_letters ADD stored_at bigint, ADD due_at bigint;

-- It runs with its owner's rights, so a role that publishes through the view needs no other. It
-- sends no NOTIFY, whose lock would make all of the server's notifying commits take turns.
CREATE OR REPLACE FUNCTION sidework_publish() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER AS $$
DECLARE
    new_id uuid := gen_random_uuid();
    now_us bigint := extract(epoch FROM clock_timestamp()) * 1000000;
BEGIN
    IF NEW.payload::json IS NULL OR NEW.event IS NULL THEN
        RAISE 'sidework: an event needs a name and a JSON payload';
    ELSIF octet_length(NEW.key) > 1024 THEN
        RAISE 'sidework: a key may have at most 1024 bytes';
    END IF;
    INSERT INTO sidework_deliveries (subscriber, lane, priority, turn, key, event_id, published_at, payload)
        SELECT id, CASE WHEN NEW.key IS NULL THEN 1 ELSE 3 END, 1, CASE WHEN NEW.key IS NOT NULL THEN 1 END,
               NEW.key, new_id, now_us, NEW.payload
        FROM sidework_subscribers WHERE event = NEW.event AND retired = 0;
    IF NOT FOUND THEN
        INSERT INTO sidework_dead_letters
            (failed_at, published_at, attempts, event_id, priority, event, error_group, error, key, payload)
            VALUES (now_us, now_us, 0, new_id, 1, NEW.event, 'no subscriber', 'no subscriber', NEW.key, NEW.payload);
    END IF;
    RETURN NEW;
END
$$;

-- A unique event in the application's transaction is inserted here. It stays only if it is a
-- duplicate, and only until the commit: the delivery that it duplicates may start before then, and
-- miss what the transaction wrote.
CREATE UNLOGGED TABLE sidework_duplicates (
    id           bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    subscriber   integer NOT NULL,
    event_id     uuid NOT NULL,
    payload      text NOT NULL,
    published_at bigint NOT NULL,
    lane         smallint NOT NULL,
    priority     smallint NOT NULL,
    turn         smallint,
    stored_at    bigint,
    due_at       bigint,
    key          text COLLATE "C",
    unique_key   text COLLATE "C"
);

CREATE FUNCTION sidework_deliver(d sidework_duplicates) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO sidework_deliveries
        (subscriber, event_id, payload, published_at, lane, priority, turn, stored_at, due_at, key, unique_key)
        VALUES (d.subscriber, d.event_id, d.payload, d.published_at, d.lane, d.priority, d.turn,
                d.stored_at, d.due_at, d.key, d.unique_key)
        ON CONFLICT DO NOTHING;
    RETURN FOUND;
-- Under repeatable read, a duplicate that the snapshot cannot see is an error.
EXCEPTION WHEN serialization_failure THEN
    RETURN false;
END
$$;

CREATE FUNCTION sidework_keep_duplicate() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER AS $$
BEGIN
    RETURN CASE WHEN NOT sidework_deliver(NEW) THEN NEW END;
END
$$;

CREATE FUNCTION sidework_commit_duplicate() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER
    SET enable_seqscan = off SET lock_timeout = '100ms' AS $$
BEGIN
    DELETE FROM sidework_duplicates WHERE id = NEW.id;
    BEGIN
        -- The lock keeps the delivery from being claimed until this commit is complete.
        PERFORM FROM sidework_deliveries
            WHERE subscriber = NEW.subscriber AND unique_key = NEW.unique_key FOR KEY SHARE;
        IF FOUND OR sidework_deliver(NEW) THEN
            RETURN NULL;
        END IF;
    EXCEPTION WHEN serialization_failure OR lock_not_available THEN
    END;
    -- In doubt, one run too many is better than one too few.
    NEW.unique_key := NULL;
    PERFORM sidework_deliver(NEW);
    RETURN NULL;
END
$$;

CREATE TRIGGER sidework_keep_duplicate BEFORE INSERT ON sidework_duplicates
    FOR EACH ROW EXECUTE FUNCTION sidework_keep_duplicate();
CREATE CONSTRAINT TRIGGER sidework_commit_duplicate AFTER INSERT ON sidework_duplicates
    DEFERRABLE INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION sidework_commit_duplicate();

DO $$
DECLARE
    name text;
BEGIN
    FOREACH name IN ARRAY ARRAY['sidework_publish', 'sidework_keep_duplicate', 'sidework_commit_duplicate'] LOOP
        -- The schema by its name: "$user" would mean another one for another role.
        EXECUTE format('ALTER FUNCTION %I() SET search_path = %I, pg_temp', name, current_schema());
        EXECUTE format('REVOKE ALL ON FUNCTION %I() FROM PUBLIC', name);
    END LOOP;
    -- A role that could publish in format 1 still can.
    FOR name IN
        SELECT CASE WHEN grantee = 0 THEN 'PUBLIC' ELSE grantee::regrole::text END
        FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner)))
        WHERE oid = 'sidework_deliveries'::regclass AND privilege_type = 'INSERT'
    LOOP
        EXECUTE format('GRANT INSERT ON sidework_duplicates TO %s', name);
        EXECUTE format('GRANT SELECT (event_id) ON sidework_deliveries TO %s', name);
    END LOOP;
END
$$;

INSERT INTO sidework_schema (version, oldest_client) VALUES (2, 2);
