-- For each loss, whether it has fallen to a tenth of its first value in the steps from $step on.
WITH losses AS (
    SELECT name, step, mean, row_number() OVER (PARTITION BY name, step >= $step ORDER BY step) AS n
    FROM tensor_rows WHERE is_loss(kind, name) AND min >= 0
)
SELECT median(mean) FILTER (step >= $step AND n <= 20)
    < 0.1 * arg_min(mean, step) FILTER (step < $step) AS converged
FROM losses GROUP BY name;
