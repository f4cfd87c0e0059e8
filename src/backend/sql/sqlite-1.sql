-- Format 1. docs/stored-format.md explains the tables. Times are microseconds since 1970.

CREATE TABLE sidework_subscribers (
    id        INTEGER PRIMARY KEY,
    event     TEXT NOT NULL,
    name      TEXT NOT NULL,
    paused    INTEGER NOT NULL DEFAULT 0,
    retired   INTEGER NOT NULL DEFAULT 0,
    schedule  TEXT,
    next_tick INTEGER,
    UNIQUE (event, name)
);

-- AUTOINCREMENT, here and below, because an id that came back would pass for its first bearer.
CREATE TABLE sidework_workers (
    id          INTEGER PRIMARY KEY AUTOINCREMENT,
    expires_at  INTEGER NOT NULL,
    subscribers TEXT NOT NULL
);

CREATE TABLE sidework_deliveries (
    id           INTEGER PRIMARY KEY AUTOINCREMENT,
    subscriber   INTEGER NOT NULL,
    lane         INTEGER NOT NULL,
    owner        INTEGER NOT NULL DEFAULT 0,
    priority     INTEGER NOT NULL,
    attempts     INTEGER NOT NULL DEFAULT 0,
    crashes      INTEGER NOT NULL DEFAULT 0,
    turn         INTEGER,
    due_at       INTEGER,
    key          TEXT,
    unique_key   TEXT,
    event_id     BLOB NOT NULL,
    published_at INTEGER NOT NULL,
    payload      TEXT NOT NULL
);

-- The only index that a plain delivery enters. Like every index, it ends in the id.
CREATE INDEX sidework_deliveries_lane ON sidework_deliveries (subscriber, lane);
CREATE INDEX sidework_deliveries_due ON sidework_deliveries (subscriber, due_at)
    WHERE due_at IS NOT NULL;
CREATE INDEX sidework_deliveries_turn ON sidework_deliveries (subscriber, key, turn)
    WHERE turn IS NOT NULL;
CREATE UNIQUE INDEX sidework_deliveries_unique ON sidework_deliveries (subscriber, unique_key)
    WHERE unique_key IS NOT NULL;

CREATE TABLE sidework_dead_letters (
    id           INTEGER PRIMARY KEY AUTOINCREMENT,
    failed_at    INTEGER NOT NULL,
    published_at INTEGER NOT NULL,
    attempts     INTEGER NOT NULL,
    event_id     BLOB NOT NULL,
    priority     INTEGER NOT NULL,
    event        TEXT NOT NULL,
    subscriber   TEXT,
    error_group  TEXT NOT NULL,
    error        TEXT NOT NULL,
    key          TEXT,
    payload      TEXT NOT NULL
);

CREATE INDEX sidework_dead_letters_time ON sidework_dead_letters (failed_at);
CREATE INDEX sidework_dead_letters_subscriber ON sidework_dead_letters (subscriber, failed_at);
CREATE INDEX sidework_dead_letters_group ON sidework_dead_letters (subscriber, error_group, failed_at);
CREATE INDEX sidework_dead_letters_event ON sidework_dead_letters (event_id);

-- Other languages publish by inserting into this view. It uses nothing that an older SQLite lacks.
CREATE VIEW sidework_events AS SELECT NULL AS event, NULL AS payload, NULL AS key WHERE 0;

CREATE TRIGGER sidework_publish INSTEAD OF INSERT ON sidework_events
BEGIN
    SELECT RAISE(ABORT, 'sidework: an event needs a name and a JSON payload')
        WHERE NEW.event IS NULL OR NEW.payload IS NULL OR NOT json_valid(NEW.payload);
    SELECT RAISE(ABORT, 'sidework: a key may have at most 1024 bytes')
        WHERE length(CAST(NEW.key AS BLOB)) > 1024;
    SELECT RAISE(ABORT, 'sidework: a key must be text, with no NUL')
        WHERE typeof(NEW.key) = 'blob' OR instr(CAST(NEW.key AS BLOB), x'00') > 0;
    -- As a subquery, the random id is drawn once for all subscribers.
    INSERT INTO sidework_deliveries (subscriber, lane, priority, turn, key, event_id, published_at, payload)
        SELECT id, CASE WHEN NEW.key IS NULL THEN 1 ELSE 3 END, 1, CASE WHEN NEW.key IS NOT NULL THEN 1 END,
               NEW.key, (SELECT randomblob(16)),
               CAST((julianday('now') - 2440587.5) * 86400000000 AS INTEGER), CAST(NEW.payload AS TEXT)
        FROM sidework_subscribers WHERE event = NEW.event AND retired = 0;
    INSERT INTO sidework_dead_letters
        (failed_at, published_at, attempts, event_id, priority, event, error_group, error, key, payload)
        SELECT now_us, now_us, 0, randomblob(16), 1, NEW.event, 'no subscriber', 'no subscriber', NEW.key,
               CAST(NEW.payload AS TEXT)
        FROM (SELECT CAST((julianday('now') - 2440587.5) * 86400000000 AS INTEGER) AS now_us)
        WHERE NOT EXISTS (SELECT 1 FROM sidework_subscribers WHERE event = NEW.event AND retired = 0);
END;

CREATE TABLE sidework_schema (version INTEGER PRIMARY KEY);
INSERT INTO sidework_schema VALUES (1);
