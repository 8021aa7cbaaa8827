-- What attempts used of their GPUs: the mean load in percent, and the peak of memory.
ALTER TABLE attempts ADD COLUMN gpu_percent REAL;
ALTER TABLE attempts ADD COLUMN peak_gpu_mem_bytes INTEGER;

ALTER TABLE usage ADD COLUMN gpu_asked REAL NOT NULL DEFAULT 0;
ALTER TABLE usage ADD COLUMN gpu_used REAL NOT NULL DEFAULT 0;

-- A job's use over time, for the plot on its page.
CREATE TABLE use_histories (
    job INTEGER PRIMARY KEY,
    series BLOB NOT NULL  -- MessagePack
);
