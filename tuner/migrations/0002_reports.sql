-- What reports and fleets need beside the tuner's own timings.

-- `I/N` if the run is one part of a search.
ALTER TABLE runs ADD COLUMN shard TEXT;

-- The most that a device did in a loop with nothing else in it.
CREATE TABLE ceilings (
    run_id TEXT NOT NULL REFERENCES runs ON DELETE CASCADE,
    isa TEXT NOT NULL,
    threads INTEGER NOT NULL,
    -- `read` or `copy` in GB/s, or a type of activations in GFLOP/s.
    resource TEXT NOT NULL,
    giga_per_s REAL NOT NULL,
    PRIMARY KEY (run_id, isa, threads, resource)
) STRICT;

-- Other libraries' times.
CREATE TABLE peers (
    id TEXT PRIMARY KEY,
    run_id TEXT NOT NULL REFERENCES runs ON DELETE CASCADE,
    peer TEXT NOT NULL,
    scheme TEXT NOT NULL,
    -- NULL where the peer does not say.
    activations TEXT,
    isa TEXT,
    m INTEGER NOT NULL,
    n INTEGER NOT NULL,
    k INTEGER NOT NULL,
    threads INTEGER,
    median_us REAL NOT NULL,
    -- Our time, if it was taken in alternation with the peer's.
    ours_us REAL
) STRICT;
CREATE INDEX peers_by_run ON peers (run_id);

-- Each case with its device. Cases with the same `problem` time the same thing.
CREATE VIEW attempts AS
SELECT cases.id AS case_id, run_id, command, started_at, shard, backend, microarchitecture, device,
    software, fingerprint, generator, scheme, kernel, activations, isa, m, n, k, threads,
    default_variant, packed_bytes, copies,
    json_array(backend, microarchitecture, device, fingerprint, isa, m, n, k, threads) AS problem
FROM cases JOIN runs ON runs.id = run_id JOIN kernels USING (fingerprint);

-- The current winner of each problem: that of the newest search. If that was sharded, the newest
-- winners of all its shards compete, by their ratio to the default, since hosts differ in speed.
CREATE VIEW best AS
WITH finished AS (
    SELECT *, substr(shard, instr(shard, '/') + 1) AS shards
    FROM winners JOIN attempts USING (case_id)
), dated AS (
    SELECT *,
        dense_rank() OVER (PARTITION BY problem, shard ORDER BY started_at DESC, run_id) AS age,
        first_value(shards) OVER (PARTITION BY problem ORDER BY started_at DESC, run_id) AS newest
    FROM finished
), ranked AS (
    SELECT *, row_number() OVER (
        PARTITION BY problem, kernel
        ORDER BY coalesce(median_us / default_us, 1), median_us, case_id
    ) AS place
    FROM dated WHERE age = 1 AND shards IS newest
)
SELECT backend, microarchitecture, device, software, fingerprint, generator, scheme, kernel,
    activations, isa, m, n, k, threads, variant, median_us, default_us, started_at, run_id, case_id
FROM ranked WHERE place = 1;
