-- The summary of some steps of one attempt.
--
-- Reads the view `shards`, which has a unique `row_id`, and the table `owed(rank, from_step, other_kinds)`:
-- the ranks whose rows may not all be here. Floats are summed in a fixed order or exactly, so the
-- result depends on neither the order of the files nor the number of threads.

CREATE OR REPLACE TEMP MACRO agreed(x) AS CASE WHEN min(x) = max(x) THEN min(x) END;
CREATE OR REPLACE TEMP MACRO from_hex16(x) AS ('0x' || x)::UBIGINT;
CREATE OR REPLACE TEMP MACRO to_hex16(x) AS printf('%016x', (x % 18446744073709551616)::UBIGINT);
CREATE OR REPLACE TEMP MACRO mix(x) AS from_hex16(left(md5(x), 16));
CREATE OR REPLACE TEMP MACRO ratio(x, y) AS CASE WHEN x = y THEN 1 ELSE x / y END;

-- One row per row of the summary.
CREATE OR REPLACE TEMP TABLE tensors AS
SELECT row_number() OVER ()::INTEGER AS id, attempt, step, kind, name, slot, first_rank,
    min(seq) AS seq, agreed(module_type) AS module_type, agreed(compute_dtype) AS compute_dtype,
    agreed(layout) AS layout, agreed(dp_size) AS dp_size, agreed(loss_scale) AS loss_scale,
    agreed(lr) AS lr, agreed(eps) AS eps,
    -- A second save to one path replaces the first.
    CASE WHEN kind = 'saved_param' THEN max(call) ELSE 0 END AS first_call
FROM shards
GROUP BY attempt, step, kind, name, slot, first_rank;

-- What it takes to decide which rows count. A row that two files hold is kept once.
CREATE OR REPLACE TEMP TABLE held AS
SELECT row_id, id, rank, call, shard, n_shards, n_replicas, numel, rms,
    n_nan + n_inf AS n_bad, from_hex16(fingerprint) AS fingerprint,
    hash(dtype, global_shape, n_shards) AS form,
    t.layout = 'global' AS is_global, t.layout = 'partial' AS is_partial,
    -- A complex element counts as two values.
    list_product(list_append(global_shape, 1 + starts_with(s.dtype, 'complex')::INTEGER))::BIGINT AS global_numel
FROM shards s JOIN tensors t USING (attempt, step, kind, name, slot, first_rank)
WHERE call >= first_call
QUALIFY row_number() OVER (PARTITION BY id, rank, call ORDER BY s.fingerprint, row_id) = 1;

-- The replicas of each piece vote. In a tie the copy with most NaN and Inf stands for the piece, so
-- that they are not hidden, and then the lowest rank's.
CREATE OR REPLACE TEMP TABLE votes AS
WITH copies AS (
    SELECT id, call, shard, fingerprint, form, count(*) AS n, max(n_bad) AS n_bad,
        min(rank) AS rank, arg_min(row_id, rank) AS row_id
    FROM held WHERE is_global
    GROUP BY id, call, shard, fingerprint, form
)
SELECT id, call, shard, fingerprint, form, row_id, n,
    lead(n) OVER best AS runner_up
FROM copies
WINDOW best AS (PARTITION BY id, call, shard ORDER BY n DESC, n_bad DESC NULLS LAST, rank)
QUALIFY row_number() OVER best = 1;

-- A part is a tensor in its own right: one call's, and with the `local` layout one rank's.
CREATE OR REPLACE TEMP VIEW counted AS
SELECT *, CASE WHEN is_global OR is_partial THEN -1 ELSE rank END AS owner
FROM held WHERE is_global IS NOT TRUE OR row_id IN (SELECT row_id FROM votes);

CREATE OR REPLACE TEMP TABLE parts AS
SELECT id, owner, call, count(numel) > 0 AS has_values,
    row_number() OVER (PARTITION BY id ORDER BY count(numel) = 0, owner, call) - 1 AS place,
    CASE WHEN count(fingerprint) = count(numel) THEN sum(fingerprint) END AS fingerprint,
    min(form) = max(form) AS fits,
    max(global_numel) AS global_numel,
    CASE WHEN bool_or(is_partial) THEN count(*) = max(n_shards::BIGINT * n_replicas)
        WHEN bool_or(is_global) THEN count(*) = max(n_shards)
            AND (count(numel) = 0 OR count(numel) = count(*) AND sum(numel) = max(global_numel))
        ELSE true END AS whole
FROM counted
GROUP BY id, owner, call;

-- The rows whose values make the summary, each with what pooling needs.
CREATE OR REPLACE TEMP TABLE chosen AS
SELECT row_id, id,
    CASE WHEN n_parts > 1 THEN mix(place::VARCHAR) ELSE 0 END::UBIGINT AS signs
