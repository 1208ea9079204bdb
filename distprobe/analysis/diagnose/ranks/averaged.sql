-- The steps that start from equal weights again, although the ranks' gradients differ and their
-- weights did in the captured step before. That is local SGD: no fault heals by itself.
WITH steps AS (
    SELECT attempt, step, bool_and(replicas_agree) FILTER (kind = 'param') AS weights_agree,
        bool_and(replicas_agree) FILTER (kind = 'grad' AND sound) AS gradients_agree
    FROM tensor_rows WHERE kind IN ('param', 'grad')
    GROUP BY attempt, step
)
SELECT step FROM steps
QUALIFY weights_agree AND NOT gradients_agree
    AND NOT lag(weights_agree) OVER (PARTITION BY attempt ORDER BY step)
ORDER BY step;
