-- Second half of the merge of some steps: adds up the rows that choose.sql chose.
--
-- Also reads `missing_ranges(rank, first_step, last_step, other_kinds)`.
-- Every sum of floats is exact, so neither the order of files nor the threads can change a bit.

-- Terms are ratios near 1, times a count, so that no square overflows or underflows.
CREATE MACRO exact_sum(x) AS sum((x * 2 ** 70)::HUGEINT)::DOUBLE / 2 ** 70;
CREATE MACRO scale_of(x) AS 2 ** least(1023, floor(log2(greatest(x, 5e-324))));

CREATE TABLE scales AS
WITH tops AS (
    SELECT id, count(numel) AS n_rows, sum(numel - n_bad)::DOUBLE AS n, scale_of(max(rms)) AS size,
        min(mean) AS low, max(mean) AS high, scale_of(greatest(high, -low)) AS level,
        scale_of(greatest(max(std), high / 2 - low / 2)) AS spread
    FROM counted GROUP BY id
), sums AS (
    SELECT id, exact_sum((numel - n_bad) * (mean / level)) AS total
    FROM counted JOIN tops USING (id) GROUP BY id
)
SELECT id, n_rows, n, size, spread,
    -- Held between the pieces' own means, so that a constant tensor has no spread.
    greatest(low, least(high, total / n * level)) AS centre,
    -- Adding and taking away `grid` rounds each term of a sketch, so that their sum is exact.
    if(n_rows > 1, 12 * scale_of(least(1e50, 2 * size * n + 1e-50)), 0) AS grid
FROM tops JOIN sums USING (id);

CREATE TABLE ranks AS
WITH calls AS (
    SELECT id, rank, n_bad, numel - n_bad AS n, rms,
        max(rms) OVER (PARTITION BY id, rank) AS top, scale_of(top) AS size
    FROM held SEMI JOIN (FROM tensors WHERE first_call < last_call) USING (id)
), by_rank AS (
    SELECT id, rank, sum(n_bad)::BIGINT AS n_bad,
        sqrt(exact_sum(n * (rms / size) * (rms / size)) / sum(n)) * max(size) AS rms
    FROM calls GROUP BY id, rank
    UNION ALL
    SELECT id, rank, n_bad, rms
    FROM held SEMI JOIN (FROM tensors WHERE first_call = last_call) USING (id)
)
SELECT id, count(*) AS n_ranks, min(rms) AS rank_rms_min, max(rms) AS rank_rms_max,
    arg_max(rank, (n_bad, coalesce(rms, -1), -rank)) FILTER (n_bad IS NOT NULL) AS worst_rank
FROM by_rank GROUP BY id;

CREATE TABLE replicas AS
WITH odd AS (
    SELECT id, list_sort(list(DISTINCT h.rank)) AS odd_ranks
    FROM held h JOIN (FROM votes WHERE runner_up IS NOT NULL) v USING (id, call, shard)
    WHERE runner_up = n OR h.fingerprint IS DISTINCT FROM v.fingerprint OR h.form != v.form
    GROUP BY id
)
SELECT id, odd_ranks IS NULL AS replicas_agree, odd_ranks
FROM (SELECT DISTINCT id FROM votes) LEFT JOIN odd USING (id);

-- `local` tensors that lack a row of a rank in their pipeline stage, which may have made one.
CREATE TABLE lacking AS
WITH stages AS (
    SELECT rank, min(first_rank) AS first_rank
    FROM held SEMI JOIN missing_ranges USING (rank) JOIN tensors USING (id) GROUP BY rank
)
SELECT DISTINCT t.id
FROM (FROM tensors WHERE layout = 'local') t
JOIN (FROM missing_ranges LEFT JOIN stages USING (rank)) o
    ON t.step BETWEEN o.first_step AND o.last_step AND NOT list_contains(o.other_kinds, t.kind)
    AND coalesce(o.first_rank, t.first_rank) = t.first_rank
LEFT JOIN (
    SELECT id, rank, count(*) AS n_calls FROM held SEMI JOIN missing_ranges USING (rank)
    GROUP BY id, rank
) h ON h.id = t.id AND h.rank = o.rank
WHERE coalesce(h.n_calls, 0) <= t.last_call - t.first_call;

DROP TABLE held;
DROP TABLE parts;

CREATE TABLE totals AS
WITH sums AS (
    SELECT id, agreed(dtype) AS dtype,
        CASE WHEN min(hash(global_shape)) = max(hash(global_shape))
            THEN any_value(global_shape) END AS global_shape,
        CASE WHEN min(hash(bounds)) FILTER (numel >= 0) = max(hash(bounds)) FILTER (numel >= 0)
            THEN any_value(bounds) END AS bounds,
        sum(numel) AS numel, sum(n_nan) AS n_nan, sum(n_inf) AS n_inf, sum(n_zero) AS n_zero,
        sum(n_neg) AS n_neg, min(min) AS min, max(max) AS max, max(abs_max) AS abs_max,
        count(hist_exp) = count(numel) AS has_histogram,
        exact_sum(finite * (abs_mean / size)) AS abs_sum,
        exact_sum(if(isinf(l2), finite * (rms / size) * (rms / size), (l2 / size) * (l2 / size)))
            AS squares,
        exact_sum(finite * ((std / spread) * (std / spread) + shift * shift)) AS deviations,
        -- One row's statistics stay as they are, to the last bit.
        max(abs_mean) AS own_abs_mean, max(std) AS own_std, max(rms) AS own_rms, max(l2) AS own_l2
    FROM (
        SELECT *, numel - n_nan - n_inf AS finite, (mean / 2 - centre / 2) / spread * 2 AS shift
        FROM shards JOIN chosen USING (row_id) JOIN scales USING (id)
    )
    GROUP BY id
)
-- None of these can pass abs_max, though at the end of float64's range rounding could take it there.
SELECT *, centre AS mean,
    if(n_rows = 1, own_abs_mean, least(abs_max, abs_sum / n * size)) AS abs_mean,
    if(n_rows = 1, own_std, least(abs_max, sqrt(deviations / n) * spread)) AS std,
    if(n_rows = 1, own_rms, least(abs_max, sqrt(squares / n) * size)) AS rms,
    if(n_rows = 1, own_l2, sqrt(squares) * size) AS l2
