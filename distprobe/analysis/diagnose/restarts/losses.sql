-- The loss at each step before $step in earlier attempts, and then at $step in this one.
SELECT step, max(attempt) AS attempt, arg_max(mean, attempt) AS mean, kind, name
FROM summary
WHERE kind = 'logged' AND isfinite(mean)
    AND name = (SELECT min(name) FROM summary WHERE is_loss(kind, name))
    AND (attempt < $attempt AND step < $step OR attempt = $attempt AND step = $step)
GROUP BY step, kind, name ORDER BY step;
