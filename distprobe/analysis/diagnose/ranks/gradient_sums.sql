-- For each parameter and step, the dot products between three sketches, of
--   a: the reduced gradient;  e: what the ranks' own gradients add up to;  p: the last step's.
CREATE TEMP TABLE gradient_sums AS
WITH terms AS (
    SELECT step, name, first_rank, count(reduce_scale) = count(*) AS scale_known,
        sqrt(sum((l2 * w) ** 2)) AS size, [
            {buckets}
        ] AS e
    FROM (
        SELECT *, coalesce(reduce_scale, 1) / coalesce(n_replicas, 1) AS w
        FROM latest_shards WHERE kind = 'local_grad' AND sketch IS NOT NULL
    )
    GROUP BY step, name, first_rank
), whole_stages AS (
    -- Every rank that holds the parameters must have had its own gradients captured.
    SELECT step, first_rank
    FROM latest_shards WHERE kind IN ('local_grad', 'unclipped_grad', 'grad')
    GROUP BY step, first_rank
    HAVING count(DISTINCT rank) FILTER (kind = 'local_grad')
        >= max(n_shards * n_replicas) FILTER (kind != 'local_grad')
), reduced AS (
    SELECT attempt, step, kind, name, first_rank, seq, numel, dp_size, l2,
        compute_dtype LIKE '%16' AS coarse, list_resize(sketch::DOUBLE[], 64, 0) AS a
    FROM latest JOIN captured_steps USING (attempt, step)
    WHERE kind IN ('unclipped_grad', 'grad') AND layout != 'local' AND sound AND numel > 0
        AND isfinite(list_sum(sketch))
), chosen AS (
    FROM reduced
    QUALIFY row_number() OVER (PARTITION BY step, name, first_rank ORDER BY kind DESC) = 1
), previous AS (
    SELECT attempt, step + 1 AS step, name, first_rank, a AS p FROM reduced WHERE kind = 'grad'
)
SELECT attempt, step, kind, name, first_rank, seq, numel, dp_size, coarse, size, scale_known,
    -- Only an unclipped gradient must equal the sum. Otherwise it may be any multiple.
    kind = 'unclipped_grad' AND scale_known AS exact,
    size / sqrt(numel) < 1e-3 * max(size / sqrt(numel)) OVER (PARTITION BY step) AS faint,
    list_dot_product(a, a) AS aa, list_dot_product(a, e) AS ae, list_dot_product(e, e) AS ee,
    list_dot_product(a, p) AS ap, list_dot_product(e, p) AS ep, list_dot_product(p, p) AS pp
FROM chosen
JOIN terms USING (step, name, first_rank)
LEFT JOIN previous USING (attempt, step, name, first_rank)
SEMI JOIN whole_stages USING (step, first_rank)
SEMI JOIN (FROM tensor_rows WHERE kind = 'local_grad' AND complete) USING (step, name, first_rank)
WHERE isfinite(ee) AND size > 0;
