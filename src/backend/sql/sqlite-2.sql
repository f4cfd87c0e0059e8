-- Format 2. docs/stored-format.md explains the tables.

ALTER TABLE sidework_schema ADD oldest_client INTEGER;

-- A process of format 1 reads any `paused` but 0 as a pause, so it claims nothing more.
ALTER TABLE sidework_subscribers RENAME paused TO is_paused;
ALTER TABLE sidework_subscribers ADD paused INTEGER NOT NULL DEFAULT 2 CHECK (paused = 2);
ALTER TABLE sidework_subscribers ADD resumed_at INTEGER;

ALTER TABLE sidework_workers ADD host INTEGER;
ALTER TABLE sidework_workers ADD cancel_request TEXT;
ALTER TABLE sidework_workers ADD cancel_result INTEGER;

-- The default takes four bytes, so that a claim does not make its row grow and split its page.
ALTER TABLE sidework_deliveries ADD claim INTEGER DEFAULT -2147483647;
ALTER TABLE sidework_deliveries ADD stored_at INTEGER;
ALTER TABLE sidework_deliveries ADD fell_due_at INTEGER;
ALTER TABLE sidework_deliveries ADD key_cursor INTEGER;

CREATE INDEX sidework_deliveries_delayed
    ON sidework_deliveries (subscriber, key, coalesce(fell_due_at, due_at))
    WHERE key IS NOT NULL AND coalesce(turn, 1) = 1 AND coalesce(fell_due_at, due_at) IS NOT NULL;

ALTER TABLE sidework_dead_letters ADD stored_at INTEGER;
ALTER TABLE sidework_dead_letters ADD due_at INTEGER;

INSERT INTO sidework_schema (version, oldest_client) VALUES (2, 2);
