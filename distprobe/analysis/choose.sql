-- First half of the merge of some steps: which rows count, and whether they make whole tensors.
-- Reads the view `batch`: shard rows with a unique `row_id`. summary.sql goes on from these tables.

-- Joins run as written, hashing their right side. Left to itself, DuckDB takes the filtered files
-- for the smaller side, and holds every histogram and sketch in memory.
SET disabled_optimizers = 'join_order, build_side_probe_side';

CREATE MACRO agreed(x) AS CASE WHEN min(x) = max(x) THEN min(x) END;
CREATE MACRO from_hex16(x) AS ('0x' || x)::UBIGINT;
CREATE MACRO to_hex16(x) AS printf('%016x', (x % 18446744073709551616)::UBIGINT);
CREATE MACRO mix(text) AS from_hex16(left(md5(text), 16));

-- A null in a key would drop its row from every join.
CREATE VIEW shards AS
SELECT * REPLACE (
    coalesce(kind, '') AS kind, coalesce(name, '') AS name, coalesce(slot, '') AS slot,
    coalesce(first_rank, 0) AS first_rank, coalesce(call, 0) AS call, coalesce(shard, 0) AS shard
)
FROM batch;

-- One row for each row of the summary.
CREATE TABLE tensors AS
SELECT row_number() OVER ()::INTEGER AS id, attempt, step, kind, name, slot, first_rank,
    min(seq) AS seq, agreed(module_type) AS module_type, agreed(compute_dtype) AS compute_dtype,
    agreed(layout) AS layout, agreed(dp_size) AS dp_size, agreed(loss_scale) AS loss_scale,
    agreed(lr) AS lr, agreed(eps) AS eps, min(call) AS first_call,
    CASE WHEN kind = 'saved_param' THEN min(call) ELSE max(call) END AS last_call
FROM shards
GROUP BY attempt, step, kind, name, slot, first_rank;

-- The narrow columns of every row. A part is a tensor in its own right: one `call`'s, and with the
-- `local` layout one rank's, which is then its `owner`.
CREATE TABLE held AS
SELECT row_id, id, rank, call, shard, n_shards, n_replicas, numel, mean, std, rms,
    n_nan + n_inf AS n_bad, from_hex16(fingerprint) AS fingerprint,
    hash(dtype, global_shape, n_shards) AS form, t.layout = 'global' AS is_global,
    CASE WHEN t.layout IN ('global', 'partial') THEN -1 ELSE rank END AS owner,
    -- A complex element counts as two values.
    list_product(list_append(global_shape, 1))::BIGINT << (dtype LIKE 'complex%')::INTEGER AS global_numel
FROM shards JOIN tensors t USING (attempt, step, kind, name, slot, first_rank);

-- A rank's second save to one path replaces its first. Other ranks may have saved only once.
DELETE FROM held WHERE row_id IN (
    SELECT row_id FROM held SEMI JOIN (FROM tensors WHERE kind = 'saved_param') USING (id)
    QUALIFY call < max(call) OVER (PARTITION BY id, rank)
);
UPDATE held SET call = first_call FROM tensors t WHERE held.id = t.id AND kind = 'saved_param';

-- A row that two different files hold counts once.
DELETE FROM held WHERE row_id IN (
    SELECT row_id FROM held
    QUALIFY row_number() OVER (PARTITION BY id, rank, call ORDER BY fingerprint, row_id) > 1
);

-- Where several ranks hold a piece, they vote. In a tie, the copy with most NaN and Inf stands for
-- the piece, so that those are not hidden, and then the lowest rank's.
CREATE TABLE votes AS
WITH copies AS (
    SELECT id, call, shard, fingerprint, form, count(*) AS n, max(n_bad) AS n_bad,
        min(rank) AS rank
    FROM held
    SEMI JOIN (
        SELECT id, call, shard FROM held WHERE is_global GROUP BY ALL HAVING count(*) > 1
    ) USING (id, call, shard)
    GROUP BY id, call, shard, fingerprint, form
)
SELECT id, call, shard, fingerprint, form, rank, n, lead(n) OVER best AS runner_up
FROM copies
WINDOW best AS (PARTITION BY id, call, shard ORDER BY n DESC, n_bad DESC NULLS LAST, rank)
QUALIFY row_number() OVER best = 1;

CREATE VIEW counted AS
SELECT h.* FROM held h LEFT JOIN votes v USING (id, call, shard)
WHERE coalesce(v.rank, h.rank) = h.rank;

CREATE TABLE parts AS
SELECT id, owner, call, count(numel) > 0 AS has_values,
    -- Its place in the concatenation of the tensor's parts.
    row_number() OVER (PARTITION BY id ORDER BY count(numel) = 0, owner, call) - 1 AS place,
    CASE WHEN count(fingerprint) = count(numel) THEN sum(fingerprint) END AS fingerprint,
    min(form) = max(form) AS fits, max(global_numel) AS global_numel,
    CASE
        WHEN owner >= 0 THEN true
        WHEN NOT bool_or(is_global) THEN count(*) = max(n_shards::BIGINT * n_replicas)
        WHEN count(numel) = 0 THEN count(*) = max(n_shards)
        ELSE count(numel) = max(n_shards) AND sum(numel) = max(global_numel)
    END IS TRUE AS whole
FROM counted
GROUP BY id, owner, call;

CREATE TABLE pooled AS
SELECT id, count_if(has_values) AS n_parts, count(DISTINCT call) AS n_calls,
    bool_and(fits) AS fits, bool_and(whole) AS whole,
    sum(global_numel) FILTER (has_values) AS global_numel,
    CASE
        WHEN count(fingerprint) < n_parts THEN NULL
        WHEN n_parts = 1 THEN to_hex16(max(fingerprint))
        ELSE to_hex16(sum(mix(place || ':' || to_hex16(fingerprint))))
    END AS fingerprint
FROM parts
GROUP BY id;

-- The rows whose values make the summary. `twist` sets a part's sketch apart from the others'.
CREATE TABLE chosen AS
SELECT row_id, id, CASE WHEN n_parts > 1 THEN mix(place::VARCHAR) ELSE 0 END::UBIGINT AS twist
FROM counted JOIN parts USING (id, owner, call) JOIN pooled USING (id);
