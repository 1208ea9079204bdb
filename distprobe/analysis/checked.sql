-- How each save compared with the live weights.
SELECT checkpoint, attempt, step, count(*) AS n,
    count(*) FILTER (matches_live) AS n_match,
    count(*) FILTER (NOT matches_live) AS n_differ,
    min(tensor) FILTER (NOT matches_live) AS first_differing,
    min(unmatched) FILTER (unmatched LIKE 'damaged%') AS damaged,
    min(unmatched) AS unmatched
FROM checkpoints
GROUP BY checkpoint, attempt, step
ORDER BY attempt, step, checkpoint;
