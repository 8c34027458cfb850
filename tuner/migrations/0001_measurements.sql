-- A released migration never changes: databases hold its checksum.
--
-- Rows are only ever added, and every key is natural or random, so the union of two databases
-- is a database. Times are microseconds a call; moments are UTC, in ISO 8601.

-- "Nibb"
PRAGMA application_id = 1315529314;

CREATE TABLE runs (
    id TEXT PRIMARY KEY,
    command TEXT NOT NULL,
    release TEXT NOT NULL,
    backend TEXT NOT NULL,
    microarchitecture TEXT NOT NULL,
    device TEXT NOT NULL,
    -- 1 if a CPU stood in for the GPU, so that the times say nothing about one.
    software INTEGER NOT NULL,
    started_at TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%fZ'))
) STRICT;

CREATE TABLE kernels (
    fingerprint TEXT PRIMARY KEY,
    signature TEXT NOT NULL,
    activations TEXT NOT NULL,
    generator INTEGER NOT NULL
) STRICT;

-- One problem in one run. Only times of the same case can be compared.
CREATE TABLE cases (
    id TEXT PRIMARY KEY,
    run_id TEXT NOT NULL REFERENCES runs ON DELETE CASCADE,
    fingerprint TEXT NOT NULL REFERENCES kernels,
    scheme TEXT NOT NULL,
    -- The names of the structs that derive it, if a crate does.
    kernel TEXT,
    -- The first word of its variants: an instruction set, or a GPU back end and an element type.
    isa TEXT NOT NULL,
    m INTEGER NOT NULL,
    n INTEGER NOT NULL,
    k INTEGER NOT NULL,
    threads INTEGER NOT NULL,
    default_variant TEXT NOT NULL,
    -- The model's tensor that gave the weights; NULL if they were synthetic.
    tensor TEXT,
    packed_bytes INTEGER NOT NULL,
    copies INTEGER NOT NULL
) STRICT;
CREATE INDEX cases_by_run ON cases (run_id);
CREATE INDEX cases_by_problem ON cases (fingerprint, n, k, m, threads);

CREATE TABLE measurements (
    case_id TEXT NOT NULL REFERENCES cases ON DELETE CASCADE,
    -- Counts from 0. The variants of a stage were timed in alternation.
    stage INTEGER NOT NULL,
    variant TEXT NOT NULL,
    source_hash TEXT NOT NULL,
    compiler TEXT NOT NULL,
    phase TEXT NOT NULL,
    samples INTEGER NOT NULL,
    median_us REAL NOT NULL,
    best_us REAL NOT NULL,
    -- The interquartile range.
    spread_us REAL NOT NULL,
    -- The median ratio of its time to that of the stage's baseline at the same moment.
    relative REAL NOT NULL,
    measured_at TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%fZ')),
    PRIMARY KEY (case_id, stage, variant)
) STRICT;

-- The outcome of each finished search.
CREATE TABLE winners (
    case_id TEXT PRIMARY KEY REFERENCES cases ON DELETE CASCADE,
    variant TEXT NOT NULL,
    median_us REAL NOT NULL,
    -- NULL if the default failed.
    default_us REAL
) STRICT;

CREATE TABLE failures (
    id TEXT PRIMARY KEY,
    run_id TEXT NOT NULL REFERENCES runs ON DELETE CASCADE,
    fingerprint TEXT NOT NULL REFERENCES kernels,
    -- NULL if it failed before it was timed.
    case_id TEXT REFERENCES cases ON DELETE CASCADE,
    variant TEXT NOT NULL,
    source_hash TEXT NOT NULL,
    compiler TEXT NOT NULL,
    kind TEXT NOT NULL,
    detail TEXT NOT NULL,
    failed_at TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%fZ'))
) STRICT;

-- Each measurement with its whole key.
CREATE VIEW timings AS
SELECT backend, microarchitecture, device, software, fingerprint, scheme, isa, m, n, k, threads,
    run_id, measurements.*
FROM measurements JOIN cases ON cases.id = case_id JOIN runs ON runs.id = run_id;
