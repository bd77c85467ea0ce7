-- The fields of Log.
CREATE TABLE logs (
    job INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE,
    process_id INTEGER NOT NULL,
    revision INTEGER NOT NULL,
    rank INTEGER,
    pid INTEGER NOT NULL,
    time REAL NOT NULL,
    earlier_lines INTEGER NOT NULL,
    failed INTEGER NOT NULL,
    exited INTEGER NOT NULL,
    host TEXT NOT NULL,
    cause TEXT NOT NULL,
    traceback TEXT NOT NULL,
    output TEXT NOT NULL,
    PRIMARY KEY (job, process_id)
) STRICT;
CREATE INDEX logs_by_revision ON logs (job, revision, failed);

-- MetricPoint.values, as a JSON object.
ALTER TABLE metrics ADD COLUMN logged TEXT NOT NULL DEFAULT '{}';
