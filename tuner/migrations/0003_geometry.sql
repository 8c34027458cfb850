-- What tells problems of one kernel and shape apart.

-- A convolution, as `--conv` spells it; NULL for a matmul.
ALTER TABLE cases ADD COLUMN conv TEXT;
-- The blocks that share a scale, where a scheme's group is chosen at run time.
ALTER TABLE cases ADD COLUMN repeat INTEGER NOT NULL DEFAULT 1;

DROP VIEW timings;
DROP VIEW best;
DROP VIEW attempts;

-- Each measurement with its whole key.
CREATE VIEW timings AS
SELECT backend, microarchitecture, device, software, fingerprint, scheme, isa, m, n, k, conv, repeat,
    threads, run_id, measurements.*
FROM measurements JOIN cases ON cases.id = case_id JOIN runs ON runs.id = run_id;

-- Each case with its device. Cases with the same `problem` time the same thing.
CREATE VIEW attempts AS
SELECT cases.id AS case_id, run_id, command, started_at, shard, backend, microarchitecture, device,
    software, fingerprint, generator, scheme, kernel, activations, isa, m, n, k, conv, repeat, threads,
    default_variant, packed_bytes, copies,
    json_array(backend, microarchitecture, device, fingerprint, isa, m, n, k, conv, repeat, threads)
        AS problem
FROM cases JOIN runs ON runs.id = run_id JOIN kernels USING (fingerprint);

-- The current winner of each problem and kernel: that of the newest search. If that was sharded, the
-- newest winners of all its shards compete, by their ratio to the default, since hosts differ in speed.
CREATE VIEW best AS
WITH finished AS (
    SELECT *, substr(shard, instr(shard, '/') + 1) AS shards
    FROM winners JOIN attempts USING (case_id)
), dated AS (
    SELECT *,
        dense_rank() OVER (PARTITION BY problem, kernel, shard ORDER BY started_at DESC, run_id)
            AS age,
        first_value(shards) OVER (PARTITION BY problem, kernel ORDER BY started_at DESC, run_id)
            AS newest
    FROM finished
), ranked AS (
    SELECT *, row_number() OVER (
        PARTITION BY problem, kernel
        ORDER BY coalesce(median_us / default_us, 1), median_us, case_id
    ) AS place
    FROM dated WHERE age = 1 AND shards IS newest
)
SELECT backend, microarchitecture, device, software, fingerprint, generator, scheme, kernel,
    activations, isa, m, n, k, conv, repeat, threads, variant, median_us, default_us, started_at,
    run_id, case_id
FROM ranked WHERE place = 1;