FROM counted
JOIN parts USING (id, owner, call)
JOIN (SELECT id, count_if(has_values) AS n_parts FROM parts GROUP BY id) USING (id);

CREATE OR REPLACE TEMP TABLE totals AS
WITH sums AS (
    SELECT id, agreed(dtype) AS dtype, agreed(global_shape) AS global_shape,
        count(numel) AS n_rows, sum(numel) AS numel, sum(n_nan) AS n_nan, sum(n_inf) AS n_inf,
        sum(n_zero) AS n_zero, sum(n_neg) AS n_neg,
        min(min) AS min, max(max) AS max, max(abs_max) AS abs_max,
        sum(numel - n_nan - n_inf)::DOUBLE AS n, min(mean) AS low_mean, max(mean) AS high_mean,
        max(std) AS top_std, max(rms) AS top_rms, max(l2) AS top_l2,
        max(abs_mean * numel) AS top_l1,
        list_sort(list({n: numel - n_nan - n_inf, mean: mean, abs_mean: abs_mean, std: std, rms: rms, l2: l2})
            FILTER (mean IS NOT NULL)) AS pieces,
        count(hist_exp) = count(numel) AS has_histogram,
        CASE WHEN count(bounds) = count(numel) THEN agreed(bounds) END AS bounds,
        count(sketch) = count(numel) AND min(len(sketch)) = max(len(sketch)) AS has_sketch
    FROM shards JOIN chosen USING (row_id)
    GROUP BY id
), means AS (
    -- Held between the pieces' own means, so that a constant tensor has no spread.
    SELECT *,
        greatest(low_mean, least(high_mean, list_sum([p.n / n * p.mean FOR p IN pieces]))) AS mean,
        greatest(top_std, high_mean / 2 - low_mean / 2) AS spread
    FROM sums
)
-- Each square is taken of a ratio near 1, so none overflows or underflows.
SELECT * EXCLUDE (pieces),
    list_sum([p.n / n * p.abs_mean FOR p IN pieces]) AS abs_mean,
    spread * sqrt(list_sum([
        p.n / n * (ratio(p.std, spread) ** 2 + 4 * ratio(p.mean / 2 - mean / 2, spread) ** 2)
        FOR p IN pieces
    ])) AS std,
    top_rms * sqrt(list_sum([p.n / n * ratio(p.rms, top_rms) ** 2 FOR p IN pieces])) AS rms,
    top_l2 * sqrt(list_sum([ratio(p.l2, top_l2) ** 2 FOR p IN pieces])) AS l2,
    -- Adding and taking away `grid` rounds a sketch's term so that their sum is exact in any order.
    CASE WHEN n_rows > 1 THEN 6 * 2 ** ceil(log2(least(1e50, n_rows * top_l1 + 1e-50))) ELSE 0 END AS grid
FROM means;

CREATE OR REPLACE TEMP TABLE histograms AS
WITH bins AS (
    SELECT id, unnest(hist_exp) AS bin, unnest(hist_count) AS n FROM shards JOIN chosen USING (row_id)
), sums AS (SELECT id, bin, sum(n)::BIGINT AS n FROM bins GROUP BY id, bin)
SELECT id, list(bin ORDER BY bin) AS hist_exp, list(n ORDER BY bin) AS hist_count
FROM sums GROUP BY id;

CREATE OR REPLACE TEMP TABLE intervals AS
WITH bins AS (
    SELECT id, generate_subscripts(bound_counts, 1) AS bin, unnest(bound_counts) AS n
    FROM shards JOIN chosen USING (row_id) WHERE bound_counts IS NOT NULL
), sums AS (SELECT id, bin, sum(n)::BIGINT AS n FROM bins GROUP BY id, bin)
SELECT id, list(n ORDER BY bin) AS bound_counts FROM sums GROUP BY id;

CREATE OR REPLACE TEMP TABLE sketches AS
WITH terms AS (
    SELECT id, signs, grid, len(sketch) AS n_buckets, (signs % n_buckets::UBIGINT)::BIGINT AS turn,
        unnest(range(len(sketch))) AS bucket, unnest(sketch)::DOUBLE AS x,
        CASE WHEN layout = 'partial' THEN coalesce(reduce_scale, 1) ELSE 1 END AS scale
    FROM shards JOIN chosen USING (row_id) JOIN (SELECT id, grid FROM totals) USING (id)
), sums AS (
    SELECT id, (bucket + turn) % n_buckets AS place,
        sum(x * CASE WHEN signs >> (bucket % 64)::UBIGINT & 1 = 1 THEN -scale ELSE scale END + grid - grid) AS x
    FROM terms GROUP BY id, place
)
SELECT id, list(coalesce(try_cast(x AS FLOAT), (x * 'inf'::DOUBLE)::FLOAT) ORDER BY place) AS sketch
FROM sums GROUP BY id;

