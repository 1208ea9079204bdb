-- The saves whose files are damaged, or hold other values than the ranks did.
SELECT checkpoint, attempt, step, count(tensor) AS n_tensors,
    list(tensor ORDER BY tensor) FILTER (NOT matches_live) AS tensors,
    min(unmatched) FILTER (unmatched LIKE 'damaged%') AS damage
FROM checkpoints
GROUP BY checkpoint, attempt, step
HAVING tensors IS NOT NULL OR damage IS NOT NULL
ORDER BY attempt, step, checkpoint;