FROM sums JOIN scales USING (id);

CREATE TABLE histograms AS
WITH bins AS (
    SELECT id, unnest(hist_exp) AS bin, unnest(hist_count) AS n
    FROM shards JOIN chosen USING (row_id)
), sums AS (SELECT id, bin, sum(n)::BIGINT AS n FROM bins GROUP BY id, bin),
-- Sorting each list afterwards is several times as fast as `list(... ORDER BY bin)`.
lists AS (SELECT id, list(bin) AS bins, list(n) AS counts FROM sums GROUP BY id)
SELECT id, list_sort(bins) AS hist_exp, list_select(counts, list_grade_up(bins)) AS hist_count
FROM lists;

CREATE TABLE intervals AS
WITH bins AS (
    SELECT id, generate_subscripts(bound_counts, 1) AS bin, unnest(bound_counts) AS n
    FROM shards JOIN (FROM chosen SEMI JOIN (FROM totals WHERE bounds IS NOT NULL) USING (id))
    USING (row_id)
), sums AS (SELECT id, bin, sum(n)::BIGINT AS n FROM bins GROUP BY id, bin)
SELECT id, list(n ORDER BY bin) AS bound_counts FROM sums GROUP BY id;

-- Buckets are summed as 64 columns at a time, which is ten times as fast as a row for each.
CREATE TABLE sketches AS
WITH turned AS (
    SELECT id, grid, len(sketch) AS n,
        CASE WHEN twist = 0 AND (layout != 'partial' OR reduce_scale IS NULL) THEN sketch::DOUBLE[]
            ELSE list_transform(sketch[turn + 1:] || sketch[:turn], lambda x, i:
                x * if(twist >> (i - 1 & 63)::UBIGINT & 1 = 1, -scale, scale))
        END AS terms
    FROM (
        SELECT *, (twist % len(sketch)::UBIGINT)::BIGINT AS turn,
            if(layout = 'partial', coalesce(reduce_scale, 1), 1) AS scale
        FROM shards JOIN chosen USING (row_id) JOIN (SELECT id, grid FROM scales) USING (id)
    )
), blocks AS (
    SELECT id, n, start, count(*) AS n_sketches, [
        {buckets}
    ] AS sums
    FROM (SELECT *, unnest(range(0, n, 64)) AS start FROM turned)
    GROUP BY id, n, start
)
SELECT id, max(n_sketches) AS n_sketches, [
    coalesce(try_cast(x AS FLOAT), (x * 'inf'::DOUBLE)::FLOAT)
    FOR x IN flatten(list(sums ORDER BY start))[:max(n)]
] AS sketch
FROM blocks GROUP BY id;

WITH judged AS (
    SELECT id, layout IS NOT NULL AND fits AS sound, sound AND n_parts > 0 AS known,
        known AND layout != 'partial' AS summed,
        sound AND whole AND id NOT IN (FROM lacking) AS complete
    FROM tensors JOIN pooled USING (id)
)
SELECT attempt, step, kind, name, slot, first_rank, seq, module_type, dtype, compute_dtype,
    global_shape, layout, dp_size, loss_scale, lr, eps,
    CASE WHEN summed THEN numel WHEN known THEN global_numel END::BIGINT AS numel,
    CASE WHEN summed THEN COLUMNS('^(n_nan|n_inf|n_zero|n_neg)$') END::BIGINT AS '\1',
    CASE WHEN summed THEN COLUMNS('^(min|max|abs_max|mean|abs_mean|std|rms|l2)$') END AS '\1',
    CASE WHEN summed AND has_histogram THEN coalesce(hist_exp, []) END AS hist_exp,
    CASE WHEN summed AND has_histogram THEN coalesce(hist_count, []) END AS hist_count,
    CASE WHEN summed THEN bounds END AS bounds,
    CASE WHEN summed THEN bound_counts END AS bound_counts,
    CASE WHEN summed AND complete THEN fingerprint END AS fingerprint,
    -- Where one term of a sum is not finite, the other terms' elements are in their sketches still.
    CASE WHEN known AND complete AND n_sketches = n_rows AND (summed OR n_nan + n_inf = 0)
        THEN sketch END AS sketch,
    n_ranks, n_calls, complete, replicas_agree, coalesce(odd_ranks, []) AS odd_ranks,
    rank_rms_min, rank_rms_max, worst_rank
FROM tensors
JOIN judged USING (id) JOIN totals USING (id) JOIN ranks USING (id)
JOIN (SELECT id, n_calls, global_numel, fingerprint FROM pooled) USING (id)
LEFT JOIN replicas USING (id) LEFT JOIN histograms USING (id)
LEFT JOIN intervals USING (id) LEFT JOIN sketches USING (id)
ORDER BY step, first_rank, seq, kind, name, slot;
