-- What the run holds, in any attempt.
SELECT list(DISTINCT kind) AS kinds, count(sketch) > 0 AS has_sketches,
    bool_or('float16' IN (dtype, compute_dtype)) AS has_float16,
    count(DISTINCT name) FILTER (kind IN ('param', 'grad') AND layout = 'local') AS n_unplaced
FROM summary;
