-- How the weights of each save compared with the live ones, and whose they are.
WITH weights AS (
    -- Optimizer state is left out, unless the save holds nothing else.
    FROM checkpoints
    QUALIFY is_weight IS NOT false
        OR NOT bool_or(is_weight IS NOT false) OVER (PARTITION BY checkpoint, attempt, step)
)
SELECT checkpoint, attempt, step, count(*) AS n,
    count(*) FILTER (matches_live) AS n_match,
    count(*) FILTER (NOT matches_live) AS n_differ,
    count(*) FILTER (matches_live IS NULL AND weights_step IS NULL) AS n_unchecked,
    min(tensor) FILTER (NOT matches_live) AS first_differing,
    min(unmatched) FILTER (unmatched LIKE 'damaged%') AS damaged,
    min(unmatched) FILTER (weights_step IS NULL) AS unmatched,
    list_sort(list(DISTINCT {'model': model, 'step': weights_step})
        FILTER (model IS NOT NULL AND weights_step IS NOT NULL)) AS holds
FROM weights
GROUP BY checkpoint, attempt, step
ORDER BY attempt, step, checkpoint;
