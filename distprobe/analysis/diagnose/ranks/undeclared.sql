-- Parameters whose layout is not known. Those that start equal on all ranks are taken for replicas.
WITH steps AS (
    SELECT attempt, step, name, min(seq) AS seq, list(DISTINCT rank ORDER BY rank) AS ranks,
        count(DISTINCT fingerprint) = 1 AS equal, min(fingerprint) AS fingerprint,
        bool_and(min = max) AS constant, any_value(module_type) AS module_type
    FROM latest_shards
    WHERE kind = 'param' AND layout = 'local' AND numel > 0 AND n_nan = 0
    GROUP BY attempt, step, name
    HAVING count(DISTINCT rank) > 1
), parted AS (
    SELECT *, min(step) FILTER (NOT equal) OVER (PARTITION BY attempt, name) AS parted_at FROM steps
)
SELECT attempt, name, parted_at AS step, min(seq) AS seq, arg_min(ranks, parted.step) AS ranks,
    any_value(module_type) AS module_type, min(parted.step) AS first_step,
    arg_min(equal, parted.step) AS starts_equal, arg_min(constant, parted.step) AS constant,
    count(DISTINCT fingerprint) > 1 AS trained, count(*) FILTER (NOT equal) AS n_steps,
    count(*) FILTER (equal AND parted.step > parted_at) > 0 AS rejoins
FROM parted
GROUP BY attempt, name, parted_at
ORDER BY parted_at, min(seq), name;
