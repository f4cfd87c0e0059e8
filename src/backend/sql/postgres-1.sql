-- Format 1. docs/stored-format.md explains the tables. Times are microseconds since 1970.

CREATE TABLE sidework_subscribers (
    id        integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    event     text NOT NULL,
    name      text NOT NULL,
    paused    smallint NOT NULL DEFAULT 0,
    retired   smallint NOT NULL DEFAULT 0,
    schedule  text,
    next_tick bigint,
    UNIQUE (event, name)
);

CREATE TABLE sidework_workers (
    id          bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    expires_at  bigint NOT NULL,
    subscribers text NOT NULL
);

CREATE SEQUENCE sidework_delivery_ids;

-- The key is the only index that a plain delivery enters.
CREATE TABLE sidework_deliveries (
    id           bigint NOT NULL DEFAULT nextval('sidework_delivery_ids'),
    published_at bigint NOT NULL,
    owner        bigint NOT NULL DEFAULT 0,
    event_id     uuid NOT NULL,
    subscriber   integer NOT NULL,
    lane         smallint NOT NULL,
    priority     smallint NOT NULL,
    attempts     bigint NOT NULL DEFAULT 0,
    crashes      smallint NOT NULL DEFAULT 0,
    turn         smallint,
    due_at       bigint,
    key          text COLLATE "C",
    unique_key   text COLLATE "C",
    payload      text NOT NULL,
    PRIMARY KEY (subscriber, lane, id)
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_cost_delay = 0);

-- Compressing a payload that lives for moments costs more than writing it.
ALTER TABLE sidework_deliveries ALTER payload SET STORAGE EXTERNAL;

CREATE INDEX sidework_deliveries_due ON sidework_deliveries (subscriber, due_at, id)
    WHERE due_at IS NOT NULL;
CREATE INDEX sidework_deliveries_turn ON sidework_deliveries (subscriber, key, turn, id)
    WHERE turn IS NOT NULL;
CREATE UNIQUE INDEX sidework_deliveries_unique ON sidework_deliveries (subscriber, unique_key)
    WHERE unique_key IS NOT NULL;

CREATE TABLE sidework_dead_letters (
    id           bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    failed_at    bigint NOT NULL,
    published_at bigint NOT NULL,
    attempts     bigint NOT NULL,
    event_id     uuid NOT NULL,
    priority     smallint NOT NULL,
    event        text NOT NULL,
    subscriber   text COLLATE "C",
    error_group  text COLLATE "C" NOT NULL,
    error        text NOT NULL,
    key          text,
    payload      text NOT NULL
);

CREATE INDEX sidework_dead_letters_time ON sidework_dead_letters (failed_at, id);
CREATE INDEX sidework_dead_letters_group ON sidework_dead_letters (subscriber, error_group);
CREATE INDEX sidework_dead_letters_event ON sidework_dead_letters (event_id);

-- Other languages publish by inserting into this view.
CREATE VIEW sidework_events AS
    SELECT NULL::text AS event, NULL::text AS payload, NULL::text AS key WHERE false;

CREATE FUNCTION sidework_publish() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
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
    PERFORM pg_notify('sidework', '');
    RETURN NEW;
END
$$;

CREATE TRIGGER sidework_publish INSTEAD OF INSERT ON sidework_events
    FOR EACH ROW EXECUTE FUNCTION sidework_publish();

CREATE TABLE sidework_schema (version INTEGER PRIMARY KEY);
INSERT INTO sidework_schema VALUES (1);
