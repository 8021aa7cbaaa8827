-- Columns named record, plan, standing, spec and counts hold JSON; `taskyard.model.records` defines most of them.
-- Times are Unix seconds. A task is named by its position among its job's indexes.

CREATE TABLE facts (
    name TEXT PRIMARY KEY,
    record TEXT NOT NULL
) WITHOUT ROWID;

-- A pruned job keeps this row and no other, so that its id, key and outcome still mean something.
CREATE TABLE jobs (
    id INTEGER PRIMARY KEY,
    user TEXT NOT NULL,
    name TEXT NOT NULL,
    queue TEXT NOT NULL,
    state TEXT NOT NULL,
    counts TEXT NOT NULL,
    open INTEGER NOT NULL,  -- the scheduler loads it at start-up
    submitted_at REAL NOT NULL,
    started_at REAL,
    ended_at REAL,
    pruned INTEGER NOT NULL DEFAULT 0,  -- 1: its other rows and its output are still being deleted; 2: they are gone
    key TEXT,
    fingerprint BLOB,
    request TEXT
);
CREATE INDEX jobs_by_end ON jobs (ended_at, id) WHERE pruned = 0;
CREATE INDEX jobs_by_user ON jobs (user, id);
CREATE INDEX finished_by_state ON jobs (state, id) WHERE pruned = 0 AND ended_at IS NOT NULL;
CREATE INDEX finished_by_queue ON jobs (queue, id) WHERE pruned = 0 AND ended_at IS NOT NULL;
CREATE INDEX open_jobs ON jobs (id) WHERE open = 1;
CREATE INDEX jobs_being_pruned ON jobs (id) WHERE pruned = 1;
CREATE UNIQUE INDEX jobs_by_key ON jobs (user, key) WHERE key IS NOT NULL;
CREATE UNIQUE INDEX jobs_by_request ON jobs (user, request) WHERE request IS NOT NULL;

CREATE TABLE plans (
    job INTEGER PRIMARY KEY,
    plan TEXT NOT NULL
);

CREATE TABLE commands (
    job INTEGER PRIMARY KEY,
    environment BLOB NOT NULL,
    spec TEXT NOT NULL,
    recipe BLOB NOT NULL  -- MessagePack
);
CREATE INDEX commands_by_environment ON commands (environment);

CREATE TABLE environments (
    digest BLOB PRIMARY KEY,
    variables BLOB NOT NULL  -- MessagePack
);

CREATE TABLE items (
    job INTEGER NOT NULL,
    page INTEGER NOT NULL,
    items BLOB NOT NULL,  -- MessagePack; 256 to a page
    PRIMARY KEY (job, page)
);

-- A row holds for every task from its position up to the next row's.
CREATE TABLE tasks (
    job INTEGER NOT NULL,
    position INTEGER NOT NULL,
    state TEXT NOT NULL,
    standing TEXT NOT NULL,
    PRIMARY KEY (job, position)
) WITHOUT ROWID;

CREATE TABLE needs (
    job INTEGER NOT NULL,
    parent INTEGER NOT NULL,
    kind TEXT NOT NULL,
    position INTEGER NOT NULL,
    verdict TEXT NOT NULL,
    PRIMARY KEY (job, parent, kind, position)
) WITHOUT ROWID;
CREATE INDEX needs_by_parent ON needs (parent);

CREATE TABLE attempts (
    job INTEGER NOT NULL,
    position INTEGER NOT NULL,
    assignment INTEGER NOT NULL,
    number INTEGER NOT NULL,
    worker TEXT NOT NULL,
    cpus INTEGER NOT NULL,  -- thousandths
    gpus TEXT NOT NULL,  -- joined by commas
    started_at REAL,
    ended_at REAL,
    cause TEXT,  -- null while it runs
    exit_code INTEGER,
    signal INTEGER,
    detail TEXT,
    cpu_seconds REAL,
    peak_mem_bytes INTEGER,
    count INTEGER NOT NULL,  -- calls that succeeded in one batch share a row, from this position on
    PRIMARY KEY (job, position, assignment)
) WITHOUT ROWID;

