-- What a matrix loses in a format, as `quantize` measured it on a sample of its rows.
CREATE TABLE losses (
    id TEXT PRIMARY KEY,
    -- A hash of those rows and of their Hessian.
    sample TEXT NOT NULL,
    -- A built-in format's name, or the layout of a user's.
    format TEXT NOT NULL,
    -- Another release may quantize otherwise.
    release TEXT NOT NULL,
    tensor TEXT NOT NULL,
    -- The squared errors of its outputs, as a share of what its weights give them. NULL if the format
    -- cannot hold the weights.
    relative REAL,
    measured_at TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%fZ'))
) STRICT;
CREATE INDEX losses_by_sample ON losses (sample);

-- Whole models that one run of `quantize` weighed up, or wrote.
CREATE TABLE mixes (
    batch TEXT NOT NULL,
    place INTEGER NOT NULL,
    -- A hash of the model's samples and sensitivities. Losses can be compared where it is the same.
    study TEXT NOT NULL,
    model TEXT NOT NULL,
    -- 'single' for one format, 'size' or 'time' for the best mix within such a limit, or 'written'.
    kind TEXT NOT NULL,
    -- The format's name, or the file's.
    label TEXT NOT NULL,
    bits REAL NOT NULL,
    loss REAL NOT NULL,
    -- 1 if the loss estimates a KL divergence, and 0 if it is a mean of relative losses.
    is_divergence INTEGER NOT NULL,
    -- The matmuls of one token, and the device and threads that ran them. NULL if they were not timed.
    token_us REAL,
    timed_on TEXT,
    made_at TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%fZ')),
    PRIMARY KEY (batch, place)
) STRICT;
