-- A user's file under code/ is deleted with the last row that names it. The holder is a job ("12"), a file that a task
-- wrote ("12/3", by its number in job_files), or the name of a snapshot, which holds its packs.
CREATE TABLE piece_holders (
    user TEXT NOT NULL,
    holder TEXT NOT NULL,
    name TEXT NOT NULL,
    PRIMARY KEY (user, holder, name)
) WITHOUT ROWID;
CREATE INDEX piece_holders_by_name ON piece_holders (user, name);

-- Each version of the source on which some attempts of a job from a git work tree have started.
CREATE TABLE job_versions (
    job INTEGER NOT NULL,
    version TEXT NOT NULL,
    number INTEGER NOT NULL,  -- from 1, in the order in which the job met them
    record TEXT NOT NULL,  -- JSON; `taskyard.store.versions.Tasks` explains it
    PRIMARY KEY (job, version)
) WITHOUT ROWID;
CREATE INDEX job_versions_in_order ON job_versions (job, number);

-- The files that tasks wrote on workers without the submitter's files. Numbers rise within a job.
CREATE TABLE job_files (
    job INTEGER NOT NULL,
    number INTEGER NOT NULL,
    path BLOB NOT NULL,
    folder TEXT NOT NULL,  -- the work folder in which it was written
    digest TEXT NOT NULL,
    record BLOB,  -- MessagePack; null once the file has been deleted or written again
    PRIMARY KEY (job, number)
);
CREATE INDEX job_files_by_path ON job_files (job, path);
