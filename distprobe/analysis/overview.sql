-- A run at a glance, as one row.
WITH losses AS (
    SELECT step, CASE WHEN n_nan > 0 THEN 'nan' WHEN n_inf > 0 THEN 'inf' ELSE mean END::DOUBLE AS loss
    FROM latest WHERE kind = 'logged' AND name = 'loss'
), troubles AS (
    SELECT trouble,
        min({step: step, seq: seq, kind: kind, name: name}) AS first, count(*) AS n
    FROM (
        SELECT step, seq, kind, name, unnest([
            CASE WHEN n_nan + n_inf > 0 THEN 'non_finite' END,
            CASE WHEN NOT replicas_agree THEN 'replicas' END,
            CASE WHEN NOT complete THEN 'incomplete' END
        ]) AS trouble
        FROM latest WHERE n_nan + n_inf > 0 OR NOT replicas_agree OR NOT complete
    )
    GROUP BY trouble
)
SELECT count(*) AS n_rows, [min(step), max(step)] AS steps, count(DISTINCT step) AS n_steps,
    list_sort(list(DISTINCT kind)) AS kinds,
    (SELECT list({attempt: attempt, steps: steps} ORDER BY attempt)
        FROM (SELECT attempt, [min(step), max(step)] AS steps FROM latest_attempts GROUP BY attempt)
    ) AS attempts,
    (SELECT [min(losses), max(losses)] FROM losses HAVING count(*) > 0) AS losses,
    (SELECT struct_insert(first, n := n) FROM troubles WHERE trouble = 'non_finite') AS non_finite,
    (SELECT struct_insert(first, n := n) FROM troubles WHERE trouble = 'replicas') AS replicas,
    (SELECT struct_insert(first, n := n) FROM troubles WHERE trouble = 'incomplete') AS incomplete
FROM summary;
