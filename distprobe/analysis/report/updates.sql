-- A cell for each updated weight and column: the norm of its update over its own norm before it.
WITH whole AS (
    SELECT step, kind, name, slot, first_rank, l2, n_nan, n_inf FROM report_rows
    WHERE kind IN ('update', 'param') AND complete AND numel > 0
), ratios AS (
    SELECT id, layer_column, step, u.n_nan + w.n_nan AS n_nan, u.n_inf + w.n_inf AS n_inf,
        u.l2 / nullif(w.l2, 0) AS ratio
    FROM (FROM whole WHERE kind = 'update') u
    JOIN report_tensors USING (kind, name, slot, first_rank) JOIN report_columns USING (kind, step)
    JOIN (FROM whole WHERE kind = 'param') w USING (step, name, slot, first_rank)
)
SELECT id, layer_column AS "column", max(ratio) AS ratio,
    coalesce(min(step) FILTER (n_nan + n_inf > 0), arg_max(step, ratio), min(step)) AS step,
    -- The bits are named in web/data.js.
    bit_or(1 | if(n_nan > 0, 2, 0) | if(n_inf > 0, 4, 0)) AS flags
FROM ratios GROUP BY id, layer_column
