-- The steps at which all that a rank's model is given, but for masks and labels, is
-- zeros, with the number of that rank's captured steps before them at which it was not.
WITH batches AS (
    SELECT attempt, step, rank, name, first_rank, arg_max(slot, numel) AS slot,
        max(abs_max) = 0 AS empty
    FROM latest_shards
    WHERE kind = 'input' AND numel >= 16 AND len(shape) > 1 AND n_nan + n_inf = 0
        AND NOT regexp_matches(slot, '(?i)mask|label|target|pos|type')
    GROUP BY attempt, step, rank, name, first_rank
)
SELECT *, 'input' AS kind,
    count(*) FILTER (NOT empty) OVER (PARTITION BY rank, name ORDER BY step) AS n_before
FROM batches
QUALIFY empty AND n_before >= 3
ORDER BY step, rank;
