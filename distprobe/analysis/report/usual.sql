-- What the `spike` rule calls a tensor's usual size: the median of its $statistic over the 20
-- captured steps before $step. As there, gradients leave out the steps at which any overflowed.
WITH earlier AS (
    SELECT id, step, CASE $statistic WHEN 'rms' THEN rms WHEN 'abs_max' THEN r.abs_max
        WHEN 'rank_rms_max' THEN rank_rms_max WHEN 'rank_rms_min' THEN rank_rms_min END AS value
    FROM report_rows r JOIN report_tensors USING (kind, name, slot, first_rank)
    WHERE kind = $kind AND step < $step AND step NOT IN (
        SELECT step FROM report_rows
        WHERE $kind LIKE '%grad' AND kind LIKE '%grad' AND n_nan + n_inf > 0
    )
), medians AS (
    SELECT id, exp(list_median(arg_max(ln(value), step, 20))) AS usual
    FROM earlier WHERE value > 0 AND isfinite(value) GROUP BY id
)
SELECT usual FROM report_tensors LEFT JOIN medians USING (id) WHERE kind = $kind ORDER BY id
