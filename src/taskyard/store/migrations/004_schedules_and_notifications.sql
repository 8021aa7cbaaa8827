-- The jobs that `--every` submits again and again. A schedule has the id of its first run.
CREATE TABLE schedules (
    id INTEGER PRIMARY KEY,
    user TEXT NOT NULL,
    due_at REAL,  -- null while it is paused
    record TEXT NOT NULL
);
CREATE INDEX schedules_by_due ON schedules (due_at) WHERE due_at IS NOT NULL;
CREATE INDEX schedules_by_user ON schedules (user, id);

-- What each schedule submits, with its environment and items. It is apart, since it is large and never changes.
CREATE TABLE schedule_specs (
    id INTEGER PRIMARY KEY,
    spec TEXT NOT NULL
);

-- Who is to be notified of a job's start or end.
CREATE TABLE subscriptions (
    job INTEGER PRIMARY KEY,
    record TEXT NOT NULL,
    announced TEXT NOT NULL  -- empty before the job starts, then running, and then its final state
);

-- One message for one target. The row is made in the commit that records the event.
CREATE TABLE deliveries (
    id INTEGER PRIMARY KEY,
    job INTEGER NOT NULL,
    user TEXT NOT NULL,
    target TEXT NOT NULL,
    trusted INTEGER NOT NULL,  -- the server's owner named the target
    event TEXT NOT NULL,
    message TEXT NOT NULL,  -- JSON
    tries INTEGER NOT NULL,
    due_at REAL,  -- null once it is delivered or given up
    delivered_at REAL,
    error TEXT NOT NULL  -- why the last try failed
);
CREATE INDEX deliveries_by_job ON deliveries (job, id);
CREATE INDEX deliveries_by_due ON deliveries (due_at) WHERE due_at IS NOT NULL;

-- The block of serial numbers of each job that uses {serial}. It outlasts pruning, so that no number returns early.
CREATE TABLE serials (
    job INTEGER PRIMARY KEY,
    first_serial INTEGER NOT NULL,
    stop_serial INTEGER NOT NULL  -- the one after its last
);
