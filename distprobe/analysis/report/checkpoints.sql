-- Each save, with the tensors that differ from the live weights or are not finite.
SELECT checkpoint, attempt, step, count(tensor) FILTER (is_weight IS NOT false) AS n_tensors,
    count(*) FILTER (matches_live) AS n_match, count(*) FILTER (NOT matches_live) AS n_differ,
    count(*) FILTER (n_nan + n_inf > 0) AS n_broken, max(checked_at) AS checked_at,
    (list(tensor ORDER BY tensor) FILTER (NOT matches_live))[:8] AS differing,
    min(unmatched) FILTER (unmatched LIKE 'damaged%') AS damage,
    coalesce(min(unmatched) FILTER (is_weight IS NOT false), min(unmatched)) AS unmatched
FROM checkpoints
GROUP BY checkpoint, attempt, step
ORDER BY attempt, step, checkpoint
