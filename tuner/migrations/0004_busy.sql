-- The percentage of the processors that other programs took during a stage, or during a search.
-- NULL where it was not measured. From 25 on, the machine counts as busy.
ALTER TABLE measurements ADD COLUMN busy_percent REAL;
ALTER TABLE winners ADD COLUMN busy_percent REAL;

-- 1 if `tune` was given no size and no model, so that it wanted each kernel's usual sizes.
ALTER TABLE runs ADD COLUMN usual_sizes INTEGER NOT NULL DEFAULT 0;

-- Without these, `db prune` and `db import` read a whole table for each row.
CREATE INDEX failures_by_case ON failures (case_id);
CREATE INDEX failures_by_run ON failures (run_id);
CREATE INDEX peers_by_time ON peers (median_us, n, k, m);

DROP VIEW best;

-- The current winner of each problem and kernel: that of the newest search on a quiet machine, or
-- else on a busy one. If that was sharded, the newest winners of all its shards compete, by their
-- ratio to the default, since hosts differ in speed.
CREATE VIEW best AS
WITH finished AS (
    SELECT *, substr(shard, instr(shard, '/') + 1) AS shards,
        coalesce(busy_percent, 0) >= 25 AS is_busy
    FROM winners JOIN attempts USING (case_id)
), dated AS (
    SELECT *,
        dense_rank() OVER (
            PARTITION BY problem, kernel, shard ORDER BY is_busy, started_at DESC, run_id
        ) AS age,
        first_value(shards) OVER (
            PARTITION BY problem, kernel ORDER BY is_busy, started_at DESC, run_id
        ) AS newest
    FROM finished
), ranked AS (
    SELECT *, row_number() OVER (
        PARTITION BY problem, kernel
        ORDER BY is_busy, coalesce(median_us / default_us, 1), median_us, case_id
    ) AS place
    FROM dated WHERE age = 1 AND shards IS newest
)
SELECT backend, microarchitecture, device, software, fingerprint, generator, scheme, kernel,
    activations, isa, m, n, k, conv, repeat, threads, variant, median_us, default_us, started_at,
    run_id, case_id, busy_percent
FROM ranked WHERE place = 1;