-- Where each piece of output lies in its job's file. Ids rise within a job.
CREATE TABLE chunks (
    id INTEGER PRIMARY KEY,
    job INTEGER NOT NULL,
    position INTEGER NOT NULL,
    assignment INTEGER NOT NULL,
    number INTEGER NOT NULL,
    stream INTEGER NOT NULL,
    stream_offset INTEGER NOT NULL,
    epoch INTEGER NOT NULL,  -- of the leader in whose file it lies; 0 with SQLite
    file_offset INTEGER NOT NULL,
    length INTEGER NOT NULL,
    sealed INTEGER  -- the rank of its attempt among those of the job that have ended with output
);
CREATE INDEX chunks_as_written ON chunks (job, id);
CREATE INDEX chunks_by_task ON chunks (job, position, id);
CREATE INDEX chunks_as_ended ON chunks (job, sealed, id) WHERE sealed IS NOT NULL;

-- `taskyard.store.accounting.usage.Sums` explains the columns. Hours are counted from 1970.
CREATE TABLE usage (
    hour INTEGER NOT NULL,
    user TEXT NOT NULL,
    queue TEXT NOT NULL,
    attempts INTEGER NOT NULL,
    cpu_held REAL NOT NULL,
    gpu_held REAL NOT NULL,
    cpu_asked REAL NOT NULL,
    cpu_used REAL NOT NULL,
    mem_asked REAL NOT NULL,
    mem_used REAL NOT NULL,
    time_asked REAL NOT NULL,
    time_used REAL NOT NULL,
    PRIMARY KEY (hour, user, queue)
) WITHOUT ROWID;

-- The mean of each minute of the last day in which anything ran or waited.
CREATE TABLE levels (
    minute INTEGER PRIMARY KEY,
    cpus REAL NOT NULL,
    mem REAL NOT NULL,
    gpus REAL NOT NULL,
    running REAL NOT NULL,
    waiting REAL NOT NULL
);

CREATE TABLE lanes (
    id INTEGER PRIMARY KEY,
    record TEXT NOT NULL
);

CREATE TABLE workers (
    name TEXT PRIMARY KEY,
    record TEXT NOT NULL
) WITHOUT ROWID;

-- The workers that pools want or have asked for, until their engines have nothing left of them.
CREATE TABLE members (
    name TEXT PRIMARY KEY,
    record TEXT NOT NULL
) WITHOUT ROWID;

-- The Python calls that have yet to be delivered, or that are detached. The server never looks inside them.
CREATE TABLE calls (
    job INTEGER NOT NULL,
    start INTEGER NOT NULL,
    count INTEGER NOT NULL,
    items BLOB NOT NULL,  -- MessagePack
    blobs TEXT NOT NULL,  -- the names that they need, joined by commas
    PRIMARY KEY (job, start)
);

CREATE TABLE results (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    job INTEGER NOT NULL,
    start INTEGER NOT NULL,
    count INTEGER NOT NULL,
    state TEXT NOT NULL,
    detail TEXT NOT NULL,
    value BLOB NOT NULL  -- MessagePack
);
CREATE INDEX results_by_job ON results (job, id);

-- A file under blobs/ is deleted with the last row that names it.
CREATE TABLE blob_holders (
    job INTEGER NOT NULL,
    holder INTEGER NOT NULL,
    name TEXT NOT NULL,
    PRIMARY KEY (job, holder, name)
) WITHOUT ROWID;
CREATE INDEX blob_holders_by_name ON blob_holders (name);

CREATE TABLE tokens (
    name TEXT PRIMARY KEY,
    record TEXT NOT NULL
) WITHOUT ROWID;

-- Those that share a PostgreSQL database.
CREATE TABLE servers (
    digest TEXT PRIMARY KEY,  -- of its token
    addresses TEXT NOT NULL,  -- JSON
    seen_at REAL NOT NULL
) WITHOUT ROWID;
