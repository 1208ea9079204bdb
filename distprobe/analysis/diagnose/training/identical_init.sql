-- Random-looking parameters that start out equal, are both trained, and are not tied.
WITH params AS (
    SELECT name, first_rank, min(step) AS step, arg_min(attempt, step) AS attempt, min(seq) AS seq,
        arg_min(fingerprint, step) AS start, arg_max(fingerprint, step) AS finish,
        any_value(module_type) AS module_type, count(*) > 1 AS followed,
        arg_min(n_neg > 0 AND max > 0 AND n_zero < numel / 2, step) AS random
    FROM tensor_rows WHERE kind = 'param' AND numel >= 16 AND fingerprint IS NOT NULL
    GROUP BY name, first_rank
), trained AS (
    -- A frozen reference or teacher is a copy by design, and has no gradient.
    FROM params WHERE random AND if(
        $has_grads,
        (name, first_rank) IN (
            SELECT (name, first_rank) FROM tensor_rows WHERE kind = 'grad' AND numel > 0
        ),
        start != finish OR NOT followed
    )
)
SELECT 'param' AS kind, step, min(attempt) AS attempt,
    list({name: name, first_rank: first_rank} ORDER BY first_rank, seq) AS copies
FROM trained
GROUP BY step, start
-- Pipeline stages keep an embedding and a head equal on purpose.
HAVING count(*) > 1 AND if(
    bool_and(start != finish), count(DISTINCT finish) > 1, count(DISTINCT module_type) <= 1
)
ORDER BY step, min((first_rank, seq));
