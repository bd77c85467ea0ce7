-- A BLOB is the protobuf message of package rumor.v1 that is named beside it. Times are seconds
-- since 1970.

-- One row. Its id labels the Kubernetes objects of these jobs.
CREATE TABLE coordinator (id TEXT NOT NULL) STRICT;
INSERT INTO coordinator VALUES (lower(hex(randomblob(16))));

CREATE TABLE jobs (
    key INTEGER PRIMARY KEY,
    name TEXT NOT NULL UNIQUE,
    id TEXT NOT NULL,
    token TEXT NOT NULL,
    link_secret TEXT NOT NULL,
    create_time REAL NOT NULL,
    spec BLOB NOT NULL, -- JobSpec
    shrunk_to INTEGER NOT NULL -- the fewest workers that Kubernetes has yet to get down to, or 0
) STRICT;

-- Apart from `jobs`, so that a large spec is not written again with every change of state.
CREATE TABLE states (
    job INTEGER PRIMARY KEY REFERENCES jobs ON DELETE CASCADE,
    record BLOB NOT NULL -- ClusterRecord
) STRICT;

CREATE TABLE assignments (
    job INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE,
    rank INTEGER NOT NULL,
    record BLOB NOT NULL, -- MemberRecord
    PRIMARY KEY (job, rank)
) STRICT, WITHOUT ROWID;

CREATE TABLE layouts (
    job INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE,
    shard INTEGER NOT NULL,
    record BLOB NOT NULL, -- LayoutRecord
    PRIMARY KEY (job, shard)
) STRICT;

-- Each is in force from its epoch until the next one's.
CREATE TABLE topologies (
    job INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE,
    first_epoch INTEGER NOT NULL,
    spec BLOB NOT NULL, -- TopologySpec
    PRIMARY KEY (job, first_epoch)
) STRICT;

CREATE TABLE epochs (
    job INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE,
    number INTEGER NOT NULL,
    time REAL NOT NULL,
    summary BLOB NOT NULL, -- Epoch
    record BLOB NOT NULL, -- EpochRecord, without its topology
    PRIMARY KEY (job, number)
) STRICT;

CREATE TABLE events (
    job INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE,
    id INTEGER NOT NULL,
    event BLOB NOT NULL, -- Event
    PRIMARY KEY (job, id)
) STRICT, WITHOUT ROWID;

-- The fields of MetricPoint. A row of one level is several of the level below, merged.
CREATE TABLE metrics (
    job INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE,
    level INTEGER NOT NULL,
    time REAL NOT NULL,
    seconds REAL NOT NULL,
    step INTEGER NOT NULL,
    epoch INTEGER NOT NULL,
    live INTEGER NOT NULL,
    loss REAL,
    steps_per_second REAL,
    samples_per_second REAL,
    sent_bytes_per_second REAL,
    wait_share REAL,
    disagreement REAL,
    lr REAL,
    PRIMARY KEY (job, level, time)
) STRICT, WITHOUT ROWID;