WITH pooled AS (
    SELECT id, bool_and(fits) AS fits, bool_and(whole IS TRUE) AS whole,
        count(DISTINCT call) AS n_calls,
        sum(global_numel) FILTER (has_values) AS global_numel,
        CASE WHEN count(fingerprint) < count_if(has_values) THEN NULL
            WHEN count(fingerprint) = 1 THEN to_hex16(max(fingerprint))
            ELSE to_hex16(sum(mix(place || ':' || to_hex16(fingerprint)))) END AS fingerprint
    FROM parts GROUP BY id
), by_rank AS (
    SELECT id, rank, sum(n_bad) AS n_bad, max(rms) AS top,
        sum(numel - n_bad) AS n, list_sort(list({n: numel - n_bad, rms: rms}) FILTER (rms IS NOT NULL)) AS calls
    FROM held GROUP BY id, rank
), rank_rms AS (
    SELECT id, rank, n_bad, top * sqrt(list_sum([c.n / n * ratio(c.rms, top) ** 2 FOR c IN calls])) AS rms
    FROM by_rank
), ranks AS (
    SELECT id, count(*) AS n_ranks, min(rms) AS rank_rms_min, max(rms) AS rank_rms_max,
        arg_max(rank, (n_bad, coalesce(rms, -1), -rank)) FILTER (n_bad IS NOT NULL) AS worst_rank
    FROM rank_rms GROUP BY id
), replicas AS (
    SELECT id, count(runner_up) = 0 AS replicas_agree
    FROM votes WHERE n > 1 OR runner_up IS NOT NULL GROUP BY id
), odd AS (
    SELECT h.id, list_sort(list(DISTINCT rank)) AS odd_ranks
    FROM held h JOIN votes v USING (id, call, shard)
    WHERE runner_up IS NOT NULL
        AND (runner_up = n OR h.fingerprint IS DISTINCT FROM v.fingerprint OR h.form != v.form)
    GROUP BY h.id
), stages AS (
    SELECT rank, min(first_rank) AS first_rank
    FROM held JOIN tensors USING (id) WHERE rank IN (SELECT rank FROM owed) GROUP BY rank
), lacking AS (
    SELECT DISTINCT t.id
    FROM tensors t
    JOIN (FROM owed LEFT JOIN stages USING (rank)) o
        ON t.step >= o.from_step AND NOT list_contains(o.other_kinds, t.kind)
        AND coalesce(o.first_rank, t.first_rank) = t.first_rank
    ANTI JOIN held h ON h.id = t.id AND h.rank = o.rank
    WHERE t.layout = 'local'
), judged AS (
    SELECT id, layout IS NOT NULL AND fits AND n_rows > 0 AS known,
        known AND layout != 'partial' AS summed,
        layout IS NOT NULL AND fits AND whole AND id NOT IN (FROM lacking) AS complete
    FROM tensors JOIN pooled USING (id) JOIN totals USING (id)
)
SELECT attempt, step, kind, name, slot, first_rank, seq, module_type, dtype, compute_dtype,
    global_shape, layout, dp_size, loss_scale, lr, eps,
    CASE WHEN summed THEN numel WHEN known THEN global_numel END::BIGINT AS numel,
    CASE WHEN summed THEN COLUMNS('^(n_nan|n_inf|n_zero|n_neg)$') END::BIGINT AS '\1',
    CASE WHEN summed THEN COLUMNS('^(min|max|abs_max|mean|abs_mean|std|rms|l2|bounds)$') END AS '\1',
    CASE WHEN summed AND has_histogram THEN coalesce(hist_exp, []) END AS hist_exp,
    CASE WHEN summed AND has_histogram THEN coalesce(hist_count, []) END AS hist_count,
    CASE WHEN summed AND totals.bounds IS NOT NULL THEN bound_counts END AS bound_counts,
    CASE WHEN summed AND complete THEN fingerprint END AS fingerprint,
    -- Where one term of a sum is not finite, the other terms' elements do not belong in its sketch.
    CASE WHEN known AND complete AND has_sketch AND (summed OR n_nan + n_inf = 0) THEN sketch END AS sketch,
    n_ranks, n_calls, complete, replicas_agree, coalesce(odd_ranks, []) AS odd_ranks,
    rank_rms_min, rank_rms_max, worst_rank
FROM tensors
JOIN judged USING (id) JOIN pooled USING (id) JOIN totals USING (id) JOIN ranks USING (id)
LEFT JOIN replicas USING (id) LEFT JOIN odd USING (id)
LEFT JOIN histograms USING (id) LEFT JOIN intervals USING (id) LEFT JOIN sketches USING (id)
ORDER BY step, first_rank, seq, kind, name, slot;
