-- The saves whose files are damaged, or hold other values than the ranks did.
SELECT checkpoint, attempt, step, count(tensor) FILTER (is_weight IS NOT false) AS n_tensors,
    list(tensor ORDER BY tensor) FILTER (NOT matches_live) AS tensors,
    arg_min(live_name, tensor) FILTER (NOT matches_live) AS live_name,
    count(DISTINCT live_name) FILTER (NOT matches_live) AS n_live,
    list_sort(list(DISTINCT weights_step) FILTER (NOT matches_live AND weights_step IS NOT NULL))
        AS stale_steps,
    count(DISTINCT weights_step) FILTER (matches_live IS NOT NULL) AS n_steps,
    count(*) FILTER (NOT matches_live AND weights_step IS NULL) AS n_unknown,
    min(unmatched) FILTER (unmatched LIKE 'damaged%') AS damage
FROM checkpoints
GROUP BY checkpoint, attempt, step
HAVING tensors IS NOT NULL OR damage IS NOT NULL
ORDER BY attempt, step, checkpoint;
