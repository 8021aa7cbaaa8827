-- One row for each unfinished call that takes the futures of other calls.
CREATE TABLE call_links (
    job INTEGER NOT NULL,
    position INTEGER NOT NULL,
    link BLOB NOT NULL,  -- MessagePack
    PRIMARY KEY (job, position)
) WITHOUT ROWID;

-- The results that unfinished calls take as arguments, by the call that returned each.
CREATE TABLE passed_values (
    job INTEGER NOT NULL,
    position INTEGER NOT NULL,
    value BLOB NOT NULL,
    PRIMARY KEY (job, position)
);

-- Why a call ended without running, when a call whose future it takes did not succeed.
CREATE TABLE call_causes (
    job INTEGER NOT NULL,
    position INTEGER NOT NULL,
    detail TEXT NOT NULL,
    PRIMARY KEY (job, position)
) WITHOUT ROWID;

CREATE INDEX results_by_position ON results (job, start);

-- What identifies the calls of Executor(resume=NAME), from the position `start` on.
CREATE TABLE resume_keys (
    job INTEGER NOT NULL,
    start INTEGER NOT NULL,
    name TEXT NOT NULL,
    keys BLOB NOT NULL,  -- MessagePack
    PRIMARY KEY (job, start)
);
CREATE INDEX resume_keys_by_name ON resume_keys (name, job, start);
